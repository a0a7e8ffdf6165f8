"""Finds ruling lines in the page's graphics. The edge of a shaded band counts as one too."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image

from lorgnette.documents.elements import Box
from lorgnette.documents.ink.pixels import runs_of_true

_CONTRAST = 6  # grey levels; the palest shading of alternate rows is about 3% grey
_INK_CONTRAST = 40
_SEAM_CONTRAST = 45  # Where two fills meet, smoothing leaves a line that is a little lighter.
_SAMPLED_SHARES = (0.1, 0.3, 0.5, 0.7, 0.9)  # of a rule's length
_MOST_RULES = 5000  # in each direction; only a photograph has more edges
# These lengths are shares of the font's size.
_SHORTEST_RULE = 1.3  # The side of a checkbox or of a drawn letter is shorter.
_LONGEST_BREAK = 0.3  # between the dots of a dotted rule, or where another rule crosses
_THICKEST_STROKE = 0.25
_SMALLEST_MARK = 0.3
_LEAST_MARK_INK = 0.04  # of the size's square; a thin tick has about twice as much


class Rule(NamedTuple):
    position: float  # y if it is horizontal, and x if it is vertical
    start: float
    end: float
    is_stroke: bool = True  # and not the edge of a shaded area


class Rules:
    def __init__(self, graphics: Image.Image, area: Box, size: float) -> None:
        self._left = min(max(0, int(area.left)), graphics.width - 1)
        self._top = min(max(0, int(area.top)), graphics.height - 1)
        right = max(self._left + 1, min(graphics.width, int(area.right) + 1))
        bottom = max(self._top + 1, min(graphics.height, int(area.bottom) + 1))
        self._pixels = np.asarray(graphics.crop((self._left, self._top, right, bottom)))
        pixels = self._pixels.astype(np.int16)
        horizontal = _find_along_rows(pixels, size)
        horizontal[:, :3] += (self._top, self._left, self._left)
        self._horizontal = _to_rules(horizontal)
        self._vertical = _find_along_rows(pixels.T, size)
        self._vertical[:, :3] += (self._left, self._top, self._top)
        self._vertical_at: dict[int, list[Rule]] = {}

    def add_horizontal(self, rules: Iterable[Rule]) -> None:
        self._horizontal = sorted({*self._horizontal, *rules})

    def strokes(self) -> tuple[list[Rule], list[Rule]]:
        """All that run across, and all that run down."""
        across = [rule for rule in self._horizontal if rule.is_stroke]
        return across, [rule for rule in _to_rules(self._vertical) if rule.is_stroke]

    def horizontal(self, top: float, bottom: float) -> list[Rule]:
        first = bisect_left(self._horizontal, (top,))
        return self._horizontal[first : bisect_left(self._horizontal, (bottom,))]

    def horizontal_at(self, x: float, top: float, bottom: float) -> list[Rule]:
        return [rule for rule in self.horizontal(top, bottom) if rule.start <= x <= rule.end]

    def vertical_at(self, y: float, left: float, right: float) -> list[Rule]:
        """Those that pass this height between left and right."""
        row = round(y)
        if row not in self._vertical_at:
            _, starts, ends, _ = self._vertical.T
            self._vertical_at[row] = _to_rules(self._vertical[(starts <= row) & (row <= ends)])
        passing = self._vertical_at[row]
        return passing[bisect_left(passing, (left,)) : bisect_left(passing, (right,))]

    def ink(self, box: Box) -> int:
        return int(self._marks(box).sum())

    def has_mark(self, box: Box, size: float) -> bool:
        """Whether something like a tick is drawn there. Dashed rules and dots are too thin."""
        marks = self._marks(box)
        if marks.sum() < _LEAST_MARK_INK * size**2:
            return False
        for axis in 0, 1:
            starts, ends = runs_of_true(marks.sum(axis) > 0)
            if (ends - starts).max() < _SMALLEST_MARK * size:
                return False
        return True

    def _marks(self, box: Box) -> np.ndarray:
        """The pixels of a box that differ from both their row and their column."""
        rows = slice(max(0, int(box.top) - self._top), max(0, int(box.bottom) - self._top))
        columns = slice(max(0, int(box.left) - self._left), max(0, int(box.right) - self._left))
        pixels = self._pixels[rows, columns].astype(np.int16)
        if pixels.size == 0 or np.ptp(pixels) < _INK_CONTRAST:
            return np.zeros(pixels.shape, dtype=bool)
        # A rule or a band runs through to the box's sides, and a mark does not.
        is_mark = np.ones(pixels.shape, dtype=bool)
        for side in pixels[:1], pixels[-1:], pixels[:, :1], pixels[:, -1:]:
            is_mark &= np.abs(pixels - side) >= _INK_CONTRAST
        return is_mark


def _to_rules(rows: np.ndarray) -> list[Rule]:
    return [Rule(at, start, end, bool(stroke)) for at, start, end, stroke in rows.tolist()]


def _find_along_rows(pixels: np.ndarray, size: float) -> np.ndarray:
    """Gives a row of `Rule`'s fields for each, sorted."""
    edges = _straight_edges(np.abs(pixels[1:] - pixels[:-1]) >= _CONTRAST, size)
    positions, starts, ends = edges.T
    # A stroke differs from what lies on both of its sides.
    reach = max(2, round(_THICKEST_STROKE * size))
    rows = np.clip(positions[:, None] + np.arange(-reach - 1, reach + 1), 0, len(pixels) - 1)
    columns = (starts[:, None] + (ends - starts)[:, None] * np.array(_SAMPLED_SHARES)).astype(int)
    samples = np.sort(pixels[rows[:, :, None], columns[:, None, :]], axis=2)
    profiles = samples[:, :, len(_SAMPLED_SHARES) // 2]
    before, after = profiles[:, 0], profiles[:, -1]
    is_dark = np.minimum(before, after) - profiles.min(axis=1) >= _CONTRAST
    lightness = profiles.max(axis=1) - np.maximum(before, after)
    is_white = (lightness >= _CONTRAST) & (profiles.max(axis=1) == 255)
    is_light = is_white | (lightness >= _SEAM_CONTRAST)
    is_seam = (lightness >= _CONTRAST) & (np.abs(after - before) < _CONTRAST)
    is_stroke = is_dark | is_light
    found: np.ndarray = np.column_stack([edges, is_stroke])[is_stroke | ~is_seam]
    return found.astype(float)


def _straight_edges(is_edge: np.ndarray, size: float) -> np.ndarray:
    """Gives the long runs within rows as (position, start, end), sorted."""
    shortest = _SHORTEST_RULE * size
    rows = np.flatnonzero(np.count_nonzero(is_edge, axis=1) >= shortest / 2)
    row_indices, columns = np.nonzero(is_edge[rows])
    if len(columns) == 0:
        return np.zeros((0, 3), dtype=int)
    is_break = (np.diff(row_indices) > 0) | (np.diff(columns) > 1 + max(2, _LONGEST_BREAK * size))
    firsts = np.flatnonzero(np.concatenate([[True], is_break]))
    lasts = np.flatnonzero(np.concatenate([is_break, [True]]))
    runs = np.stack([rows[row_indices[firsts]] + 1, columns[firsts], columns[lasts] + 1], axis=1)
    lengths = runs[:, 2] - runs[:, 1]
    kept = np.flatnonzero(lengths >= shortest)
    longest = kept[np.argsort(-lengths[kept], kind="stable")[:_MOST_RULES]]
    return runs[np.sort(longest)]
