"""Where to cut an upright page in two without cutting through a line of its body.

Sizes are in pixels of the page's `Strokes`, and the thresholds were tuned on sample pages.
"""

import numpy as np

from lorgnette.documents.elements import Box
from lorgnette.documents.ink.pixels import Mask, Strokes, runs_of_true

# Cutting between two columns.
_MARGIN_FRACTION = 25  # A page number or a running head may lie across the gutter this far in.
_NARROWEST_GUTTER = 8
_NARROWEST_COLUMN = 100  # that is looked at on each side of the gutter
_LEAST_STROKES = 5  # A row that crosses no more than this many holds no text.
_LEAST_ROWS = 100  # of text in each column
_COLUMN_PARTS = 6  # A full row has strokes in each of this many parts of the column.
_LEAST_FULL_ROWS = 0.55  # Lines of prose fill their column, while a table's cells leave holes.
_LANE_SHARE = 0.15  # of the usual strokes; a header may reach across a lane

# Cutting between two lines.
_RULE_STEPS = (1, 2, 4, 8, 16)  # These shifts add up to a length of 32, which no letter reaches.
_MOST_RULE_SHARE = 0.05  # A row of which rules cover more is inside a picture or on a line.
_LOWEST_GAP = 2
_LEAST_HALF = 0.15  # the share of the text that each half must have
_GAP_BONUS = 0.005  # Each row of a gap makes up for this much imbalance between the halves,
_TALLEST_REWARDED_GAP = 20  # up to this many rows.


def find_halves(strokes: Strokes, size: tuple[int, int]) -> list[Box] | None:
    """Returns two parts in reading order, or None. `size` is that of the page's image."""
    mask = strokes.unpack()
    width, height = size
    stroke_starts = mask[:, 1:] & ~mask[:, :-1]
    if not stroke_starts.any():
        return None
    gutter = _find_gutter(stroke_starts)
    if gutter is not None:
        x = gutter * strokes.scale / width
        return [Box(0, 0, x, 1), Box(x, 0, 1, 1)]
    gap = _find_gap(mask, stroke_starts)
    if gap is not None:
        y = gap * strokes.scale / height
        return [Box(0, 0, 1, y), Box(0, y, 1, 1)]
    return None


def _find_gutter(stroke_starts: Mask) -> int | None:
    """The middle of the most central empty lane that parts two columns of prose."""
    inked_rows = np.flatnonzero(stroke_starts.any(1))
    margin = (inked_rows[-1] - inked_rows[0]) // _MARGIN_FRACTION
    body = stroke_starts[inked_rows[0] + margin : inked_rows[-1] + 1 - margin]
    is_inked = body.sum(0) > 0
    if not is_inked.any():
        return None
    first, last = np.flatnonzero(is_inked)[[0, -1]]
    reach = int((last - first) // 4)  # how much of each column is looked at
    if reach < _NARROWEST_COLUMN:
        return None
    lanes = list(zip(*runs_of_true(~is_inked), strict=True))
    lanes.sort(key=lambda lane: abs(sum(lane) - (first + last)))
    for left, right in lanes:
        if right - left < _NARROWEST_GUTTER or left - reach < first or right + reach > last:
            continue
        if _is_prose(body[:, left - reach : left]) and _is_prose(body[:, right : right + reach]):
            return int(left + right) // 2 + 1
    return None


def _is_prose(column: Mask) -> bool:
    text_rows = column[column.sum(1) > _LEAST_STROKES]
    if len(text_rows) <= _LEAST_ROWS:
        return False
    # A dense table fills its rows too, but has lanes between its columns.
    inner = text_rows.sum(0)[column.shape[1] // 4 : -column.shape[1] // 4]
    by_lane = np.convolve(inner, np.ones(_NARROWEST_GUTTER), "valid")
    if by_lane.min() < _LANE_SHARE * np.median(by_lane):
        return False
    part_starts = np.arange(_COLUMN_PARTS) * column.shape[1] // _COLUMN_PARTS
    has_strokes = np.logical_or.reduceat(text_rows, part_starts, axis=1)
    return bool(has_strokes.all(1).mean() > _LEAST_FULL_ROWS)


def _find_gap(mask: Mask, stroke_starts: Mask) -> int | None:
    """The middle of the gap between two lines that best halves the text."""
    rules = upright_rules(mask)
    strokes_by_row = (stroke_starts & ~rules[:, 1:]).sum(1)
    share_above = strokes_by_row.cumsum() / max(strokes_by_row.sum(), 1)
    rule_pixels = (mask & rules).sum(1)
    is_clear = (strokes_by_row == 0) & (rule_pixels < _MOST_RULE_SHARE * mask.shape[1])

    best_row = None
    best_cost = np.inf
    for top, bottom in zip(*runs_of_true(is_clear), strict=True):
        if bottom - top < _LOWEST_GAP or not _LEAST_HALF < share_above[top] < 1 - _LEAST_HALF:
            continue
        cost = abs(share_above[top] - 0.5) - _GAP_BONUS * min(bottom - top, _TALLEST_REWARDED_GAP)
        if cost < best_cost:
            best_row = int(top + bottom) // 2
            best_cost = cost
    return best_row


def upright_rules(mask: Mask) -> Mask:
    """The sides of tables and frames, which run through every gap and are longer than letters."""
    rules = mask.copy()
    # Widening each stroke lets a slightly skewed rule stay in one column of pixels.
    rules[:, 1:] |= mask[:, :-1]
    rules[:, :-1] |= mask[:, 1:]
    # Shrinking upwards erases all that is short, and growing back restores what is left.
    for step in _RULE_STEPS:
        rules[:-step] &= rules[step:]
    for step in _RULE_STEPS:
        rules[step:] |= rules[:-step]
    return rules
