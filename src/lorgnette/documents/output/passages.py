"""Writes a document's passages as one text, with a note after each that is doubtful."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from lorgnette.documents.assemble.flow import Flow, PageEnd, Passage
from lorgnette.documents.elements import PageContent
from lorgnette.documents.output.problems import note_of, placed_problems
from lorgnette.documents.output.syntax import Syntax
from lorgnette.documents.output.text import Joiner


def write_page(page: PageContent, syntax: Syntax, source: Path | None = None) -> str:
    """One page by itself: only what a column break has cut is joined."""
    writer = PassageWriter(syntax, source)
    elements = tuple(replace(element, is_repeat=False) for element in page.elements)
    alone = replace(page, elements=elements, open_ends=())
    return writer.add(Flow().add(alone)) + writer.finish()


class PassageWriter:
    def __init__(self, syntax: Syntax, source: Path | None = None) -> None:
        """Without `source`, which notes may have to name, it writes no notes."""
        self._syntax = syntax
        self._source = source
        self._joiner = Joiner(syntax.list_break)
        # These wait until it is known that the last table has no more rows.
        self._table_end = ""
        self._table_notes: list[str] = []

    def add(self, passages: Iterable[Passage | PageEnd]) -> str:
        """Returns what they add to the text."""
        return "".join(map(self._text_of, passages))

    def finish(self) -> str:
        """Ends the last table, if there is one."""
        text = self._table_end + self._joiner.add_notes(self._table_notes)
        self._table_end = ""
        self._table_notes = []
        return text

    def _text_of(self, passage: Passage | PageEnd) -> str:
        if isinstance(passage, PageEnd):
            notes = self._notes(passage.page, passage.problems)
            return self.finish() + self._joiner.add_notes(notes)
        element = passage.element
        notes = []
        for (page, position), part, _ in passage.parts:
            notes += self._notes(page, placed_problems(part, position))
        if passage.adds_rows:
            self._table_notes += notes
            return "\n" + self._syntax.more_rows(element, self._table_end)
        before = self.finish()
        rendered = self._syntax.render(element)
        if element.kind != "table":
            return before + self._joiner.add(element, rendered, notes)
        self._table_end = self._syntax.table_end(rendered)
        self._table_notes = notes
        return before + self._joiner.add(element, rendered.removesuffix(self._table_end))

    def _notes(self, page: int | None, problems: Iterable[str]) -> list[str]:
        source = self._source
        if source is None:
            return []
        return [self._syntax.note(note_of(source, page, problem)) for problem in problems]
