"""Moves a caption that the model wrote elsewhere on the page next to its picture or table."""

from dataclasses import replace

from lorgnette.documents.elements import FLOATS, Box, Element, PageContent

_WIDEST_GAP = 0.05  # of the page's height, between a caption and what it names
_MOST_MOVED = 50  # of one page; each is compared with all its elements


def with_captions_in_place(page: PageContent) -> PageContent:
    elements = list(page.elements)
    captions = [element for element in elements if element.kind == "caption"]
    for caption in captions[:_MOST_MOVED]:
        position = _position_of(caption, elements)
        neighbours = elements[max(0, position - 1) : position + 2]
        named = _nearest_float(caption, elements)
        if named is None or any(element.kind in FLOATS for element in neighbours):
            continue
        del elements[position]
        is_below = _middle(caption) > _middle(named)
        elements.insert(_position_of(named, elements) + is_below, caption)
    return replace(page, elements=tuple(elements))


def _position_of(wanted: Element, elements: list[Element]) -> int:
    return next(position for position, element in enumerate(elements) if element is wanted)


def _middle(element: Element) -> float:
    return 0 if element.box is None else element.box.centre[1]


def _nearest_float(caption: Element, elements: list[Element]) -> Element | None:
    nearest = None
    least_gap = _WIDEST_GAP
    for element in elements:
        if element.kind in FLOATS and element.box is not None and caption.box is not None:
            gap = _gap(caption.box, element.box)
            if gap is not None and gap < least_gap:
                nearest = element
                least_gap = gap
    return nearest


def _gap(one: Box, other: Box) -> float | None:
    """The height between two boxes, or None unless one stands above the other."""
    if one.is_beside(other):
        return None
    return max(0, one.top - other.bottom, other.top - one.bottom)
