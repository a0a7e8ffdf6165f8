"""Random tensors in place of a checkpoint's, for sizing and benchmarks."""

import math
import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

_POOL = 1 << 20
_ROW_STEP = (
    3  # rows are overlapping windows on one pool: drawing billions of numbers would take minutes
)


class DummyTensors:
    names: Iterable[str] = ()

    def __init__(self) -> None:
        self._pool = torch.randn(2 * _POOL, generator=torch.Generator().manual_seed(0)).bfloat16()

    def stored_name(self, name: str) -> str:
        return name

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The same for the same name, and of a size that keeps activations near 1."""
        rows, width = (
            (shape[0], math.prod(shape[1:])) if shape[0] > 1 < len(shape) else (1, math.prod(shape))
        )
        noise: Tensor = self._pool.as_strided(
            (rows, width), (min(_ROW_STEP, _POOL // rows), 1), zlib.crc32(name.encode()) % 4096
        )
        if len(shape) > 1:
            return (noise / math.sqrt(width)).contiguous().view(shape)
        return (noise / 10 + (0 if name.endswith("bias") else 1)).view(shape)
