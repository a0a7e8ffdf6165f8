"""Finds the glyphs that are struck out.

A PDF has no such style. It draws a line, a thin rectangle or an annotation across the text. All of
these show as a stroke in the page's graphics, which is the page drawn without its words.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from lorgnette.documents.sources.glyphs import Glyph

# These heights above the baseline are shares of the font's size. A stroke lies between the first
# two, and the paper shows at the other two.
_LOWEST_STROKE = 0.15
_HIGHEST_STROKE = 0.5
_PAPER_BELOW = 0.02
_PAPER_ABOVE = 0.68
_LEAST_CONTRAST = 40  # grey levels of 255
_LEAST_CROSSED = 0.85  # of a glyph's width
# A stroke that runs on for more sizes than this is a chart's grid, or a form's line to write on.
_LONGEST_OVERHANG = 2


def find_struck(glyphs: Sequence[Glyph], graphics: Image) -> set[int]:
    """Returns their ids."""
    pixels = np.asarray(graphics)
    struck: set[int] = set()
    for (direction, _, _), line in groupby(glyphs, _line_of):
        if direction % 90 == 0:
            struck.update(map(id, _struck_in_line(list(line), pixels)))
    return struck


def _line_of(glyph: Glyph) -> tuple[int, int, int]:
    return glyph.run.direction, round(glyph.baseline), round(glyph.run.size)


def _struck_in_line(line: list[Glyph], pixels: NDArray[np.uint8]) -> Iterator[Glyph]:
    direction = line[0].run.direction
    size = line[0].run.size
    # A glyph is measured on the page as it is turned around its corner, until its line runs to the
    # right. That makes some places negative, while those of the turned pixels start at 0.
    upright = np.rot90(pixels, direction // 90)
    height, width = upright.shape
    across = width if direction in (180, 270) else 0
    down = height if direction in (90, 180) else 0
    strokes = _strokes(upright, line[0].baseline + down, size)

    def columns(glyph: Glyph) -> slice:
        start = max(0, round(glyph.start + across))
        return slice(start, max(start + 1, round(glyph.end + across)))

    for stroke in strokes:
        if np.count_nonzero(stroke) < size / 4:  # Most rows are crossed by upright rules at most.
            continue

        def is_crossed(glyph: Glyph, stroke: NDArray[np.bool_] = stroke) -> bool:
            place = columns(glyph)
            return bool(stroke[place].sum() >= _LEAST_CROSSED * (place.stop - place.start))

        for are_crossed, group in groupby(line, is_crossed):
            crossed = list(group)
            if not are_crossed or (len(crossed) == 1 and not crossed[0].text.isalnum()):
                continue
            start = min(columns(glyph).start for glyph in crossed)
            stop = max(columns(glyph).stop for glyph in crossed)
            if not _runs_on(stroke, start, stop, round(_LONGEST_OVERHANG * size)):
                yield from crossed


def _strokes(upright: NDArray[np.uint8], baseline: float, size: float) -> NDArray[np.bool_]:
    """For each row at the height of a stroke, where it differs from the paper on both sides."""
    below, lowest, highest, above = (
        int(baseline - share * size)
        for share in (_PAPER_BELOW, _LOWEST_STROKE, _HIGHEST_STROKE, _PAPER_ABOVE)
    )
    if above < 0 or below >= len(upright):
        return np.zeros((0, 0), bool)
    rows = upright[highest : lowest + 1].astype(np.int16)
    paper = upright[below].astype(np.int16)
    is_plain_paper = np.abs(paper - upright[above]) < _LEAST_CONTRAST / 2
    strokes: NDArray[np.bool_] = (np.abs(rows - paper) > _LEAST_CONTRAST) & is_plain_paper
    # If all rows differ, the two rows of paper are themselves lines, such as a link's frame.
    strokes &= ~strokes.all(axis=0)
    return strokes


def _runs_on(stroke: NDArray[np.bool_], start: int, stop: int, reach: int) -> bool:
    sides = (stroke[max(0, start - reach) : start], stroke[stop : stop + reach])
    return any(side.sum() >= _LEAST_CROSSED * reach for side in sides)
