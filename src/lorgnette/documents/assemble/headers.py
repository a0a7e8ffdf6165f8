"""Makes a file's pages into one document, by deciding what belongs to its running text.

It takes and gives a stream of pages. A rule that must look across pages can therefore hold a few of
them back, while memory stays flat and pages still appear as the job runs.

A model calls whatever stands at a page's edge a header or a footer, also an invoice's seller and
bank. So only page numbers, and text that a nearby page repeats, are left out.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from lorgnette.documents.assemble.running_text import is_page_number, is_repeated
from lorgnette.documents.elements import HEADERS_AND_FOOTERS, Element, PageContent

_REACH = 2  # Pages this far apart are compared, since odd and even pages may differ.
_DISTANCES = (-1, 1, -2, 2)
_DRIFT = 0.02  # of the page's height, by which a running header may move between pages
_MARGIN = 0.15  # of the page's height, in which to look for a header or footer that has no box


class PlacedText(NamedTuple):
    text: str
    height: float  # of its middle, from 0 at the top of the upright page to 1


# Takes a page's number, and gives the words of its text layer. A scan has none, and neither has a
# page that the file lacks.
WordsOf = Callable[[int], Sequence[PlacedText]]


def _no_words(number: int) -> Sequence[PlacedText]:
    return ()


def mark_headers(
    pages: Iterable[PageContent], *, keep_headers: bool, words_of: WordsOf = _no_words
) -> Iterator[PageContent]:
    """Takes the pages of one file, in order."""
    window = _Window(pages, words_of)
    while (page := window.advance()) is not None:
        elements = []
        for element in page.elements:
            if element.kind in HEADERS_AND_FOOTERS:
                in_body = keep_headers or (element.in_body and not window.runs(element, page))
                element = replace(element, in_body=in_body)
            elements.append(element)
        yield replace(page, elements=tuple(elements))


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

    def runs(self, element: Element, page: PageContent) -> bool:
        """Whether a header or footer of the current page is a page number or is repeated."""
        if not element.text.strip():
            return True
        if is_page_number(element.text) and not _may_have_a_label(element, page):
            return True
        if page.number is None:
            return False
        for distance, texts in self._nearby_texts(element, page.number):
            if is_repeated(element.text, texts, distance):
                return True
        return False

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
    for other in page.elements:
        is_level = other.box is not None and _is_level_with(element, other.box.centre[1])
        if is_level or other.kind == element.kind:
            texts.append(other.text)
    yield page.number - number, texts


def _is_level_with(element: Element, height: float) -> bool:
    """Left and right do not count, since facing pages mirror them."""
    if element.box is not None:
        return element.box.top - _DRIFT <= height <= element.box.bottom + _DRIFT
    if element.kind == "page_header":
        return height <= _MARGIN
    return height >= 1 - _MARGIN
