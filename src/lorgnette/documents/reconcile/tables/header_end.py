"""Finds how many of a table's lines are its header."""

import re
from collections.abc import Sequence

from lorgnette.documents.reconcile.tables import text_kinds
from lorgnette.documents.reconcile.tables.layout import Layout
from lorgnette.documents.reconcile.tables.phrases import Line

_MOST_LINES = 24  # Centred cells of different heights make many lines.
_MOST_UNRULED_LINES = 8
_MOST_FULL_LINES = 3  # More lines that fill every column, with no rule under them, are rows.
_BLANK_LINE = 0.6  # of the font's size


def count_header_lines(layout: Layout) -> int:
    """Gives 0 where nothing sets a header apart."""
    lines = layout.lines[:_MOST_LINES]
    data = [index for index, line in enumerate(lines) if is_data(line)]
    count = _above_rule(layout, data)
    if count is None and data and data[0] <= _MOST_UNRULED_LINES:
        count = _above_data(layout, data[0])
    if count is None:
        count = _in_bold(layout)
    if data and 0 < data[0] < count and _starts_body(layout, data[0], count):
        count = _above_data(layout, data[0]) or data[0]
    # A label alone in the first column starts the body, unless it ends that column's header.
    while count > 1 and _is_label(lines[count - 1]) and not _is_ruled_off(layout, count - 1):
        has_header_above = any(phrase.first == 0 for phrase in lines[count - 2].phrases)
        label, above = lines[count - 1], lines[count - 2]
        if label.top < above.bottom or (has_header_above and label.text[0] in "(["):
            break
        count -= 1
    return count


def is_data(line: Line) -> bool:
    """Headers hold years and units, but such a line has a label, and values for the most part."""
    others = [phrase for phrase in line.phrases if phrase.first > 0]
    values = [
        phrase
        for phrase in others
        if phrase.is_value and phrase.text[0] not in "([" and not text_kinds.is_year(phrase.text)
    ]
    return bool(values) and 3 * len(values) >= len(others)


def _starts_body(layout: Layout, index: int, count: int) -> bool:
    """Whether a line of values above the first rule is like one below it, and so is a row too."""
    if _has_level_below(layout, 0, index):
        return False
    shapes = _shapes_of_values(layout.lines[index])
    below = map(_shapes_of_values, layout.lines[count : count + _MOST_FULL_LINES])
    return any(2 * len(shapes & others) > len(shapes) for others in below)


def _shapes_of_values(line: Line) -> set[tuple[int, str]]:
    """Each value's column, and its text with "0" for each run of digits."""
    values = [phrase for phrase in line.phrases if phrase.is_value]
    return {(phrase.first, re.sub(r"\d+", "0", phrase.text)) for phrase in values}


def _is_label(line: Line) -> bool:
    return len(line.phrases) == 1 and line.phrases[0].first == 0


def _is_ruled_off(layout: Layout, index: int) -> bool:
    """The first column often has no rules of its own."""
    if index >= len(layout.ruled_under):
        return False
    ruled = layout.ruled_under[index]
    if layout.width > 1 and not ruled.issuperset(range(1, layout.width)):
        return False
    return 0 in ruled or not any(0 in below for below in layout.ruled_under[index:][:_MOST_LINES])


def _above_rule(layout: Layout, data: list[int]) -> int | None:
    lines = layout.lines
    ends = [
        index + 1 for index in range(min(len(lines), _MOST_LINES)) if _is_ruled_off(layout, index)
    ]
    start = 0
    count = None
    for end in ends:
        band = lines[start:end]
        rows_of_data = [index for index in data if start <= index < end]
        labelled = [index for index in rows_of_data if lines[index].phrases[0].first == 0]
        if len(labelled) > 1 or (count is not None and labelled and not _is_bold(band)):
            break
        ends_bold = count is not None and _is_bold(lines[:count]) and not _is_bold(band)
        if ends_bold and rows_of_data and len(band) > _MOST_FULL_LINES:
            break
        if count is not None and all(map(_is_label, band)):
            break
        if _has_rows(layout, start, end):
            break
        count = end
        if not _has_level_below(layout, start, end):
            return count
        start = end
    # The rule may be the one under the headers of groups, with none under the last level.
    if count is not None and data and count < data[0] <= count + _MOST_FULL_LINES:
        return _above_data(layout, data[0])
    return count


def _has_rows(layout: Layout, start: int, end: int) -> bool:
    """The first rule may be the one over the totals, far below the header."""
    band = layout.lines[start:end]
    full = [line for line in band if len(line.phrases) >= layout.width]
    is_most_of_table = 2 * len(band) > len(layout.lines)
    return len(full) > _MOST_FULL_LINES and is_most_of_table


def _has_level_below(layout: Layout, start: int, end: int) -> bool:
    """Whether the band leaves columns that have no header of their own."""
    own = {
        phrase.first
        for line in layout.lines[start:end]
        for phrase in line.phrases
        if phrase.first == phrase.last
    }
    lacking = set(range(1, layout.width)) - own
    below = layout.lines[end : end + _MOST_FULL_LINES]
    named_below = {phrase.first for line in below for phrase in line.phrases if not phrase.is_value}
    return len(lacking) > 1 or bool(lacking & named_below)


def _above_data(layout: Layout, first_data: int) -> int | None:
    lines = layout.lines
    if first_data == 0:
        return None
    # The first row's text may start above its values. Then a space or the type sets it apart.
    for index in range(1, first_data):
        upper, lower = lines[index - 1], lines[index]
        is_apart = lower.top - upper.bottom > _BLANK_LINE * lower.size
        ends_bold = _is_bold([upper]) and not any(phrase.is_bold for phrase in lower.phrases)
        starts_row = (is_apart or ends_bold) and lower.phrases[0].first == 0
        if starts_row and not _has_level_below(layout, 0, index):
            return index
    full = [line for line in lines[:first_data] if len(line.phrases) >= layout.width]
    return first_data if len(full) <= _MOST_FULL_LINES else None


def _in_bold(layout: Layout) -> int:
    for index, line in enumerate(layout.lines[:_MOST_UNRULED_LINES]):
        if not _is_bold([line]):
            return index
    return 0


def _is_bold(lines: Sequence[Line]) -> bool:
    return all(phrase.is_bold for line in lines for phrase in line.phrases)
