"""vLLM's look-up of the template files that it ships for some model types."""

from pathlib import Path

__all__ = ["get_chat_template_fallback_path"]


def get_chat_template_fallback_path(model_type: str, tokenizer_name_or_path: str) -> Path | None:
    """Returns None, as vLLM does for a type without a file, because lorgnette ships no such files.

    A family whose checkpoints lack a template has its own, which `get_tokenizer()` gives.
    """
    return None
