"""vLLM's import path for the sample media of its examples."""
