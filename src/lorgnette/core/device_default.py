"""Defaults that are higher on a GPU. Which device runs is known only once the model has loaded."""

from typing import Self


class DeviceDefault(int):
    """Is the CPU's default, and remembers the GPU's.

    A value that the user gave is a plain `int`, even if it equals the default. So the difference
    survives copying and pickling the options, and passing their fields on as keywords.
    """

    on_gpu: int

    def __new__(cls, on_cpu: int, on_gpu: int) -> Self:
        default = super().__new__(cls, on_cpu)
        default.on_gpu = on_gpu
        return default

    def __reduce__(self) -> tuple[type[Self], tuple[int, int]]:
        return type(self), (int(self), self.on_gpu)


def for_device(value: int, *, gpu: bool) -> int:
    """Returns the device's default in place of a `DeviceDefault`, and any other value as it is."""
    if gpu and isinstance(value, DeviceDefault):
        return value.on_gpu
    return int(value)
