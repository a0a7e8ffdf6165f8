"""DocTags to blocks, keeping every word whatever the state of the markup.

docling-core's parser drops an element that is not closed, text outside the elements that it knows and anything in angle
brackets, and it raises on a ragged table. A page cut by the token limit, or a line of C++, would lose text unnoticed.
"""

import re
from dataclasses import dataclass, field, replace

from lorgnette.documents.markdown import code_block, escape, paragraph, pipe_table
from lorgnette.documents.page import PICTURE_MARK, Block, Box, Cell, table_text

_GRID = 500  # steps across a page
_LESS_THAN = (
    "\ufdd0"  # a Unicode noncharacter that stands for a literal "<" while the tags are parsed
)
_FLOATS = {"otsl", "picture"}
_NOTES = {"caption", "footnote"}
_LISTS = {"ordered_list", "unordered_list"}
_TEXTS = {"text", "title", "formula", "code", "list_item", "page_header", "page_footer", *_NOTES}
_TEXTS |= {
    "checkbox_selected",
    "checkbox_unselected",
    *(f"section_header_level_{n}" for n in range(1, 7)),
}
_FILLED_CELLS = {"fcel", "ched", "rhed", "srow"}
_CELLS = {*_FILLED_CELLS, "ecel", "lcel", "ucel", "xcel", "nl"}
_ALIASES = {"chart": "picture", "document_index": "otsl"}
_ALIASES |= dict.fromkeys(["paragraph", "references", "smiles", "key", "value"], "text")
_WRAPPERS = {"doctag", "form", "group", "inline", "key_value_region", "page_break", "link", "rec"}
_NAMES = "|".join(
    sorted(
        {*_FLOATS, *_LISTS, *_TEXTS, *_CELLS, *_ALIASES, *_WRAPPERS}
        - {"key", "value", "link", "rec"}
    )
)
_TAG = re.compile(rf"(</?(?:{_NAMES}|(?:loc|key|value|link|rec)_\d{{1,9}})>)")
# A text element from its box to the last of its closing tags before the next box. Tags in there are text.
_WHOLE = re.compile(
    rf"(<({'|'.join(sorted(_TEXTS))})>(?:<loc_\d+>){{4}})((?:(?!<loc_|</\2>\s*<\2>).)*)(</\2>)",
    re.DOTALL,
)
_CUT_TAG = re.compile(
    r"<(?:l|lo|loc|loc_\d*)?$"
)  # a box is spelled in several tokens, so the limit can split it


def plain_text(doctags: str) -> str:
    """Every word that the model wrote, an element or a table cell to a line."""
    return "\n".join(
        text.strip() for text in _TAG.split(_CUT_TAG.sub("", doctags))[::2] if text.strip()
    )


def placed(doctags: str, part: Box) -> str:
    """What was read from a part of a page, with its boxes on the whole page."""

    def move(box: re.Match[str]) -> str:
        shares = (
            part[i % 2] + int(n) / _GRID * (part[i % 2 + 2] - part[i % 2])
            for i, n in enumerate(box.groups())
        )
        return "".join(f"<loc_{min(_GRID, max(0, round(share * _GRID)))}>" for share in shares)

    return re.sub(r"<loc_(\d{1,9})>" * 4, move, _CUT_TAG.sub("", doctags))


def parse(doctags: str) -> list[Block]:
    parser = _Parser()
    doctags = _WHOLE.sub(
        lambda m: m[1] + _TAG.sub(lambda tag: _LESS_THAN + tag[0][1:], m[3]) + m[4], doctags
    )
    for index, piece in enumerate(_TAG.split(_CUT_TAG.sub("", doctags))):
        if index % 2:
            parser.tag(piece)
        else:
            parser.text(piece.replace(_LESS_THAN, "<"))
    return [block for element in parser.elements if (block := _block(element))]


@dataclass(eq=False)
class _Element:
    name: str
    text: str = ""
    edges: list[int] = field(default_factory=list)
    cells: list[list[str]] = field(default_factory=list)  # tag and text
    number: int = 0  # of an ordered list's item, or of its items so far


