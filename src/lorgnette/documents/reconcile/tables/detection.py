"""Tells which of some loose words may be a table, and whether they clearly are one."""

from collections import defaultdict
from collections.abc import Sequence

from lorgnette.documents.elements import Box, Cell
from lorgnette.documents.reconcile.tables import text_kinds
from lorgnette.documents.reconcile.tables.grid import Grid
from lorgnette.documents.reconcile.tables.layout import Layout
from lorgnette.documents.reconcile.tables.phrases import Line

# These lengths are shares of the font's size.
_COLUMN_GAP = 0.9
_WIDEST_ROW_SPACE = 2.5

_MOST_LONE_LINES = 3  # within a table, such as the title of a section or the rest of a cell
_FEWEST_ROWS = 3
_FEWEST_FILLED_SHARE = 0.6  # of the cells
_FEWEST_FILLED_IN_GRID = 0.25  # where rules part all columns; an empty form has fewer
_FEWEST_WORDS_OF_PROSE = 4  # in a line, on average
_MOST_INK = 0.02  # of the table's area; a chart has its curves or bars between the labels


def find_candidates(lines: Sequence[Line]) -> list[list[Line]]:
    """The runs of close lines of which most have several parts."""
    runs: list[list[Line]] = []
    last = -1  # the index of the last line in a run
    is_broken = True
    for index, line in enumerate(lines):
        is_far = line.top - lines[index - 1].bottom > _WIDEST_ROW_SPACE * line.size
        is_caption = text_kinds.starts_caption(line.text)
        is_broken = is_broken or is_far or is_caption or index - last > _MOST_LONE_LINES + 1
        if is_caption or not _has_parts(line):
            continue
        if is_broken:
            runs.append([line])
        else:
            runs[-1] += lines[last + 1 : index + 1]
        last = index
        is_broken = False
    return [run for run in runs if len(run) >= _FEWEST_ROWS]


def _has_parts(line: Line) -> bool:
    return any(
        right.box.left - left.box.right > _COLUMN_GAP * line.size or right.is_value
        for left, right in zip(line.phrases, line.phrases[1:], strict=False)
    )


def is_clear_table(layout: Layout, grid: Grid) -> bool:
    filled = [cell for cell in grid.cells if cell.text]
    if layout.problems or layout.width < 2 or len(grid.row_edges) <= _FEWEST_ROWS:
        return False
    is_fully_ruled = len(layout.ruled_separators) == layout.width - 1 and any(layout.ruled_under)
    least_share = _FEWEST_FILLED_IN_GRID if is_fully_ruled else _FEWEST_FILLED_SHARE
    if len(filled) < least_share * len(grid.cells):
        return False
    if layout.ruled_separators and any(layout.ruled_under):
        return not _has_drawing(layout, grid)
    return not (_is_prose(layout) or _is_list(layout, filled) or _has_drawing(layout, grid))


def _is_prose(layout: Layout) -> bool:
    """A page's columns of text have long lines, and two of them make no table."""
    lengths = defaultdict(list)
    for line in layout.lines:
        for phrase in line.phrases:
            lengths[phrase.first].append(len(phrase.tokens))
    short = [each for each in lengths.values() if sum(each) < _FEWEST_WORDS_OF_PROSE * len(each)]
    return not any(len(each) >= max(_FEWEST_ROWS, len(layout.lines) / 3) for each in short)


def _is_list(layout: Layout, filled: list[Cell]) -> bool:
    markers = [cell.text for cell in filled if cell.column == 0]
    return layout.width == 2 and all(map(text_kinds.is_list_marker, markers))


def _has_drawing(layout: Layout, grid: Grid) -> bool:
    """Looks at each line's strip, which the rules between rows do not touch."""
    left, right = grid.column_edges[0], grid.column_edges[-1]
    strips = [Box(left, line.top, right, line.bottom) for line in layout.lines]
    if sum(map(layout.rules.ink, strips)) > _MOST_INK * sum(strip.area for strip in strips):
        return True
    # The labels of two axes face each other across the chart, and no words head them.
    return all(phrase.is_value for line in layout.lines for phrase in line.phrases)
