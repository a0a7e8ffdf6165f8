"""How a checkpoint says that it is quantized."""

from typing import Protocol

from lorgnette.checkpoints.checkpoint import Checkpoint
from lorgnette.core.errors import CheckpointError


class Scheme(Protocol):
    @property
    def method(self) -> str:
        """vLLM's word for it: awq, gptq, compressed-tensors, fp8 or bitsandbytes."""

    @property
    def description(self) -> str:
        """A phrase for the log, such as "AWQ, 4 bits in groups of 128"."""


def read_scheme(checkpoint: Checkpoint) -> Scheme | None:
    """Returns None for a checkpoint of floats, and refuses a scheme that cannot be read."""
    config = checkpoint.config
    sections = [value for value in config.values() if isinstance(value, dict)]
    if any(section.get("quantization_config") for section in [config, *sections]):
        raise CheckpointError(
            f"{checkpoint.name} is already quantized. "
            "Load the original; lorgnette quantizes it itself."
        )
    return None
