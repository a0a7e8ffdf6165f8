"""The path by which vLLM's scripts import `LLMEngine`. No module of ours imports this."""

from lorgnette.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
