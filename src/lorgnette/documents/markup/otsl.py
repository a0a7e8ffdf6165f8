"""OTSL, in which DocTags write a table: one tag for each place in the grid, row by row."""

import re
from dataclasses import dataclass, replace

from lorgnette.documents.elements import Cell

# A cell with text: a plain one, a column's header, a row's header, or the title of a section.
FILLED_CELL_TAGS = {"fcel", "ched", "rhed", "srow"}
# A place that belongs to the cell so many rows up and columns to the left.
_SPAN_TAGS = {"lcel": (0, 1), "ucel": (1, 0), "xcel": (1, 0)}
_EMPTY_CELL = "ecel"
_END_OF_ROW = "nl"
TAGS = {*FILLED_CELL_TAGS, *_SPAN_TAGS, _EMPTY_CELL, _END_OF_ROW}
# DocTags have no line break of their own, and the model sometimes writes HTML's.
LINE_BREAK = re.compile(r"<br ?/?>")


@dataclass
class GridPlace:
    tag: str
    text: str = ""


def to_cells(places: list[GridPlace]) -> tuple[Cell, ...]:
    """Rows may differ in length. A span that has no cell to extend becomes an empty cell."""
    cells: list[Cell] = []
    cell_index_at: dict[tuple[int, int], int] = {}
    row = 0
    column = 0
    for place in places:
        if place.tag == _END_OF_ROW:
            if column > 0:  # An empty row is skipped.
                row += 1
            column = 0
            continue
        index = None
        if place.tag in _SPAN_TAGS:
            up, left = _SPAN_TAGS[place.tag]
            index = cell_index_at.get((row - up, column - left))
        if index is None:
            index = len(cells)
            text = _with_line_breaks(place.text)
            cells.append(Cell(text, row, column, header=place.tag == "ched"))
        else:
            cell = cells[index]
            rows = max(cell.rows, row - cell.row + 1)
            columns = max(cell.columns, column - cell.column + 1)
            cells[index] = replace(cell, rows=rows, columns=columns)
        cell_index_at[row, column] = index
        column += 1
    return tuple(cells)


def _with_line_breaks(text: str) -> str:
    lines = (" ".join(line.split()) for line in LINE_BREAK.split(text))
    return "\n".join(filter(None, lines))
