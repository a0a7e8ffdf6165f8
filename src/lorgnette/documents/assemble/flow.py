"""Turns a file's pages into the passages of one text, by joining their elements at the joints.

What stood between two joined parts, such as a footnote, follows them. To that end the last
elements of a page may be held back until the next page has come. A table is given a page's rows at
a time, so that one of any length takes no more memory than a page.
"""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from lorgnette.documents.assemble.paragraphs import PROSE
from lorgnette.documents.elements import FLOATS, Element, Joint, PageContent, Place, Spans
from lorgnette.documents.markup.spans import shifted, sliced, without_models_markdown
from lorgnette.documents.output.markdown import render_markdown
from lorgnette.documents.output.problems import placed_problems

# Beyond these, the next part is left to stand alone, since all that is held stays in memory.
_LONGEST_PARAGRAPH = 50_000  # characters
_MOST_HELD = 5000  # passages

_LAST_HYPHEN = re.compile(r"[-\u2010\xad](?=(?:[*_~]|</\w+>)*$)")  # before any marks that close


class Part(NamedTuple):
    """An element as its page has it."""

    place: Place
    element: Element
    start: int = 0  # where its text begins in that of the passage


@dataclass(frozen=True)
class Passage:
    element: Element
    parts: tuple[Part, ...]
    adds_rows: bool = False  # whether it is more rows of the table in the passage before


class PageEnd(NamedTuple):
    """Follows all the passages that begin on a page."""

    page: int | None
    problems: tuple[str, ...]  # those of the page that are in no passage


class Flow:
    def __init__(self) -> None:
        self._held: list[Passage | PageEnd] = []
        self._last_given: Passage | PageEnd | None = None

    def add(self, page: PageContent) -> list[Passage | PageEnd]:
        """Takes the pages in order, and gives what is complete with this one."""
        previous = None  # the index in `_held` of the passage with this page's last element
        for position, element in enumerate(page.elements):
            if element.in_body and not element.is_repeat:
                passage = Passage(element, (Part(Place(page.number, position), element),))
                previous = self._place(passage, previous)
        self._held.append(PageEnd(page.number, _remaining_problems(page)))
        return self._give(self._complete(page.open_ends))

    def finish(self) -> list[Passage | PageEnd]:
        return self._give(len(self._held))

    def _place(self, passage: Passage, previous: int | None) -> int:
        """Returns the index of the passage that then holds the element."""
        element = passage.element
        joint = element.joint
        index = None if joint is None else self._index_of(joint.earlier)
        if joint is None or index is None:
            if previous is None or not _stays_after(self._passage_at(previous).element, element):
                self._held.append(passage)
                return len(self._held) - 1
            index = previous
        elif element.kind in ("text", "footnote"):
            earlier = self._passage_at(index)
            if index >= 0 and len(earlier.element.text) <= _LONGEST_PARAGRAPH:
                self._held[index] = _merged(earlier, passage, joint)
                return index
        elif element.kind == "table" and self._passage_at(index).element.kind == "table":
            rows = _without_rows(element, joint.repeated_rows)
            passage = replace(passage, element=rows, adds_rows=True)
        self._held.insert(index + 1, passage)
        return index + 1

    def _index_of(self, place: Place) -> int | None:
        """That of the passage which ends with this element. -1 stands for the last one given."""
        for index in reversed(range(-1, len(self._held))):
            passage = self._held[index] if index >= 0 else self._last_given
            if isinstance(passage, Passage) and passage.parts[-1].place == place:
                return index
        return None

    def _passage_at(self, index: int) -> Passage:
        return cast(Passage, self._held[index] if index >= 0 else self._last_given)

    def _complete(self, open_ends: tuple[Place, ...]) -> int:
        """How many of the held passages no later page can change or come before."""
        count = len(self._held)
        if count > _MOST_HELD:
            return count
        for place in open_ends:
            index = self._index_of(place)
            if index is not None:
                may_grow = self._passage_at(index).element.kind in PROSE
                count = min(count, max(0, index if may_grow else index + 1))
        return count

    def _give(self, count: int) -> list[Passage | PageEnd]:
        given = self._held[:count]
        del self._held[:count]
        if given:
            self._last_given = given[-1]
        return given


def _remaining_problems(page: PageContent) -> tuple[str, ...]:
    problems = list(page.problems)
    for position, element in enumerate(page.elements):
        if not element.in_body or element.is_repeat:
            problems += placed_problems(element, position)
    return tuple(dict.fromkeys(problems))


def _stays_after(earlier: Element, later: Element) -> bool:
    """Whether no note may come between two neighbours."""
    if later.kind == "caption":
        return earlier.kind in FLOATS
    return earlier.kind == later.kind == "list_item"


def _merged(earlier: Passage, later: Passage, joint: Joint) -> Passage:
    first = earlier.element
    second = later.element
    markdown = ""
    if first.models_markdown:
        # The model's Markdown holds more than spans can, such as a list's items or a quote's mark.
        rest = render_markdown(replace(second, spans=())).removeprefix(">").lstrip()
        kept_markdown = first.models_markdown
        if joint.drops_hyphen:
            kept_markdown = _LAST_HYPHEN.sub("", kept_markdown)
        markdown = kept_markdown + joint.separator + rest
    else:
        (second,) = without_models_markdown(second)
    kept = first.text[:-1] if joint.drops_hyphen else first.text
    start = len(kept) + len(joint.separator)
    element = replace(
        first,
        text=kept + joint.separator + second.text,
        models_markdown=markdown,
        spans=_joined_spans(sliced(first.spans, 0, len(kept)), second.spans, len(kept), start),
        origin=first.origin if first.origin == second.origin else "both",
        problems=first.problems + second.problems,
    )
    return Passage(element, (*earlier.parts, later.parts[0]._replace(start=start)))


def _joined_spans(first: Spans, second: Spans, end: int, start: int) -> Spans:
    """The first text has this `end`, and the second this `start`. A style across both stays one."""
    cut = {(span.tag, span.value): span for span in first if span.end == end}
    spans = [span for span in first if span.end != end]
    for span in shifted(second, start):
        earlier = cut.pop((span.tag, span.value), None) if span.start == start else None
        spans.append(span if earlier is None else span._replace(start=earlier.start))
    return (*spans, *cut.values())


def _without_rows(table: Element, count: int) -> Element:
    (table,) = without_models_markdown(table)
    kept = [(cell, spans) for cell, spans in table.cells_with_spans if cell.row >= count]
    cells = tuple(replace(cell, row=cell.row - count, header=False) for cell, _ in kept)
    return replace(table, cells=cells, cell_spans=tuple(spans for _, spans in kept))
