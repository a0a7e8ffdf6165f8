"""Hub and folder access: configs, tokenizers and tensors."""
