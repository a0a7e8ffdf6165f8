"""Parses DocTags, keeping every word whatever the state of the markup.

An element looks like `<text><loc_50><loc_60><loc_450><loc_80>Words</text>`, with its box first.

docling-core has a parser too. It drops an element that is not closed, text outside the elements
that it knows, and anything in angle brackets, and it raises on a ragged table. With it, a page that
the token limit cut off, or a line of C++, would lose text unnoticed.
"""

import re
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from typing import cast

from lorgnette.documents.elements import Box, Element, ElementKind, bounds
from lorgnette.documents.markup import otsl

_GRID = 500  # <loc_0> is one edge of the page, and <loc_500> the other.
_DEEPEST_LIST = 8  # A list within more lists than this stands beside its parent.

_FLOATS = {"otsl", "picture"}
_NOTES = {"caption", "footnote"}  # These may stand inside a float.
_LISTS = {"ordered_list", "unordered_list"}
_HEADING_LEVELS = {"title": 1} | {f"section_header_level_{n}": min(6, n + 1) for n in range(7)}
_CHECKBOXES = {"checkbox_selected": True, "checkbox_unselected": False}
_TEXTS = {"text", "formula", "code", "list_item", "page_header", "page_footer"}
_TEXTS |= {*_NOTES, *_HEADING_LEVELS, *_CHECKBOXES, "key", "value"}
_ITEMS = {"list_item", *_CHECKBOXES}
_ALIASES = {
    "chart": "picture",
    "document_index": "otsl",
    "paragraph": "text",
    "references": "text",
    "smiles": "text",
    "reference": "text",
    "handwritten_text": "text",
}
_IGNORED = {"form", "group", "key_value_region", "page_break", "rec"}
_NUMBERED = {"loc", "key", "value", "link", "rec"}  # These are tags only with a number: <key_3>.
_PLAIN = {"doctag", "inline", *_FLOATS, *_LISTS, *_TEXTS, *otsl.TAGS, *_ALIASES, *_IGNORED}
_PLAIN -= _NUMBERED

_TAG = re.compile(
    rf"</?(?:(?P<plain>{'|'.join(sorted(_PLAIN))})"
    rf"|(?P<numbered>{'|'.join(sorted(_NUMBERED))})_(?P<number>\d{{1,9}}))>"
)
# A text element, from its box to the last of its closing tags before the next element. Whatever
# looks like a tag in between is the page's own text.
_WHOLE_TEXT_ELEMENT = re.compile(
    rf"(?P<opening><(?P<name>{'|'.join(sorted(_TEXTS - _NUMBERED))})>(?:<loc_\d+>){{4}})"
    r"(?P<content>(?!<inline>)(?:(?!<loc_|_list>\s*<list_item>"
    r"|</(?P=name)>\s*<(?:(?P=name)|fcel|ecel|nl)>).)*)"
    r"(?P<closing></(?P=name)>)",
    re.DOTALL,
)
_LITERAL_LESS_THAN = "\ufdd0"  # a Unicode noncharacter, which hides a "<" from the parser
_BOX = re.compile(r"<loc_(\d{1,9})>" * 4)
# An edge of a box is spelled in several tokens, so the token limit can cut one in two.
_CUT_OFF_EDGE = re.compile(r"<(?:l|lo|loc|loc_\d*)?$")
_PICTURE_CLASSES = re.compile(r"^(?:<\w+>)+")  # such as <logo>
_CODE_LANGUAGE = re.compile(r"<_([^<>`]+)_>")  # such as <_Python_>
_ITEM_NUMBER = re.compile(r"(\d{1,9}[.)]) ")
_BULLET = re.compile(r"^[-·•●▪◦] +")


def parse(doctags: str) -> list[Element]:
    doctags = _WHOLE_TEXT_ELEMENT.sub(_hide_inner_tags, doctags)
    doctags = _CUT_OFF_EDGE.sub("", doctags)
    parser = _Parser()
    position = 0
    for tag in _TAG.finditer(doctags):
        parser.add_text(doctags[position : tag.start()].replace(_LITERAL_LESS_THAN, "<"))
        parser.add_tag(tag)
        position = tag.end()
    parser.add_text(doctags[position:].replace(_LITERAL_LESS_THAN, "<"))
    elements = map(_to_element, _with_values_at_keys(parser.nodes))
    return [element for element in elements if element is not None]


