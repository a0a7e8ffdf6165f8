"""Tells whether a table is the rest of one that a break has cut.

Joining two different tables would put values under the wrong header, which is far worse than
leaving one table in two. So each sign that the first has ended, or that the second is new, counts.
"""

import re
import unicodedata
from collections.abc import Sequence

from lorgnette.documents.elements import Cell, Element, Joint, Place, grid_size
from lorgnette.documents.reconcile.tables.text_kinds import is_value, is_year, starts_caption
from lorgnette.documents.reconcile.tokens import keys_of

_CONTINUED_WORD = (
    r"(?:continued|cont['\u2019]?d\.?|cont\.|concluded|fortsetzung|fortgesetzt|suite"
    r"|continuaci[oó]n|continua|vervolg|продолжение|续表|[续続]き?)"
    r"(?: from (?:the )?previous page| on (?:the )?next page)?"
)
# The word may also be one of a caption's own, as in "Results of the test suite".
_CONTINUED = re.compile(
    rf"[(\[\uff08]{_CONTINUED_WORD}[)\]\uff09]"
    rf"|(?:^|[-\u2013\u2014,.:] ?|(?<=\d) ){_CONTINUED_WORD}\W*$",
    re.IGNORECASE,
)
_LONGEST_NOTICE = 200  # characters of a line such as "Table 2 (continued)"
_SPACING = re.compile(r"[\s\-\u2010]")
_TOTAL = re.compile(
    r"(?:grand |net )?(?:totals?|sum|summe|gesamt\w*|totale?|totaal|итого|合计|总计|合計)\b",
    re.IGNORECASE,
)
_MOST_HEADER_ROWS = 5
# These are shares of the page. A table that is cut ends below the first, unless notes follow it.
_LOW = 0.7
_HIGH = 0.3
_SAME_EDGE = 0.03


def says_continued(text: str) -> bool:
    return len(text) <= _LONGEST_NOTICE and _CONTINUED.search(text) is not None


def header_height(cells: Sequence[Cell]) -> int:
    """The rows that name the columns. A first row without values above rows with them is one."""
    first_body_row = min((cell.row for cell in cells if not cell.header), default=0)
    flagged = max((cell.row + cell.rows for cell in cells if cell.header), default=0)
    if min(first_body_row, flagged) > 0:
        return min(first_body_row, flagged, _MOST_HEADER_ROWS)
    rows_with_values = {cell.row for cell in cells if _is_amount(cell.text)}
    return int(bool(rows_with_values) and 0 not in rows_with_values)


class CutTable:
    """A table that may go on: how it began, the part that was seen last, and what followed that."""

    def __init__(self, table: Element, caption: str) -> None:
        self._caption = caption
        self._first_rows = _rows(table.cells)[:_MOST_HEADER_ROWS]
        self._has_bold_header = table.typesetting is not None and table.typesetting.is_bold
        self.add_part(table)

    def add_part(self, part: Element) -> None:
        self._last_part = part
        self._bottom = None if part.box is None else part.box.bottom  # with the notes below it
        self._is_announced = False  # whether a line has since called it continued

    def pass_note(self, note: Element) -> None:
        if self._bottom is not None and note.box is not None:
            self._bottom = max(self._bottom, note.box.bottom)

    def take_notice(self, text: str) -> bool:
        """Whether this is a line that calls the table continued."""
        if not says_continued(text):
            return False
        names_it = self.is_only_repeated_by(text) or (not self._caption and starts_caption(text))
        self._is_announced |= names_it
        return names_it

    def is_only_repeated_by(self, notice: str) -> bool:
        """Whether a line such as "Table 2 (continued)" says nothing that the caption does not."""
        return set(keys_of(_CONTINUED.sub("", notice))) <= {*keys_of(self._caption), "table"}

    def joint_to(self, later: Element, place: Place) -> Joint | None:
        """`place` is that of the last part, after which comes a break."""
        rows = _rows(later.cells)
        if len(rows[0]) != len(self._first_rows[0]):
            return None
        ends_high = self._bottom is not None and self._bottom < _LOW
        starts_low = later.box is not None and later.box.top > _HIGH
        looks_ended = ends_high or starts_low or _ends_with_total(self._last_part)
        if looks_ended and not self._is_announced:
            return None
        repeated = self._repeated_rows(rows, later.cells)
        if repeated or self._goes_on_without_header(later, rows):
            return Joint(place, repeated_rows=repeated)
        return None

    def _repeated_rows(self, rows: list[list[str]], cells: Sequence[Cell]) -> int:
        """A row of values that happens to be the same as the first table's is not counted."""
        count = 0
        most = max(1, header_height(cells))
        for own, first in zip(rows[:-1], self._first_rows, strict=False):
            if list(map(_key, own)) != list(map(_key, first)) or not any(own):
                break
            if count >= most or sum(map(_is_amount, own)) > len(own) / 2:
                break
            count += 1
        is_cell_cut = any(cell.row < count < cell.row + cell.rows for cell in cells)
        return 0 if is_cell_cut else count

    def _goes_on_without_header(self, later: Element, rows: list[list[str]]) -> bool:
        earlier = self._last_part
        if not _have_same_columns(earlier, later):
            return False
        if later.typesetting is not None and later.typesetting.is_bold:
            return False
        last_rows = _rows(earlier.cells)[-_MOST_HEADER_ROWS:][1:]
        amounts = 0
        for column, text in enumerate(rows[0]):
            above = [row[column] for row in last_rows if row[column]]
            if not text or not above:
                continue
            if is_value(text) not in map(is_value, above):
                return False
            if is_year(text) and not any(map(is_year, above)):
                return False  # Years head the columns of many tables.
            amounts += is_value(text)
        # A row of words alone could be a new header, unless this table's header is bold.
        return amounts > 0 or (self._has_bold_header and later.typesetting is not None)


def _key(text: str) -> str:
    """Signs stay, since they alone may tell two headers apart, as "Price $" from "Price %"."""
    return _SPACING.sub("", unicodedata.normalize("NFKC", text).casefold())


def _is_amount(text: str) -> bool:
    return any(map(str.isdigit, text)) and is_value(text) and not is_year(text)


def _rows(cells: Sequence[Cell]) -> list[list[str]]:
    """A cell's text stands at its first row and column."""
    height, width = grid_size(cells)
    rows = [[""] * width for _ in range(height)]
    for cell in cells:
        rows[cell.row][cell.column] = cell.text.strip()
    return rows


def _ends_with_total(table: Element) -> bool:
    first_text = next(filter(None, _rows(table.cells)[-1]), "")
    return _TOTAL.match(first_text) is not None


def _have_same_columns(earlier: Element, later: Element) -> bool:
    """Facing pages and columns shift a table as a whole, so places count from its left edge."""
    before = () if earlier.typesetting is None else earlier.typesetting.columns
    after = () if later.typesetting is None else later.typesetting.columns
    if before and after:
        # Some columns of text share their left edge, and some of numbers their right or middle.
        shifts = (0, after[0][0] - before[0][0], after[-1][1] - before[-1][1])
        return any(
            all(_are_aligned(one, other, shift) for one, other in zip(before, after, strict=True))
            for shift in shifts
        )
    if earlier.box is None or later.box is None:
        return False
    return abs(earlier.box.width - later.box.width) <= _SAME_EDGE


def _are_aligned(one: tuple[float, float], other: tuple[float, float], shift: float) -> bool:
    left = other[0] - shift - one[0]
    right = other[1] - shift - one[1]
    return min(abs(left), abs(right), abs(left + right) / 2) <= _SAME_EDGE / 2
