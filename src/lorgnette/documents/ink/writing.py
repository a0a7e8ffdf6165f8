"""Tells writing on paper, also by hand and askew, from what a photo of anything else shows.

Writing is thin, winding strokes on an even ground. Fur, leaves and gravel have thin strokes too,
but the ground between them is uneven. The thresholds were tuned on sample photos.
"""

import math

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

Grey = NDArray[np.uint8]

_MOST_PIXELS = 800_000  # At this size, a pen's stroke on a sheet is one to three pixels wide.
_WIDEST_STROKE = 7
_CELL = 32  # The image is judged in squares of this size, each of which holds a letter or two.
_LEAST_CONTRAST = 32  # in grey levels
_MOST_UNEVENNESS = 0.2  # of a cell's ground, as a share of its strokes' contrast
_LEAST_CROSSINGS = 24  # of strokes, by all the rows of a cell, and again by all its columns
_LEAST_GROUND = 0.6  # the share of a cell's pixels that no stroke touches
_GROUND_LEVEL = 0.2  # Such a pixel has at most this share of the strokes' contrast.
_LEAST_CELLS = 8  # about two words


def shows_writing(image: Image) -> bool:
    scale = min(1, math.sqrt(_MOST_PIXELS / (image.width * image.height)))
    size = (math.ceil(image.width * scale), math.ceil(image.height * scale))
    return count_written_cells(image.convert("L").resize(size, Resampling.BOX)) >= _LEAST_CELLS


def count_written_cells(image: Image) -> int:
    """Looks at the image at the size that it has."""
    if min(image.size) < _CELL:
        return 0
    grey = np.asarray(image.convert("L"))
    ground = _without_dark_strokes(grey)
    depths = _cells(ground - grey)
    contrast = depths.max((1, 2))
    is_written = contrast >= _LEAST_CONTRAST
    is_written &= np.ptp(_cells(ground), axis=(1, 2)) <= _MOST_UNEVENNESS * contrast
    is_ground = depths <= _GROUND_LEVEL * contrast[:, None, None]
    is_written &= is_ground.mean((1, 2)) >= _LEAST_GROUND

    # A rule or an edge is crossed in one direction only.
    strokes = depths > contrast[:, None, None] // 3
    is_written &= (strokes[:, 1:] & ~strokes[:, :-1]).sum((1, 2)) >= _LEAST_CROSSINGS
    is_written &= (strokes[:, :, 1:] & ~strokes[:, :, :-1]).sum((1, 2)) >= _LEAST_CROSSINGS
    return int(is_written.sum())


def _without_dark_strokes(grey: Grey) -> Grey:
    """A morphological closing: the light grows over all that is thin, and then shrinks back."""
    for choose in np.maximum, np.minimum:
        for _ in range(2):  # down the columns, and once transposed along the rows
            padded = np.pad(grey, ((_WIDEST_STROKE // 2,), (0,)), mode="edge")
            shifted = [padded[shift : shift + len(grey)] for shift in range(_WIDEST_STROKE)]
            grey = choose.reduce(shifted).T
    return grey


def _cells(grey: Grey) -> Grey:
    """Returns an array of shape (cells, _CELL, _CELL)."""
    rows = grey.shape[0] // _CELL
    columns = grey.shape[1] // _CELL
    grid = grey[: rows * _CELL, : columns * _CELL].reshape(rows, _CELL, columns, _CELL)
    return grid.swapaxes(1, 2).reshape(-1, _CELL, _CELL)
