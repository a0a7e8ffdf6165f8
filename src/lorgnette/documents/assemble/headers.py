"""Takes running headers and footers out of the body. On a scan, a page may wait for two more.

A model calls whatever stands at a page's edge a header or a footer, also an invoice's seller and
bank. So only page numbers, and text that a nearby page repeats, are left out. It may also miss a
header, and some models name none. So a page's first and last lines are compared too.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from lorgnette.documents.assemble.running_text import (
    has_amount,
    is_page_number,
    is_repeated,
    names_a_section,
    names_the_page,
)
from lorgnette.documents.elements import HEADERS_AND_FOOTERS, Element, ElementKind, PageContent
from lorgnette.documents.markup.spans import without_models_markdown

_REACH = 2  # Pages this far apart are compared, since odd and even pages may differ.
_DISTANCES = (-1, 1, -2, 2)
_DRIFT = 0.02  # of the page's height, by which a running header may move between pages
MARGIN = 0.15  # of the page's height, at its top and its bottom, in which headers and logos stand
_EDGE = 0.1  # of the page's height, within which what a model calls text may be one
_LEAST_GAP = 0.012  # of the page's height, between such text and the body
_LONGEST_LINE = 150  # characters
_FEWEST_ELEMENTS = 3  # of a page without boxes, for it to have a header, a body and a footer


class PlacedText(NamedTuple):
    text: str
    height: float  # of its middle, from 0 at the top of the upright page to 1
    size: float = 0  # of its font, as a share of the page's longer side


# Takes a page's number, and gives the words of its text layer. A scan has none, and neither has a
# page that the file lacks.
WordsOf = Callable[[int], Sequence[PlacedText]]


def _no_words(number: int) -> Sequence[PlacedText]:
    return ()


def mark_headers(
    pages: Iterable[PageContent],
    *,
    keep_headers: bool,
    words_of: WordsOf = _no_words,
    finds_more: bool = False,
) -> Iterator[PageContent]:
    """Takes the pages of one file, in order.

    Without `finds_more`, only what the model calls a header or a footer and is repeated goes.
    """
    window = _Window(pages, words_of)
    while (page := window.advance()) is not None:
        elements = []
        for element in page.elements:
            if element.kind in HEADERS_AND_FOOTERS:
                if keep_headers:
                    element = replace(element, in_body=True)
                elif element.in_body and window.runs(element, page, by_headings=finds_more):
                    element = replace(element, in_body=False)
            elif finds_more and (kind := _kind_by_place(element, page)):
                element = _as_header_if_repeated(element, kind, window.repeats(element, kind, page))
                element = replace(element, in_body=element.in_body or keep_headers)
            elements.append(element)
        yield replace(page, elements=tuple(elements))


def _as_header_if_repeated(line: Element, kind: ElementKind, distance: int | None) -> Element:
    """`distance` leads to a page that has the line too.

    The model took it for part of the body, so it stays there where it first stands.
    """
    if distance is None or (distance > 0 and line.kind == "heading"):
        return line
    (plain,) = without_models_markdown(line)
    return replace(plain, kind=kind, in_body=distance > 0 and not is_page_number(line.text))


class _Window:
    """The pages around the current one. It takes a later page only when that is needed."""

    def __init__(self, pages: Iterable[PageContent], words_of: WordsOf) -> None:
        self._pages = iter(pages)
        self._words_of = words_of
        self._given: deque[PageContent] = deque(maxlen=_REACH + 1)  # The current page is the last.
        self._later: deque[PageContent] = deque()

    def advance(self) -> PageContent | None:
        page = self._later.popleft() if self._later else next(self._pages, None)
        if page is not None:
            self._given.append(page)
        return page

    def runs(self, element: Element, page: PageContent, *, by_headings: bool) -> bool:
        """Whether a header or footer of the current page is a page number or is repeated."""
        if not element.text.strip():
            return True
        if is_page_number(element.text) and not _may_have_a_label(element, page):
            return True
        if page.number is None:
            return False
        recent = (other for each in self._given for other in each.elements)
        headings = [other.text for other in recent if other.kind == "heading"]
        for distance, texts in self._nearby_texts(element, page.number):
            if is_repeated(element.text, texts, distance):
                return True
            if by_headings and names_a_section(element.text, headings, texts, distance):
                return True
        return False

    def repeats(self, element: Element, kind: ElementKind, page: PageContent) -> int | None:
        """The distance to a page that has this same line at its edge, an earlier one if any has."""
        if page.number is None:
            return None
        own_line = [other.text for other in page.elements if _are_level(element, other)]
        found = None
        for distance, texts in self._nearby_texts(replace(element, kind=kind), page.number):
            # In "Step 2" or "Receipt 41" the number may grow with the pages too, and must stay.
            step = distance if names_the_page(element.text) else 0
            has_all = is_repeated(element.text, texts, step)
            has_no_more = is_repeated(" ".join(texts), own_line, -step)
            # The page's number may share its line with a section's name on the other page.
            counts_pages = element.text.isdecimal() and element.text not in texts
            if has_all and (has_no_more or counts_pages):
                if distance < 0 or is_page_number(element.text):
                    return distance
                found = distance
        return found

    def _nearby_texts(self, element: Element, number: int) -> Iterator[tuple[int, list[str]]]:
        """What other pages have at this element's place, the cheapest evidence first."""
        for page in self._given:
            yield from _texts_of_answer(page, element, number)
        # A text layer needs no model, and is there also for a page that is not being converted.
        for distance in _DISTANCES:
            words = self._words_of(number + distance)
            yield distance, [word.text for word in words if _is_level_with(element, word.height)]
        if element.origin == "pdf":
            return  # Later answers would repeat their text layers, so this page need not wait.
        for index in range(_REACH):
            if index == len(self._later):
                later = next(self._pages, None)
                if later is None:
                    return
                self._later.append(later)
            yield from _texts_of_answer(self._later[index], element, number)


