"""The errors that callers meet. Each message names the cause and the remedy."""


class InputError(ValueError):
    """A prompt, image, document or option that cannot be honoured."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param  # the option or request field at fault, where that is known


class OptionError(InputError):
    """An InputError that names an option to change.

    Its message names the flag and the keyword. The server has `worded` name a form's field instead.
    """

    def __init__(self, template: str, param: str) -> None:
        """`template` has "{option}" where the option is named."""
        self.template = template
        super().__init__(self.worded(f"--{param} ({param}= in Python)"), param)

    def worded(self, option: str) -> str:
        return self.template.replace("{option}", option)


class UnusableGpuError(InputError):
    """A GPU that cannot run this model. With device="auto", the CPU may take its place."""


class CheckpointError(ValueError):
    """A model that cannot be found or loaded whole."""


class EngineError(RuntimeError):
    """The engine's process is dead, stuck or shut down, or its GPU has a lasting fault."""


def first_line(error: BaseException) -> str:
    """Returns the cause that a library's error names. CUDA's add lines of advice on debugging."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0].rstrip(".")
