"""Random tensors in place of a checkpoint's, for sizing and benchmarks."""

import math
import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

# Drawing billions of random numbers would take minutes, so the rows of every tensor are overlapping
# windows on one pool. The pool has this much room for the rows' starts, and as much for a row.
_SPAN = 1 << 20
_ROW_STRIDE = 3  # from the start of one window to the next, unless there are too many rows for that
_FIRST_ROW_STARTS = 4096  # a tensor's name chooses among this many starts, so that tensors differ


class DummyTensors:
    """Stands in for `Tensors`. It stores no names, and has a tensor for any name and shape."""

    names: Iterable[str] = ()
    scheme = None

    def __init__(self) -> None:
        generator = torch.Generator().manual_seed(0)
        self._pool = torch.randn(2 * _SPAN, generator=generator).bfloat16()

    def stored_name(self, name: str) -> str:
        return name

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Accepts any name and shape."""

    def read_four_bit(self, name: str, shape: tuple[int, ...]) -> None:
        """Has no weight in 4 bits."""

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Returns values that depend only on the name and shape, and keep activations near 1."""
        is_vector = len(shape) == 1
        rows = 1 if is_vector else shape[0]
        width = math.prod(shape) // rows
        row_stride = min(_ROW_STRIDE, _SPAN // rows)
        start = zlib.crc32(name.encode()) % _FIRST_ROW_STARTS
        noise: Tensor = self._pool.as_strided((rows, width), (row_stride, 1), start)
        if not is_vector:
            return (noise / math.sqrt(width)).contiguous().view(shape)
        # A vector is a bias, which lies near 0, or a norm's weight or a scale, which lie near 1.
        mean = 0 if name.endswith("bias") else 1
        return (noise / 10 + mean).view(shape)
