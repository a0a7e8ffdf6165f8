"""A matrix of 4-bit weights, in one form for all the schemes that checkpoints use."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

NUM_CODES = 16


@dataclass(frozen=True, eq=False)
class FourBitWeight:
    """Codes from 0 to 15, with a scale for each output and each group of inputs.

    Where `group = group_of_input[i]`, the weight of output `o` and input `i` is
    `scales[o, group] * (level - zeros[o, group])`. The level is the code itself, unless there is a
    `table`.
    """

    codes: Tensor  # uint8 (outputs, inputs), one code in each byte
    scales: Tensor  # float32 (outputs, groups)
    zeros: Tensor  # uint8 (outputs, groups), from 0 to 16, and all 0 beside a table
    group_of_input: Tensor  # int64 (inputs,), which GPTQ's act-order leaves unsorted
    table: tuple[float, ...] | None = None  # the level of each code, from -1 to 1, as in NF4

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, slices: tuple[slice, slice]) -> Self:
        """Returns some outputs and some inputs, as slicing a tensor would."""
        outputs, inputs = slices
        return replace(
            self,
            codes=self.codes[outputs, inputs],
            scales=self.scales[outputs],
            zeros=self.zeros[outputs],
            group_of_input=self.group_of_input[inputs],
        )

    def dequantize(self) -> Tensor:
        """Returns the weights in float32."""
        if self.table is None:
            levels = self.codes.float()
            levels -= self.zeros.float().index_select(1, self.group_of_input)
        else:
            table = torch.tensor(self.table, dtype=torch.float32)
            levels = table.index_select(0, self.codes.int().flatten()).view(self.shape)
        levels *= self.scales.index_select(1, self.group_of_input)
        return levels


Weight = Tensor | FourBitWeight


def to_floats(weight: Weight) -> Tensor:
    """Returns a tensor as it is, and 4-bit weights in float32."""
    if isinstance(weight, FourBitWeight):
        return weight.dequantize()
    return weight
