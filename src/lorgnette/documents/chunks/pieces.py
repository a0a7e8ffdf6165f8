"""Divides a document's passages into pieces, each of which fits into a chunk by itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from lorgnette.documents.assemble.flow import Part, Passage
from lorgnette.documents.assemble.tables import header_height
from lorgnette.documents.chunks.budget import Budget
from lorgnette.documents.chunks.splitting import split_text
from lorgnette.documents.elements import Element, Span
from lorgnette.documents.markup.spans import shifted, without_models_markdown
from lorgnette.documents.output.markdown import pipe_rows, pipe_rule, render_markdown
from lorgnette.documents.output.text import description_label

_CELL_SEPARATOR = " | "
_LACKS_LINK = "a link's target is left out, as it is longer than a chunk may be. Allow more tokens"


@dataclass(frozen=True)
class Piece:
    markdown: str
    element: Element  # that it is the whole or a part of
    parts: Sequence[Part]  # the blocks of the pages that it comes from
    # The lines that a row of a table needs above it, if it is the table's first in its chunk.
    table_head: str = ""
    is_further_row: bool = False  # whether the piece before is a row of the same table
    problems: tuple[str, ...] = ()  # that dividing it has caused

    @property
    def alone(self) -> str:
        return f"{self.table_head}\n{self.markdown}" if self.table_head else self.markdown


class Pieces:
    """Takes the passages in order, since a table's later rows need the header of its first."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._head = ""  # of the last table
        self._follows_row = False

    def of(self, passage: Passage, lead: str = "") -> Iterator[Piece]:
        """`lead` is the heading before it, for which its first piece leaves room."""
        if not passage.adds_rows:
            self._follows_row = False
        whole = passage.element
        # A model's own Markdown holds more than its parts do, such as a listing within an item.
        if whole.models_markdown and not whole.cells:
            markdown = render_markdown(whole)
            if self._fits(lead, markdown):
                yield Piece(markdown, whole, passage.parts)
                return
        for element in without_models_markdown(whole):
            if element.cells:
                yield from self._of_table(element, passage)
            else:
                yield from self._of_text(element, passage.parts, lead)
            lead = ""

    def _of_text(self, element: Element, parts: Sequence[Part], lead: str = "") -> Iterator[Piece]:
        markdown = render_markdown(element)
        if not markdown:
            return
        is_divisible = element.kind in ("text", "list_item", "code")
        if not is_divisible or 2 * self._budget.count(lead) > self._budget.tokens:
            lead = ""
        if self._fits(lead, markdown):
            yield Piece(markdown, element, parts)
            return
        if element.kind in ("picture", "attachment"):  # Its path or its description is too long.
            element = Element("text", element.text, is_description=element.is_description)
        ends = [*(part.start for part in parts[1:]), len(element.text)]
        slices = split_text(element, partial(self._part_fits, lead), partial(self._part_fits, ""))
        for piece, start, end, lacks_link in slices:
            own = [
                part
                for part, part_end in zip(parts, ends, strict=True)
                if part.start < end and part_end > start
            ]
            problems = (_LACKS_LINK,) if lacks_link else ()
            if piece.text.strip():
                yield Piece(render_markdown(piece), piece, own, problems=problems)

    def _part_fits(self, lead: str, part: Element) -> bool:
        return self._fits(lead, render_markdown(part))

    def _fits(self, lead: str, markdown: str) -> bool:
        # Without the lead it may have more tokens, and then it has to fit too.
        return self._budget.fits(lead + markdown) and (not lead or self._budget.fits(markdown))

    def _of_table(self, table: Element, passage: Passage) -> Iterator[Piece]:
        parts = passage.parts
        yield from self._of_text(Element("text", table.text_outside_cells), parts)
        rows = pipe_rows(table)
        taken = 0
        if not passage.adds_rows:
            self._head = self._repeated_head(table, rows)
            taken = self._first_rows(table, rows)
        if taken:
            self._follows_row = True
            yield Piece(_top_of(table, rows[:taken]), table, parts)
        for number in range(taken, len(rows)):
            piece = Piece(rows[number], table, parts, self._head, self._follows_row)
            self._follows_row = self._budget.fits(piece.alone)
            if self._follows_row:
                yield piece
            else:
                yield from self._of_text(_row_as_text(table, number), parts)

    def _repeated_head(self, table: Element, rows: list[str]) -> str:
        """The header, unless the table has none or it leaves no room even for the shortest row."""
        height = header_height(table.cells)
        shortest = min(rows[height:], key=len, default="")
        if height and self._budget.fits(_top_of(table, [*rows[:height], shortest])):
            return _top_of(table, rows[:height])
        # Markdown has no table without a header, and a row of values must not be repeated as one.
        return _top_of(table, [pipe_rule(table).replace("---", "")])

    def _first_rows(self, table: Element, rows: list[str]) -> int:
        """How many make the first piece: the header and one more if they fit, or else fewer."""
        height = header_height(table.cells)
        counts = (height + 1, max(1, height), 1)
        fitting = (count for count in counts if self._budget.fits(_top_of(table, rows[:count])))
        return next(fitting, 0)


def _top_of(table: Element, rows: Sequence[str]) -> str:
    """Makes a table of these rows. One that is only the model's estimate says so in each chunk."""
    label = f"*{description_label(table)}*\n\n" if table.is_description else ""
    return label + "\n".join([*rows[:1], pipe_rule(table), *rows[1:]])


def _row_as_text(table: Element, row: int) -> Element:
    """For a row that is too long for a chunk."""
    text = ""
    spans: list[Span] = []
    cells = [(cell, own) for cell, own in table.cells_with_spans if cell.row == row]
    for index, (cell, own) in enumerate(sorted(cells, key=lambda pair: pair[0].column)):
        if index:
            text += _CELL_SEPARATOR
        spans += shifted(own, len(text))
        text += cell.text
    return Element(
        "text", text, spans=tuple(spans), origin=table.origin, is_description=table.is_description
    )
