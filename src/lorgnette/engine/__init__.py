"""Continuous batching: from prompts to tokens."""
