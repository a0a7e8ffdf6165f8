"""vLLM's import path for its image helpers."""
