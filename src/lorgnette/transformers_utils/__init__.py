"""vLLM's import path for its helpers around checkpoints."""
