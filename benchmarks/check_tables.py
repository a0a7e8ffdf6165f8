"""Finds the tables in a page's Markdown, for the checks of `checks.py`."""

import re
from dataclasses import dataclass, field
from html.parser import HTMLParser
from itertools import groupby
from typing import NamedTuple


class Place(NamedTuple):
    row: int
    column: int


@dataclass(eq=False)
class Cell:
    text: str = ""
    is_heading: bool = False


@dataclass
class Table:
    # A merged cell is the same object at each of the places that it covers.
    cells: dict[Place, Cell] = field(default_factory=dict)

    def neighbour(self, place: Place, rows: int, columns: int) -> Cell | None:
        """Takes steps of so many rows and columns until it has left the cell at `place`."""
        cell = self.cells[place]
        while self.cells.get(place) is cell:
            place = Place(place.row + rows, place.column + columns)
        return self.cells.get(place)

    def column_down_to(self, place: Place) -> list[Cell]:
        return self._cells_at([Place(row, place.column) for row in range(place.row + 1)])

    def row_up_to(self, place: Place) -> list[Cell]:
        return self._cells_at([Place(place.row, column) for column in range(place.column + 1)])

    def _cells_at(self, places: list[Place]) -> list[Cell]:
        return [self.cells[place] for place in places if place in self.cells]


def find_tables(markdown: str) -> list[Table]:
    return _pipe_tables(markdown) + _html_tables(markdown)


def _pipe_tables(markdown: str) -> list[Table]:
    """Any two or more lines in a row that each hold a pipe count as a table."""
    tables = []
    for has_pipes, group in groupby(markdown.splitlines(), key=lambda line: "|" in line):
        lines = list(group)
        if has_pipes and len(lines) > 1:
            tables.append(_pipe_table(lines))
    return tables


def _pipe_table(lines: list[str]) -> Table:
    """The first row and the first column are the headings."""
    table = Table()
    lines_without_rules = [line for line in lines if line.strip("-:| ")]
    for row, line in enumerate(lines_without_rules):
        texts = line.strip().removeprefix("|").removesuffix("|").split("|")
        for column, text in enumerate(texts):
            table.cells[Place(row, column)] = Cell(text, is_heading=row == 0 or column == 0)
    return table


def _html_tables(markdown: str) -> list[Table]:
    parser = _HtmlTableParser()
    for html in re.findall(r"<table\b.*?(?:</table>|\Z)", markdown, re.DOTALL | re.IGNORECASE):
        parser.feed(html)
    return parser.tables


class _HtmlTableParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.tables: list[Table] = []
        self._row = -1
        self._in_head = False
        self._open_cell: Cell | None = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "table":
            self.tables.append(Table())
            self._row = -1
        elif tag in ("thead", "tbody"):
            self._in_head = tag == "thead"
        elif tag == "tr":
            self._row += 1
        elif tag == "br":
            self.handle_data(" ")
        elif tag in ("td", "th") and self.tables:
            attributes = dict(attrs)
            self._open_cell = Cell(is_heading=tag == "th" or self._in_head)
            rows = _span(attributes.get("rowspan"))
            columns = _span(attributes.get("colspan"))
            self._place(self._open_cell, rows, columns)

    def handle_endtag(self, tag: str) -> None:
        if tag in ("td", "th", "table"):
            self._open_cell = None
        if tag in ("thead", "table"):
            self._in_head = False

    def handle_data(self, data: str) -> None:
        if self._open_cell is not None:
            self._open_cell.text += data

    def _place(self, cell: Cell, rows: int, columns: int) -> None:
        """Puts a cell at the row's first free place, which cells from above may have pushed on."""
        cells = self.tables[-1].cells
        first_column = 0
        while Place(self._row, first_column) in cells:
            first_column += 1
        for row in range(self._row, self._row + rows):
            for column in range(first_column, first_column + columns):
                cells[Place(row, column)] = cell


def _span(attribute: str | None) -> int:
    """A span that is missing, malformed or above 999 counts as 1."""
    if attribute is None or not re.fullmatch(r"\d{1,3}", attribute):
        return 1
    return max(1, int(attribute))
