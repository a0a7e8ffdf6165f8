"""vLLM's import path for `LoRARequest`."""

from lorgnette.core.lora_request import LoRARequest

__all__ = ["LoRARequest"]
