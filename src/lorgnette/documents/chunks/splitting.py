"""Splits the text of one element, so that each part fits a limit once it is rendered."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from lorgnette.documents.elements import Element
from lorgnette.documents.markup.spans import sliced
from lorgnette.documents.reconcile.tokens import FORMULA

# Where to cut, from the best place to the worst: after a line, a sentence, a clause and a word.
_CUTS = (
    re.compile(r"\n"),
    re.compile("[.!?][\"'\u2019”)]*\\s|[\u3002\uff01\uff1f]"),
    re.compile("[,;:]\\s|[\uff0c\uff1b\u3001]"),
    re.compile(r"\s"),
)
_FIRST_GUESS = 256  # characters
_SHORTEST_SHARE = 0.4  # of what fits, for a better place to be worth a shorter part


Fits = Callable[[Element], bool]


class Slice(NamedTuple):
    element: Element
    start: int  # in the whole text
    end: int
    lacks_link: bool


def split_text(element: Element, first_fits: Fits, fits: Fits) -> Iterator[Slice]:
    """Each part keeps its styles. A heading's or an item's later parts are plain paragraphs."""
    start = 0
    while start < len(element.text):
        for form in _plainer_forms(element, start):
            end = _end_of_part(form, start, first_fits) if start == 0 else start
            if end == start:
                end = _end_of_part(form, start, fits)
            if end > start:
                break
        end = max(end, start + 1)
        had_link = any(span.tag == "a" for span in sliced(element.spans, start, start + 1))
        yield Slice(_part(form, start, end), start, end, had_link and form is not element)
        start = end


def _plainer_forms(element: Element, start: int) -> Iterator[Element]:
    """A form serves if one of its characters fits, which a very long link may prevent."""
    yield element
    spans = (span for span in element.spans if span.tag != "a" or span.start > start)
    yield replace(element, spans=tuple(spans))
    yield Element("text", element.text, origin="pdf")


def _end_of_part(element: Element, start: int, fits: Fits) -> int:
    text = element.text

    def is_too_long(end: int) -> bool:
        return not fits(_part(element, start, end))

    # Doubling first keeps the work for a part in proportion to it, however long the whole is.
    reach = _FIRST_GUESS
    while not is_too_long(min(len(text), start + reach)):
        if start + reach >= len(text):
            return len(text)
        reach *= 2
    ends = range(start + 1, min(len(text), start + reach) + 1)
    longest = start + bisect_left(ends, True, key=is_too_long)
    shortest = start + int(_SHORTEST_SHARE * (longest - start))
    formulas = FORMULA.finditer(text, start, start + 2 * reach) if element.may_have_formulas else ()
    within_formulas = {place for each in formulas for place in range(each.start() + 1, each.end())}
    for cut in _CUTS:
        found = (place.end() for place in cut.finditer(text, shortest, longest + 1))
        places = [place for place in found if place not in within_formulas]
        # A shorter text may have more tokens, so the place is tried first.
        if places and not is_too_long(places[-1]):
            return places[-1]
    return longest


def _part(element: Element, start: int, end: int) -> Element:
    part = replace(element, text=element.text[start:end], spans=sliced(element.spans, start, end))
    if element.kind == "code":
        return replace(part, text=part.text.removesuffix("\n"))
    if start > 0 and element.kind in ("heading", "list_item"):
        return replace(part, kind="text")
    return part
