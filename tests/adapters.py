"""Adapters that PEFT itself makes and saves, and a probe that holds us to their logits."""

import copy
import json
import warnings
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import peft
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from engine_harness import EngineHarness
from lorgnette import EngineArgs, SamplingParams
from oracle import Oracle, continuation_logits, conversation

WEIGHTS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"


def make_adapter(model, folder, seed=0, *, strength=0.3, **lora_config):
    """Saves an adapter for a copy of `model`, and returns PEFT's model of the two.

    In place of training, every trainable tensor moves by about `strength` of its size.
    """
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | lora_config)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), torch.no_grad():
        # PEFT warns of tied weights and of saved tables, both of which the tests mean to have.
        warnings.simplefilter("ignore", UserWarning)
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(copy.deepcopy(model), config)
        for name, weight in adapted.named_parameters():
            if weight.requires_grad:
                _train(name, weight, strength)
        adapted.save_pretrained(folder)
    return adapted.eval()


def _train(name, weight, strength):
    noise = torch.randn_like(weight)
    if "lora_embedding_A" in name:
        weight.copy_(0.3 * noise)
    elif "lora_A" in name:
        weight.copy_(noise * weight[0].numel() ** -0.5)
    elif name.endswith("bias"):
        weight.add_(strength * noise / 2)
    elif "lora_B" in name or "lora_embedding_B" in name:
        weight.copy_(strength * noise * weight[0].numel() ** -0.5)
    else:
        weight.add_(strength * noise * weight.square().mean().sqrt())


def read_tensors(folder):
    return {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}


def write_tensors(folder, tensors, name=WEIGHTS):
    copies = {key: tensor.detach().contiguous().clone() for key, tensor in tensors.items()}
    save_file(copies, folder / name)


def edit_config(folder, **changes):
    edit_json(folder / CONFIG, **changes)


def edit_json(path, **changes):
    """Creates the file if there is none."""
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(content | changes))


def rename_token(folder, old, new):
    """Gives a special token of the tokenizer in `folder` another text, as an ordinary token."""
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    (token,) = [token for token in tokenizer["added_tokens"] if token["content"] == old]
    token.update(content=new, special=False)
    path.write_text(json.dumps(tokenizer))
    return token["id"]


@contextmanager
def model_tensors_read():
    """Gives a list that collects the name of every tensor that is read from a model's files.

    Only the headers and `get_tensor` are offered, so no other way to read can go unseen. Nothing
    can be quantized without being read first.
    """
    names = []

    def open_and_record(path, **options):
        file = safe_open(path, **options)
        if path.name == WEIGHTS:
            return file

        def get_header(name):
            header = file.get_slice(name)
            return SimpleNamespace(get_dtype=header.get_dtype, get_shape=header.get_shape)

        def get_tensor(name):
            names.append(name)
            return file.get_tensor(name)

        return SimpleNamespace(keys=file.keys, get_slice=get_header, get_tensor=get_tensor)

    with patch("lorgnette.checkpoints.tensors.safe_open", open_and_record):
        yield names


class Probe:
    """One prompt and a fixed continuation, scored by transformers or PEFT and by us."""

    def __init__(self, checkpoint, images=(), text="what is in the picture?", **options):
        self.checkpoint = checkpoint
        oracle = Oracle(checkpoint, vision=bool(images))
        self.model = oracle.model
        self._inputs = dict(oracle.inputs(text, images, **options))
        self._options = {"mm_processor_kwargs": options} if options else {}
        self.messages = conversation(text, images)
        self.tokens = [70, 71, 72, 73]
        self.harness = self.start(dtype="float32")
        self.base = self.theirs(self.model)

    def start(self, **args):
        return EngineHarness(EngineArgs(self.checkpoint, **self._options, **args))

    def theirs(self, model):
        return continuation_logits(model, self._inputs, self.tokens)

    def ours(self, *folders, harness=None):
        harness = harness or self.harness
        adapter = harness.engine.adapters.load(list(folders))
        request = harness.chat_request(
            "probe", self.messages, SamplingParams(max_tokens=len(self.tokens))
        )
        return harness.engine.score(request.prompt, self.tokens, adapter)

    def check(self, reference, *folders, tolerance=2e-4):
        """Asserts that the adapters give the logits of `reference`, and not the base model's."""
        expected = self.theirs(reference)
        assert (expected - self.base).abs().max() > 50 * tolerance, (
            "the adapter changes too little to prove anything"
        )
        torch.testing.assert_close(self.ours(*folders), expected, rtol=0, atol=tolerance)
