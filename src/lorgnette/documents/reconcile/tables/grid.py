"""Turns a table's lines into cells that tile a grid."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from lorgnette.documents.elements import Box, Cell
from lorgnette.documents.reconcile.tables import text_kinds
from lorgnette.documents.reconcile.tables.header import build_header
from lorgnette.documents.reconcile.tables.header_end import count_header_lines
from lorgnette.documents.reconcile.tables.layout import FilledCell, Layout
from lorgnette.documents.reconcile.tables.links import find_links
from lorgnette.documents.reconcile.tables.phrases import Phrase
from lorgnette.documents.reconcile.tables.rows import find_rows
from lorgnette.documents.reconcile.tables.spans import join_down, widen_row
from lorgnette.documents.reconcile.tables.tokens import spell_tokens
from lorgnette.documents.sources.text_layer import Word

_SHARED_CELL_GAP = 1.0  # of the font's size
_SHARED_CELL = (
    "has a table in which some values fit no column, and share a cell. Compare it with the original"
)

CellWords = Mapping[tuple[int, int], Sequence[Word]]  # by a filled cell's row and column


class Grid(NamedTuple):
    cells: list[Cell]  # by row and column
    row_edges: list[float]
    column_edges: list[float]
    cell_words: CellWords

    def box_of(self, cell: Cell) -> Box:
        return Box(
            self.column_edges[cell.column],
            self.row_edges[cell.row],
            self.column_edges[cell.column + cell.columns],
            self.row_edges[cell.row + cell.rows],
        )


def build_grid(layout: Layout) -> Grid:
    header_lines = count_header_lines(layout)
    header = build_header(layout, header_lines)
    header_rows = max((filled.last_row + 1 for filled in header), default=0)

    links = find_links(layout, header_lines)
    rows = find_rows(layout, header_lines, links)
    body = []
    for number, row in enumerate(rows):
        phrases = [phrase for index in row for phrase in layout.lines[index].phrases]
        filled_cells = _cells_of_row(phrases, number)
        widen_row(layout, filled_cells)
        body += filled_cells
    body = join_down(layout, rows, body, links)
    for filled in body:
        filled.first_row += header_rows
        filled.last_row += header_rows
        if _has_two_values_abreast(filled):
            layout.doubt(_SHARED_CELL)

    height = header_rows + len(rows)
    rows_marked_as_header = header_rows or _header_rows_by_model(layout, body)
    cells = _tile(layout, header + body, height, rows_marked_as_header)
    words = {(filled.first_row, filled.first): _words_of(filled) for filled in header + body}
    return Grid(cells, _row_edges(layout, header_rows, rows), _column_edges(layout), words)


def _words_of(filled: FilledCell) -> list[Word]:
    return list(dict.fromkeys(token.word for phrase in filled.phrases for token in phrase.tokens))


def _cells_of_row(phrases: list[Phrase], row: int) -> list[FilledCell]:
    filled_cells: list[FilledCell] = []
    for phrase in sorted(phrases, key=lambda phrase: phrase.first):
        if not filled_cells or phrase.first > filled_cells[-1].last:
            filled_cells.append(FilledCell([], phrase.first, phrase.last, row, row))
        filled_cells[-1].phrases.append(phrase)
        filled_cells[-1].last = max(filled_cells[-1].last, phrase.last)
    place = {phrase: index for index, phrase in enumerate(phrases)}
    for filled in filled_cells:
        filled.phrases.sort(key=place.__getitem__)
    return filled_cells


def _has_two_values_abreast(filled: FilledCell) -> bool:
    for left, right in pairwise(filled.phrases):
        is_apart = right.box.left - left.box.right > _SHARED_CELL_GAP * left.size
        is_level = abs(left.y - right.y) < left.size / 2
        are_numbers = text_kinds.is_number(left.text) and text_kinds.is_number(right.text)
        if is_apart and is_level and are_numbers and right.text[0] not in "([":
            return True
    return False


def _header_rows_by_model(layout: Layout, body: list[FilledCell]) -> int:
    """Where nothing sets the first row apart, it is a header if the model says so."""
    cells = [layout.hints.cell_with(filled.text) for filled in body if filled.first_row == 0]
    return int(2 * sum(cell is not None and cell.header for cell in cells) > len(cells))


def _tile(
    layout: Layout, filled_cells: list[FilledCell], height: int, header_rows: int
) -> list[Cell]:
    cells = []
    taken: set[tuple[int, int]] = set()
    for filled in filled_cells:
        tokens = [token for phrase in filled.phrases for token in phrase.tokens]
        text = spell_tokens(tokens, layout.hints.text)
        rows = range(filled.first_row, filled.last_row + 1)
        is_header = filled.first_row < header_rows
        cells.append(
            Cell(text, filled.first_row, filled.first, len(rows), len(filled.columns), is_header)
        )
        taken.update((row, column) for row in rows for column in filled.columns)
    for row in range(height):
        empty = [column for column in range(layout.width) if (row, column) not in taken]
        cells += [Cell("", row, column, header=row < header_rows) for column in empty]
    return sorted(cells, key=lambda cell: (cell.row, cell.column))


def _row_edges(layout: Layout, header_rows: int, rows: list[range]) -> list[float]:
    lines = layout.lines
    edges = [lines[0].top - lines[0].size / 2]
    edges += [(lines[row[0] - 1].bottom + lines[row[0]].top) / 2 for row in rows if row[0] > 0]
    edges.append(lines[-1].bottom + lines[-1].size / 2)
    # The header's levels have no common heights, so they get equal shares of it.
    step = (edges[1] - edges[0]) / max(1, header_rows)
    edges[1:1] = [edges[0] + step * level for level in range(1, header_rows)]
    return edges


def _column_edges(layout: Layout) -> list[float]:
    extents = layout.columns.extents
    margin = layout.lines[0].size
    between = [(left.right + right.left) / 2 for left, right in pairwise(extents)]
    return [extents[0].left - margin, *between, extents[-1].right + margin]