def _kind_by_place(element: Element, page: PageContent) -> ElementKind | None:
    """Says whether a short line stands apart at the top or the bottom of the page."""
    is_line = element.kind in ("text", "heading") and 0 < len(element.text) <= _LONGEST_LINE
    if not is_line or element.cells or element.is_description:
        return None
    if has_amount(element.text):  # Two receipts may well end with the same total.
        return None
    box = element.box
    if box is None:
        is_sentence = element.text.endswith((".", ",")) or ":" in element.text
        if len(page.elements) < _FEWEST_ELEMENTS or element.kind == "heading" or is_sentence:
            return None
        if element is page.elements[0]:
            return "page_header"
        return "page_footer" if element is page.elements[-1] else None
    if box.bottom > _EDGE and box.top < 1 - _EDGE:
        return None
    body = [
        other.box
        for other in page.elements
        if other.box and other.kind not in HEADERS_AND_FOOTERS and not _are_level(element, other)
    ]
    if body and all(other.top > box.bottom + _LEAST_GAP for other in body):
        return "page_header"
    if body and all(other.bottom < box.top - _LEAST_GAP for other in body):
        return "page_footer"
    return None


def _are_level(element: Element, other: Element) -> bool:
    if element.box is None or other.box is None:
        return other is element
    return element.box.top <= other.box.centre[1] <= element.box.bottom


def _may_have_a_label(element: Element, page: PageContent) -> bool:
    """A bare number with text to its left may be a value, unless it counts the pages."""
    box = element.box
    if box is None or not element.text.strip().isdecimal():
        return False
    middle = box.centre[1]
    others = (other.box for other in page.elements if other.box is not None)
    return any(other.right <= box.left and other.top <= middle <= other.bottom for other in others)


def _texts_of_answer(
    page: PageContent, element: Element, number: int
) -> Iterator[tuple[int, list[str]]]:
    """Yields nothing unless `page` is a neighbour of the page with this number."""
    if page.number is None or page.number - number not in _DISTANCES:
        return
    texts = []
    outermost = page.elements[:1] if element.kind == "page_header" else page.elements[-1:]
    for other in page.elements:
        if other.box is None:
            is_level = other in outermost
        else:
            is_level = _is_level_with(element, other.box.centre[1])
        if is_level or other.kind == element.kind:
            texts.append(other.text)
    yield page.number - number, texts


def _is_level_with(element: Element, height: float) -> bool:
    """Left and right do not count, since facing pages mirror them."""
    if element.box is not None:
        return element.box.top - _DRIFT <= height <= element.box.bottom + _DRIFT
    if element.kind == "page_header":
        return height <= MARGIN
    return height >= 1 - MARGIN
