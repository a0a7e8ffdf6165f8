"""Reads one block of a model's Markdown as its text, with the styles of each character."""

import re
from dataclasses import dataclass, field, replace
from html.parser import HTMLParser
from typing import NamedTuple

from lorgnette.documents.elements import Cell
from lorgnette.documents.markup.dialect import STYLE_TAGS, to_html

_SPAN = re.compile(r"[1-9]\d?")  # A cell spans up to 99 rows or columns.
_MOST_STYLES = 8  # of one character
_SYNONYMS = {"b": "strong", "i": "em", "del": "s"}


class Style(NamedTuple):
    tag: str  # its name in HTML
    target: str = ""  # of a link


Styles = tuple[Style, ...]  # from the outermost inwards
# This stands in place of the styles of a space or newline at which the model broke the line.
LINE_BREAK: Styles = (Style("br"),)


@dataclass
class StyledText:
    characters: list[str] = field(default_factory=list)
    styles: list[Styles] = field(default_factory=list)  # of each character

    @property
    def text(self) -> str:
        return "".join(self.characters)

    def add(self, text: str, styles: Styles) -> None:
        self.characters += text
        self.styles += [styles] * len(text)

    def stripped(self) -> "StyledText":
        text = self.text
        start = len(text) - len(text.lstrip())
        end = len(text.rstrip())
        return StyledText(self.characters[start:end], self.styles[start:end])

    def on_one_line(self) -> "StyledText":
        line = StyledText()
        stripped = self.stripped()
        for character, styles in zip(stripped.characters, stripped.styles, strict=True):
            if not character.isspace():
                line.add(character, styles)
            elif line.characters[-1] != " ":
                line.add(" ", styles)
            elif styles == LINE_BREAK:
                line.styles[-1] = LINE_BREAK
        return line


class Item(NamedTuple):
    content: StyledText
    depth: int
    number: str  # such as "3.", or "" for a bullet


class StyledCell(NamedTuple):
    cell: Cell
    content: StyledText


class Content(NamedTuple):
    whole: StyledText
    outside_cells: str
    items: list[Item]  # of its lists, without those that are empty
    cells: list[StyledCell]


def is_html_table(markdown: str) -> bool:
    return markdown.startswith("<table")


def read(markdown: str) -> Content:
    reader = _Reader()
    reader.feed(markdown if is_html_table(markdown) else to_html(markdown, links=True))
    reader.close()
    items = [item._replace(content=item.content.on_one_line()) for item in reader.items]
    cells = []
    for cell, content in reader.cells:
        line = content.on_one_line()
        cells.append(StyledCell(replace(cell, text=line.text), line))
    return Content(
        whole=reader.whole.stripped(),
        outside_cells=" ".join("".join(reader.outside_cells).split()),
        items=[item for item in items if item.content.characters],
        cells=cells,
    )


class _Reader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.whole = StyledText()
        self.outside_cells: list[str] = []
        self.items: list[Item] = []
        self.cells: list[StyledCell] = []
        self._styles: Styles = ()
        self._open_lists = 0
        self._after_break = False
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
        elif tag == "br":
            self._add("\n", LINE_BREAK)
            self._after_break = True
        elif tag in ("ul", "ol"):
            self._open_lists += 1
        elif tag == "li":
            number = attributes.get("data-number") or ""
            self.items.append(Item(StyledText(), self._open_lists - 1, number))
        elif (tag in STYLE_TAGS or tag == "a") and len(self._styles) < _MOST_STYLES:
            self._styles += (Style(_SYNONYMS.get(tag, tag), attributes.get("href") or ""),)

    def handle_endtag(self, tag: str) -> None:
        if tag in ("td", "th", "tr", "table"):
            self._in_cell = False
        elif tag in ("ul", "ol"):
            self._open_lists -= 1
        else:
            closed = _SYNONYMS.get(tag, tag)
            self._styles = tuple(style for style in self._styles if style.tag != closed)

    def handle_data(self, data: str) -> None:
        if self._after_break:
            data = data.removeprefix("\n")  # markdown-it writes one after each <br>.
            self._after_break = False
        self._add(data, self._styles)

    def _add(self, text: str, styles: Styles) -> None:
        self.whole.add(text, styles)
        if self._open_lists and self.items:
            self.items[-1].content.add(text, styles)
        if self._in_cell:
            self.cells[-1].content.add(text, styles)
        else:
            self.outside_cells.append(text)

    def _start_cell(self, attributes: dict[str, str | None], *, is_header: bool) -> None:
        self._styles = ()
        self._add(" ", ())
        self._row = max(0, self._row)  # The model may have left out the first <tr>.
        while self._first_free_row.get(self._column, 0) > self._row:
            self._column += 1
        rows = _span(attributes.get("rowspan"))
        columns = _span(attributes.get("colspan"))
        cell = Cell("", self._row, self._column, rows, columns, is_header)
        self.cells.append(StyledCell(cell, StyledText()))
        for column in range(self._column, self._column + columns):
            self._first_free_row[column] = self._row + rows
        self._in_cell = True


def _span(attribute: str | None) -> int:
    if attribute and _SPAN.fullmatch(attribute):
        return int(attribute)
    return 1
