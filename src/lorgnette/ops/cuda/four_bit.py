"""Multiplies by a matrix that stays in 4 bits on the GPU.

A code less its zero point is a small integer, which any float type holds exactly. The scale is
applied to each chunk's sum in float32. So the weights are not rounded again, except for the levels
of a table. The tiles have one size and no sum is split, so a row's result does not depend on its
batch.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from lorgnette.ops.cuda.dot import dot
from lorgnette.ops.four_bit import CHUNK_SIZE, PADDING, ChunkedWeights
from lorgnette.ops.reference import TorchMatrix

_BLOCK_ROWS = tl.constexpr(32)
_BLOCK_OUTPUTS = tl.constexpr(64)
_CHUNK_SIZE = tl.constexpr(CHUNK_SIZE)
_HALF_CHUNK = tl.constexpr(CHUNK_SIZE // 2)


@dataclass(frozen=True, eq=False)
class FourBitMatrix(TorchMatrix):
    """Its `weight` holds the codes, as uint8 of the shape (chunk, half a chunk, output).

    The low halves of the bytes have the first half of a chunk's inputs. The outputs come last in
    every tensor, so that the threads of a warp read neighbouring bytes.
    """

    scales: Tensor  # float32 (scale of the row, output)
    zeros: Tensor  # uint8, of the same shape
    table: Tensor | None  # float32
    # The input at each place. Padding names the input after the last, which is given the value 0.
    order: Tensor | None
    chunks_per_scale: int


def upload_four_bits(
    weights: ChunkedWeights, device: torch.device, *, gated: bool
) -> FourBitMatrix:
    codes = torch.cat([part.codes for part in weights.parts]).to(device)
    inputs = codes.shape[1]
    order = None
    if weights.order is None:
        codes = functional.pad(codes, (0, -inputs % CHUNK_SIZE))
    else:
        order = weights.order.masked_fill(weights.order == PADDING, inputs).to(device)
        codes = _put_in_order(codes, order)
    low, high = codes.T.unflatten(0, (-1, CHUNK_SIZE)).chunk(2, dim=1)
    scales = torch.cat([part.scales[:, weights.group_of_scale] for part in weights.parts])
    zeros = torch.cat([part.zeros[:, weights.group_of_scale] for part in weights.parts])
    table = None
    if weights.table is not None:
        table = torch.tensor(weights.table, dtype=torch.float32).to(device)
    return FourBitMatrix(
        weight=(low | (high << 4)).contiguous(),
        gated=gated,
        scales=scales.T.contiguous().to(device),
        zeros=zeros.T.contiguous().to(device),
        table=table,
        order=order,
        chunks_per_scale=weights.chunks_per_scale,
    )


def _put_in_order(rows: Tensor, order: Tensor) -> Tensor:
    return functional.pad(rows, (0, 1)).index_select(1, order)


@triton.jit
def _levels(codes, zeros, table):
    if table is not None:
        return tl.load(table + codes)
    return (codes - zeros).to(tl.float32)


@triton.jit(do_not_specialize=["num_rows"])
def four_bit_matmul(
    x,
    y,
    packed,
    scales,
    zeros,
    table,
    num_rows,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    CHUNKS_PER_SCALE: tl.constexpr,
):
    """Computes one tile of `y`. The axes of the grid are a block of rows and one of outputs."""
    rows = (tl.program_id(0) * _BLOCK_ROWS + tl.arange(0, _BLOCK_ROWS)).to(tl.int64)[:, None]
    outputs = (tl.program_id(1) * _BLOCK_OUTPUTS + tl.arange(0, _BLOCK_OUTPUTS))[None, :]
    row_mask = rows < num_rows
    output_mask = outputs < OUTPUTS
    places = tl.arange(0, _HALF_CHUNK)
    acc = tl.zeros([_BLOCK_ROWS, _BLOCK_OUTPUTS], tl.float32)
    for chunk in range((INPUTS + _CHUNK_SIZE - 1) // _CHUNK_SIZE):
        byte_offsets = (places.to(tl.int64) + chunk * _HALF_CHUNK)[:, None] * OUTPUTS + outputs
        both_codes = tl.load(packed + byte_offsets, mask=output_mask, other=0).to(tl.int32)
        scale_offsets = chunk // CHUNKS_PER_SCALE * OUTPUTS + outputs
        zero = tl.load(zeros + scale_offsets, mask=output_mask, other=0).to(tl.int32)
        sums = tl.zeros([_BLOCK_ROWS, _BLOCK_OUTPUTS], tl.float32)
        for half in tl.static_range(2):
            inputs = (places + chunk * _CHUNK_SIZE + half * _HALF_CHUNK)[None, :]
            x_mask = row_mask & (inputs < INPUTS)
            x_tile = tl.load(x + rows * INPUTS + inputs, mask=x_mask, other=0.0)
            levels = _levels((both_codes >> (4 * half)) & 0xF, zero, table)
            sums = dot(x_tile, levels.to(x.dtype.element_ty), sums)
        acc += sums * tl.load(scales + scale_offsets, mask=output_mask, other=0.0)
    tl.store(y + rows * OUTPUTS + outputs, acc, mask=row_mask & output_mask)


def multiply_four_bits(x: Tensor, matrix: FourBitMatrix) -> Tensor:
    """Returns `x @ weights.T` in float32. `x` must be contiguous."""
    if matrix.order is not None:
        x = _put_in_order(x, matrix.order)
    num_rows, inputs = x.shape
    outputs = matrix.weight.shape[2]
    y = x.new_empty(num_rows, outputs, dtype=torch.float32)
    grid = (triton.cdiv(num_rows, _BLOCK_ROWS.value), triton.cdiv(outputs, _BLOCK_OUTPUTS.value))
    four_bit_matmul[grid](
        x,
        y,
        matrix.weight,
        matrix.scales,
        matrix.zeros,
        matrix.table,
        num_rows,
        INPUTS=inputs,
        OUTPUTS=outputs,
        CHUNKS_PER_SCALE=matrix.chunks_per_scale,
    )
    return y
