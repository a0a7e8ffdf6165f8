"""A language model's config.json, reduced to the data by which decoders differ."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lorgnette.checkpoints.checkpoint import Json
from lorgnette.core.errors import CheckpointError
from lorgnette.ops.interface import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
}

# transformers may leave out a value that is its class's default.
_COMMON: Json = {
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
}
_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, Json] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma2": {
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 8192,
        "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "sliding_window": 4096,
        "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "tie_word_embeddings": True,
    },
    "granite": {"attention_multiplier": 1.0},
    "granite4_vision_text": {"attention_multiplier": 1.0},
    "granitemoehybrid": {"attention_multiplier": 1.0, "num_local_experts": 8},
}  # fmt: skip


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise CheckpointError(
            f"Activation {name!r} is not supported. Use a model with {', '.join(_ACTIVATIONS)}."
        )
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
    windows: tuple[int, ...]  # the keys that each layer sees; 0 is all
    tied: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    gemma_norms: bool  # they scale by 1 + weight, and also follow each branch
    attention_scale: float
    attention_cap: float
    logit_cap: float
    embedding_gain: float
    branch_gain: float
    logit_gain: float

    @classmethod
    def parse(cls, config: Json) -> Self:
        if (kind := config.get("model_type", "llama")) not in _DEFAULTS:
            raise CheckpointError(
                f"Decoder type {kind!r} is not supported. Use a model with {', '.join(_DEFAULTS)}."
            )
        config = _COMMON | _DEFAULTS[kind] | config
        if (
            config.get("num_local_experts")
            or config.get("position_embedding_type", "rope") != "rope"
        ):
            raise CheckpointError(
                "Decoders with experts or without rotary positions are not supported. Use another."
            )
        width, heads, gemma = config["hidden_size"], config["num_attention_heads"], kind == "gemma2"
        head_dim = config.get("head_dim") or width // heads
        return cls(
            vocab_size=config["vocab_size"],
            width=width,
            mlp_width=config.get("shared_intermediate_size") or config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=head_dim,
            context=config["max_position_embeddings"],
            eps=config["rms_norm_eps"],
            activation=activation_named(config.get("hidden_activation") or config["hidden_act"]),
            frequencies=frequencies(config, head_dim),
            windows=_windows(kind, config),
            tied=config.get("tie_word_embeddings", False),
            qkv_bias=kind == "qwen2" or config.get("attention_bias", False),
            out_bias=kind != "qwen2" and config.get("attention_bias", False),
            mlp_bias=config.get("mlp_bias", False),
            qk_norm=kind == "qwen3",
            gemma_norms=gemma,
            attention_scale=config.get("attention_multiplier")
            or (config.get("query_pre_attn_scalar") or head_dim) ** -0.5,
            attention_cap=config.get("attn_logit_softcapping") or 0.0,
            logit_cap=config.get("final_logit_softcapping") or 0.0,
            embedding_gain=width**0.5 if gemma else config.get("embedding_multiplier", 1.0),
            branch_gain=config.get("residual_multiplier", 1.0),
            logit_gain=1 / config.get("logits_scaling", 1.0),
        )


def _windows(kind: str, config: Json) -> tuple[int, ...]:
    layers = range(config["num_hidden_layers"])
    if types := config.get("layer_types"):
        if other := set(types) - {"attention", "full_attention", "sliding_attention"}:
            raise CheckpointError(
                f"Layers of type {min(other)!r} are not supported. Use a model with attention only."
            )
        sliding = [types[i] == "sliding_attention" for i in layers]
    elif kind.startswith("qwen"):
        sliding = [
            config.get("use_sliding_window", False) and i >= config["max_window_layers"]
            for i in layers
        ]
    else:
        sliding = [kind == "mistral" or (kind == "gemma2" and i % 2 == 0) for i in layers]
    return tuple((config["sliding_window"] or 0) if each else 0 for each in sliding)


def frequencies(config: Json, head_dim: int) -> Tensor:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    # Dynamic scaling begins only past max_position_embeddings, where no request goes.
    if kind not in ("default", "dynamic", "llama3") or rope.get("partial_rotary_factor", 1) != 1:
        raise CheckpointError(
            f"Rotary settings {rope} are not supported. Use a model with plain or llama3 ones."
        )
    theta = config.get("rope_theta") or rope.get(
        "rope_theta", 1e4
    )  # the older spelling, or an override, comes first
    plain: Tensor = 1 / theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if kind != "llama3":
        return plain
    # Slow waves are stretched by `factor`, fast ones are kept, and those between are blended.
    turns = plain * rope["original_max_position_embeddings"] / math.tau
    kept = (
        (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
    ).clamp(0, 1)
    return torch.lerp(plain / rope["factor"], plain, kept)
