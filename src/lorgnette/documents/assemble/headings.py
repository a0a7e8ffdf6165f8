"""Gives the headings of a file levels that agree with each other.

The signs are, from the surest: a bookmark, the tag in a tagged PDF, a section number, and the
heading's looks. A title has level 1, and the outermost sections have level 2.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import median

from lorgnette.documents.assemble.bookmarks import Bookmarks, may_be_heading, numbered_text
from lorgnette.documents.assemble.headers import WordsOf
from lorgnette.documents.assemble.outline import TOP_LEVEL, Outline
from lorgnette.documents.assemble.prominence import prominence_of
from lorgnette.documents.assemble.section_numbers import CHAPTER, PART, read_number
from lorgnette.documents.elements import LISTS, Element, PageContent
from lorgnette.documents.markup.spans import shifted, without_models_markdown
from lorgnette.documents.sources.contents import Bookmark

_DEEPEST_LEVEL = 6
_PAGES_AFTER_TITLE = range(2, 7)  # A size of font that these have too is not the title's.
_TITLE_SIZE = 0.97  # of the title's; text of at least this size is as large
_CHAPTER_SIZE = 1.3  # times that of the other text
_MOST_WORDS_OF_A_COVER = 100
_LAST_COVER = 4  # The title may stand again on a page after the cover.
_SENTENCE = re.compile(r"(?:\S+ ){3}\S*[a-z]{2}[.:!?]$|\u3002$")
_FIRST_SECTION = re.compile("introduction|preface|foreword|overview|summary", re.IGNORECASE)
# No section belongs under these, however large they are set.
_WITHOUT_SECTIONS = re.compile(
    r"(?:table of )?contents?|abstract|inhalt(?:sverzeichnis)?|table des matières|sommaire"
    r"|índice|indice|目 ?[录次]|содержание",
    re.IGNORECASE,
)


def with_levels(
    pages: Iterable[PageContent], bookmarks: Sequence[Bookmark], words_of: WordsOf
) -> Iterator[PageContent]:
    """Takes the pages of one file, in order."""
    return map(_Levels(bookmarks, words_of).add, pages)


class _Levels:
    def __init__(self, bookmarks: Sequence[Bookmark], words_of: WordsOf) -> None:
        self._bookmarks = Bookmarks(bookmarks)
        self._words_of = words_of
        self._outline = Outline()
        self._top_tag = 1  # the tagged level of the outermost sections
        self._is_in_front = True  # whether all pages so far were covers
        self._cover_texts: set[str] = set()  # of their headings

    def add(self, page: PageContent) -> PageContent:
        bookmarks = self._bookmarks.match(page)
        elements = list(page.elements)
        for position, element in enumerate(page.elements):
            if position in bookmarks or _is_tagged(element) or _opens_a_chapter(element, page):
                elements[position] = _as_heading(element)
        page = replace(page, elements=tuple(elements))
        title = self._title(page) if page.number == 1 else []
        previous: Element | None = None
        for position, element in enumerate(elements):
            if element.kind == "heading":
                level = self._stated_level(element, bookmarks.get(position), position in title)
                if level is None and previous is not None and _is_only_a_number(previous):
                    level = previous.level  # "Chapter 2" stands above the chapter's name.
                else:
                    level = self._level(element, level)
                element = elements[position] = _with_level(element, level)
            if element.in_body:
                previous = element
        self._pass_cover(page)
        return replace(page, elements=tuple(elements))

    def _pass_cover(self, page: PageContent) -> None:
        """A cover's subtitle and authors head no sections, also where a title page repeats them."""
        if not self._is_in_front:
            return
        texts = {element.text for element in page.body if element.kind == "heading"}
        is_title_page = bool(texts) and texts <= self._cover_texts
        self._is_in_front = (page.number or 0) <= _LAST_COVER and (is_title_page or _is_cover(page))
        if self._is_in_front:
            self._cover_texts |= texts
            self._outline = Outline()

    def _stated_level(
        self, heading: Element, bookmark: Bookmark | None, is_title: bool
    ) -> int | None:
        tag = 0 if heading.typesetting is None else heading.typesetting.tagged_level
        if is_title and tag == 1:
            self._top_tag = 2
        if bookmark is not None and self._bookmarks.are_nested:
            level = self._bookmarks.level_of(bookmark)
            if tag:
                self._top_tag = tag - (level - TOP_LEVEL)
            return 1 if is_title and level == TOP_LEVEL and bookmark.page == 1 else level
        if is_title:
            return 1
        if tag:
            return max(1, TOP_LEVEL + tag - self._top_tag)
        return None

    def _level(self, heading: Element, stated: int | None) -> int:
        if stated == 1:
            self._outline.close_sections()
            return 1
        is_front_matter = _WITHOUT_SECTIONS.fullmatch(heading.text) is not None
        if stated is None and is_front_matter and not self._outline.has_had_subsections:
            return TOP_LEVEL
        number = read_number(heading.text)
        prominence = prominence_of(heading)
        level = self._outline.add(number, prominence, stated=stated, models_level=heading.level)
        return min(_DEEPEST_LEVEL, level)

    def _title(self, page: PageContent) -> list[int]:
        """Takes the first page. Gives the position of its title, or those of the title's lines."""
        prominences = {}
        for position, element in enumerate(page.elements):
            prominence = prominence_of(element) if element.kind == "heading" else None
            if prominence is not None:
                prominences[position] = prominence
        if not prominences:
            return []
        largest = max(prominences.values(), key=lambda prominence: prominence.size)
        lines = [position for position, own in prominences.items() if largest.compare(own) <= 0]
        first = page.elements[lines[0]]
        is_one_heading = lines == list(range(lines[0], lines[0] + len(lines)))
        if not is_one_heading or read_number(first.text) or _FIRST_SECTION.fullmatch(first.text):
            return []
        if first.level == 1:  # The model says so.
            return lines
        later_sizes = [word.size for each in _PAGES_AFTER_TITLE for word in self._words_of(each)]
        if largest.is_exact and any(size >= _TITLE_SIZE * largest.size for size in later_sizes):
            return []
        has_lesser_headings = len(lines) < len(prominences)
        return lines if has_lesser_headings or (later_sizes and _is_cover(page)) else []


