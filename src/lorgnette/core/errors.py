"""The errors that callers meet. Each message names the cause and the remedy."""


class InputError(ValueError):
    """A prompt, image, document or option that cannot be honoured."""


class CheckpointError(ValueError):
    """A model that cannot be found or loaded whole."""


class EngineError(RuntimeError):
    """The engine's process is dead, stuck or shut down."""
