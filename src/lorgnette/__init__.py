"""A small, fast inference engine for vision-language and OCR models, with vLLM's Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.options import EngineArgs
from lorgnette.core.outputs import CompletionOutput, RequestOutput
from lorgnette.core.sampling import SamplingParams
from lorgnette.inputs import TextPrompt, TokensPrompt

if TYPE_CHECKING:
    from lorgnette.async_llm import AsyncLLMEngine
    from lorgnette.conversion import convert
    from lorgnette.llm import LLM

AsyncEngineArgs = EngineArgs

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EngineArgs",
    "LoRARequest",
    "RequestOutput",
    "SamplingParams",
    "TextPrompt",
    "TokensPrompt",
    "convert",
]


def __getattr__(name: str) -> Any:
    """These bring torch, which takes seconds to import, so they wait until they are asked for."""
    if module := {"LLM": "llm", "AsyncLLMEngine": "async_llm", "convert": "conversion"}.get(name):
        return getattr(import_module(f"lorgnette.{module}"), name)
    raise AttributeError(f"module 'lorgnette' has no attribute {name!r}")
