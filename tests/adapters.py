"""Adapters made and saved by PEFT itself, for any transformers model, and a probe that holds us to their logits."""

import copy
import json
import warnings

import peft
import torch
from safetensors.torch import load_file, save_file

from lorgnette import EngineArgs, SamplingParams
from oracle import Oracle, conversation
from runtimes import Runtime

WEIGHTS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"


def make_adapter(model, folder, seed=0, *, strength=0.3, **lora_config):
    """Wraps a copy of `model`, moves every trainable tensor by about `strength` of its size, and saves the adapter."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | lora_config)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter(
            "ignore", UserWarning
        )  # PEFT warns of tied weights and saved tables; both are meant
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
    save_file(
        {key: tensor.detach().contiguous().clone() for key, tensor in tensors.items()},
        folder / name,
    )


def edit_config(folder, **changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


class Probe:
    """One prompt and a fixed continuation, scored by transformers or PEFT and by us."""

    def __init__(self, checkpoint, images=(), text="what is in the picture?", **options):
        self.checkpoint = checkpoint
        oracle = Oracle(checkpoint, vision=bool(images))
        self.model, self._inputs = oracle.model, dict(oracle.inputs(text, images, **options))
        self._options = {"mm_processor_kwargs": options} if options else {}
        self.messages = conversation(text, images)
        self.tokens = [70, 71, 72, 73]
        self.runtime = self.start(dtype="float32")
        self.base = self.theirs(self.model)

    def start(self, **args):
        return Runtime(EngineArgs(self.checkpoint, **self._options, **args))

    @torch.no_grad()
    def theirs(self, model):
        ids = torch.cat([self._inputs["input_ids"], torch.tensor([self.tokens[:-1]])], dim=1)
        inputs = self._inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return model(**inputs, use_cache=False).logits[0, -len(self.tokens) :]

    def ours(self, *folders, runtime=None):
        runtime = runtime or self.runtime
        adapter = runtime.engine.adapters.load(list(folders))
        request = runtime.chat_request(
            "probe", self.messages, SamplingParams(max_tokens=len(self.tokens))
        )
        return runtime.engine.score(request.prompt, self.tokens, adapter)

    def check(self, reference, *folders, tolerance=2e-4):
        """`reference` differs clearly from the base model, and the adapters in `folders` give its logits."""
        expected = self.theirs(reference)
        assert (expected - self.base).abs().max() > 50 * tolerance, (
            "the adapter changes too little to prove anything"
        )
        torch.testing.assert_close(self.ours(*folders), expected, rtol=0, atol=tolerance)
