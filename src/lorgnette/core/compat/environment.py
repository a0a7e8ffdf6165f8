"""vLLM's environment variables that bear on an engine's memory, answers or security.

The others tune its kernels, processes and logs. The server's own are read by `lorgnette serve`.
"""

import logging
import math
import os

from lorgnette.core import checks
from lorgnette.core.errors import InputError

log = logging.getLogger(__name__)

_MIB = 1 << 20

# Each variable's key in `limits`, and its unit in that key's.
LIMIT_VARIABLES = {
    "VLLM_HTTP_MAX_REQUEST_BODY_SIZE": ("body_bytes", 1),
    "VLLM_IMAGE_FETCH_TIMEOUT": ("download_seconds", 1),
    "VLLM_MAX_COMPLETION_PROMPTS": ("prompts", 1),
    "VLLM_MAX_IMAGE_PIXELS": ("image_pixels", 1),
    "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB": ("download_bytes", _MIB),
    "VLLM_MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB": ("download_bytes", _MIB),
    "VLLM_MAX_N_SEQUENCES": ("choices", 1),
    "VLLM_MAX_NUM_BAD_WORDS": ("bad_words", 1),
    "VLLM_MAX_STOP_STRINGS": ("stop_strings", 1),
    "VLLM_MAX_STOP_TOKEN_IDS": ("stop_token_ids", 1),
    "VLLM_REGEX_COMPILATION_TIMEOUT_S": ("compile_seconds", 1),
}

_OTHER_WEIGHTS = "A name is looked up on the Hugging Face hub. For other weights, name a folder."
_DECODING = "limits.image_pixels and limits.decoded_image_bytes bound the decoding of images."

# What happens in place of each. They only get a notice, because other programs share the
# environment, and a program of ours that ran beside them must go on running.
NOTED_VARIABLES = {
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "Raise max_position_embeddings with hf_overrides.",
    "VLLM_BATCH_INVARIANT": "Only on a CPU with dtype auto does a batch never change a token.",
    "VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT": "A template's work has a fixed bound.",
    "VLLM_ENABLE_RESPONSES_API_STORE": "No response is stored. Send the whole history.",
    "VLLM_LORA_RESOLVER_HF_REPO_LIST": "Name the adapters with --lora-modules.",
    "VLLM_MAX_BAD_WORDS_TOTAL_TOKENS": "limits.bad_words_length bounds them.",
    "VLLM_MAX_EMBED_DECODE_BYTES": "limits.body_bytes bounds embeddings.",
    "VLLM_MAX_MEDIA_PREPROCESSING_BYTES": _DECODING,
    "VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES": _DECODING,
    "VLLM_MAX_TOKENIZE_TOKENS": "limits.body_bytes bounds the text.",
    "VLLM_MEDIA_CONNECTOR": "No plug-in is loaded. Restrict downloads with allowed_media_domains.",
    "VLLM_MODEL_REDIRECT_PATH": _OTHER_WEIGHTS,
    "VLLM_SERVER_DEV_MODE": "Its routes are not served.",
    "VLLM_SKIP_MODEL_NAME_VALIDATION": "List the names with --served-model-name.",
    "VLLM_USE_MODELSCOPE": _OTHER_WEIGHTS,
}


def note_environment() -> None:
    """Names each variable that asks for something which we will not do."""
    for name, note in NOTED_VARIABLES.items():
        if _is_on(name):
            log.warning("%s has no effect in lorgnette. %s", name, note)


def cache_bytes() -> int | None:
    gibibytes = _number("VLLM_CPU_KVCACHE_SPACE") or 0
    return int(gibibytes * 2**30) or None


def limits() -> dict[str, float]:
    """Returns the keys of `limits` that the environment sets."""
    found: dict[str, float] = {}
    for name, (key, unit) in LIMIT_VARIABLES.items():
        value = _number(name)
        if value == 0:
            log.warning("%s=0 has no effect in lorgnette. Set limits.%s.", name, key)
        elif value is not None:
            limit = math.ceil(value * unit)
            found[key] = min(limit, found.get(key, limit))
    redirects = "VLLM_MEDIA_URL_ALLOW_REDIRECTS"
    if os.environ.get(redirects) and not _is_on(redirects):
        found["redirects"] = 0
    return found


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() not in ("", "0", "false")


def _number(name: str) -> float | None:
    value = os.environ.get(name)
    if not value:
        return None
    try:
        number = float(value)
    except ValueError:
        raise InputError(f"{name} must be a number, got {checks.show(value)}.") from None
    return checks.number(name, number, 0)
