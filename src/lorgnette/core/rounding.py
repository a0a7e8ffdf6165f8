"""Rounds a matrix of floats to 4 bits, each weight to the nearest level."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from lorgnette.core.arithmetic import ceil_div
from lorgnette.core.four_bit import NUM_CODES, FourBitWeight

Rounding = Callable[[Tensor], FourBitWeight]

_INT4_GROUP_SIZE = 32
_NF4_GROUP_SIZE = 64  # as in bitsandbytes, so that a QLoRA adapter meets the weights it knows
# The levels of NormalFloat4, which are quantiles of a Gaussian (Dettmers et al., QLoRA, 2023).
NF4_LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)
_MIN_SCALE = 1e-30  # keeps a group of zeros from giving 0 / 0
_VALUES_AT_ONCE = 1 << 18  # so that the intermediate floats stay in the CPU's cache


def round_to_int4(weight: Tensor) -> FourBitWeight:
    """Spreads the 16 codes evenly over each group's range, which is widened to include 0."""
    return _round_in_groups(weight, _INT4_GROUP_SIZE, _int4_groups, table=None)


def round_to_nf4(weight: Tensor) -> FourBitWeight:
    return _round_in_groups(weight, _NF4_GROUP_SIZE, _nf4_groups, table=NF4_LEVELS)


def _int4_groups(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    largest_code = NUM_CODES - 1
    low = groups.amin(-1, keepdim=True).clamp(max=0)
    high = groups.amax(-1, keepdim=True).clamp(min=0)
    scales = ((high - low) / largest_code).clamp(min=_MIN_SCALE)
    zeros = (-low / scales).round()
    codes = ((groups / scales).round() + zeros).clamp(0, largest_code)
    return codes, scales, zeros


def _nf4_groups(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    levels = torch.tensor(NF4_LEVELS, dtype=torch.float32)
    midpoints = (levels[:-1] + levels[1:]) / 2
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=_MIN_SCALE)
    codes = torch.bucketize(groups / scales, midpoints)
    return codes, scales, torch.zeros_like(scales)


def _round_in_groups(
    weight: Tensor,
    group_size: int,
    round_groups: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]],
    table: tuple[float, ...] | None,
) -> FourBitWeight:
    """`round_groups` takes floats as (output, group, input), and gives codes, scales and zeros."""
    outputs, inputs = weight.shape
    num_groups = ceil_div(inputs, group_size)
    codes = torch.empty(outputs, inputs, dtype=torch.uint8)
    scales = torch.empty(outputs, num_groups, dtype=torch.float32)
    zeros = torch.empty(outputs, num_groups, dtype=torch.uint8)
    rows_at_once = ceil_div(_VALUES_AT_ONCE, inputs)
    for first_row in range(0, outputs, rows_at_once):
        rows = slice(first_row, first_row + rows_at_once)
        padded = functional.pad(weight[rows].float(), (0, -inputs % group_size))
        new_codes, new_scales, new_zeros = round_groups(padded.unflatten(1, (num_groups, -1)))
        codes[rows] = new_codes.flatten(1)[:, :inputs]
        scales[rows] = new_scales.flatten(1)
        zeros[rows] = new_zeros.flatten(1)
    return FourBitWeight(codes, scales, zeros, torch.arange(inputs) // group_size, table)
