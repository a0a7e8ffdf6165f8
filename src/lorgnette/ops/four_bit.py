"""How the kernels of CPU and GPU arrange the inputs of a 4-bit matrix.

They work on chunks of inputs, and all inputs of a chunk must share their scale. A checkpoint's
groups need not be like that: GPTQ's act-order scatters them, and a shard may cut through them. So
the inputs are sorted by group, and each group is padded to whole chunks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lorgnette.core.arithmetic import ceil_div
from lorgnette.core.four_bit import FourBitWeight, Weight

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


def arrange_in_chunks(parts: Sequence[Weight]) -> ChunkedWeights | None:
    """Returns None unless the parts can be one 4-bit matrix."""
    four_bit = [part for part in parts if isinstance(part, FourBitWeight)]
    if len(four_bit) < len(parts):
        return None
    first = four_bit[0]
    for part in four_bit[1:]:
        if part.table != first.table or not part.group_of_input.equal(first.group_of_input):
            return None

    groups, group_sizes = first.group_of_input.unique(return_counts=True)
    chunk_counts = [ceil_div(size, CHUNK_SIZE) for size in group_sizes.tolist()]
    if sum(chunk_counts) > _MAX_GROWTH * ceil_div(first.shape[1], CHUNK_SIZE):
        return None
    # The last group may end anywhere, but a scale must not reach across the end of any other.
    chunks_per_scale = math.gcd(*chunk_counts[:-1]) or chunk_counts[-1]
    group_chunks = torch.tensor(chunk_counts)
    group_of_chunk = groups.repeat_interleave(group_chunks)
    order = _order(first.group_of_input, group_sizes, group_chunks * CHUNK_SIZE)
    return ChunkedWeights(four_bit, order, chunks_per_scale, group_of_chunk[::chunks_per_scale])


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
