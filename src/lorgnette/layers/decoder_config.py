"""A language model's config.json, reduced to the data by which decoders differ."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lorgnette.checkpoints.checkpoint import Json
from lorgnette.core.errors import CheckpointError
from lorgnette.ops.interface import Activation

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise CheckpointError(f"Activation {name!r} is not supported. Use a model with {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


@dataclass(frozen=True, eq=False)
class DecoderConfig:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    eps: float
    activation: Activation
    frequencies: Tensor  # radians a position, for each pair of a head's channels
    tied: bool
    attention_bias: bool
    mlp_bias: bool

    @classmethod
    def parse(cls, config: Json) -> Self:
        if (kind := config.get("model_type", "llama")) != "llama":
            raise CheckpointError(f"Decoder type {kind!r} is not supported. Use a model with a llama decoder.")
        heads = config.get("num_attention_heads", 32)
        head_dim = config.get("head_dim") or config["hidden_size"] // heads
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        rope = {"rope_type": rope.get("type", "default"), "rope_theta": 1e4} | rope
        rope["rope_theta"] = config.get("rope_theta") or rope["rope_theta"]  # the older spelling, or an override
        if rope["rope_type"] not in ("default", "llama3") or rope.get("partial_rotary_factor", 1) != 1:
            raise CheckpointError(f"Rotary settings {rope} are not supported. Use a model with plain or llama3 ones.")
        return cls(
            vocab_size=config["vocab_size"],
            width=config["hidden_size"],
            mlp_width=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=head_dim,
            context=config.get("max_position_embeddings", 2048),
            eps=config.get("rms_norm_eps", 1e-6),
            activation=activation_named(config.get("hidden_act", "silu")),
            frequencies=_frequencies(rope, head_dim),
            tied=config.get("tie_word_embeddings", False),
            attention_bias=config.get("attention_bias", False),
            mlp_bias=config.get("mlp_bias", False),
        )


def _frequencies(rope: Json, head_dim: int) -> Tensor:
    plain: Tensor = 1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if rope["rope_type"] != "llama3":
        return plain
    # Slow waves are stretched by `factor`, fast ones are kept, and those between are blended.
    turns = plain * rope["original_max_position_embeddings"] / math.tau
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
    return torch.lerp(plain / rope["factor"], plain, kept)
