"""Finds the element that each of a PDF's bookmarks leads to."""

from collections import defaultdict
from collections.abc import Sequence

from rapidfuzz.distance import Indel

from lorgnette.documents.assemble.outline import TOP_LEVEL
from lorgnette.documents.assemble.section_numbers import read_number
from lorgnette.documents.elements import Element, PageContent
from lorgnette.documents.reconcile.tokens import keys_of
from lorgnette.documents.sources.contents import Bookmark

_LEAST_LIKENESS = 0.85
_MOST_OF_A_PAGE = 200  # Each bookmark of a page is compared with each of its elements.
_LONGEST_HEADING = 300  # characters
# A model may take a heading for one of these, "1. Scope" above all.
_MAY_BE_HEADINGS = ("text", "list_item")


class Bookmarks:
    def __init__(self, bookmarks: Sequence[Bookmark]) -> None:
        self._by_page: dict[int, list[Bookmark]] = defaultdict(list)
        for bookmark in bookmarks:
            if bookmark.page is not None:
                self._by_page[bookmark.page].append(bookmark)
        # Some programs put all bookmarks on one level, whatever the headings' are.
        self.are_nested = any(bookmark.depth for bookmark in bookmarks)
        # Level 1 is the title's. A sole bookmark that holds all the others is that title.
        roots = [bookmark for bookmark in bookmarks if bookmark.depth == 0]
        has_title = self.are_nested and len(roots) == 1 and read_number(roots[0].title) is None
        self._top_level = 1 if has_title else TOP_LEVEL
        self._last_matches: list[Bookmark] = []

    def level_of(self, bookmark: Bookmark) -> int:
        return self._top_level + bookmark.depth

    def match(self, page: PageContent) -> dict[int, Bookmark]:
        """Takes the pages in order. Gives the bookmarks by the positions of their elements."""
        if page.number is None:
            return {}
        matches: dict[int, Bookmark] = {}
        for number in (page.number, page.number - 1):
            for bookmark in self._by_page.get(number, [])[:_MOST_OF_A_PAGE]:
                # A bookmark may lead to the end of the page before its heading.
                is_earlier = number < page.number
                if not (is_earlier and bookmark in self._last_matches):
                    position = _find(bookmark, page.elements, matches, may_promote=not is_earlier)
                    if position is not None:
                        matches[position] = bookmark
        self._last_matches = list(matches.values())
        return matches


def may_be_heading(element: Element) -> bool:
    is_short = len(element.text) <= _LONGEST_HEADING and "\n" not in element.text
    is_plain = not element.cells and not element.is_description
    return element.kind in _MAY_BE_HEADINGS and is_short and is_plain


def numbered_text(element: Element) -> str:
    return f"{element.number} {element.text}".strip()


def _find(
    bookmark: Bookmark, elements: Sequence[Element], taken: dict[int, Bookmark], may_promote: bool
) -> int | None:
    """The first of the best headings, or else of the other elements that say just the same."""
    candidates = []
    for position, element in enumerate(elements):
        if position in taken:
            continue
        is_heading = element.kind == "heading"
        if is_heading or (may_promote and may_be_heading(element)):
            likeness = title_likeness(bookmark.title, numbered_text(element))
            if likeness >= (_LEAST_LIKENESS if is_heading else 1):
                candidates.append((not is_heading, -likeness, position))
    return min(candidates)[-1] if candidates else None


def title_likeness(title: str, heading: str) -> float:
    """From 0 to 1. Either may lack the section's number."""
    title_key = _key(title)
    heading_key = _key(heading)
    pairs = [
        (title_key, heading_key),
        (_key(_without_number(title)), heading_key),
        (title_key, _key(_without_number(heading))),
    ]
    likenesses = (Indel.normalized_similarity(one, other) for one, other in pairs if one and other)
    return float(max(likenesses, default=0))


def _key(text: str) -> str:
    return "".join(keys_of(text))


def _without_number(text: str) -> str:
    number = read_number(text.strip())
    return text if number is None else text.strip()[number.end :]
