"""LayerNorm and RMSNorm in one launch, with the residual and the cast to a matrix's type."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorgnette.ops.cuda.tiles import NUM_WARPS, tile_for


class SlotNorms(NamedTuple):
    """The norms of a batch's rows, as a kernel reads them.

    Without `slots`, all rows share `weight` and `bias`. With them, each of the two is a table that
    holds the address of a vector for each slot.
    """

    weight: Tensor
    bias: Tensor | None
    slots: Tensor | None
    eps: float
    centred: bool


@triton.jit
def load_vectors(vectors, slots, rows, row_mask, columns, column_mask):
    """Loads some columns of each row's weight or bias, from what a `SlotNorms` holds."""
    if slots is None:
        pointers = vectors + columns
    else:
        addresses = tl.load(vectors + tl.load(slots + rows, mask=row_mask, other=0))
        pointers = tl.multiple_of(addresses.to(tl.pointer_type(tl.float32)), [16, 16]) + columns
    return tl.load(pointers, mask=column_mask, other=0.0)


@triton.jit(do_not_specialize=["num_rows"])
def normalize(
    x,
    x_stride,
    residual,
    out,
    num_rows,
    weight,
    bias,
    slots,
    eps,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """Computes `out = residual + norm(x)` for a block of rows.

    A row is read in blocks, because the widest, over Ovis's visual vocabulary, would not fit in a
    program's registers. Most rows are one block.
    """
    rows = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
    row_mask = rows < num_rows
    x_rows = x + rows * x_stride
    block = tl.arange(0, BLOCK_COLUMNS)[None, :]

    mean = tl.full([BLOCK_ROWS, 1], 0.0, tl.float32)
    if CENTRED:
        for first_column in range(0, WIDTH, BLOCK_COLUMNS):
            columns = first_column + block
            mask = row_mask & (columns < WIDTH)
            values = tl.load(x_rows + columns, mask=mask, other=0.0).to(tl.float32)
            mean += tl.sum(values, 1, keep_dims=True) / WIDTH

    variance = tl.full([BLOCK_ROWS, 1], 0.0, tl.float32)
    for first_column in range(0, WIDTH, BLOCK_COLUMNS):
        columns = first_column + block
        mask = row_mask & (columns < WIDTH)
        values = tl.load(x_rows + columns, mask=mask, other=0.0).to(tl.float32)
        deviations = tl.where(mask, values - mean, 0.0)
        variance += tl.sum(deviations * deviations, 1, keep_dims=True) / WIDTH
    factor = tl.rsqrt(variance + eps)

    for first_column in range(0, WIDTH, BLOCK_COLUMNS):
        columns = first_column + block
        column_mask = columns < WIDTH
        mask = row_mask & column_mask
        values = tl.load(x_rows + columns, mask=mask, other=0.0).to(tl.float32)
        y = (values - mean) * factor
        y *= load_vectors(weight, slots, rows, row_mask, columns, column_mask)
        if bias is not None:
            y += load_vectors(bias, slots, rows, row_mask, columns, column_mask)
        if residual is not None:
            y += tl.load(residual + rows * WIDTH + columns, mask=mask, other=0.0)
        tl.store(out + rows * WIDTH + columns, y.to(out.dtype.element_ty), mask=mask)


def apply_norms(x: Tensor, norms: SlotNorms, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Returns `residual + norm(x)` in `dtype`. It computes in float32."""
    if x.stride(1) != 1:
        x = x.contiguous()
    if residual is not None:
        residual = residual.contiguous()
    num_rows, width = x.shape
    out = x.new_empty(num_rows, width, dtype=dtype)
    tile = tile_for(width)
    normalize[(triton.cdiv(num_rows, tile.rows),)](
        x=x,
        x_stride=x.stride(0),
        residual=residual,
        out=out,
        num_rows=num_rows,
        weight=norms.weight,
        bias=norms.bias,
        slots=norms.slots,
        eps=float(norms.eps),
        CENTRED=norms.centred,
        WIDTH=width,
        BLOCK_ROWS=tile.rows,
        BLOCK_COLUMNS=tile.columns,
        num_warps=NUM_WARPS,
    )
    return out
