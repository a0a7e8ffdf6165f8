"""Gives a `Joint` to each element that goes on with one that a page or a column break has cut.

Notes, headers and footers may stand between two such parts, and between those of a paragraph also
pictures and tables.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from lorgnette.documents.assemble import paragraphs, tables
from lorgnette.documents.assemble.captions import FLOATS
from lorgnette.documents.assemble.tables import CutTable
from lorgnette.documents.elements import (
    HEADERS_AND_FOOTERS,
    Box,
    Element,
    Joint,
    PageContent,
    Place,
)
from lorgnette.documents.reconcile.tables.text_kinds import starts_caption

LISTS = ("list_item", "list")
_MARGIN = 0.14  # of the page's height
_FARTHEST_PAGE = 2  # A paragraph may go on after a page that holds only a picture or a table.
_WHOLE_WORD = re.compile(r"\w+(?:-\w+)*+(?![-\u2010\xad]$)")
_FOOTNOTES = 0.5  # the share of the page above which none stands
_BEGINS_WITH_WORD = re.compile(r"[^\W\d_]{2}")  # A single letter may be the next note's mark.
_LONGEST_NOTICE = 200  # characters of a line such as "Table 2 (continued)"


@dataclass
class _End:
    """An element that a later one may go on from."""

    place: Place
    element: Element
    bottom: float | None  # of it and the notes that follow it
    is_in_list: bool
    is_interrupted: bool = False  # whether something else has come since

    def is_elsewhere(self, later: Element, page: int | None) -> bool:
        """Whether a later element is on another page or in another column."""
        box = self.element.box
        if page != self.place.page or box is None or later.box is None:
            return page != self.place.page
        return later.box.left >= box.right or later.box.right <= box.left

    def is_before_break(self, later: Element, page: int | None) -> bool:
        """A new column begins higher up than the last one ends."""
        box = self.element.box
        if page != self.place.page or box is None or later.box is None:
            return page != self.place.page
        is_higher = later.box.bottom < box.bottom and later.box.top < box.top
        return is_higher and self.is_elsewhere(later, page)


def is_beside_the_text(element: Element) -> bool:
    """A picture in the margin is a letterhead's logo."""
    if element.kind == "picture" and element.box is not None:
        return element.box.bottom < _MARGIN or element.box.top > 1 - _MARGIN
    return element.kind in ("comment", "attachment", "form_field")


def with_joints(pages: Iterable[PageContent]) -> Iterator[PageContent]:
    """Takes the pages of one file, in order."""
    return map(_Joints().add, pages)


