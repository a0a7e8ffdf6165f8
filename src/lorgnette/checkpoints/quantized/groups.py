"""Which weights share a scale."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lorgnette.checkpoints.quantized.stored import Shape, StoredModule
from lorgnette.core.arithmetic import ceil_div

ALL = -1  # in place of a size, as the configs write it
INDEX_DTYPES = ("I32", "I64")


class Block(NamedTuple):
    """The outputs and inputs under one scale. Those at a matrix's edges may be cut short."""

    outputs: int
    inputs: int

    @property
    def description(self) -> str:
        if self == PER_TENSOR:
            return "with a scale for each tensor"
        if self.outputs == 1:
            return describe_groups([self.inputs])
        return f"in blocks of {self.outputs} by {self.inputs}"

    def grid(self, shape: Shape) -> Shape:
        """Returns the number of blocks along each side of a matrix."""
        return num_groups(shape[0], self.outputs), num_groups(shape[1], self.inputs)

    def stored_shapes(self, shape: Shape) -> list[Shape]:
        """Returns the shapes that its scales may have in a file, where sides of 1 are optional."""
        rows, columns = self.grid(shape)
        shapes: list[Shape] = [(rows, columns)]
        if columns == 1:
            shapes.append((rows,))
        if rows == columns == 1:
            shapes.append(())
        return shapes

    def by_output(self, values: Tensor, shape: Shape) -> Tensor:
        """Repeats the scales or zero points of the blocks, so that each output has its own row."""
        return values.reshape(self.grid(shape))[consecutive_groups(shape[0], self.outputs)]


PER_TENSOR = Block(ALL, ALL)
PER_CHANNEL = Block(1, ALL)


def num_groups(length: int, group_size: int) -> int:
    if group_size == ALL:
        return 1
    return ceil_div(length, group_size)


def consecutive_groups(length: int, group_size: int) -> Tensor:
    """Returns the group of each position."""
    if group_size == ALL:
        group_size = length
    return torch.arange(length) // min(group_size, length)


def read_group_index(module: StoredModule, key: str, groups: int) -> Tensor:
    """Returns the group of each input, for a matrix that was quantized in order of activation."""
    index = module.read(key).long()
    if index.min() < 0 or index.max() >= groups:
        raise module.damaged(key, f"names a group outside 0 to {groups - 1}")
    # The order is a permutation of consecutive groups, so only the last group can be short.
    sizes = torch.bincount(index, minlength=groups)
    if (sizes[:-1] != sizes[0]).any() or not 0 < sizes[-1] <= sizes[0]:
        raise module.damaged(key, "does not divide the inputs into equal groups")
    return index


def describe_groups(group_sizes: Sequence[int]) -> str:
    phrases = []
    sizes = [size for size in group_sizes if size != ALL]
    if sizes:
        phrases.append(f"in groups of {either(sizes)}")
    if ALL in group_sizes:
        phrases.append("with a scale for each channel")
    return either(phrases)


def either(values: Iterable[object]) -> str:
    """Joins the distinct values with "or"."""
    return " or ".join(dict.fromkeys(str(value) for value in values))
