"""A small, fast inference engine for vision-language and OCR models, with vLLM's Python API."""

from typing import TYPE_CHECKING, Any

from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.options import EngineArgs
from lorgnette.core.outputs import CompletionOutput, RequestOutput
from lorgnette.core.sampling import SamplingParams
from lorgnette.inputs import TextPrompt, TokensPrompt

if TYPE_CHECKING:
    from lorgnette.llm import LLM

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineArgs",
    "LoRARequest",
    "RequestOutput",
    "SamplingParams",
    "TextPrompt",
    "TokensPrompt",
]


def __getattr__(name: str) -> Any:
    """`LLM` brings torch, which takes seconds to import, so it waits until it is asked for."""
    if name == "LLM":
        from lorgnette.llm import LLM

        return LLM
    raise AttributeError(f"module 'lorgnette' has no attribute {name!r}")
