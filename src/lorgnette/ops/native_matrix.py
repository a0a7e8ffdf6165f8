"""Packs weights into the matrices that the CPU kernels multiply."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import lorgnette.ops._kernels as kernels
from lorgnette.core.arithmetic import ceil_div
from lorgnette.ops.four_bit import ChunkedWeights

# Weights that the kernels cannot read are widened to float32 in pieces of this size.
_WIDENED_VALUES = 1 << 20

# A sample of about this many rows is enough to estimate the size of a matrix's columns.
_BALANCE_SAMPLE_ROWS = 256
# The most by which balancing scales a column up or down.
_MAX_BALANCE = 4

# The factors that may turn a table's levels, which reach from -1 to 1, into 8-bit integers.
_TABLE_FACTORS = np.linspace(96, 127, 311)


def pack_eight_bits(
    level: kernels.Level, parts: Sequence[Tensor], *, gated: bool, fast: bool
) -> kernels.Matrix:
    outputs = sum(len(part) for part in parts)
    matrix = kernels.Matrix(level, outputs, _balance(parts).numpy(), gated, fast)
    first_output = 0
    for part in parts:
        _fill(matrix, first_output, part)
        first_output += len(part)
    return matrix


def _balance(parts: Sequence[Tensor]) -> Tensor:
    """Returns a factor for each input, which divides its weights and multiplies its activations.

    The factor is the square root of the column's size, relative to the median column. Trained
    layers tend to meet their largest activations with their smallest weights, so this evens out
    both, as SmoothQuant does.
    """
    stride = ceil_div(sum(len(part) for part in parts), _BALANCE_SAMPLE_ROWS)
    sample = np.concatenate([part[::stride].float().numpy() for part in parts])
    # Unlike torch, numpy sums in the same order on any number of threads.
    mean_squares = np.einsum("ij,ij->j", sample, sample, dtype=np.float64) / len(sample)
    roots = mean_squares**0.25
    tiny = 1e-30  # keeps a matrix of zeros from giving 0 / 0
    factors = (roots + tiny) / (np.median(roots) + tiny)
    return torch.from_numpy(np.clip(factors, 1 / _MAX_BALANCE, _MAX_BALANCE)).float()


def _fill(matrix: kernels.Matrix, first_output: int, weight: Tensor) -> None:
    """Quantizes `weight` into the rows of `matrix` that start at `first_output`."""
    if weight.dtype == torch.bfloat16:
        # numpy has no bfloat16, so the kernels are given its bits.
        matrix.fill_bfloat16(first_output, weight.contiguous().view(torch.uint16).numpy())
        return
    piece_rows = ceil_div(_WIDENED_VALUES, weight.shape[1])
    for first_row in range(0, len(weight), piece_rows):
        piece = weight[first_row : first_row + piece_rows]
        matrix.fill(first_output + first_row, piece.float().contiguous().numpy())


def pack_four_bits(level: kernels.Level, weights: ChunkedWeights, *, gated: bool) -> kernels.Matrix:
    table = None
    table_factor = 1.0
    if weights.table is not None:
        table, table_factor = _integer_table(weights.table)
    matrix = kernels.Matrix(
        level,
        outputs=sum(len(part) for part in weights.parts),
        inputs=weights.parts[0].shape[1],
        gated=gated,
        chunks_per_scale=weights.chunks_per_scale,
        order=None if weights.order is None else weights.order.numpy(),
        table=table,
    )
    first_output = 0
    for part in weights.parts:
        scales = part.scales.index_select(1, weights.group_of_scale) / table_factor
        zeros = part.zeros.index_select(1, weights.group_of_scale)
        codes = part.codes.contiguous()
        matrix.fill_four_bit(first_output, codes.numpy(), scales.numpy(), zeros.numpy())
        first_output += len(part)
    return matrix


def _integer_table(levels: Sequence[float]) -> tuple[NDArray[np.int8], float]:
    """Returns the levels times the factor that leaves the least to round, and that factor."""
    scaled = np.outer(_TABLE_FACTORS, levels)
    errors = np.linalg.norm(scaled.round() - scaled, axis=1) / _TABLE_FACTORS
    best = errors.argmin()
    return scaled[best].round().astype(np.int8), float(_TABLE_FACTORS[best])
