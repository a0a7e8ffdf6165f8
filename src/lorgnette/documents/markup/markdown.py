"""Parses the answer of a model that writes Markdown, with its tables in pipes or in HTML."""

import re
from dataclasses import replace
from html.parser import HTMLParser

from markdown_it import MarkdownIt
from markdown_it.token import Token

from lorgnette.documents.elements import Cell, Element, ElementKind

# With references on, a line like "[1]: Smith" would be taken for a link's target and vanish.
_MARKDOWN = MarkdownIt().enable("table").disable("reference")
_KINDS: dict[str, ElementKind] = {
    "heading_open": "heading",
    "bullet_list_open": "list",
    "ordered_list_open": "list",
    "fence": "code",
    "code_block": "code",
}
_DISPLAY_FORMULA = re.compile(r"\s*\$\$([^$]+)\$\$")
_SPAN = re.compile(r"[1-9]\d?")  # A cell spans up to 99 rows or columns.


def parse(answer: str) -> list[Element]:
    """Cuts the answer where each top-level block starts, so that no line is lost."""
    lines = re.split(r"\r\n?|\n", answer)
    first_tokens: dict[int, Token | None] = {0: None}  # by the line at which the block starts
    for token in _MARKDOWN.parse(answer):
        if token.map and token.level == 0:
            first_tokens[token.map[0]] = token
    starts = list(first_tokens)
    elements = []
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=True):
        markdown = "\n".join(lines[start:end]).lstrip("\n").rstrip()
        if markdown:
            elements.append(_element(first_tokens[start], markdown))
    return elements


def _element(first_token: Token | None, markdown: str) -> Element:
    formula = _DISPLAY_FORMULA.fullmatch(markdown)
    if formula:
        return Element("formula", formula[1].strip(), models_markdown=markdown)
    html = _TextAndCells()
    html.feed(_MARKDOWN.render(markdown))
    html.close()
    cells = tuple(replace(cell, text=" ".join(cell.text.split())) for cell in html.cells)
    outside = html.text_outside_cells.strip()
    if cells and not outside:
        return Element("table", cells=cells, models_markdown=markdown)
    element = Element("text", html.text.strip() or markdown, models_markdown=markdown)
    if first_token is not None and first_token.type == "html_block" and cells:
        return replace(element, cells=cells, text_outside_cells=outside)
    if first_token is None or first_token.type not in _KINDS:
        return element
    element = replace(element, kind=_KINDS[first_token.type])
    if element.kind == "heading":
        element = replace(element, level=int(first_token.tag.removeprefix("h")))
    return element


class _TextAndCells(HTMLParser):
    """Collects the text of some HTML, and the cells of any table in it."""

    def __init__(self) -> None:
        super().__init__()
        self.text = ""
        self.text_outside_cells = ""
        self.cells: list[Cell] = []
        self._row = -1
        self._column = 0
        self._in_cell = False
        self._first_free_row: dict[int, int] = {}  # by column

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = dict(attrs)
        if tag == "tr":
            self._row += 1
            self._column = 0
        elif tag in ("td", "th"):
            self._start_cell(attributes, is_header=tag == "th")
        if tag in ("td", "th", "br", "img"):
            self.handle_data(attributes.get("alt") or " ")

    def handle_endtag(self, tag: str) -> None:
        if tag in ("td", "th", "tr", "table"):
            self._in_cell = False

    def handle_data(self, data: str) -> None:
        self.text += data
        if self._in_cell:
            self.cells[-1] = replace(self.cells[-1], text=self.cells[-1].text + data)
        else:
            self.text_outside_cells += data

    def _start_cell(self, attributes: dict[str, str | None], *, is_header: bool) -> None:
        self._row = max(0, self._row)  # The model may have left out the first <tr>.
        while self._first_free_row.get(self._column, 0) > self._row:
            self._column += 1
        rows = _span(attributes.get("rowspan"))
        columns = _span(attributes.get("colspan"))
        self.cells.append(Cell("", self._row, self._column, rows, columns, is_header))
        for column in range(self._column, self._column + columns):
            self._first_free_row[column] = self._row + rows
        self._in_cell = True


def _span(attribute: str | None) -> int:
    if attribute and _SPAN.fullmatch(attribute):
        return int(attribute)
    return 1
