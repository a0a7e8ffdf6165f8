"""How list items are indented and cells are arranged, whatever the format."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import replace

from lorgnette.documents.elements import Cell


class Indenter:
    """Takes the items of a list in order. An item starts under the text of its parent."""

    def __init__(self) -> None:
        self._marker_widths: list[int] = []  # of the last item and those around it
        self._own_depths: list[int] = []  # likewise; a text may begin within a list

    @property
    def depth(self) -> int:
        """The last item's. It is at most one more than that of the item before."""
        return len(self._marker_widths) - 1

    @property
    def under_text(self) -> str:
        """The indentation of the last item's text."""
        return " " * sum(self._marker_widths)

    def add(self, depth: int, marker: str) -> str:
        """Returns the item's indentation."""
        outer = bisect_left(self._own_depths, depth)
        self._own_depths[outer:] = [depth]
        del self._marker_widths[outer:]
        indentation = self.under_text
        self._marker_widths.append(len(marker) + 1)
        return indentation


def rows_of(cells: Iterable[Cell]) -> list[list[Cell]]:
    """The cells that start in each row, with an empty one wherever a gap would shift the next."""
    ordered = sorted(cells, key=lambda cell: (cell.row, cell.column))
    if not ordered:
        return []
    rows: list[list[Cell]] = [[] for _ in range(ordered[-1].row + 1)]
    for cell in _with_gaps_filled(ordered):
        rows[cell.row].append(cell)
    return rows


def _with_gaps_filled(cells: list[Cell]) -> Iterator[Cell]:
    first_free_row: dict[int, int] = {}  # by column
    row = 0
    next_column = 0
    for cell in cells:
        if cell.row != row:
            row = cell.row
            next_column = 0
        for column in range(next_column, cell.column):
            if first_free_row.get(column, 0) <= row:
                yield replace(cell, text="", column=column, rows=1, columns=1)
        yield cell
        next_column = cell.column + cell.columns
        for column in range(cell.column, next_column):
            first_free_row[column] = row + cell.rows
