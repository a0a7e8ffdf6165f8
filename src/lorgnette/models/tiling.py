"""Grids of tiles."""

from typing import NamedTuple

import numpy as np
from PIL.Image import Image, Resampling

from lorgnette.core.prompt import Pixels


class Grid(NamedTuple):
    columns: int
    rows: int

    @property
    def num_tiles(self) -> int:
        return self.columns * self.rows


ONE_TILE = Grid(columns=1, rows=1)


def resize_to_grid(image: Image, grid: Grid, tile_size: int, resample: Resampling) -> Image:
    """Stretches an image to fill a grid of square tiles."""
    return image.resize((grid.columns * tile_size, grid.rows * tile_size), resample)


def split_into_tiles(image: Image, grid: Grid) -> list[Pixels]:
    """Cuts an image into equal tiles, row by row."""
    tiles: list[Pixels] = []
    for strip in np.vsplit(np.asarray(image), grid.rows):
        tiles += np.hsplit(strip, grid.columns)
    return tiles


def thumbnail(image: Image, tile_size: int, resample: Resampling) -> Pixels:
    """Stretches a whole image to one square tile."""
    return np.asarray(image.resize((tile_size, tile_size), resample))
