"""vLLM's name for the error that a caller's mistake raises. It is a `ValueError`."""

from lorgnette.core.errors import InputError as VLLMValidationError

__all__ = ["VLLMValidationError"]
