"""Finds the unclaimed words that continue a table beyond its box."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from lorgnette.documents.elements import Box, bounds
from lorgnette.documents.reconcile.tables import text_kinds
from lorgnette.documents.reconcile.tables.layout import Layout
from lorgnette.documents.reconcile.tables.phrases import Line, Phrase, build_lines
from lorgnette.documents.reconcile.tables.tokens import Token

# These lengths are shares of the font's size.
_SAME_BASELINE = 0.25
_NEAR_COLUMN = 1.0
_FARTHEST_COLUMN = 25.0
_ROW_SLACK = 1.0
_OVERHANG = 3.0

_ALIGNED_SHARE = 0.7  # of a new column's lines
_FEWEST_LINES_SHARE = 0.4  # of the table's lines, that a new column must fill
_MOST_WORDS_OF_A_CELL = 5  # on average; more are the lines of a paragraph beside the table
_MOST_LONE_LINES = 3


def find_continuation(layout: Layout, spare: Sequence[Token]) -> list[Token]:
    """Takes one step: what lies within the table, or else a column at a side, or else rows."""
    box = bounds(phrase.box for line in layout.lines for phrase in line.phrases)
    size = layout.lines[0].size
    level = [token for token in spare if box.top <= token.box.centre[1] <= box.bottom]
    inside = [token for token in level if token.box.right > box.left and token.box.left < box.right]
    if inside:
        return inside
    left = [token for token in level if token.box.right <= box.left]
    right = [token for token in level if token.box.left >= box.right]
    if beside := _columns_beside(layout, box, left) + _columns_beside(layout, box, right):
        return beside

    reach = _OVERHANG * size
    over = [t for t in spare if t.box.right > box.left - reach and t.box.left < box.right + reach]
    above = [token for token in over if token.box.centre[1] < box.top]
    below = [token for token in over if token.box.centre[1] > box.bottom]
    lines_above = build_lines(above, layout.rules, layout.hints)[::-1]
    lines_below = build_lines(below, layout.rules, layout.hints)
    taken = _rows(layout, lines_above, is_above=True)
    taken += _rows(layout, lines_below, is_above=False)
    return [token for line in taken for token in line.tokens]


def _columns_beside(layout: Layout, box: Box, tokens: list[Token]) -> list[Token]:
    size = layout.lines[0].size
    lines = build_lines(tokens, layout.rules, layout.hints)
    phrases = [phrase for line in lines for phrase in line.phrases]
    phrases.sort(key=lambda phrase: _distance(box, phrase))
    taken: list[Token] = []
    reach = 0.0
    for column in _split_at_gutters(box, phrases):
        distance = _distance(box, column[0]) - reach
        if distance > _FARTHEST_COLUMN * size:
            break
        is_cut_off = distance < _NEAR_COLUMN * size and len(column) < len(layout.lines) / 2
        if not (is_cut_off or _shares_rules(layout, box, column) or _is_aligned(layout, column)):
            break
        taken += [token for phrase in column for token in phrase.tokens]
        reach = max(_distance(box, phrase) + phrase.box.width for phrase in column)
    return taken


def _distance(box: Box, phrase: Phrase) -> float:
    return max(box.left - phrase.box.right, phrase.box.left - box.right)


def _split_at_gutters(box: Box, phrases: list[Phrase]) -> list[list[Phrase]]:
    columns: list[list[Phrase]] = []
    reach = 0.0
    for phrase in phrases:
        distance = _distance(box, phrase)
        if not columns or distance > reach:
            columns.append([])
        columns[-1].append(phrase)
        reach = max(reach, distance + phrase.box.width)
    return columns


def _shares_rules(layout: Layout, box: Box, column: list[Phrase]) -> bool:
    """Whether a rule from between the table's lines runs on through the column."""
    x, _ = bounds(phrase.box for phrase in column).centre
    nearest = min(max(x, box.left), box.right)
    rules = layout.rules.horizontal_at(x, box.top, box.bottom)
    return any(rule.start <= nearest <= rule.end for rule in rules)


def _is_aligned(layout: Layout, column: list[Phrase]) -> bool:
    heights = [line.y for line in layout.lines]
    aligned = 0
    for phrase in column:
        slack = _SAME_BASELINE * phrase.size
        index = bisect_left(heights, phrase.y - slack)
        aligned += index < len(heights) and heights[index] <= phrase.y + slack
    if sum(len(phrase.tokens) for phrase in column) > _MOST_WORDS_OF_A_CELL * len(column):
        return False
    return aligned >= max(2, _ALIGNED_SHARE * len(column), _FEWEST_LINES_SHARE * len(heights))


def _rows(layout: Layout, lines: list[Line], is_above: bool) -> list[Line]:
    """Takes the lines from the nearest on. One with a single phrase needs a row beyond it."""
    steps = sorted(lower.y - upper.y for upper, lower in pairwise(layout.lines))
    edge = layout.lines[0] if is_above else layout.lines[-1]
    longest_step = steps[len(steps) * 9 // 10] if steps else 2 * edge.size
    count = 0
    previous = edge
    for index, line in enumerate(lines):
        if text_kinds.starts_caption(line.text) or text_kinds.starts_note(line.text):
            break
        was_framed = _is_framed(layout, previous.y)
        is_framed = was_framed and _is_framed(layout, (previous.y + line.y) / 2)
        is_framed = is_framed and _is_framed(layout, line.y)
        is_near = abs(line.y - previous.y) <= longest_step + _ROW_SLACK * line.size
        if not is_framed and (not is_near or index - count > _MOST_LONE_LINES):
            break
        reached = [layout.columns.reached_by(phrase) for phrase in line.phrases]
        spans = [first for first, last in reached if first < last]
        if 0 in spans and not is_framed and (is_above or len(reached) == 1):
            break
        fills_columns = len({first for first, _ in reached}) > 1
        is_group_header = is_above and reached[0][0] > 0 and index == count
        is_wrapped = not is_above and index == count and _is_wrapped(layout, previous, line)
        has_value = any(phrase.is_value for phrase in line.phrases)
        fits = fills_columns and (is_above or not spans or has_value)
        if was_framed:
            is_row = is_framed or (fits and has_value)
        else:
            is_row = fits or is_group_header or is_wrapped
        if is_row:
            count = index + 1
        previous = line
    return lines[:count]


def _is_framed(layout: Layout, y: float) -> bool:
    """Whether a rule between two of the table's columns passes this height."""
    return any(layout.has_rule_after(column, y) for column in layout.ruled_separators)


def _is_wrapped(layout: Layout, previous: Line, line: Line) -> bool:
    phrase = line.phrases[0]
    is_close = line.top - previous.bottom < line.size / 2
    is_ruled_off = layout.rules.horizontal_at(phrase.x, previous.y, line.y)
    return is_close and not is_ruled_off and (phrase.text[0].islower() or phrase.text[0] == "(")
