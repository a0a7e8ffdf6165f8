"""Weighs whether a phrase continues the cell above it, or starts one of its own.

A score is a rough log of the odds: above 0 for one cell, and below 0 for two.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from lorgnette.documents.reconcile.tables import text_kinds
from lorgnette.documents.reconcile.tables.hints import Hint
from lorgnette.documents.reconcile.tables.layout import Layout
from lorgnette.documents.reconcile.tables.phrases import Phrase

RULED = -100.0
TWO_VALUES = -4.0
_VALUE_AND_TEXT = -2.0
_TWO_TEXTS = -0.5
_HAS_ROOM = -2.0  # The next word would have fitted on the line, so the line was not wrapped.
_IS_FULL = 0.5
_LOWER_CASE = 2.5
_OPEN_ENDING = 3.0
_BRACKETED = 2.0
_BULLET = 3.0
_COLON = -1.0
_SECTION_LABEL = -6.0
_OTHER_TYPE = -1.5
_OUTDENTED = -2.0
_WRITTEN_NEXT = 4.0
_TOGETHER_IN_FULL_LINE = -1.5
_HINTS = {Hint.TOGETHER: 3.0, Hint.APART: -2.0, Hint.NONE: 0.0}

_SPACE = 0.3  # of the font's size
_INDENT = 0.4
_BLANK_LINE = 0.9
_CAPITALISED_SHARE = 0.2  # of a column's phrases; with fewer, a small letter says nothing
_AMOUNTS_OF_A_ROW = 2  # A line with this many, each under another, is no second line.
_MOST_VALUES_IN_ORDER = 0.3
_MOST_TEXTS_IN_ORDER = 0.85  # This is higher, since the lines of one cell do follow each other.
_OPEN_END = re.compile(
    r"(?:\w[-\u2010/]|[,&]| (?:and|or|of|the|for|to|in|with|by|from|und|der|et|de|des))$"
)


@dataclass
class Link:
    """Two phrases that follow each other down a column. The indices are those of their lines."""

    upper: Phrase
    lower: Phrase
    upper_index: int
    lower_index: int
    score: float = 0
    hint: Hint = Hint.NONE

    @property
    def joins_values(self) -> bool:
        return self.upper.is_value and self.lower.is_value

    @property
    def space(self) -> float:
        """Between the two, as a share of the font's size."""
        return (self.lower.box.top - self.upper.box.bottom) / self.lower.size


def find_links(layout: Layout, start: int) -> list[Link]:
    """Takes the lines from `start` on."""
    links = []
    lowest: dict[int, tuple[Phrase, int]] = {}
    for index, line in enumerate(layout.lines[start:], start):
        for phrase in line.phrases:
            above = dict.fromkeys(lowest[column] for column in phrase.columns if column in lowest)
            links += [Link(upper, phrase, at, index) for upper, at in above if at < index]
            lowest.update(dict.fromkeys(phrase.columns, (phrase, index)))
    capitalised = _capitalised_columns(layout, start)
    is_in_cell_order = _is_written_cell_by_cell(links)
    stacked_values = Counter(link.lower_index for link in links if _are_two_amounts(link))
    for link in links:
        if layout.rules_between(link.upper, link.lower):
            link.score = RULED
            continue
        link.hint = layout.hints.between(link.upper.text, link.lower.text)
        if link.hint is Hint.TOGETHER and stacked_values[link.lower_index] >= _AMOUNTS_OF_A_ROW:
            link.hint = Hint.NONE  # The model has merged two rows.
        link.score = _score_text(layout, link, capitalised) + _HINTS[link.hint]
        # A line that fills every column is seldom a second line, and the model may merge rows.
        is_full = len(layout.lines[link.lower_index].phrases) >= max(3, layout.width)
        if is_full and link.hint is Hint.TOGETHER:
            link.score += _TOGETHER_IN_FULL_LINE
        if _heads_a_section(layout, link):
            link.score += _SECTION_LABEL
        if is_in_cell_order and _is_written_next(link) and _skips_a_cell(layout, link):
            link.score += _WRITTEN_NEXT
    return links


