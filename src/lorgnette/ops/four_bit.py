"""How the kernels of CPU and GPU arrange the inputs of a 4-bit matrix.

They work on chunks of inputs, and all inputs of a chunk must share their scale. A checkpoint's
groups need not be like that: GPTQ's act-order scatters them, and a shard may cut through them. So
the inputs are sorted by group, and each group is padded to whole chunks.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lorgnette.core.arithmetic import ceil_div
from lorgnette.core.four_bit import FourBitWeight, Weight

log = logging.getLogger(__name__)

CHUNK_SIZE = 32  # kChunkSize in csrc/kernels.h
PADDING = -1
# If padding lengthens the rows more than this, 4 bits and their scales are hardly smaller than 8.
_MAX_GROWTH = 1.5


@dataclass(frozen=True, eq=False)
class ChunkedWeights:
    """The parts of one matrix, which have the same groups and the same table."""

    parts: Sequence[FourBitWeight]
    # The input at each place in a row, or PADDING. It is None if the inputs keep their own order.
    order: Tensor | None
    chunks_per_scale: int
    group_of_scale: Tensor  # which of a part's columns of scales and zeros each scale takes

    @property
    def table(self) -> tuple[float, ...] | None:
        return self.parts[0].table


class ChunkArranger:
    """Serves one model, and says once for each cause that 4-bit weights must be widened."""

    def __init__(self) -> None:
        self._logged_causes: set[str] = set()

    def arrange(self, parts: Sequence[Weight]) -> ChunkedWeights | None:
        """Returns None unless the parts can be one 4-bit matrix."""
        four_bit = [part for part in parts if isinstance(part, FourBitWeight)]
        if not four_bit:
            return None
        if len(four_bit) < len(parts) or not _are_alike(four_bit):
            self._log("modules that share an input, such as q, k and v, are not quantized alike")
            return None
        chunked = _arrange(four_bit)
        if chunked is None:
            self._log("their groups, or a shard's pieces of them, are too small")
        return chunked

    def _log(self, cause: str) -> None:
        if cause not in self._logged_causes:
            self._logged_causes.add(cause)
            log.warning("Some 4-bit weights are widened and take more memory, because %s.", cause)


def _are_alike(parts: Sequence[FourBitWeight]) -> bool:
    first = parts[0]
    return all(
        part.table == first.table and part.group_of_input.equal(first.group_of_input)
        for part in parts[1:]
    )


def _arrange(parts: Sequence[FourBitWeight]) -> ChunkedWeights | None:
    """Returns None if the rows would need too much padding."""
    first = parts[0]
    groups, group_sizes = first.group_of_input.unique(return_counts=True)
    chunk_counts = [ceil_div(size, CHUNK_SIZE) for size in group_sizes.tolist()]
    if sum(chunk_counts) > _MAX_GROWTH * ceil_div(first.shape[1], CHUNK_SIZE):
        return None
    # The last group may end anywhere, but a scale must not reach across the end of any other.
    chunks_per_scale = math.gcd(*chunk_counts[:-1]) or chunk_counts[-1]
    group_chunks = torch.tensor(chunk_counts)
    group_of_chunk = groups.repeat_interleave(group_chunks)
    order = _order(first.group_of_input, group_sizes, group_chunks * CHUNK_SIZE)
    return ChunkedWeights(parts, order, chunks_per_scale, group_of_chunk[::chunks_per_scale])


def _order(group_of_input: Tensor, group_sizes: Tensor, padded_sizes: Tensor) -> Tensor | None:
    inputs = torch.arange(len(group_of_input))
    paddings = padded_sizes - group_sizes
    padding_before = paddings.cumsum(0) - paddings
    places = inputs + padding_before.repeat_interleave(group_sizes)
    order = torch.full((int(padded_sizes.sum()),), PADDING)
    order[places] = group_of_input.argsort(stable=True)
    if order[: len(inputs)].equal(inputs):
        return None
    return order.int()