class _Joints:
    def __init__(self) -> None:
        self._paragraph: _End | None = None  # one that stops within a sentence
        self._footnote: _End | None = None  # likewise
        self._last: _End | None = None  # the last element but for notes, headers and footers
        self._table: CutTable | None = None  # the last table
        self._caption = ""  # of that table
        self._notices: list[int] = []  # the positions of this page's lines that say "continued"
        self._is_announced = False  # whether such a line has come since the last table
        self._pages: deque[PageContent] = deque(maxlen=2)  # The current page is the last.
        self._elements: list[Element] = []  # of the current page
        self._pictures: list[Box] = []  # likewise

    def add(self, page: PageContent) -> PageContent:
        self._begin(page)
        for position, element in enumerate(page.elements):
            if element.in_body:
                self._add_element(Place(page.number, position), element)
        ends = [self._paragraph, self._footnote]
        last = self._last
        if last is not None and (last.is_in_list or last.element.kind in ("table", "caption")):
            ends.append(last)
        open_ends = tuple(end.place for end in ends if end is not None)
        return replace(page, elements=tuple(self._elements), open_ends=open_ends)

    def _begin(self, page: PageContent) -> None:
        """Nothing goes on across a page that is missing, empty or unread."""
        number = page.number or 0
        last_number = self._pages[-1].number if self._pages else None
        is_next = last_number == number - 1 and bool(page.body)

        def within(end: _End | None, pages: int) -> _End | None:
            return end if is_next and end and number - (end.place.page or 0) <= pages else None

        self._paragraph = within(self._paragraph, _FARTHEST_PAGE)
        self._footnote = within(self._footnote, 1)
        self._last = within(self._last, 1)
        self._pages.append(page)
        self._elements = list(page.elements)
        self._pictures = [each.box for each in page.elements if each.kind == "picture" and each.box]
        self._notices = []

    def _add_element(self, place: Place, element: Element) -> None:
        if is_beside_the_text(element):
            return
        if self._is_notice(element):
            self._is_announced = True
            self._notices.append(place.position)
            return
        if element.kind in HEADERS_AND_FOOTERS:
            # It does not run from page to page, so it may name a new invoice or statement.
            if self._last is not None and self._last.element.kind == "table":
                self._last = None
            return
        joint = self._footnote_joint(place, element)
        if joint is not None:
            element = self._elements[place.position] = replace(
                element, kind="footnote", joint=joint
            )
        if element.kind == "footnote" or self._is_small_print(element, place):
            self._pass_note(place, element)
            return
        joint = self._paragraph_joint(place, element)
        if joint is not None:
            element = replace(element, kind="text", joint=joint)
        else:
            element = replace(element, joint=self._block_joint(place, element))
        self._elements[place.position] = element
        if element.kind == "table":
            self._note_table(element)
        self._is_announced = False
        self._notices = []
        is_rest_of_item = bool(joint and self._paragraph and self._paragraph.is_in_list)
        bottom = None if element.box is None else element.box.bottom
        self._last = _End(place, element, bottom, element.kind in LISTS or is_rest_of_item)
        if not self._is_float(element):
            self._paragraph = self._last if paragraphs.may_be_cut(element) else None
        elif self._paragraph is not None:
            self._paragraph.is_interrupted = True

    def _is_notice(self, element: Element) -> bool:
        """Whether it is a line that says of the last table that it is continued."""
        if self._last is None or self._last.element.kind != "table":
            return False
        text = element.text
        if len(text) > _LONGEST_NOTICE or not tables.says_continued(text):
            return False
        if not self._caption and starts_caption(text):
            return True
        return tables.only_repeats(text, self._caption)

    def _is_small_print(self, element: Element, place: Place) -> bool:
        paragraph = self._paragraph
        if paragraph is None or element.kind not in ("text", "list_item"):
            return False
        is_near = paragraph.place.page == place.page or paragraph.is_interrupted
        return is_near and paragraphs.is_smaller(element, paragraph.element)

    def _footnote_joint(self, place: Place, element: Element) -> Joint | None:
        """The rest of a footnote has no number, and so the model may take it for text."""
        end = self._footnote
        if end is None or element.kind not in ("footnote", "text") or element.cells:
            return None
        has_fonts = element.typesetting is not None and end.element.typesetting is not None
        is_low = element.box is not None and element.box.top > _FOOTNOTES
        if element.kind == "text" and not (has_fonts and is_low):
            return None
        if not end.is_elsewhere(element, place.page) or not _BEGINS_WITH_WORD.match(element.text):
            return None
        if not paragraphs.goes_on(end.element, element, at_break=False):
            return None
        return paragraphs.joint_between(end.place, end.element.text, element.text, self._words())

    def _pass_note(self, place: Place, note: Element) -> None:
        if note.kind == "footnote":
            is_cut = paragraphs.may_be_cut(note)
            self._footnote = _End(place, note, None, is_in_list=False) if is_cut else None
        for end in filter(None, (self._paragraph, self._last)):
            end.is_interrupted = True
        if self._last is not None and self._last.bottom is not None and note.box is not None:
            self._last.bottom = max(self._last.bottom, note.box.bottom)

    def _is_float(self, element: Element) -> bool:
        """A picture's labels are part of it."""
        if element.kind in (*FLOATS, "caption") or element.is_description:
            return True
        box = element.box
        return box is not None and any(each.contains(*box.centre) for each in self._pictures)

    def _block_joint(self, place: Place, element: Element) -> Joint | None:
        last = self._last
        if last is None:
            return None
        kinds = (last.element.kind, element.kind)
        is_on_later_page = last.place.page != place.page
        if last.is_in_list and element.kind in LISTS and (is_on_later_page or last.is_interrupted):
            return Joint(last.place)
        if kinds[0] == "caption" and kinds[1] in FLOATS and is_on_later_page:
            return Joint(last.place) if self._awaits_float(last) else None
        if kinds == ("table", "table") and last.is_before_break(element, place.page):
            return self._table_joint(place, element, last)
        return None

    def _paragraph_joint(self, place: Place, element: Element) -> Joint | None:
        end = self._paragraph
        if end is None or not _may_be_a_rest(element, end.element) or self._is_float(element):
            return None
        at_break = end.is_before_break(element, place.page)
        if not element.continues:
            if not at_break and not end.is_interrupted:
                return None
            if not paragraphs.goes_on(end.element, element, at_break=at_break):
                return None
        return paragraphs.joint_between(end.place, end.element.text, element.text, self._words())

    def _awaits_float(self, caption: _End) -> bool:
        """One that follows a picture or a table belongs to that."""
        earlier = self._pages[0].elements[: caption.place.position]
        return not earlier or earlier[-1].kind not in FLOATS

    def _table_joint(self, place: Place, table: Element, last: _End) -> Joint | None:
        if self._table is None or table.is_description or last.element.is_description:
            return None
        following = self._elements[place.position + 1 : place.position + 2]
        has_own_caption = any(
            element.kind == "caption" and not tables.says_continued(element.text)
            for element in following
        )
        if has_own_caption and self._caption and not self._is_announced:
            return None
        return self._table.joint_to(
            table, last.place, bottom=last.bottom, is_announced=self._is_announced
        )

    def _note_table(self, table: Element) -> None:
        last = self._last
        follows_caption = last is not None and last.element.kind == "caption"
        if table.joint is not None and self._table is not None and not follows_caption:
            self._table.last_part = table
            for position in self._notices:
                notice = self._elements[position]
                if tables.only_repeats(notice.text, self._caption):
                    self._elements[position] = replace(notice, is_repeat=True)
            return
        self._table = CutTable(table)
        self._caption = ""
        if last is not None and (follows_caption or starts_caption(last.element.text)):
            self._caption = last.element.text

    def _words(self) -> set[str]:
        """The whole words of this page and the one before, in lower case."""
        texts = (element.text for page in self._pages for element in page.body)
        # A block's first word is left out, since it may be the end of a broken one.
        return {word for text in texts for word in _WHOLE_WORD.findall(text.casefold())[1:]}


def _may_be_a_rest(element: Element, earlier: Element) -> bool:
    """A model may take the rest of an item for an item. The PDF then shows no marker before it."""
    if element.cells or element.is_description or not element.text:
        return False
    if element.kind == "text":
        return True
    if (earlier.kind, element.kind) != ("list_item", "list_item"):
        return False
    if earlier.typesetting is None or element.typesetting is None:
        return False
    return bool(earlier.typesetting.marker) and not element.typesetting.marker
