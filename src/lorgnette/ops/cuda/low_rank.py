"""Each row's own low-rank term, scale and bias, in two launches however many adapters share the batch.

The weights stay where their adapters hold them. A table has a line for each slot: the rank, then the addresses of
`down` (rank, inputs), `up` (rank, outputs), the scale and the bias, or 0 for one that is absent.
"""

import triton
import triton.language as tl
from torch import Tensor

from lorgnette.ops.cuda.dot import dot

_ROWS, _RANKS, _COLUMNS = tl.constexpr(32), tl.constexpr(16), tl.constexpr(128)
_SIZES = ["count", "inner_stride"]


@triton.jit
def _rows_of_slot(slots, count):
    rows = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    return rows.to(tl.int64)[:, None], (
        tl.load(slots + rows, rows < count, -1) == tl.program_id(1)
    )[:, None]


@triton.jit
def _pointer(address, like):
    return tl.multiple_of(address.to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit(do_not_specialize=_SIZES)
def shrink(x, inner, inner_stride, slots, count, table, INPUTS: tl.constexpr):
    rows, mine = _rows_of_slot(slots, count)
    line, first_rank = table + tl.program_id(1) * 5, tl.program_id(2) * _RANKS
    rank = tl.load(line)
    if (first_rank < rank) & (tl.max(mine.to(tl.int32)) > 0):
        down, ranks = _pointer(tl.load(line + 1), x), (first_rank + tl.arange(0, _RANKS))[None, :]
        total = tl.zeros([_ROWS, _RANKS], tl.float32)
        for first in range(0, INPUTS, _COLUMNS):
            inputs = first + tl.arange(0, _COLUMNS)
            left = tl.load(
                x + rows * INPUTS + inputs[None, :], mine & (inputs < INPUTS)[None, :], 0.0
            )
            right = tl.load(
                down + ranks * INPUTS + inputs[:, None],
                (ranks < rank) & (inputs < INPUTS)[:, None],
                0.0,
            )
            total = dot(left, right, total)
        tl.store(
            inner + rows * inner_stride + ranks,
            total.to(inner.dtype.element_ty),
            mine & (ranks < rank),
        )


@triton.jit(do_not_specialize=_SIZES)
def expand(y, inner, inner_stride, slots, count, table, OUTPUTS: tl.constexpr):
    rows, mine = _rows_of_slot(slots, count)
    if tl.max(mine.to(tl.int32)) > 0:
        line, outputs = (
            table + tl.program_id(1) * 5,
            (tl.program_id(2) * _COLUMNS + tl.arange(0, _COLUMNS))[None, :],
        )
        rank, up, exist = (
            tl.load(line).to(tl.int32),
            _pointer(tl.load(line + 2), inner),
            outputs < OUTPUTS,
        )
        total = tl.load(y + rows * OUTPUTS + outputs, mine & exist, 0.0)
        for first in range(0, rank, _RANKS):
            ranks = first + tl.arange(0, _RANKS)
            left = tl.load(
                inner + rows * inner_stride + ranks[None, :], mine & (ranks < rank)[None, :], 0.0
            )
            right = tl.load(
                up + ranks[:, None] * OUTPUTS + outputs, (ranks < rank)[:, None] & exist, 0.0
            )
            total = dot(left, right, total)
        scale, bias = tl.load(line + 3), tl.load(line + 4)
        total *= tl.load(_pointer(scale, y) + outputs, exist & (scale != 0), 1.0)
        total += tl.load(_pointer(bias, y) + outputs, exist & (bias != 0), 0.0)
        tl.store(y + rows * OUTPUTS + outputs, total, mine & exist)


def finish_rows(x: Tensor, y: Tensor, slots: Tensor, table: Tensor, rank: int) -> None:
    """In place: `y = scale * (y + up @ down @ x) + bias`. Both are contiguous, and `rank` is the table's highest."""
    (rows, inputs), outputs = x.shape, y.shape[1]
    inner = x.new_empty(rows, max(1, rank))
    grid, shared = (
        (triton.cdiv(rows, _ROWS.value), len(table)),
        (inner, inner.stride(0), slots, rows, table),
    )
    if rank:
        shrink[*grid, triton.cdiv(rank, _RANKS.value)](x, *shared, inputs)
    expand[*grid, triton.cdiv(outputs, _COLUMNS.value)](y, *shared, outputs)