def move_boxes(doctags: str, part: Box) -> str:
    """Takes what the model read in a part of a page, and places its boxes on the whole page."""

    def move(box: re.Match[str]) -> str:
        left, top, right, bottom = (int(edge) / _GRID for edge in box.groups())
        shares = (
            part.left + left * part.width,
            part.top + top * part.height,
            part.left + right * part.width,
            part.top + bottom * part.height,
        )
        return "".join(f"<loc_{min(_GRID, max(0, round(share * _GRID)))}>" for share in shares)

    return _BOX.sub(move, _CUT_OFF_EDGE.sub("", doctags))


def _hide_inner_tags(element: re.Match[str]) -> str:
    content = _TAG.sub(lambda tag: _LITERAL_LESS_THAN + tag[0][1:], element["content"])
    return element["opening"] + content + element["closing"]


@dataclass(eq=False)
class _Node:
    """An element while it is being parsed."""

    name: str
    text: str = ""
    edges: list[int] = field(default_factory=list)
    grid: list[otsl.GridPlace] = field(default_factory=list)
    number: int = 0  # of an item in an ordered list; the list itself counts its items here
    depth: int = 0  # of an item
    in_list: "_Node | None" = None  # of an item
    cell_id: str = ""  # of a key or a value, as in <key_3>
    links: list[str] = field(default_factory=list)  # the ids of a key's values
    is_inline: bool = False  # whether <inline> opened it, and so </inline> closes it

    @property
    def box(self) -> Box | None:
        if len(self.edges) < 4:
            return None
        return Box(*(min(1, edge / _GRID) for edge in self.edges[:4]))


class _Parser:
    """The open nodes are lists with their items, or a float with its note, or one text."""

    def __init__(self) -> None:
        self.nodes: list[_Node] = []
        self._open: list[_Node] = []
        self._in_inline = False  # whether the elements that come are parts of one line
        self._in_part = ""  # the name of such a part, or of an element within a cell, while open

    @property
    def _innermost(self) -> str | None:
        return self._open[-1].name if self._open else None

    @property
    def _outermost(self) -> str | None:
        return self._open[0].name if self._open else None

    @property
    def _in_cell(self) -> bool:
        grid = self._open[-1].grid if self._open else []
        return bool(grid) and grid[-1].tag in otsl.FILLED_CELL_TAGS

    def add_tag(self, tag: re.Match[str]) -> None:
        name = tag["plain"] or tag["numbered"]
        name = _ALIASES.get(name, name)
        is_closing = tag[0].startswith("</")
        if name == "loc":
            if self._open:
                self._open[-1].edges.append(int(tag["number"]))
        elif self._innermost == "code" and name not in {"code", "doctag", *_NOTES}:
            self.add_text(tag[0])  # A listing of HTML has a <title> and a <form> of its own.
        elif name in otsl.TAGS:
            self._add_grid_place(name)
        elif name == "doctag":
            self._end_inline()
            self._open.clear()
        elif name == "link":
            if self._open:
                self._open[-1].links.append(tag["number"])
        elif name in _IGNORED:
            pass
        elif name == "inline":
            self._end_inline()
            if not is_closing:
                self._begin_inline()
        elif self._is_part(name):
            self._in_part = "" if is_closing else name
        elif is_closing:
            self._close(name)
        else:
            self._begin(name, tag["number"] or "")

    def add_text(self, text: str) -> None:
        if self._in_part == "formula" and text.strip():
            text = f"${text.strip()}$"
        elif self._in_part == "code":
            text = _CODE_LANGUAGE.sub("", text, count=1)
        if self._innermost in _TEXTS:
            node = self._open[-1]
            if self._in_inline and _needs_space(node.text, text):
                node.text += " "
            node.text += text
            if node.in_list is not None and not node.number and text.strip():
                # Docling puts a nested list into an item of its own, which takes no number.
                node.in_list.number += 1
                node.number = node.in_list.number
            return
        if self._innermost == "picture":
            text = _PICTURE_CLASSES.sub("", text)
        if not text.strip():
            return
        # This text has no element or cell to hold it, so it gets one.
        if self._innermost == "otsl":
            grid = self._open[0].grid
            if not grid or grid[-1].tag not in otsl.FILLED_CELL_TAGS:
                self._add_grid_place("fcel")
            if _needs_space(grid[-1].text, text):
                grid[-1].text += " "
            grid[-1].text += text
        else:
            self._begin("list_item" if self._innermost in _LISTS else "text")
            self.add_text(text)

    def _is_part(self, name: str) -> bool:
        """Whether such an element is here a part of a line or a cell, and no block of its own."""
        if self._in_cell:
            return name in _LISTS or (name in _TEXTS and name not in _NOTES)
        return self._in_inline and name in ("text", "formula", "code")

    def _begin_inline(self) -> None:
        if self._innermost not in _TEXTS and not self._in_cell:
            self._begin("list_item" if self._innermost in _LISTS else "text")
            self._open[-1].is_inline = True
        self._in_inline = True

    def _end_inline(self) -> None:
        if self._in_inline and self._open and self._open[-1].is_inline:
            self._open.pop()
        self._in_inline = False
        self._in_part = ""

    def _begin(self, name: str, cell_id: str = "") -> None:
        """Opens a node, and closes any that cannot hold it."""
        self._end_inline()
        node = _Node(name, cell_id=cell_id)
        lists = [parent for parent in self._open if parent.name in _LISTS]
        parents = []
        if name in _LISTS:
            parents = self._open if 0 < len(lists) < _DEEPEST_LIST else lists[:-1]
        elif name in _ITEMS and lists:
            parents = self._open[: self._open.index(lists[-1]) + 1]
            node.depth = len(lists) - 1
            node.in_list = lists[-1] if lists[-1].name == "ordered_list" else None
        elif name in _NOTES and self._outermost in _FLOATS:
            parents = self._open[:1]
        if parents and name == "caption":
            self.nodes.insert(self.nodes.index(parents[0]), node)  # A caption goes above its float.
        else:
            self.nodes.append(node)
        self._open = [*parents, node]

    def _close(self, name: str) -> None:
        open_names = [node.name for node in self._open]
        if name in open_names:
            innermost = len(open_names) - 1 - open_names[::-1].index(name)
            del self._open[innermost:]
            self._in_inline = False
            self._in_part = ""

    def _add_grid_place(self, tag: str) -> None:
        self._end_inline()
        if self._outermost != "otsl":
            self._begin("otsl")
        del self._open[1:]
        self._open[0].grid.append(otsl.GridPlace(tag))


