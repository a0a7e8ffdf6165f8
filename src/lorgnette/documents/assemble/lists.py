"""Gives each list item its depth, from how far it is indented against the items before it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from lorgnette.documents.assemble.joints import is_beside_the_text
from lorgnette.documents.assemble.section_numbers import is_next
from lorgnette.documents.elements import HEADERS_AND_FOOTERS, Box, Element, PageContent
from lorgnette.documents.reconcile.lines import is_right_to_left
from lorgnette.documents.reconcile.markers import is_label

# These are shares of the page's width. A model's box is far less exact than the PDF's words.
_LEAST_INDENT = 0.008
_LEAST_INDENT_OF_BOX = 0.018
_WIDEST_INDENT = 0.2  # An item further in than this is in another column.
_DEEPEST = 8
_COUNT = re.compile(r"\w+(?=\W*$)")


class _Item(NamedTuple):
    """Places grow in the direction of reading, also in a script that runs from right to left."""

    marker: str
    marker_start: float
    text_start: float
    tolerance: float

    def moved(self, distance: float) -> "_Item":
        return self._replace(
            marker_start=self.marker_start + distance, text_start=self.text_start + distance
        )

    def lies_within(self, other: "_Item") -> bool:
        """Both must be further in, since "10." may begin before "9.", or its text after."""
        tolerance = max(self.tolerance, other.tolerance)
        indents = (self.marker_start - other.marker_start, self.text_start - other.text_start)
        return min(indents) > tolerance

    def follows(self, other: "_Item") -> bool:
        """Whether it has the other's bullet, or the number after the other's."""
        own = _COUNT.search(self.marker)
        others = _COUNT.search(other.marker)
        if own is None or others is None or self.marker == other.marker:
            return self.marker == other.marker
        return is_next(others[0], own[0])


def with_depths(pages: Iterable[PageContent]) -> Iterator[PageContent]:
    """Takes the pages of one file, in order, with their joints."""
    return map(_Depths().add, pages)


class _Depths:
    def __init__(self) -> None:
        self._open: list[_Item] = []  # the last item, after those that it lies within
        self._last_box: Box | None = None

    def add(self, page: PageContent) -> PageContent:
        if all(element.joint is None for element in page.elements):
            self._open = []
        elements = []
        is_new_page = True
        for element in page.elements:
            item = _item_of(element)
            if item is not None:
                element = self._with_depth(element, item, is_new_page)
                is_new_page = False
            elif _ends_a_list(element):
                self._open = []
            elements.append(element)
        return replace(page, elements=tuple(elements))

    def _with_depth(self, element: Element, item: _Item, is_new_page: bool) -> Element:
        box = element.box
        last_box = self._last_box
        self._last_box = box
        if self._open and box is not None and last_box is not None:
            is_far = abs(item.marker_start - self._open[-1].marker_start) > _WIDEST_INDENT
            if is_new_page or (is_far and box.top < last_box.bottom):
                self._realign(item, is_far)
        while self._open and not item.lies_within(self._open[-1]):
            self._open.pop()
        del self._open[_DEEPEST - 1 :]
        depth = len(self._open)
        self._open.append(item)
        if element.typesetting is None:
            depth = max(depth, element.depth)  # The model may know better than its own boxes.
        return replace(element, depth=depth)

    def _realign(self, item: _Item, is_far: bool) -> None:
        """A new page or column may have other margins. The item's marker tells its list."""
        siblings = [other for other in self._open if item.follows(other)]
        is_counted = _COUNT.search(item.marker) is not None
        # Lists within lists may share a bullet, so near the same margin its place tells more.
        if is_far or (siblings and (is_counted or not item.lies_within(self._open[-1]))):
            distances = [item.text_start - other.text_start for other in siblings or self._open[:1]]
            distance = distances[-1] if is_far else min(distances, key=abs)
            self._open = [other.moved(distance) for other in self._open]


def _ends_a_list(element: Element) -> bool:
    is_aside = element.kind in (*HEADERS_AND_FOOTERS, "footnote") or is_beside_the_text(element)
    return not is_aside and element.joint is None


def _item_of(element: Element) -> _Item | None:
    if element.kind != "list_item" or element.box is None:
        return None
    leftwards = is_right_to_left(element.text)
    typesetting = element.typesetting
    if typesetting is None:
        start = -element.box.right if leftwards else element.box.left
        first_word = element.text.partition(" ")[0]
        marker = first_word if is_label(first_word) else element.number
        return _Item(marker, start, start, _LEAST_INDENT_OF_BOX)
    word = typesetting.first_word
    if leftwards:
        return _Item(typesetting.marker, -word.right, -typesetting.text_start, _LEAST_INDENT)
    return _Item(typesetting.marker, word.left, typesetting.text_start, _LEAST_INDENT)
