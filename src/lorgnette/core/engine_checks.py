"""The checks of those engine options that need more than a type and a range."""

import logging
import os
import re
from typing import Any

from lorgnette.core import checks
from lorgnette.core.answer_markers import REASONING_PARSERS
from lorgnette.core.device_default import DeviceDefault
from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.core.option import Choice, Text, Unsupported
from lorgnette.core.vllm_options import REFUSED

log = logging.getLogger(__name__)

DTYPE = Choice("auto", "float32", "bfloat16", "float16")
_DTYPE_ALIASES = {"float": "float32", "half": "float16"}
QUANTIZATION = Choice(
    "auto",
    "int8",
    "int8_balanced",
    "int8_fast",
    "int4",
    "awq",
    "bitsandbytes",
    "compressed-tensors",
    "fp8",
    "gptq",
)
# vLLM's other words for these values, most of which name a kernel.
_QUANTIZATION_ALIASES = {
    "none": "auto",
    "auto_awq": "awq",
    "awq_marlin": "awq",
    "auto_gptq": "gptq",
    "gptq_marlin": "gptq",
    "compressed_tensors": "compressed-tensors",
    "fbgemm_fp8": "fp8",
    "fp8_per_block": "fp8",
    "fp8_per_channel": "fp8",
    "fp8_per_tensor": "fp8",
}
LOAD_FORMAT = Choice("auto", "safetensors", "bitsandbytes", "dummy")
# These loaders of vLLM's differ only in how fast they read a checkpoint's usual files.
_OTHER_LOADERS = (
    "fastsafetensors",
    "hf",
    "instanttensor",
    "ipc_cache",
    "modelexpress",
    "npcache",
    "pt",
    "runai_streamer",
)
REASONING_PARSER = Choice(*REASONING_PARSERS)
_LONGEST_DRAFT = 64
_DRAFT_COUNTS = ("num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")
_NGRAM_METHODS = ("ngram", "[ngram]", "ngram_gpu")
_MEDIA = ("image", "video", "audio", "vision_chunk")
_MEDIA_LIMIT_KEYS = ("count", "width", "height", "num_frames", "length")
_STRUCTURED_OUTPUTS_KEYS = (
    "backend",
    "disable_any_whitespace",
    "disable_fallback",
    "reasoning_parser",
)
_REFUSED_STRUCTURED_OUTPUTS_KEYS = {
    "disable_additional_properties": Unsupported(
        "Set additionalProperties to false in the schema.", (False,)
    ),
    "enable_in_reasoning": Unsupported(
        "Leave out reasoning_parser, and the form applies from the first token.", (False,)
    ),
    "reasoning_parser_plugin": REFUSED["reasoning_parser_plugin"],
}


def check_dtype(name: str, value: object) -> str:
    spelled = str(value).removeprefix("torch.")
    return DTYPE.check(name, _DTYPE_ALIASES.get(spelled, spelled))


def check_quantization(name: str, value: object) -> str:
    spelled = str(value).lower()
    return QUANTIZATION.check(name, _QUANTIZATION_ALIASES.get(spelled, spelled))


def check_device(name: str, value: object) -> str:
    device = str(value)
    if device == "auto":
        name = "LORGNETTE_DEVICE"
        device = os.environ.get(name) or "auto"
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", device):
        raise InputError(
            f"{name}={checks.show(device)} is not supported. "
            "Use auto, cpu, cuda, or a GPU like cuda:1."
        )
    return device


def check_max_model_len(name: str, value: object) -> int | None:
    if value in (-1, "auto"):
        return None
    return checks.integer(name, value, 2)


def check_batch_size(name: str, value: object) -> int:
    if isinstance(value, DeviceDefault):
        return value  # The usual check would make it a plain integer.
    return checks.integer(name, value, 1)


def check_byte_count(name: str, value: object) -> int:
    """Scripts write sizes like 4e9, which is a float."""
    return int(checks.number(name, value, 1))


