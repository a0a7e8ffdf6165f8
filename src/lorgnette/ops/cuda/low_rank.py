"""Applies each row's own low-rank term (LoRA), scale and bias.

It takes two launches, `shrink` and `expand`, however many adapters share the batch. The weights are
not stacked: they stay where their adapters hold them, and the kernels find them through a table of
addresses that has a `SlotEntry` for each slot.

In both kernels, the first axis of the grid is a block of rows and the second is a slot. A program
works only on those rows of its block that have its slot.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lorgnette.ops.cuda.dot import dot


class SlotEntry(NamedTuple):
    """A row of the table: the rank, and the addresses of four tensors or 0 for an absent one."""

    rank: int
    down: int  # laid out as (rank, inputs)
    up: int  # laid out as (rank, outputs)
    scale: int
    bias: int


_ENTRY_SIZE = tl.constexpr(len(SlotEntry._fields))
_RANK_FIELD = tl.constexpr(SlotEntry._fields.index("rank"))
_DOWN_FIELD = tl.constexpr(SlotEntry._fields.index("down"))
_UP_FIELD = tl.constexpr(SlotEntry._fields.index("up"))
_SCALE_FIELD = tl.constexpr(SlotEntry._fields.index("scale"))
_BIAS_FIELD = tl.constexpr(SlotEntry._fields.index("bias"))

_BLOCK_ROWS = tl.constexpr(32)
_BLOCK_RANKS = tl.constexpr(16)
_BLOCK_COLUMNS = tl.constexpr(128)

# Triton would otherwise compile a kernel again when one of these is 1 or a multiple of 16.
_VARYING_SIZES = ["num_rows", "shrunk_stride"]


@triton.jit
def _program_rows(slots, num_rows):
    """Returns, as columns, this program's block of rows and a mask of those that have its slot."""
    rows = tl.program_id(0) * _BLOCK_ROWS + tl.arange(0, _BLOCK_ROWS)
    row_mask = rows < num_rows
    if slots is not None:
        row_mask = tl.load(slots + rows, mask=row_mask, other=-1) == tl.program_id(1)
    return rows.to(tl.int64)[:, None], row_mask[:, None]


@triton.jit
def _as_pointer(address, like):
    """Returns the address as a pointer of the same type as `like`, aligned to 16 bytes."""
    return tl.multiple_of(address.to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit(do_not_specialize=_VARYING_SIZES)
def shrink(x, shrunk, shrunk_stride, slots, num_rows, table, INPUTS: tl.constexpr):
    """Computes `shrunk = down @ x`. The third axis of the grid is a block of ranks."""
    rows, row_mask = _program_rows(slots, num_rows)
    entry = table + tl.program_id(1) * _ENTRY_SIZE
    first_rank = tl.program_id(2) * _BLOCK_RANKS
    rank = tl.load(entry + _RANK_FIELD)
    has_rows = tl.max(row_mask.to(tl.int32)) > 0
    if (first_rank < rank) & has_rows:
        down = _as_pointer(tl.load(entry + _DOWN_FIELD), x)
        ranks = (first_rank + tl.arange(0, _BLOCK_RANKS))[None, :]
        rank_mask = ranks < rank
        acc = tl.zeros([_BLOCK_ROWS, _BLOCK_RANKS], tl.float32)
        for first_input in range(0, INPUTS, _BLOCK_COLUMNS):
            inputs = first_input + tl.arange(0, _BLOCK_COLUMNS)
            input_mask = inputs < INPUTS
            x_pointers = x + rows * INPUTS + inputs[None, :]
            x_tile = tl.load(x_pointers, mask=row_mask & input_mask[None, :], other=0.0)
            down_pointers = down + ranks * INPUTS + inputs[:, None]
            down_tile = tl.load(down_pointers, mask=rank_mask & input_mask[:, None], other=0.0)
            acc = dot(x_tile, down_tile, acc)
        shrunk_pointers = shrunk + rows * shrunk_stride + ranks
        tl.store(shrunk_pointers, acc.to(shrunk.dtype.element_ty), mask=row_mask & rank_mask)


@triton.jit(do_not_specialize=_VARYING_SIZES)
def expand(y, shrunk, shrunk_stride, slots, num_rows, table, OUTPUTS: tl.constexpr):
    """Computes `y = scale * (y + up @ shrunk) + bias`. The third axis is a block of outputs."""
    rows, row_mask = _program_rows(slots, num_rows)
    has_rows = tl.max(row_mask.to(tl.int32)) > 0
    if has_rows:
        entry = table + tl.program_id(1) * _ENTRY_SIZE
        outputs = (tl.program_id(2) * _BLOCK_COLUMNS + tl.arange(0, _BLOCK_COLUMNS))[None, :]
        rank = tl.load(entry + _RANK_FIELD).to(tl.int32)
        up = _as_pointer(tl.load(entry + _UP_FIELD), shrunk)
        output_mask = outputs < OUTPUTS
        y_pointers = y + rows * OUTPUTS + outputs
        acc = tl.load(y_pointers, mask=row_mask & output_mask, other=0.0)
        for first_rank in range(0, rank, _BLOCK_RANKS):
            ranks = first_rank + tl.arange(0, _BLOCK_RANKS)
            rank_mask = ranks < rank
            shrunk_pointers = shrunk + rows * shrunk_stride + ranks[None, :]
            shrunk_tile = tl.load(shrunk_pointers, mask=row_mask & rank_mask[None, :], other=0.0)
            up_pointers = up + ranks[:, None] * OUTPUTS + outputs
            up_tile = tl.load(up_pointers, mask=rank_mask[:, None] & output_mask, other=0.0)
            acc = dot(shrunk_tile, up_tile, acc)

        # An absent scale or bias is masked out, and so reads as 1 or 0.
        scale_address = tl.load(entry + _SCALE_FIELD)
        bias_address = tl.load(entry + _BIAS_FIELD)
        scale = _as_pointer(scale_address, y)
        acc *= tl.load(scale + outputs, mask=output_mask & (scale_address != 0), other=1.0)
        bias = _as_pointer(bias_address, y)
        acc += tl.load(bias + outputs, mask=output_mask & (bias_address != 0), other=0.0)
        tl.store(y_pointers, acc, mask=row_mask & output_mask)


def apply_slot_weights(
    x: Tensor, y: Tensor, slots: Tensor | None, table: Tensor, max_rank: int
) -> None:
    """Computes `y = scale * (y + up @ down @ x) + bias` in place, with the weights of each slot.

    `x` and `y` must be contiguous. `max_rank` is the highest rank in the table. A table of one
    entry needs no `slots`.
    """
    num_rows, inputs = x.shape
    outputs = y.shape[1]
    shrunk = x.new_empty(num_rows, max(1, max_rank))
    row_blocks = triton.cdiv(num_rows, _BLOCK_ROWS.value)
    num_slots = len(table)
    if max_rank:
        grid = (row_blocks, num_slots, triton.cdiv(max_rank, _BLOCK_RANKS.value))
        shrink[grid](x, shrunk, shrunk.stride(0), slots, num_rows, table, INPUTS=inputs)
    grid = (row_blocks, num_slots, triton.cdiv(outputs, _BLOCK_COLUMNS.value))
    expand[grid](y, shrunk, shrunk.stride(0), slots, num_rows, table, OUTPUTS=outputs)
