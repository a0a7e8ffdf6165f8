"""The stand-ins' shapes in transformers, with random float32 weights."""

from time import perf_counter
from typing import Any

import torch
import transformers

from benchmarks.dummy_models import CONFIGS
from benchmarks.machine import peak_bytes

_IMAGE_ID = 256
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def _build(config: dict[str, Any]) -> Any:
    if "llm_config" in config:
        tower = {key: config["vision_config"][key] for key in _SIZES} | {"attention_bias": True}
        parts = {
            "vision_config": tower,
            "text_config": dict(config["llm_config"]),
            "tie_word_embeddings": False,
        }
        shape = transformers.InternVLConfig(**parts, image_token_id=_IMAGE_ID)
        return transformers.InternVLForConditionalGeneration(shape)
    parts = {key: dict(config[key]) for key in ("vision_config", "text_config")}
    shape = transformers.LightOnOcrConfig(**parts, image_token_id=_IMAGE_ID)
    return transformers.LightOnOcrForConditionalGeneration(shape)


@torch.no_grad()
def _random_model(config: dict[str, Any]) -> Any:
    with torch.device("meta"):
        model = _build(config)
    model.to_empty(device="cpu").tie_weights()
    noise = torch.randn(65521) * 0.02  # repeated, since drawing a billion numbers is slow
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.ndim == 1 and not name.endswith("bias"):
            tensor.fill_(1)
        else:
            for part in tensor.view(-1).split(len(noise)):
                part.copy_(noise[: len(part)])
    return model.eval()


def measure(
    name: str, tiles: list[list[int]], image_tokens: int, prompt: int, tokens: int
) -> dict[str, float]:
    """`tiles` has the height and width of each one that lorgnette encoded."""
    model, marks = _random_model(CONFIGS[name]), []
    ids = torch.tensor([[_IMAGE_ID] * image_tokens + [65] * (prompt - image_tokens)])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs["pixel_values"] = torch.randn(len(tiles), 3, *tiles[0])
    if "llm_config" not in CONFIGS[name]:
        inputs["image_sizes"] = torch.tensor(tiles)
    model.register_forward_hook(lambda *_: marks.append(perf_counter()))
    start = perf_counter()
    model.generate(
        **inputs, do_sample=False, use_cache=True, max_new_tokens=tokens, min_new_tokens=tokens
    )
    return {
        "First token, s": marks[0] - start,
        "Tokens a second": (tokens - 1) / (marks[-1] - marks[0]),
        "Peak memory, GB": peak_bytes() / 1e9,
    }