def check_load_format(name: str, value: object) -> str:
    spelled = str(value).lower()
    if spelled in _OTHER_LOADERS:
        log.warning("%s=%r has no effect in lorgnette, which has one loader.", name, spelled)
        return "auto"
    return LOAD_FORMAT.check(name, spelled)


def check_reasoning_parser(name: str, value: object) -> str:
    if value in ("", "none"):
        return ""
    return REASONING_PARSER.check(name, value)


def check_speculative_config(name: str, value: object) -> dict[str, Any]:
    """Drafts change no answer, so what we lack gets a notice and is left out."""
    config = checks.mapping(name, value)
    method = config.get("method") or config.get("model") or "ngram"
    if method not in _NGRAM_METHODS:
        log.warning(
            "%s has no effect with %s. lorgnette drafts from the text itself, like ngram.",
            name,
            checks.show(method),
        )
        return {}
    kept: dict[str, Any] = {}
    for key, given in config.items():
        if given is None:
            continue
        if key in _DRAFT_COUNTS:
            kept[key] = _draft_count(f"{name}[{key!r}]", given)
        elif key in ("method", "model"):
            kept["method"] = "ngram"
        else:
            hint = checks.nearest(key, _DRAFT_COUNTS)
            log.warning("%s[%s] has no effect in lorgnette.%s", name, checks.show(key), hint)
    if "prompt_lookup_max" in kept:
        shortest = kept.get("prompt_lookup_min", 1)
        checks.integer(f"{name}['prompt_lookup_max']", kept["prompt_lookup_max"], shortest)
    return kept


def _draft_count(name: str, value: object) -> int:
    count = checks.integer(name, value, 1)
    if count > _LONGEST_DRAFT:
        log.warning("%s is lowered to %d, which is its limit.", name, _LONGEST_DRAFT)
    return min(count, _LONGEST_DRAFT)


def check_structured_outputs_config(name: str, value: object) -> dict[str, Any]:
    known_keys = (*_STRUCTURED_OUTPUTS_KEYS, *_REFUSED_STRUCTURED_OUTPUTS_KEYS)
    config = checks.mapping(name, value, known_keys)
    for key, refusal in _REFUSED_STRUCTURED_OUTPUTS_KEYS.items():
        refusal.check(f"{name}.{key}", config.pop(key, None))
    if config.pop("backend", "auto") not in ("auto", "guidance"):
        log.warning("%s.backend has no effect in lorgnette, which always uses llguidance.", name)
    if config.pop("disable_fallback", False):
        log.warning("%s.disable_fallback has no effect in lorgnette, which has one backend.", name)
    checks.flag(f"{name}.disable_any_whitespace", config.get("disable_any_whitespace", False))
    if "reasoning_parser" in config:
        parser = config["reasoning_parser"]
        config["reasoning_parser"] = check_reasoning_parser(f"{name}.reasoning_parser", parser)
    return config


def check_default_loras(name: str, value: object) -> dict[str, str]:
    paths = checks.mapping(name, value, ["image"])
    return {kind: Text().check(f"{name}[{kind!r}]", path) for kind, path in paths.items()}


def check_media_limits(name: str, value: object) -> dict[str, int]:
    counts = {}
    for kind, limit in checks.mapping(name, value, _MEDIA).items():
        # vLLM also takes {"count": 2, "width": 512}, whose sizes only guide its memory profiling.
        if isinstance(limit, dict) and "count" in limit:
            limit = limit["count"]
        elif isinstance(limit, dict):
            checks.mapping(f"{name}[{kind!r}]", limit, _MEDIA_LIMIT_KEYS)  # It may be misspelt.
            continue
        counts[kind] = checks.integer(f"{name}[{kind!r}]", limit, 0)
    return counts


def check_limits(name: str, value: object) -> dict[str, float]:
    Limits.of(value)
    return checks.mapping(name, value)
