"""A model that writes Markdown gives a whole list as one element. It is repaired item by item."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from lorgnette.documents.elements import Element, Origin, bounds
from lorgnette.documents.reconcile.markers import is_label
from lorgnette.documents.reconcile.skipped import Placed
from lorgnette.documents.reconcile.styled import with_text


class Part(NamedTuple):
    element: Element
    whole: Element | None = None  # the list that it is an item of


def split_compounds(elements: Sequence[Element]) -> list[Part]:
    parts = []
    for element in elements:
        if element.kind == "list" and not element.is_description:
            lines = filter(str.strip, element.text.splitlines())
            parts += [Part(Element("list_item", line, element.box), element) for line in lines]
        elif element.cells and element.kind != "table" and not element.is_description:
            parts.append(Part(Element("text", element.text_outside_cells, element.box)))
            parts.append(Part(Element("table", box=element.box, cells=element.cells)))
        else:
            parts.append(Part(element))
    return parts


def join_lists(parts: Sequence[Part], rewritten: Sequence[list[Placed]]) -> list[Placed]:
    """`rewritten` has what became of each part."""
    page = []
    for _, group in groupby(zip(parts, rewritten, strict=True), lambda pair: id(pair[0].whole)):
        pairs = list(group)
        items = [placed for _, results in pairs for placed in results]
        whole = pairs[0][0].whole
        if whole is None:
            page += items
        elif items:
            page.append(_joined(whole, items))
    return page


def _with_marker(item: Element) -> str:
    """The PDF's number replaces the model's. So does a label such as "b)", which stays text."""
    if item.number:
        return f"{item.number} {item.text}"
    return f"- {item.text}" if is_label(item.text.partition(" ")[0]) else item.text


def _joined(whole: Element, items: list[Placed]) -> Placed:
    elements = [item.element for item in items]
    origins = {element.origin for element in elements}
    origin: Origin = origins.pop() if len(origins) == 1 else "both"
    problems = dict.fromkeys(problem for element in elements for problem in element.problems)
    shares = [element.box for element in elements if element.box]
    pixels = [item.box for item in items if item.box]
    element = with_text(whole, "\n".join(map(_with_marker, elements)))
    element = replace(element, origin=origin, problems=(*whole.problems, *problems))
    element = replace(element, box=bounds(shares) if shares else None)
    words = [word for item in items for word in item.words]
    return Placed(element, bounds(pixels) if pixels else None, words)