def _are_two_amounts(link: Link) -> bool:
    """An error in brackets, or the end of a range, may be the second line of a value."""
    is_continued = link.lower.text[0] in "([" or _OPEN_END.search(link.upper.text)
    return link.joins_values and not is_continued and link.lower_index == link.upper_index + 1


def _heads_a_section(layout: Layout, link: Link) -> bool:
    """A label with a colon, alone on its line and a blank line above the next row."""
    is_alone = len(layout.lines[link.upper_index].phrases) == 1 and link.upper.first == 0
    return is_alone and link.upper.text.endswith(":") and link.space > _BLANK_LINE


def _capitalised_columns(layout: Layout, start: int) -> set[int]:
    starts: dict[int, list[bool]] = defaultdict(list)
    for line in layout.lines[start:]:
        for phrase in line.phrases:
            starts[phrase.first].append(not phrase.text[0].islower())
    return {
        column
        for column, capitals in starts.items()
        if capitals[0] or sum(capitals) >= _CAPITALISED_SHARE * len(capitals)
    }


def _score_text(layout: Layout, link: Link, capitalised: set[int]) -> float:
    upper, lower = link.upper, link.lower
    is_open = _OPEN_END.search(upper.text) or upper.text.count("(") > upper.text.count(")")
    is_bracketed = lower.text[0] in "([" and upper.text[0] not in "(["
    if link.joins_values:
        return TWO_VALUES + (_OPEN_ENDING if is_open else 0)
    score = _VALUE_AND_TEXT if upper.is_value or lower.is_value else _TWO_TEXTS
    if text_kinds.is_bullet(lower.tokens[0].text) and lower.first > 0:
        return score + _BULLET
    extent = layout.columns.extents[upper.first]
    needed = upper.box.width + _SPACE * lower.size + _first_word_width(lower)
    if needed < extent.right - extent.left - max(0, _indent(upper, lower, extent.left)):
        score += _HAS_ROOM
    elif len(upper.tokens) > 1:
        score += _IS_FULL
    if is_open:
        score += _OPEN_ENDING
    elif upper.text.endswith(":"):
        score += _COLON
    if is_bracketed:
        score += _BRACKETED
    elif lower.text[0].islower() and not lower.is_value and lower.first in capitalised:
        score += _LOWER_CASE
    if upper.is_bold != lower.is_bold:
        score += _OTHER_TYPE
    is_centred = abs(upper.x - lower.x) < _INDENT * lower.size
    if (
        lower.first == 0
        and not is_centred
        and upper.box.left - lower.box.left > _INDENT * lower.size
    ):
        score += _OUTDENTED
    return score


def _first_word_width(phrase: Phrase) -> float:
    token = phrase.tokens[0]
    is_ideographic = "\u3040" <= token.text[0] <= "\u9fff"  # Such a line can break anywhere.
    return token.size if is_ideographic else token.box.width


def _indent(upper: Phrase, lower: Phrase, left: float) -> float:
    """Centred or right-aligned text has the column's whole width to itself."""
    slack = _INDENT * lower.size
    is_aligned_otherwise = (
        min(abs(upper.x - lower.x), abs(upper.box.right - lower.box.right)) < slack
    )
    return 0 if is_aligned_otherwise else upper.box.left - left


def _is_written_cell_by_cell(links: list[Link]) -> bool:
    """A few programs write a table column by column, and then the order says nothing."""
    with_values = [link for link in links if link.upper.is_value or link.lower.is_value]
    if len(with_values) > 2:
        return sum(map(_is_written_next, with_values)) <= _MOST_VALUES_IN_ORDER * len(with_values)
    return sum(map(_is_written_next, links)) <= _MOST_TEXTS_IN_ORDER * len(links)


def _is_written_next(link: Link) -> bool:
    last = max(token.word.order for token in link.upper.tokens)
    return min(token.word.order for token in link.lower.tokens) == last + 1


def _skips_a_cell(layout: Layout, link: Link) -> bool:
    """Whether a program that writes line by line would have written something between them."""
    upper_line = layout.lines[link.upper_index]
    lower_line = layout.lines[link.lower_index]
    is_last = upper_line.phrases[-1] is link.upper
    is_first = lower_line.phrases[0] is link.lower
    return not (is_last and is_first and link.lower_index == link.upper_index + 1)