def _is_tagged(element: Element) -> bool:
    is_tagged = element.typesetting is not None and element.typesetting.tagged_level > 0
    return is_tagged and may_be_heading(element)


def _opens_a_chapter(element: Element, page: PageContent) -> bool:
    """A model may take a chapter's name for text, and its sections would then be a level too high.

    Such a name stands alone on its page, or is set far larger than the other text.
    """
    if element.typesetting is None or not may_be_heading(element):
        return False
    number = read_number(element.text)
    if number is None or number.scheme not in (PART, CHAPTER) or element.text.endswith("."):
        return False
    others = (other for other in page.body if other is not element and other.kind != "heading")
    sizes = [other.typesetting.size for other in others if other.typesetting is not None]
    return element.typesetting.size >= _CHAPTER_SIZE * median(sizes or [0])


def _as_heading(element: Element) -> Element:
    if element.kind == "heading":
        return element
    (element,) = without_models_markdown(element)
    text = numbered_text(element)
    spans = tuple(span for span in element.spans if span.tag != "strong")
    spans = shifted(spans, len(text) - len(element.text))
    return replace(
        element, kind="heading", text=text, spans=spans, level=TOP_LEVEL, number="", checked=None
    )


def _with_level(heading: Element, level: int) -> Element:
    if level == heading.level:
        return heading
    (heading,) = without_models_markdown(heading)  # That Markdown has the model's level in it.
    return replace(heading, level=level)


def _is_only_a_number(element: Element) -> bool:
    number = read_number(element.text) if element.kind == "heading" else None
    if number is None or number.scheme not in (PART, CHAPTER):
        return False
    return not any(map(str.isalnum, element.text[number.end :]))


def _is_cover(page: PageContent) -> bool:
    """A page with a numbered section, a table, a list or a sentence is none, however short."""
    for element in page.body:
        is_numbered = element.kind == "heading" and read_number(element.text) is not None
        is_sentence = element.kind == "text" and _SENTENCE.search(element.text[-200:]) is not None
        if is_numbered or is_sentence or element.kind in ("table", *LISTS):
            return False
    return sum(len(element.text.split()) for element in page.body) <= _MOST_WORDS_OF_A_COVER
