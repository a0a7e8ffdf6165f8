"""The errors that callers meet. Each message names the cause and the remedy."""


class InputError(ValueError):
    """A prompt, image, document or option that cannot be honoured."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param  # the option or request field at fault, where that is known


class CheckpointError(ValueError):
    """A model that cannot be found or loaded whole."""


class EngineError(RuntimeError):
    """The engine's process is dead, stuck or shut down."""
