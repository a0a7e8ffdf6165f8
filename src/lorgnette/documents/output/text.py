"""Renders elements as plain text, and joins rendered elements into a page."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from lorgnette.documents.elements import Cell, Element, Spans
from lorgnette.documents.markup import styled_text
from lorgnette.documents.markup.spans import without_models_markdown
from lorgnette.documents.output.layout import Indenter, rows_of

Render = Callable[[Element], str]

_ITEM_NUMBER = re.compile(r"[0-9]{1,9}[.)]")


def render_text(element: Element) -> str:
    """Gives what stands on the page. So it is empty for a description."""
    return "" if element.is_description else _text(element)


def render_labelled_text(element: Element) -> str:
    """Gives a description or a comment too, after a label that says what it is."""
    text = _text(element)
    if element.kind in ("comment", "attachment"):
        return f"{element.kind.capitalize()}: {text}"
    if not element.is_description or not text:
        return text
    separator = " " if element.kind == "picture" else "\n"
    return description_label(element) + separator + text


def with_struck_labelled(element: Element) -> Element:
    """Plain text has no styles, but words that were struck out must not pass for valid ones."""
    all_spans = (span for spans in (element.spans, *element.cell_spans) for span in spans)
    if all(span.tag != "s" for span in all_spans):
        return element
    cells = tuple(
        replace(cell, text=_struck_labelled(cell.text, spans))
        for cell, spans in element.cells_with_spans
    )
    text = _struck_labelled(element.text, element.spans)
    if element.kind == "list":
        items = map(with_struck_labelled, without_models_markdown(element))
        text = join_elements(list(items), render_labelled_text) if element.models_markdown else text
    return replace(element, text=text, cells=cells, models_markdown="")


def _struck_labelled(text: str, spans: Spans) -> str:
    struck = {index for span in spans if span.tag == "s" for index in range(span.start, span.end)}
    parts = []
    for is_struck, indices in groupby(range(len(text)), struck.__contains__):
        words = "".join(text[index] for index in indices)
        parts.append(f"[struck out: {words}]" if is_struck else words)
    return "".join(parts)


def description_label(element: Element) -> str:
    if element.cells:
        return "The model's description of the picture, with estimated values:"
    return "The model's description of the picture:"


def checkbox(checked: bool) -> str:
    return "[x]" if checked else "[ ]"


def item_marker(item: Element) -> str:
    """Markdown and HTML number with digits only, so a label like "a)" follows a bullet."""
    return item.number if _ITEM_NUMBER.fullmatch(item.number) else "-"


def item_label(item: Element) -> str:
    """What stands between an item's marker and its text."""
    labels = [] if item_marker(item) == item.number else [item.number]
    if item.checked is not None:
        labels.append(checkbox(item.checked))
    return "".join(f"{label} " for label in labels if label)


def join_elements(
    elements: Sequence[Element],
    render: Render,
    notes: Sequence[Sequence[str]] = (),
    list_break: str = "",
) -> str:
    """`notes` has the lines that follow each element."""
    joiner = Joiner(list_break)
    pairs = zip(elements, notes or [()] * len(elements), strict=True)
    return "".join(joiner.add(element, render(element), own_notes) for element, own_notes in pairs)


class Joiner:
    """Puts an empty line between elements, except between the items of a list."""

    def __init__(self, list_break: str = "") -> None:
        """`list_break` goes before an item whose number does not follow from the last one's."""
        self._list_break = list_break
        self._items: _List | None = None
        self._is_empty = True
        self._ends_with_paragraph = False

    def add(self, element: Element, rendered: str, notes: Sequence[str] = ()) -> str:
        """Returns what the element adds to the text. `notes` are the lines that follow it."""
        if not rendered and not notes:
            return ""
        if element.kind == "list_item" and rendered:
            is_tight = self._items is not None
            self._items = self._items or _List(self._list_break)
            text = self._items.add(element, rendered, notes)
        else:
            self._items = None
            is_tight = element.continues and _is_paragraph(element) and self._ends_with_paragraph
            text = "\n\n".join(filter(None, [rendered, *notes]))
        separator = "\n" if is_tight else "\n\n"
        if self._is_empty:
            separator = ""
        self._is_empty = False
        self._ends_with_paragraph = _is_paragraph(element) and not notes
        return separator + text

    def add_notes(self, notes: Sequence[str]) -> str:
        return self.add(Element("text"), "", notes)


class _List:
    def __init__(self, list_break: str) -> None:
        self._list_break = list_break
        self._indenter = Indenter()
        self._markers: list[str] = []  # of the last item and those around it

    def add(self, item: Element, rendered: str, notes: Sequence[str]) -> str:
        """Returns the item's lines. Its notes are indented, so that they do not end the list."""
        marker = item_marker(item)
        indentation = self._indenter.add(item.depth, marker)
        depth = self._indenter.depth
        lines = []
        if self._list_break and depth < len(self._markers):
            if _is_out_of_turn(self._markers[depth], marker):
                lines.append(indentation + self._list_break)
        elif self._list_break and depth > 0 and not _may_follow_text(item):
            lines.append("")
        self._markers[depth:] = [marker]
        lines.append(indentation + rendered)
        lines += [self._indenter.under_text + note for note in notes]
        return "\n".join(lines)


def _is_out_of_turn(last_marker: str, marker: str) -> bool:
    if marker == "-" or last_marker[-1] != marker[-1]:
        return False
    return int(marker[:-1]) != int(last_marker[:-1]) + 1


def _may_follow_text(item: Element) -> bool:
    """Markdown takes any other first item for more of its parent's text."""
    return item_marker(item) in ("-", "1.", "1)") and bool(item.text.strip())


def _is_paragraph(element: Element) -> bool:
    return element.kind == "text" and not element.cells and not element.is_description


def _text(element: Element) -> str:
    if element.kind == "table":
        return _table(element.cells)
    if element.kind == "list" and element.models_markdown:
        return _list(element.models_markdown) or element.text
    if element.kind != "list_item":
        return element.text
    parts = [element.number, " ".join(element.text.split())]
    if element.checked is not None:
        parts.insert(1, checkbox(element.checked))
    elif not element.number:
        parts[0] = "-"
    return " ".join(filter(None, parts))


def _list(markdown: str) -> str:
    indenter = Indenter()
    lines = []
    for item in styled_text.read(markdown).items:
        marker = item.number or "-"
        lines.append(f"{indenter.add(item.depth, marker)}{marker} {item.content.text}")
    return "\n".join(lines)


def _table(cells: Iterable[Cell]) -> str:
    rows = filter(None, rows_of(cells))
    return "\n".join("\t".join(" ".join(cell.text.split()) for cell in row) for row in rows)
