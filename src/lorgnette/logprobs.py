"""vLLM's import path for this name."""

from lorgnette.core.outputs import Logprob

__all__ = ["Logprob"]
