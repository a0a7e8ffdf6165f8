"""A quantized matrix with one value in each byte, which every layout is first unpacked to."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from lorgnette.core.four_bit import FourBitWeight

# Dequantizing spreads the scales to the size of the weights. Doing so for this many weights at a
# time keeps those copies in the cache, and the result is the only large tensor of floats.
_CHUNK = 1 << 18


@dataclass(frozen=True, eq=False)
class EightBitWeight:
    """Like `FourBitWeight`, for values that need more than four bits."""

    codes: Tensor  # int8, uint8 or FP8 (outputs, inputs)
    scales: Tensor  # float32 (outputs, groups)
    zeros: Tensor | None  # (outputs, groups)
    group_of_input: Tensor  # int64 (inputs,)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __getitem__(self, slices: tuple[slice, slice]) -> Self:
        outputs, inputs = slices
        return replace(
            self,
            codes=self.codes[outputs, inputs],
            scales=self.scales[outputs],
            zeros=None if self.zeros is None else self.zeros[outputs],
            group_of_input=self.group_of_input[inputs],
        )

    def dequantize(self) -> Tensor:
        levels = self._levels()
        if self.zeros is not None:
            levels -= self._by_input(self.zeros.float())
        levels *= self._by_input(self.scales)
        return levels

    def _levels(self) -> Tensor:
        if not self.codes.is_floating_point():
            return self.codes.float()
        # On a CPU, torch converts FP8 one value at a time. A table of all 256 is quicker.
        table = torch.arange(256, dtype=torch.uint8).view(self.codes.dtype).float()
        indices = self.codes.view(torch.uint8).int().flatten()
        return table.index_select(0, indices).view(self.shape)

    def _by_input(self, by_group: Tensor) -> Tensor:
        if by_group.shape[1] == 1:
            return by_group  # which broadcasts
        return by_group.index_select(1, self.group_of_input)


Unpacked = FourBitWeight | EightBitWeight


def from_codes(
    bits: int, codes: Tensor, scales: Tensor, zeros: Tensor, group_of_input: Tensor
) -> Unpacked:
    """Returns unsigned codes and zero points in the narrowest type that holds them."""
    kind = FourBitWeight if bits <= 4 else EightBitWeight
    return kind(codes, scales.contiguous(), zeros.contiguous(), group_of_input)


def dequantize(weight: Unpacked) -> Tensor:
    """Returns the weights in float32."""
    outputs, inputs = weight.shape
    floats = torch.empty(outputs, inputs, dtype=torch.float32)
    step = max(1, _CHUNK // inputs)
    for start in range(0, outputs, step):
        rows = slice(start, start + step)
        floats[rows] = weight[rows, :].dequantize()
    return floats
