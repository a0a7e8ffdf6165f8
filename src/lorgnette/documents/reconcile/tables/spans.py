"""Stretches cells over the empty places beside and below them that belong to them."""

from itertools import pairwise

from lorgnette.documents.reconcile.tables.layout import FilledCell, Layout
from lorgnette.documents.reconcile.tables.links import Link
from lorgnette.documents.reconcile.tables.phrases import Phrase

_OFF_CENTRE = 1.0  # of the font's size
_OFF_CENTRE_SHARE = 0.06  # of the span's width
_WIDEST_CENTRED_SPAN = 40  # columns to each side
_WRAPPED = 2.5  # a link's score
_MAY_BE_WRAPPED = 1.0
_NOT_WRAPPED = -2.5


def widen_to_rules(layout: Layout, filled: FilledCell, free: range) -> bool:
    """Where columns have rules, a cell reaches to the next ones. Returns whether it found them."""
    y = filled.phrases[0].y
    first = filled.first
    while first > free.start and not layout.has_rule_after(first - 1, y):
        first -= 1
    last = filled.last
    while last < free[-1] and not layout.has_rule_after(last, y):
        last += 1
    inner = [column for column in (first - 1, last) if 0 <= column < layout.width - 1]
    if not all(layout.has_rule_after(column, y) for column in inner):
        return False
    extents = layout.columns.extents
    has_frame = layout.rules.vertical_at(y, -1, extents[0].left + 1)
    if not inner and not (has_frame and layout.ruled_separators):
        return False
    filled.first, filled.last = first, last
    return True


def centred_range(layout: Layout, filled: FilledCell, free: range) -> tuple[int, int]:
    """The most columns that the cell is centred over, or else as many as the model gave it."""
    extents = layout.columns.extents
    x, _ = filled.box.centre
    size = filled.phrases[0].size
    firsts = range(max(free.start, filled.first - _WIDEST_CENTRED_SPAN), filled.first + 1)
    lasts = range(filled.last, min(free.stop, filled.last + _WIDEST_CENTRED_SPAN))
    centred = []
    for first in firsts:
        for last in lasts:
            left, right = extents[first].left, extents[last].right
            error = abs((left + right) / 2 - x)
            if error < max(_OFF_CENTRE * size, _OFF_CENTRE_SHARE * (right - left)):
                centred.append((last - first, -error, first, last))
    cell = layout.hints.cell_with(filled.text)
    models_width = cell.columns if cell else 0
    agreed = [choice for choice in centred if choice[0] + 1 == models_width > 1]
    if centred:
        _, _, first, last = max(agreed or centred)
        if last - first > filled.last - filled.first or agreed:
            return first, last
    starts_at_left = filled.box.left < extents[filled.first].left + size
    if starts_at_left and filled.first + models_width <= free.stop:
        return filled.first, max(filled.last, filled.first + models_width - 1)
    return filled.first, filled.last


def ruled_room(layout: Layout, filled_cells: list[FilledCell], index: int) -> range:
    """The free columns beside one of a line's filled cells, as far as other lines have rules there.

    A missing rule says that two cells are one only where the table mostly has one.
    """
    start = filled_cells[index - 1].last + 1 if index else 0
    stop = filled_cells[index + 1].first if index + 1 < len(filled_cells) else layout.width
    first = filled_cells[index].first
    while first > start and first - 1 in layout.ruled_separators:
        first -= 1
    last = filled_cells[index].last
    while last + 1 < stop and last in layout.ruled_separators:
        last += 1
    return range(first, last + 1)


def widen_row(layout: Layout, filled_cells: list[FilledCell]) -> None:
    """Takes the filled cells of one row of the body, from left to right."""
    if len(filled_cells) == layout.width or (len(filled_cells) == 1 and filled_cells[0].last == 0):
        return
    for index, filled in enumerate(filled_cells):
        if widen_to_rules(layout, filled, ruled_room(layout, filled_cells, index)):
            continue
        if len(filled_cells) == 1 and 0 < filled.first < filled.last:
            filled.first, filled.last = centred_range(layout, filled, range(layout.width))


