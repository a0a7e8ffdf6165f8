"""Errors that are the caller's to fix. Each message names the cause and the remedy."""


class InputError(ValueError):
    """A prompt, image, document or option that cannot be honoured."""


class CheckpointError(ValueError):
    """A model that cannot be found or loaded whole."""
