"""The values of a `quantization_config`, each checked as it is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from lorgnette.checkpoints.checkpoint import Json
from lorgnette.core.errors import CheckpointError

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Settings:
    """A value of null counts as absent, because the tools write it for what was not set."""

    model: str  # the checkpoint's name
    values: Json

    def get(self, *spellings: str, default: Any = None) -> Any:
        """Returns the value of the first spelling that has one."""
        present = (self.values[key] for key in spellings if self.values.get(key) is not None)
        return next(present, default)

    def choice(self, *spellings: str, among: Sequence[_Value], default: _Value) -> _Value:
        """Refuses a value that names a layout we cannot read. The case of letters is free."""
        value = self.get(*spellings, default=default)
        if isinstance(value, str):
            value = value.lower()
        if value not in among:
            key = next(key for key in spellings if self.get(key) is not None)
            listing = ", ".join(str(choice) for choice in among)
            raise self.unsupported(f"{key} {value!r} (supported: {listing})")
        return among[among.index(value)]

    def group_size(self, *spellings: str, default: int) -> int:
        """Returns a number of inputs, or -1 for all of them."""
        size = self.get(*spellings, default=default)
        if size != -1 and not _is_positive_integer(size):
            raise self.invalid(spellings[0], size, "a positive integer or -1")
        return int(size)

    def block_size(self, key: str) -> tuple[int, int] | None:
        """Returns a number of outputs and a number of inputs."""
        size = self.get(key)
        if size is None:
            return None
        # Early releases of compressed-tensors wrote "128x128".
        if isinstance(size, str):
            size = [int(side) if side.isdecimal() else side for side in size.split("x")]
        is_pair = isinstance(size, list | tuple) and len(size) == 2
        if not is_pair or not all(_is_positive_integer(side) for side in size):
            raise self.invalid(key, self.get(key), "two positive integers")
        return size[0], size[1]

    def section(self, key: str) -> "Settings":
        """Returns a nested object, which is empty if it is absent."""
        values = self.get(key, default={})
        if not isinstance(values, dict):
            raise self.invalid(key, values, "a JSON object")
        return Settings(self.model, values)

    def unsupported(self, feature: str) -> CheckpointError:
        return CheckpointError(
            f"{self.model} is quantized with {feature}, which lorgnette cannot read. Load the "
            "unquantized model, or a copy in AWQ, GPTQ, FP8, bitsandbytes or the integer and FP8 "
            "formats of compressed-tensors."
        )

    def invalid(self, key: str, value: object, expected: str) -> CheckpointError:
        return CheckpointError(
            f"The quantization config of {self.model} has {key} {value!r}, but that must be "
            f"{expected}. Correct it, or fetch the checkpoint again."
        )


def _is_positive_integer(value: object) -> bool:
    return type(value) is int and value > 0
