"""A language model's config.json, reduced to the data by which decoders differ."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from lorgnette.checkpoints.checkpoint import Json
from lorgnette.core.errors import CheckpointError
from lorgnette.layers.rope import rope_frequencies
from lorgnette.ops.interface import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_ATTENTION_LAYER_TYPES = {"attention", "full_attention", "sliding_attention"}

# transformers may leave a value out of config.json if it is the default of the config's class, so
# we need the same defaults. The keys of `_DEFAULTS` are also the model types that we support.
_COMMON_DEFAULTS: Json = {
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
}
_QWEN_DEFAULTS: Json = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, Json] = {
    "llama": {},
    "mistral": {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
    "gemma2": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
    },
    "granite": {"attention_multiplier": 1.0},
    "granite4_vision_text": {"attention_multiplier": 1.0},
    "granitemoehybrid": {"attention_multiplier": 1.0, "num_local_experts": 8},
}


def activation_named(name: str) -> Activation:
    """Returns the activation that a config calls `name`, or refuses it."""
    if name not in _ACTIVATIONS:
        raise CheckpointError(
            f"Activation {name!r} is not supported. Use a model with {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]


@dataclass(frozen=True, eq=False)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    activation: Activation
    frequencies: Tensor  # rope's inv_freq
    sliding_windows: tuple[int, ...]  # how many keys each layer attends to, where 0 means all
    tie_word_embeddings: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool  # whether each head's queries and keys pass through an RMSNorm
    gemma_norms: bool  # whether norms scale by 1 + weight, and also follow attention and MLP
    attention_scale: float
    attention_soft_cap: float  # 0 means none
    logit_soft_cap: float  # 0 means none
    embedding_multiplier: float
    # The same for a caller's own embeddings. In transformers, Gemma's table has applied it already.
    input_embeddings_multiplier: float
    residual_multiplier: float  # a factor on the outputs of attention and MLP
    logit_multiplier: float

    @classmethod
    def parse(cls, config: Json) -> Self:
        model_type = config.get("model_type", "llama")
        if model_type not in _DEFAULTS:
            raise CheckpointError(
                f"Decoder type {model_type!r} is not supported. "
                f"Use a model with {', '.join(_DEFAULTS)}."
            )
        config = _COMMON_DEFAULTS | _DEFAULTS[model_type] | config
        uses_rope = config.get("position_embedding_type", "rope") == "rope"
        if config.get("num_local_experts") or not uses_rope:
            raise CheckpointError(
                "Decoders with experts or without rotary positions are not supported. Use another."
            )

        hidden_size = config["hidden_size"]
        num_heads = config["num_attention_heads"]
        head_dim = config.get("head_dim") or hidden_size // num_heads
        if model_type == "qwen2":
            qkv_bias = True
            out_bias = False
        else:
            qkv_bias = config.get("attention_bias", False)
            out_bias = qkv_bias
        if model_type == "gemma2":
            embedding_multiplier = hidden_size**0.5
        else:
            embedding_multiplier = config.get("embedding_multiplier", 1.0)

        return cls(
            vocab_size=config["vocab_size"],
            hidden_size=hidden_size,
            intermediate_size=config.get("shared_intermediate_size") or config["intermediate_size"],
            num_layers=config["num_hidden_layers"],
            num_heads=num_heads,
            num_kv_heads=config.get("num_key_value_heads") or num_heads,
            head_dim=head_dim,
            max_position_embeddings=config["max_position_embeddings"],
            rms_norm_eps=config["rms_norm_eps"],
            activation=activation_named(config.get("hidden_activation") or config["hidden_act"]),
            frequencies=rope_frequencies(config, head_dim),
            sliding_windows=_sliding_windows(model_type, config),
            tie_word_embeddings=config.get("tie_word_embeddings", False),
            qkv_bias=qkv_bias,
            out_bias=out_bias,
            mlp_bias=config.get("mlp_bias", False),
            qk_norm=model_type == "qwen3",
            gemma_norms=model_type == "gemma2",
            attention_scale=_attention_scale(config, head_dim),
            attention_soft_cap=config.get("attn_logit_softcapping") or 0.0,
            logit_soft_cap=config.get("final_logit_softcapping") or 0.0,
            embedding_multiplier=embedding_multiplier,
            input_embeddings_multiplier=1.0 if model_type == "gemma2" else embedding_multiplier,
            residual_multiplier=config.get("residual_multiplier", 1.0),
            logit_multiplier=1 / config.get("logits_scaling", 1.0),
        )


def _attention_scale(config: Json, head_dim: int) -> float:
    """Returns 1/sqrt(head_dim), unless Granite's or Gemma's own setting replaces that."""
    scale: float | None = config.get("attention_multiplier")
    if scale:
        return scale
    return float((config.get("query_pre_attn_scalar") or head_dim) ** -0.5)


def _sliding_windows(model_type: str, config: Json) -> tuple[int, ...]:
    unsupported = set(config.get("layer_types") or ()) - _ATTENTION_LAYER_TYPES
    if unsupported:
        raise CheckpointError(
            f"Layers of type {min(unsupported)!r} are not supported. "
            "Use a model with attention only."
        )
    windows = []
    for layer in range(config["num_hidden_layers"]):
        if _is_sliding(model_type, config, layer):
            windows.append(config["sliding_window"] or 0)
        else:
            windows.append(0)
    return tuple(windows)


def _is_sliding(model_type: str, config: Json, layer: int) -> bool:
    """Tells whether a layer has a sliding window. Older configs leave that to the model's type."""
    if config.get("layer_types"):
        return bool(config["layer_types"][layer] == "sliding_attention")
    if model_type.startswith("qwen"):
        return bool(config.get("use_sliding_window") and layer >= config["max_window_layers"])
    if model_type == "gemma2":
        return layer % 2 == 0
    return model_type == "mistral"
