"""Follows a file's paragraphs and footnotes, and gives the rest of one that is cut its `Joint`."""

import re
from dataclasses import replace

from lorgnette.documents.assemble import paragraphs
from lorgnette.documents.assemble.ends import End, within
from lorgnette.documents.elements import LISTS, Element, PageContent, Place

_FARTHEST_PAGE = 2  # A paragraph may go on after a page that holds only a picture or a table.
_FOOTNOTES = 0.5  # the share of the page above which none stands
_NOTE_MARK = re.compile(r"[\d⁰¹²³⁴⁵⁶⁷⁸⁹*†‡]")
_BEGINS_WITH_WORD = re.compile(r"[^\W\d_]{2}")  # A single letter may be the next note's mark.
_WHOLE_WORD = re.compile(r"\w+(?:-\w+)*+(?![-\u2010\xad]$)")


class ProseJoints:
    def __init__(self) -> None:
        self._paragraph: End | None = None  # the last one, if it stops within a sentence
        self._footnote: End | None = None  # likewise
        self._words_of_page: set[str] = set()  # in lower case
        self._words: set[str] = set()  # of this page and the one before

    @property
    def open_ends(self) -> list[End]:
        return [end for end in (self._paragraph, self._footnote) if end is not None]

    def begin_page(self, page: PageContent) -> None:
        self._paragraph = within(self._paragraph, page.number, _FARTHEST_PAGE)
        self._footnote = within(self._footnote, page.number, 1)
        # A block's first word is left out, since it may be the end of a broken one.
        texts = (_WHOLE_WORD.findall(element.text.casefold())[1:] for element in page.body)
        own_words = {word for words in texts for word in words}
        self._words = self._words_of_page | own_words
        self._words_of_page = own_words

    def take_note(self, place: Place, element: Element) -> Element | None:
        """Gives the element if it is a note beside the text, with its joint if it has one."""
        earlier = self._footnote
        if earlier is not None and _goes_on_with_footnote(earlier, place, element):
            element = self._joined(earlier, replace(element, kind="footnote"))
        elif element.kind != "footnote" and not self._is_unnamed_note(element):
            return None
        if element.kind == "footnote":
            self._footnote = End(place, element) if paragraphs.may_be_cut(element) else None
        self.pass_over()
        return element

    def pass_over(self) -> None:
        """Says that a note, a picture or a table has come, after which a paragraph may go on."""
        if self._paragraph is not None:
            self._paragraph.is_interrupted = True

    def take(self, place: Place, element: Element) -> End:
        """Takes any other element. The result has it, with its joint if it has one."""
        earlier = self._paragraph
        end = End(place, element, is_in_list=element.kind in LISTS)
        if earlier is not None and _goes_on_with_paragraph(earlier, place, element):
            rest = self._joined(earlier, replace(element, kind="text"))
            end = End(place, rest, earlier.is_in_list)
        self._paragraph = replace(end) if paragraphs.may_be_cut(end.element) else None
        return end

    def _is_unnamed_note(self, element: Element) -> bool:
        """Small print is one if it has a note's mark, or follows a note or a picture."""
        paragraph = self._paragraph
        if paragraph is None or element.kind not in ("text", "list_item"):
            return False
        has_mark = bool(element.number or _NOTE_MARK.match(element.text))
        is_smaller = paragraphs.is_smaller(element, paragraph.element)
        return is_smaller and (paragraph.is_interrupted or (has_mark and _is_low(element)))

    def _joined(self, earlier: End, rest: Element) -> Element:
        place = earlier.place
        joint = paragraphs.joint_between(place, earlier.element.text, rest.text, self._words)
        return replace(rest, joint=joint)


def _is_low(element: Element) -> bool:
    return element.box is not None and element.box.top > _FOOTNOTES


def _goes_on_with_footnote(earlier: End, place: Place, element: Element) -> bool:
    """The rest of a footnote has no number, and so the model may take it for text."""
    has_fonts = element.typesetting is not None and earlier.element.typesetting is not None
    may_be_note = element.kind == "text" and has_fonts and _is_low(element) and not element.cells
    if element.kind != "footnote" and not may_be_note:
        return False
    if not earlier.is_elsewhere(element, place.page) or not _BEGINS_WITH_WORD.match(element.text):
        return False
    return paragraphs.goes_on(earlier.element, element, at_break=False)


def _goes_on_with_paragraph(earlier: End, place: Place, element: Element) -> bool:
    if not _may_be_a_rest(element, earlier.element):
        return False
    if element.continues:
        return True
    at_break = earlier.is_before_break(element, place.page)
    if not at_break and not earlier.is_interrupted:
        return False
    return paragraphs.goes_on(earlier.element, element, at_break=at_break)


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
