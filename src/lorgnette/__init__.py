"""A small, fast inference engine for vision-language and OCR models, with vLLM's Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.outputs import CompletionOutput, RequestOutput
from lorgnette.core.sampling import SamplingParams
from lorgnette.documents.elements import Cell
from lorgnette.documents.extraction import Extraction
from lorgnette.documents.page import Block, Chunk, Page
from lorgnette.inputs import PromptType, TextPrompt, TokensPrompt

if TYPE_CHECKING:
    from lorgnette.async_llm import AsyncLLMEngine
    from lorgnette.conversion import convert, convert_documents
    from lorgnette.documents.document import Document
    from lorgnette.extraction.api import extract
    from lorgnette.llm import LLM
    from lorgnette.llm_engine import LLMEngine

AsyncEngineArgs = EngineArgs

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "Block",
    "Cell",
    "Chunk",
    "CompletionOutput",
    "Document",
    "EngineArgs",
    "Extraction",
    "LLMEngine",
    "LoRARequest",
    "Page",
    "PromptType",
    "RequestOutput",
    "SamplingParams",
    "TextPrompt",
    "TokensPrompt",
    "convert",
    "convert_documents",
    "extract",
]


# Most of these import torch, which takes seconds, so each is imported only when it is asked for.
_LAZY_MODULES = {
    "LLM": "lorgnette.llm",
    "LLMEngine": "lorgnette.llm_engine",
    "AsyncLLMEngine": "lorgnette.async_llm",
    "convert": "lorgnette.conversion",
    "convert_documents": "lorgnette.conversion",
    "extract": "lorgnette.extraction.api",
    "Document": "lorgnette.documents.document",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'lorgnette' has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)
