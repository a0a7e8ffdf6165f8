"""Makes the header's cells. It has no rows to follow: each column stacks its own lines."""

from collections.abc import Sequence
from itertools import combinations

from lorgnette.documents.reconcile.tables.hints import Hint
from lorgnette.documents.reconcile.tables.layout import FilledCell, Layout
from lorgnette.documents.reconcile.tables.phrases import Line, Phrase
from lorgnette.documents.reconcile.tables.spans import centred_range, ruled_room, widen_to_rules

_WIDEST_LEADING = 1.2  # of the font's size, between two lines of one cell
_HALF_LINE = 0.75  # likewise, at the most


def build_header(layout: Layout, count: int) -> list[FilledCell]:
    """Takes the table's first `count` lines. The filled cells have their rows, counted from 0."""
    lines = layout.lines[:count]
    for line in lines:
        _widen_ruled_phrases(layout, line, lines)
    groups = _repeated_groups(lines)
    filled_cells = _stack(layout, lines, groups)
    for filled in filled_cells:
        _widen(layout, filled, filled_cells, groups)
    _set_levels(layout, filled_cells)
    return filled_cells


def _widen_ruled_phrases(layout: Layout, line: Line, header: Sequence[Line]) -> None:
    filled_cells = [FilledCell([phrase], phrase.first, phrase.last) for phrase in line.phrases]
    for index, phrase in enumerate(line.phrases):
        filled = filled_cells[index]
        room = ruled_room(layout, filled_cells, index)
        if phrase.is_turned or not widen_to_rules(layout, filled, room):
            continue
        if not _is_amid_others(phrase, filled.columns, header):
            phrase.first, phrase.last = filled.first, filled.last


def _is_amid_others(phrase: Phrase, columns: range, header: Sequence[Line]) -> bool:
    """Where cells of different heights are centred, the next one's lines lie half a line off."""
    return any(
        other is not phrase
        and other.first in columns
        and abs(other.y - phrase.y) < _HALF_LINE * phrase.size
        for line in header
        for other in line.phrases
    )


def _repeated_groups(lines: Sequence[Line]) -> dict[Phrase, range]:
    """Two phrases over "Men Women Men Women" are each the header of two columns."""
    groups: dict[Phrase, range] = {}
    for upper_line, lower_line in combinations(lines, 2):
        uppers = [phrase for phrase in upper_line.phrases if phrase.first > 0]
        lowers = [phrase for phrase in lower_line.phrases if phrase.first > 0]
        for upper, columns in _periods(uppers, lowers):
            if len(columns) > len(groups.get(upper, ())):
                groups[upper] = columns
    return groups