def _needs_space(before: str, part: str) -> bool:
    """Docling writes the parts of a line or a cell with or without the spaces between them."""
    if not before or not part or before[-1].isspace() or part[0].isspace():
        return False
    return before[-1] not in "([" and part[0] not in ".,;:!?)]"


def _with_values_at_keys(nodes: list[_Node]) -> list[_Node]:
    """Makes one text, "key: value", of each key and the values that it links to."""
    values: dict[str, deque[_Node]] = defaultdict(deque)  # Each region counts its ids from 0.
    for node in nodes:
        if node.name == "value":
            values[node.cell_id].append(node)
    moved = set()
    for key in nodes:
        if key.name != "key":
            continue
        linked = [values[link].popleft() for link in key.links if values[link]]
        moved.update(linked)
        value_text = " ".join(value.text.strip() for value in linked).strip()
        if value_text and key.text.strip():
            key.text = f"{key.text.strip().removesuffix(':')}: {value_text}"
        elif value_text:
            key.text = value_text
        boxes = [node.box for node in (key, *linked) if node.box is not None]
        if boxes:
            key.edges = [round(edge * _GRID) for edge in bounds(boxes)]
    return [node for node in nodes if node not in moved]


def _to_element(node: _Node) -> Element | None:
    """Returns None for a node that has no content, such as a list around its items."""
    text = node.text
    if node.name not in ("code", "formula"):
        text = otsl.LINE_BREAK.sub("\n", text)
    text = text.strip()
    box = node.box
    if node.name == "picture":
        return Element("picture", box=box)
    if node.name == "otsl":
        cells = otsl.to_cells(node.grid)
        return Element("table", box=box, cells=cells) if cells else None
    if node.name in _CHECKBOXES:
        return Element("list_item", text, box, checked=_CHECKBOXES[node.name], depth=node.depth)
    if not text:
        return None
    if node.name in _HEADING_LEVELS:
        return Element("heading", text, box, level=_HEADING_LEVELS[node.name])
    if node.name == "code":
        return _code(text, box)
    if node.name == "list_item":
        return replace(_list_item(text, box, node.number), depth=node.depth)
    if node.name in ("key", "value"):
        return Element("text", text, box)
    return Element(cast(ElementKind, node.name), text, box)


def _code(text: str, box: Box | None) -> Element:
    tag = _CODE_LANGUAGE.match(text)
    if tag is None:
        return Element("code", text, box)
    language = tag[1].lower()
    if language == "unknown":
        language = ""
    return Element("code", text[tag.end() :].lstrip("\n"), box, language=language)


def _list_item(text: str, box: Box | None, position: int) -> Element:
    """A number that the page itself gives the item wins over its position in the list."""
    own_number = _ITEM_NUMBER.match(text)
    if own_number:
        return Element("list_item", text[own_number.end() :], box, number=own_number[1])
    number = f"{position}." if position else ""
    return Element("list_item", _BULLET.sub("", text), box, number=number)
