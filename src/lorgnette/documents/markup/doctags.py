"""Parses DocTags, keeping every word whatever the state of the markup.

An element looks like `<text><loc_50><loc_60><loc_450><loc_80>Words</text>`, with its box first.

docling-core has a parser too. It drops an element that is not closed, text outside the elements
that it knows, and anything in angle brackets, and it raises on a ragged table. With it, a page that
the token limit cut off, or a line of C++, would lose text unnoticed.
"""

import re
from dataclasses import dataclass, field
from typing import cast

from lorgnette.documents.elements import Box, Element, ElementKind
from lorgnette.documents.markup import otsl

_GRID = 500  # <loc_0> is one edge of the page, and <loc_500> the other.

_FLOATS = {"otsl", "picture"}
_NOTES = {"caption", "footnote"}  # These may stand inside a float.
_LISTS = {"ordered_list", "unordered_list"}
_HEADING_LEVELS = {"title": 1} | {f"section_header_level_{n}": min(6, n + 1) for n in range(1, 7)}
_CHECKBOXES = {"checkbox_selected": True, "checkbox_unselected": False}
_TEXTS = {"text", "formula", "code", "list_item", "page_header", "page_footer"}
_TEXTS |= {*_NOTES, *_HEADING_LEVELS, *_CHECKBOXES}
_ALIASES = {
    "chart": "picture",
    "document_index": "otsl",
    "paragraph": "text",
    "references": "text",
    "smiles": "text",
    "key": "text",
    "value": "text",
}
_IGNORED = {"form", "group", "inline", "key_value_region", "page_break", "link", "rec"}
_NUMBERED = {"loc", "key", "value", "link", "rec"}  # These are tags only with a number: <key_3>.
_PLAIN = {"doctag", *_FLOATS, *_LISTS, *_TEXTS, *otsl.TAGS, *_ALIASES, *_IGNORED} - _NUMBERED

_TAG = re.compile(
    rf"</?(?:(?P<plain>{'|'.join(sorted(_PLAIN))})"
    rf"|(?P<numbered>{'|'.join(sorted(_NUMBERED))})_(?P<number>\d{{1,9}}))>"
)
# A text element, from its box to the last of its closing tags before the next element. Whatever
# looks like a tag in between is the page's own text.
_WHOLE_TEXT_ELEMENT = re.compile(
    rf"(?P<opening><(?P<name>{'|'.join(sorted(_TEXTS))})>(?:<loc_\d+>){{4}})"
    r"(?P<content>(?:(?!<loc_|</(?P=name)>\s*<(?P=name)>).)*)"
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
    elements = map(_to_element, parser.nodes)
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


class _Parser:
    """At most two nodes are open: a list with its item, or a float with its note."""

    def __init__(self) -> None:
        self.nodes: list[_Node] = []
        self._open: list[_Node] = []

    @property
    def _innermost(self) -> str | None:
        return self._open[-1].name if self._open else None

    @property
    def _outermost(self) -> str | None:
        return self._open[0].name if self._open else None

    def add_tag(self, tag: re.Match[str]) -> None:
        name = tag["plain"] or tag["numbered"]
        name = _ALIASES.get(name, name)
        if name == "loc":
            if self._open:
                self._open[-1].edges.append(int(tag["number"]))
        elif self._innermost == "code" and name not in {"code", "doctag", *_NOTES}:
            self.add_text(tag[0])  # A listing of HTML has a <title> and a <form> of its own.
        elif name in otsl.TAGS:
            self._add_grid_place(name)
        elif name == "doctag":
            self._open.clear()
        elif name in _IGNORED:
            pass
        elif tag[0].startswith("</"):
            self._close(name)
        else:
            self._begin(name)

    def add_text(self, text: str) -> None:
        if self._innermost in _TEXTS:
            self._open[-1].text += text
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
            grid[-1].text += text
        else:
            self._begin("list_item" if self._innermost in _LISTS else "text")
            self._open[-1].text += text

    def _begin(self, name: str) -> None:
        """Opens a node, and closes any that cannot hold it."""
        in_list = name == "list_item" and self._outermost in _LISTS
        in_float = name in _NOTES and self._outermost in _FLOATS
        parent = self._open[0] if in_list or in_float else None
        node = _Node(name)
        if parent is not None and parent.name == "ordered_list":
            parent.number += 1
            node.number = parent.number
        if parent is not None and name == "caption":
            self.nodes.insert(self.nodes.index(parent), node)  # A caption goes above its float.
        else:
            self.nodes.append(node)
        self._open = [node] if parent is None else [parent, node]

    def _close(self, name: str) -> None:
        open_names = [node.name for node in self._open]
        if name in open_names:
            del self._open[open_names.index(name) :]

    def _add_grid_place(self, tag: str) -> None:
        if self._outermost != "otsl":
            self._begin("otsl")
        del self._open[1:]
        self._open[0].grid.append(otsl.GridPlace(tag))


def _to_element(node: _Node) -> Element | None:
    """Returns None for a node that has no content, such as a list around its items."""
    text = node.text.strip()
    box = None
    if len(node.edges) >= 4:
        box = Box(*(min(1, edge / _GRID) for edge in node.edges[:4]))
    if node.name == "picture":
        return Element("picture", box=box)
    if node.name == "otsl":
        cells = otsl.to_cells(node.grid)
        return Element("table", box=box, cells=cells) if cells else None
    if node.name in _CHECKBOXES:
        return Element("list_item", text, box, checked=_CHECKBOXES[node.name])
    if not text:
        return None
    if node.name in _HEADING_LEVELS:
        return Element("heading", text, box, level=_HEADING_LEVELS[node.name])
    if node.name == "code":
        return _code(text, box)
    if node.name == "list_item":
        return _list_item(text, box, node.number)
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