def _periods(uppers: list[Phrase], lowers: list[Phrase]) -> list[tuple[Phrase, range]]:
    """Finds the stretch of `lowers` that repeats once under each of `uppers`."""
    count = len(uppers)
    # Uppers that repeat too are only one more line of their own columns' headers.
    if count < 2 or len({phrase.text for phrase in uppers}) < count:
        return []
    texts = [phrase.text for phrase in lowers]
    for period in range(len(lowers) // count, 1, -1):
        for start in range(len(lowers) - period * count + 1):
            pattern = texts[start : start + period]
            if len(set(pattern)) == 1 or texts[start : start + period * count] != pattern * count:
                continue
            firsts = range(start, start + period * count, period)
            ranges = [range(lowers[at].first, lowers[at + period - 1].last + 1) for at in firsts]
            pairs = list(zip(uppers, ranges, strict=True))
            if all(upper.first in columns and upper.last in columns for upper, columns in pairs):
                return pairs
    return []


def _stack(layout: Layout, lines: Sequence[Line], groups: dict[Phrase, range]) -> list[FilledCell]:
    filled_cells: list[FilledCell] = []
    lowest: dict[int, FilledCell] = {}
    for index, line in enumerate(lines):
        for phrase in line.phrases:
            above = {id(lowest[c]): lowest[c] for c in phrase.columns if c in lowest}
            filled = next(iter(above.values())) if len(above) == 1 else None
            if filled is None or not _continues(layout, filled, phrase, lines[index:], groups):
                filled = FilledCell([], phrase.first, phrase.last)
                filled_cells.append(filled)
            filled.phrases.append(phrase)
            filled.first = min(filled.first, phrase.first)
            filled.last = max(filled.last, phrase.last)
            lowest.update(dict.fromkeys(filled.columns, filled))
    return filled_cells


def _continues(
    layout: Layout,
    filled: FilledCell,
    phrase: Phrase,
    rest: Sequence[Line],
    groups: dict[Phrase, range],
) -> bool:
    """`rest` is the phrase's line and those of the header below it."""
    upper = filled.phrases[-1]
    if upper in rest[0].phrases:
        return True
    if upper in groups or layout.rules_between(upper, phrase):
        return False
    hint = layout.hints.between(upper.text, phrase.text)
    is_far = phrase.box.top - upper.box.bottom > _WIDEST_LEADING * phrase.size
    if is_far and hint is not Hint.TOGETHER:
        return False
    if hint is Hint.APART and phrase.is_value and not upper.is_value and phrase.text[0] not in "([":
        return False
    if filled.first < filled.last:
        sibling = _find_sibling(filled, phrase, rest)
        if sibling is None:
            return hint is not Hint.APART or phrase.columns == filled.columns
        # The cell heads a group of columns, but the phrase may still be its short last line.
        is_centred = abs(phrase.x - upper.x) < phrase.size / 2
        return is_centred and sibling not in rest[0].phrases and sibling.box.top > phrase.y
    if hint is Hint.APART:
        cell = layout.hints.cell_with(filled.text)
        return cell is None or cell.columns == 1 or not _has_room(filled, rest[0], layout)
    return True


def _find_sibling(filled: FilledCell, phrase: Phrase, lines: Sequence[Line]) -> Phrase | None:
    """The first phrase that stands under the cell too, but in other columns than `phrase`."""
    for line in lines:
        for other in line.phrases:
            is_under_cell = other.first <= filled.last and filled.first <= other.last
            if is_under_cell and (other.last < phrase.first or other.first > phrase.last):
                return other
    return None


def _has_room(filled: FilledCell, line: Line, layout: Layout) -> bool:
    """Whether a column beside the cell starts its header only at this line."""
    upper = filled.phrases[-1]
    taken = {
        column
        for earlier in layout.lines[: layout.lines.index(line)]
        for phrase in earlier.phrases
        if phrase.box.bottom > upper.box.top
        for column in phrase.columns
    }
    return any(0 < c < layout.width and c not in taken for c in (filled.first - 1, filled.last + 1))


def _widen(
    layout: Layout, filled: FilledCell, filled_cells: list[FilledCell], groups: dict[Phrase, range]
) -> None:
    """A group's header is mostly narrower than its columns."""
    box = filled.box
    phrase = filled.phrases[-1]
    beside = [
        other
        for other in filled_cells
        if other is not filled and other.phrases[0].box.top < phrase.y
        if other.phrases[-1].box.bottom > box.top + phrase.size / 4
    ]
    first = max((other.last + 1 for other in beside if other.last < filled.first), default=0)
    last = min((other.first for other in beside if other.first > filled.last), default=layout.width)
    free = range(first, last)
    if widen_to_rules(layout, filled, free):
        return
    below = [other for other in filled_cells if other.phrases[0].y > phrase.box.bottom]
    children = [
        other for other in below if other.first <= filled.last and filled.first <= other.last
    ]
    if not children:
        return
    rules = layout.rules_between(phrase, children[0].phrases[0])
    if rules:
        ruled = layout.columns_under(rules) | set(filled.columns)
        is_its_own = 0 not in ruled and ruled.issubset(free)
        if is_its_own:
            filled.first, filled.last = min(ruled), max(ruled)
            return
        free = range(max(free.start, min(ruled)), min(free.stop, max(ruled) + 1))
    if phrase in groups:
        filled.first = min(filled.first, max(groups[phrase][0], free[0]))
        filled.last = max(filled.last, min(groups[phrase][-1], free[-1]))
        return
    if filled.first > 0:
        free = range(max(1, free.start), free.stop)
    filled.first, filled.last = centred_range(layout, filled, free)


def _set_levels(layout: Layout, filled_cells: list[FilledCell]) -> None:
    """A cell starts under those above it, and reaches down to the next one or to the body."""
    depths = [0] * layout.width
    for filled in filled_cells:
        filled.first_row = max(depths[column] for column in filled.columns)
        for column in filled.columns:
            depths[column] = filled.first_row + 1
    starts = [max(depths)] * layout.width
    for filled in reversed(filled_cells):
        filled.last_row = min(starts[column] for column in filled.columns) - 1
        for column in filled.columns:
            starts[column] = filled.first_row
