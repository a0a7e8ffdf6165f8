"""Folders with the published models' shapes, a generated tokenizer and no weights, for `load_format="dummy"`."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_SPECIAL = [
    "<|image_pad|>",
    "<img>",
    "</img>",
    "<IMG_CONTEXT>",
    "<|end|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|end_of_text|>",
]
_IMAGE_ID = 256  # the first special token
_TEMPLATE = "{% for part in messages[0].content %}{{ part.text if part.type == 'text' else PLACEHOLDER }}{% endfor %}"


def _stack(kind: str, width: int, mlp: int, layers: int, heads: int, **more: Any) -> dict[str, Any]:
    sizes = {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }
    return {"model_type": kind, **sizes, **more}


def _decoder(
    kind: str, sizes: tuple[int, int, int, int], kv_heads: int, vocab: int, **more: Any
) -> dict[str, Any]:
    return _stack(
        kind,
        *sizes,
        num_key_value_heads=kv_heads,
        vocab_size=vocab,
        max_position_embeddings=8192,
        **more,
    )


def _intern(
    architecture: str, template: str, decoder: dict[str, Any], tiles: int, msac: bool = False
) -> dict[str, Any]:
    tower = _stack(
        "intern_vit_6b",
        1024,
        4096,
        24,
        16,
        norm_type="layer_norm",
        qkv_bias=True,
        qk_normalization=False,
    )
    tiling = {
        "max_dynamic_patch": tiles,
        "dynamic_image_size": True,
        "use_thumbnail": True,
        "use_msac": msac,
    }
    parts = {"llm_config": decoder, "vision_config": tower, "select_layer": -1, "ps_version": "v2"}
    return {"architectures": [architecture], "template": template, **parts, **tiling}


def _ovis(formatter: str, decoder: dict[str, Any], tower: dict[str, Any]) -> dict[str, Any]:
    return {
        "architectures": ["Ovis"],
        "conversation_formatter_class": f"{formatter}ConversationFormatter",
        "llm_config": decoder | {"tie_word_embeddings": True},
        "visual_tokenizer_config": {
            "backbone_config": tower | {"patch_size": 14},
            "vocab_size": 65536,
            "hidden_stride": 2,
        },
    }


CONFIGS = {
    "H2OVL-Mississippi-800M": _intern(
        "H2OVLChatModel", "h2ogpt2", _decoder("llama", (1536, 4096, 16, 16), 8, 32010), 6
    ),
    "H2OVL-Mississippi-2B": _intern(
        "H2OVLChatModel",
        "h2ogpt2",
        _decoder("mistral", (2560, 6912, 24, 32), 8, 32010, sliding_window=None),
        6,
        True,
    ),
    "InternVL3-1B": _intern(
        "InternVLChatModel", "internvl2_5", _decoder("qwen2", (896, 4864, 24, 14), 2, 151674), 12
    ),
    "Ovis2-1B": _ovis(
        "Qwen",
        _decoder("qwen2", (896, 4864, 24, 14), 2, 151936),
        _stack("aimv2", 1024, 2816, 24, 8, image_size=448),
    ),
    "Ovis1.6-Gemma2-9B": _ovis(
        "Gemma",
        _decoder("gemma2", (3584, 14336, 42, 16), 8, 256000),
        _stack("siglip_vision_model", 1152, 4304, 27, 16, image_size=384),
    ),
    "LightOnOCR-1B": {
        "architectures": ["LightOnOCRForConditionalGeneration"],
        "image_token_id": _IMAGE_ID,
        "text_config": _decoder("qwen3", (1024, 3072, 28, 16), 8, 151936),
        "vision_config": _stack(
            "pixtral", 1024, 4096, 24, 16, hidden_act="silu", patch_size=14, image_size=1540
        ),
    },
    "Granite-Vision-4.1-4B": {
        "architectures": ["Granite4VisionForConditionalGeneration"],
        "image_token_index": _IMAGE_ID,
        "deepstack_layer_map": [[-19, 9], [-13, 6], [-7, 3], [-1, 0]],
        "spatial_target_layers": [12, 15, 18, 21],
        "downsample_rate": "4/8",
        "image_grid_pinpoints": [
            [384 * r, 384 * c] for r in range(1, 11) for c in range(1, 10 // r + 1)
        ],
        "text_config": _decoder(
            "granite", (2560, 8192, 40, 40), 8, 100353, tie_word_embeddings=True
        )
        | {
            "embedding_multiplier": 12,
            "attention_multiplier": 1 / 64,
            "residual_multiplier": 0.22,
            "logits_scaling": 10,
        },
        "vision_config": _stack("siglip_vision_model", 1152, 4304, 27, 16, image_size=384),
    },
}


def save(name: str, folder: Path) -> Path:
    tokenizer = Tokenizer(
        models.BPE(
            {piece: i for i, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []
        )
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    light = name.startswith("LightOn")
    processor = {
        "image_mean": 0.5,
        "image_std": 0.5,
        "size": {"longest_edge": 1540} if light else None,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    (folder / "chat_template.jinja").write_text(
        _TEMPLATE.replace("PLACEHOLDER", repr(_SPECIAL[0] if light else "<image>"))
    )
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return folder
