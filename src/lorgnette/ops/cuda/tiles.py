"""The tiles of the kernels that multiply no matrices, and so are bound by memory."""

from typing import NamedTuple

import triton

# A thread then holds 16 values of each tensor, which leaves it registers for several tensors.
NUM_WARPS = 8
_VALUES_PER_TILE = 4096


class Tile(NamedTuple):
    rows: int
    columns: int


def tile_for(width: int, max_columns: int = _VALUES_PER_TILE) -> Tile:
    """Returns a tile that holds whole rows of this width, unless they exceed `max_columns`."""
    columns = min(triton.next_power_of_2(width), max_columns)
    return Tile(_VALUES_PER_TILE // columns, columns)
