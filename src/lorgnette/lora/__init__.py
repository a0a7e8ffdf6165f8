"""LoRA adapters: reading PEFT's files, fitting them to a model, and keeping them."""