class _Parser:
    def __init__(self) -> None:
        self.elements: list[_Element] = []
        self._open: list[_Element] = []

    @property
    def _inside(self) -> str | None:
        return self._open[-1].name if self._open else None

    def _begin(self, name: str) -> None:
        parents = _LISTS if name == "list_item" else _FLOATS if name in _NOTES else set()
        del self._open[1 if self._open and self._open[0].name in parents else 0 :]
        element, parent = _Element(name), next(iter(self._open), None)
        if parent and parent.name == "ordered_list":
            element.number = parent.number = parent.number + 1
        self.elements.insert(
            self.elements.index(parent) if parent and name == "caption" else len(self.elements),
            element,
        )
        self._open.append(element)

    def tag(self, tag: str) -> None:
        name, number = re.fullmatch(r"</?(?:(loc|key|value|link|rec)_(\d+)|.*)>", tag).groups()  # type: ignore[union-attr]
        name = _ALIASES.get(name := name or tag.strip("</>"), name)
        if name == "loc":
            if self._open:
                self._open[-1].edges.append(int(number))
        elif self._inside == "code" and name not in {"code", "doctag", *_NOTES}:
            self.text(tag)  # a listing of HTML has <title> and <form> of its own
        elif name in _CELLS:
            self._cell(name)
        elif name == "doctag":
            self._open.clear()
        elif name in _WRAPPERS:
            return
        elif not tag.startswith("</"):
            self._begin(name)
        elif name in (names := [each.name for each in self._open]):
            del self._open[names.index(name) :]

    def _cell(self, name: str) -> None:
        if not self._open or self._open[0].name != "otsl":
            self._begin("otsl")
        del self._open[1:]
        self._open[0].cells.append([name, ""])

    def text(self, text: str) -> None:
        if self._inside == "picture":
            text = re.sub(r"^(?:<\w+>)+", "", text)  # the picture's class, such as <logo>
        if self._inside in _TEXTS:
            self._open[-1].text += text
        elif text.strip() and self._inside == "otsl":
            if not (cells := self._open[0].cells) or cells[-1][0] not in _FILLED_CELLS:
                self._cell("fcel")
            cells[-1][1] += text
        elif text.strip():
            self._begin("list_item" if self._inside in _LISTS else "text")
            self._open[-1].text += text


def _block(element: _Element) -> Block | None:
    name, text, edges = (
        element.name,
        element.text.strip(),
        [min(1, n / _GRID) for n in element.edges],
    )
    box = (edges[0], edges[1], edges[2], edges[3]) if len(edges) >= 4 else None
    line = escape(" ".join(text.split()))
    if name == "picture":
        return Block(name, PICTURE_MARK, "", box)
    if name == "otsl":
        cells = _cells(element.cells)
        return Block("table", pipe_table(cells), table_text(cells), box, cells) if cells else None
    if name.startswith("checkbox"):
        mark = "[x]" if name == "checkbox_selected" else "[ ]"
        return Block("list_item", f"- {mark} {line}".strip(), f"{mark} {text}".strip(), box)
    if not text:
        return None
    if name == "code":
        language = re.match(r"<_([^<>`]+)_>", text)
        text = text[language.end() :].lstrip("\n") if language else text
        return Block(name, code_block(text, language[1].lower() if language else ""), text, box)
    if name == "formula":
        return Block(name, f"$${text}$$", text, box)
    if name == "title" or name.startswith("section_header"):
        return Block(
            "heading",
            f"{'#' * (1 if name == 'title' else min(6, int(name[-1]) + 1))} {line}",
            text,
            box,
        )
    if name == "list_item":
        mark = f"{element.number}." if element.number else "-"
        own = re.match(r"\d{1,9}[.)] ", text)  # the page's own number
        text = re.sub(r"^[-·•●▪◦] +", "", text)
        markdown = line if own else f"{mark} {paragraph(' '.join(text.split()))}"
        return Block(name, markdown, text if own else f"{mark} {text}", box)
    return Block(name, paragraph(text), text, box)


def _cells(tagged: list[list[str]]) -> tuple[Cell, ...]:
    """Rows may differ in length, and a span with no cell to extend is an empty cell."""
    cells: list[Cell] = []
    owners: dict[tuple[int, int], int] = {}
    row = column = 0
    for tag, text in tagged:
        if tag == "nl":
            row, column = row + bool(column), 0
            continue
        neighbour = {
            "lcel": (row, column - 1),
            "ucel": (row - 1, column),
            "xcel": (row - 1, column),
        }.get(tag)
        if neighbour in owners:
            cell = cells[index := owners[neighbour]]
            rows, columns = (
                max(cell.rows, row - cell.row + 1),
                max(cell.columns, column - cell.column + 1),
            )
            cells[index] = replace(cell, rows=rows, columns=columns)
        else:
            index = len(cells)
            cells.append(Cell(" ".join(text.split()), row, column, header=tag == "ched"))
        owners[row, column], column = index, column + 1
    return tuple(cells)