def join_down(
    layout: Layout, rows: list[range], filled_cells: list[FilledCell], links: list[Link]
) -> list[FilledCell]:
    """Makes the cells that span rows. The filled cells come by row, and each has one row so far."""
    scores = {(link.upper, link.lower): link.score for link in links}
    owner = {
        (filled.first_row, column): filled for filled in filled_cells for column in filled.columns
    }
    # For each row but the last, the columns that have a rule under it.
    ruled = [layout.ruled_under[row[-1]] for row in rows[:-1]]
    for column in range(layout.width):
        starts = [0] + [row + 1 for row, columns in enumerate(ruled) if column in columns]
        for start, stop in pairwise([*starts, len(rows)]):
            if stop - start > 1:
                _join_band(layout, rows, range(start, stop), column, owner, scores)
    for filled in filled_cells:
        if filled.phrases and filled.first_row == filled.last_row:
            _span_like_model(layout, rows, filled, owner, ruled)
    return [filled for filled in filled_cells if filled.phrases]


_Owners = dict[tuple[int, int], FilledCell]


def _join_band(
    layout: Layout,
    rows: list[range],
    band: range,
    column: int,
    owner: _Owners,
    scores: dict[tuple[Phrase, Phrase], float],
) -> None:
    """Takes the rows that lie between two rules of one column."""
    found = [owner[row, column] for row in band if (row, column) in owner]
    if not found or any(filled.first_row != filled.last_row for filled in found):
        return
    links = [scores.get((a.phrases[-1], b.phrases[0]), _NOT_WRAPPED) for a, b in pairwise(found)]
    has_rules_elsewhere = all(layout.stroked_under[rows[row][-1]] for row in band[:-1])
    if has_rules_elsewhere:
        # A text in each row may well be a cell in each row, in a column that has few rules.
        least_score = _NOT_WRAPPED if len(found) < len(band) else _MAY_BE_WRAPPED
        is_one_cell = all(score > least_score for score in links)
        # A value that spans is repeated in each row, so it needs more than a missing rule.
        if (
            column > 0
            and found[0].phrases[0].is_value
            and column - 1 not in layout.ruled_separators
        ):
            is_one_cell = is_one_cell and _is_centred(layout, rows, band, found)
    else:
        is_label = column == 0 and all(score > 0 for score in links)
        is_one_cell = is_label and _is_centred(layout, rows, band, found)
    if is_one_cell:
        _merge(found, band, owner)
        return
    upper = found[0]
    for lower, score in zip(found[1:], links, strict=True):
        is_wrapped = column == 0 and score >= _WRAPPED and lower.first_row == upper.last_row + 1
        is_wrapped = is_wrapped and _is_in_cell_order(upper, lower)
        if not (
            is_wrapped
            and _merge([upper, lower], range(upper.first_row, lower.first_row + 1), owner)
        ):
            upper = lower


def _is_in_cell_order(upper: FilledCell, lower: FilledCell) -> bool:
    return lower.phrases[0].tokens[0].word.order == upper.phrases[-1].tokens[-1].word.order + 1


def _is_centred(
    layout: Layout, rows: list[range], band: range, filled_cells: list[FilledCell]
) -> bool:
    top = layout.lines[rows[band[0]][0]].y
    bottom = layout.lines[rows[band[-1]][-1]].y
    first, last = filled_cells[0].phrases[0], filled_cells[-1].phrases[-1]
    return abs(first.y + last.y - top - bottom) / 2 < first.size / 2


def _merge(filled_cells: list[FilledCell], band: range, owner: _Owners) -> bool:
    """Gives the first cell the others' phrases and the band's rows, if nothing is in the way."""
    kept = filled_cells[0]
    places = [(row, column) for row in band for column in kept.columns]
    own = set(map(id, filled_cells))
    if any(filled.columns != kept.columns for filled in filled_cells):
        return False
    if any(place in owner and id(owner[place]) not in own for place in places):
        return False
    for filled in filled_cells[1:]:
        kept.phrases += filled.phrases
        filled.phrases = []
    kept.first_row, kept.last_row = band[0], band[-1]
    owner.update(dict.fromkeys(places, kept))
    return True


def _span_like_model(
    layout: Layout, rows: list[range], filled: FilledCell, owner: _Owners, ruled: list[set[int]]
) -> None:
    """A value never spans on the model's word alone, since that would repeat it in other rows."""
    if filled.phrases[0].is_value and filled.first > 0:
        return
    cell = layout.hints.cell_with(filled.text)
    if cell is None or not 1 < cell.rows <= len(rows):
        return
    for top in dict.fromkeys(
        (
            filled.first_row - (cell.rows - 1) // 2,
            filled.first_row - cell.rows // 2,
            filled.first_row,
        )
    ):
        band = range(top, top + cell.rows)
        if top < 0 or band.stop > len(rows) or any(filled.first in ruled[row] for row in band[:-1]):
            continue
        is_placed = top == filled.first_row or _is_centred(layout, rows, band, [filled])
        if is_placed and _merge([filled], band, owner):
            return
