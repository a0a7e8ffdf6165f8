"""A model's answer as blocks, in whichever markup it writes."""

import re
from html.parser import HTMLParser

from markdown_it import MarkdownIt

from lorgnette.documents import doctags
from lorgnette.documents.page import Block, Cell, table_text

_MARKDOWN = MarkdownIt().enable("table").disable("reference")
_KINDS = {
    "heading": "heading",
    "bullet_list": "list",
    "ordered_list": "list",
    "fence": "code",
    "code_block": "code",
}


def parse(raw: str, markup: str) -> list[Block]:
    if markup == "doctags":
        return doctags.parse(raw)
    lines = re.split(r"\r\n?|\n", raw)
    starts = {0: "text"} | {t.map[0]: t.type for t in _MARKDOWN.parse(raw) if t.map and not t.level}
    ends = [*list(starts)[1:], len(lines)]
    pieces = (
        (kind, "\n".join(lines[start:end]).strip("\n"))
        for (start, kind), end in zip(starts.items(), ends, strict=True)
    )
    return [
        _block(_KINDS.get(kind.removesuffix("_open"), "text"), text.rstrip())
        for kind, text in pieces
        if text.strip()
    ]


def _block(kind: str, markdown: str) -> Block:
    if formula := re.fullmatch(r"\s*\$\$([^$]+)\$\$", markdown):
        return Block("formula", markdown, formula[1].strip())
    reader = _Reader()
    reader.feed(_MARKDOWN.render(markdown))
    reader.close()
    if reader.cells and not reader.outside.strip():
        cells = tuple(Cell(" ".join(text.split()), *place) for text, place in reader.cells)
        return Block("table", markdown, table_text(cells), cells=cells)
    return Block(kind, markdown, reader.everything.strip() or markdown)


class _Reader(HTMLParser):
    """The text of rendered Markdown, and the cells of its table, which models write with pipes or in HTML."""

    def __init__(self) -> None:
        super().__init__()
        self.everything = self.outside = ""
        self.cells: list[tuple[str, tuple[int, int, int, int, bool]]] = []
        self._row, self._column, self._in_cell = -1, 0, False
        self._covered_to: dict[int, int] = {}  # by column, the row past a cell from above

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "tr":
            self._row, self._column = self._row + 1, 0
        elif tag in ("td", "th"):
            spans = {
                name: int(value)
                for name, value in attrs
                if value and re.fullmatch(r"[1-9]\d?", value)
            }
            rows, columns, self._row = (
                spans.get("rowspan", 1),
                spans.get("colspan", 1),
                max(0, self._row),
            )
            while self._covered_to.get(self._column, 0) > self._row:
                self._column += 1
            self.cells.append(("", (self._row, self._column, rows, columns, tag == "th")))
            self._covered_to |= dict.fromkeys(
                range(self._column, self._column + columns), self._row + rows
            )
            self._in_cell = True
        if tag in ("td", "th", "br", "img"):
            self.handle_data(dict(attrs).get("alt") or " ")

    def handle_endtag(self, tag: str) -> None:
        self._in_cell &= tag not in ("td", "th", "tr", "table")

    def handle_data(self, data: str) -> None:
        self.everything += data
        if self._in_cell:
            self.cells[-1] = self.cells[-1][0] + data, self.cells[-1][1]
        else:
            self.outside += data
