"""The path by which vLLM's scripts import `AsyncLLMEngine`. No module of ours imports this."""

from lorgnette.async_llm import AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]
