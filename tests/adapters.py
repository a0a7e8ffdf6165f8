"""Adapters made and saved by PEFT itself, for any transformers model."""

import copy
import json
import warnings

import peft
import torch
from safetensors.torch import load_file, save_file

WEIGHTS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"


def make_adapter(model, folder, seed=0, *, strength=0.3, **lora_config):
    """Wraps a copy of `model`, moves every trainable tensor by about `strength` of its size, and saves the adapter."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | lora_config)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore", UserWarning)  # PEFT warns of tied weights and saved tables; both are meant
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
    save_file({key: tensor.detach().contiguous().clone() for key, tensor in tensors.items()}, folder / name)


def edit_config(folder, **changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))
