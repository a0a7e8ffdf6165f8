"""Follows a file's lists, tables and captions, and gives the rest of each its `Joint`."""

from collections.abc import Sequence
from dataclasses import replace

from lorgnette.documents.assemble import tables
from lorgnette.documents.assemble.ends import End, within
from lorgnette.documents.assemble.tables import CutTable
from lorgnette.documents.elements import FLOATS, LISTS, Element, Joint, PageContent
from lorgnette.documents.reconcile.tables.text_kinds import starts_caption


class BlockJoints:
    def __init__(self) -> None:
        self._last: End | None = None  # the last element but for notes, headers and footers
        self._follows_float = False  # whether a picture or a table stands just before that
        self._table: CutTable | None = None  # if that is a table

    @property
    def open_ends(self) -> list[End]:
        last = self._last
        if last is None or not (last.is_in_list or last.element.kind in ("table", "caption")):
            return []
        return [last]

    def begin_page(self, page: PageContent) -> None:
        self._last = within(self._last, page.number, 1)
        if self._last is None:
            self._table = None

    def take_notice(self, element: Element) -> bool:
        """Whether it is a line that calls the last table continued."""
        return self._table is not None and self._table.take_notice(element.text)

    def only_repeats(self, notice: Element) -> bool:
        return self._table is not None and self._table.is_only_repeated_by(notice.text)

    def pass_header(self) -> None:
        """Takes one that does not run from page to page. It may name a new invoice or statement."""
        self._table = None

    def pass_note(self, note: Element) -> None:
        if self._last is not None:
            self._last.is_interrupted = True
        if self._table is not None:
            self._table.pass_note(note)

    def take(self, end: End, following: Sequence[Element]) -> Element:
        """Gives the element with its joint, if it has one. `following` is what comes next."""
        last = self._last
        element = end.element
        if element.joint is None and last is not None:
            element = replace(element, joint=self._joint(last, end, following))
        if element.kind != "table" or element.is_description:
            self._table = None
        elif self._table is not None and element.joint is not None:
            self._table.add_part(element)
        else:
            self._table = CutTable(element, _caption_in(last))
        self._follows_float = last is not None and last.element.kind in FLOATS
        self._last = end
        return element

    def _joint(self, last: End, end: End, following: Sequence[Element]) -> Joint | None:
        element = end.element
        is_on_later_page = last.place.page != end.place.page
        if last.is_in_list and element.kind in LISTS:
            return Joint(last.place) if is_on_later_page or last.is_interrupted else None
        if last.element.kind == "caption" and element.kind in FLOATS:
            return Joint(last.place) if is_on_later_page and not self._follows_float else None
        if self._table is None or element.kind != "table" or element.is_description:
            return None
        has_own_caption = any(
            each.kind == "caption" and not tables.says_continued(each.text) for each in following
        )
        if has_own_caption or not last.is_before_break(element, end.place.page):
            return None
        return self._table.joint_to(element, last.place)


def _caption_in(last: End | None) -> str:
    if last is None:
        return ""
    is_caption = last.element.kind == "caption" or starts_caption(last.element.text)
    return last.element.text if is_caption else ""
