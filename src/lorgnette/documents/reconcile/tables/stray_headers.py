"""Joins a header to its values where the two are aligned to opposite sides of a wide column.

The gap between them then looks like one between two columns, and the values seem to belong to the
next header: debits would stand under "Credit".
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import takewhile

from lorgnette.documents.elements import bounds
from lorgnette.documents.reconcile.tables.phrases import Line, Phrase, rules_between
from lorgnette.documents.reconcile.tables.rules import Rules

_COLUMN_NUMBER = re.compile(r"\(\d{1,2}\)")
_ALIGNED = 0.3  # of the font's size


def join_stray_headers(lines: Sequence[Line], separators: list[float], rules: Rules) -> list[float]:
    """Gives the separators anew. One that moves may leave the next header without values too."""
    header = [*lines[:1], *takewhile(_has_no_values, lines[1:])]
    body = lines[len(header) :]
    separators = list(separators)
    column = 0
    while column < len(separators):
        own_header = _phrases_in(header, separators, column)
        if own_header and not _phrases_in(body, separators, column):
            values = _phrases_in(body, separators, column + 1)
            next_header = _phrases_in(header, separators, column + 1)
            if _may_belong_together(own_header, values, rules):
                end = max(value.box.right for value in values)
                if not next_header:
                    del separators[column]
                    continue
                start = min(phrase.box.left for phrase in next_header)
                if end < start:
                    separators[column] = (end + start) / 2
        column += 1
    return separators


def _has_no_values(line: Line) -> bool:
    """A header may number its columns, in brackets."""
    values = [phrase.text for phrase in line.phrases if phrase.is_value]
    return all(map(_COLUMN_NUMBER.fullmatch, values))


def _phrases_in(lines: Iterable[Line], separators: list[float], column: int) -> list[Phrase]:
    """Those that lie in this column alone."""
    return [
        phrase
        for line in lines
        for phrase in line.phrases
        if bisect_right(separators, phrase.box.left) == column
        and bisect_left(separators, phrase.box.right) == column
    ]


def _may_belong_together(header: list[Phrase], values: list[Phrase], rules: Rules) -> bool:
    """Whether the values are aligned to the right, with no rule between the header and them."""
    if not values or not all(value.is_value for value in values):
        return False
    ends = [value.box.right for value in values]
    starts = [value.box.left for value in values]
    slack = _ALIGNED * values[0].size
    if max(starts) - min(starts) < slack < max(ends) - min(ends):
        return False
    first = values[0].box
    under_header = bounds(each.box for each in header)._replace(top=first.top, bottom=first.bottom)
    return not rules_between(under_header, first, rules)
