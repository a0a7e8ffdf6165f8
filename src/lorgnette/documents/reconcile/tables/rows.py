"""Groups the lines of a table's body into rows."""

from collections import Counter, defaultdict
from itertools import pairwise

from lorgnette.documents.reconcile.tables.hints import Hint
from lorgnette.documents.reconcile.tables.layout import Layout
from lorgnette.documents.reconcile.tables.links import RULED, Link

_MOST_LINES_OF_A_ROW = 80

# These spaces are shares of the font's size.
_BLANK_LINE = 0.9
_TELLING_DIFFERENCE = 0.15
_OVERLAP = -0.15

# Scores, on the scale of those in links.py.
_SURELY_TWO_CELLS = -2.0
_CLOSER_THAN_ROWS = 2.5
_AS_FAR_AS_ROWS = -1.5
_FAR_APART = -3.0
_NEXT_LINE = -0.25
_NEXT_LINE_IS_CLOSE = 1.0
_NEXT_LINE_OVERLAPS = 3.0
_NEXT_LINE_HAS_NO_LABEL = 1.0
_NEXT_LINE_IN_RULED_ROW = 3.0
_NEXT_LINE_IS_ON_A_RULE = 3.0
_LINK_IN_RULED_ROW = 1.5
_LOWEST_IN_RULED_ROW = -2.5  # So a second paragraph in one cell does not start a row.

_FEWEST_RULED_ROWS = 3
_UNSURE_SCORE = 0.75
_UNSURE_SHARE = 0.15  # of the rows
_UNSURE = "has a table in which it is unclear where some rows end. Compare it with the original"


def find_rows(layout: Layout, start: int, links: list[Link]) -> list[range]:
    """Gives the indices of each row's lines. It adds what spacing says to the links' scores."""
    lines = layout.lines
    spaces = {
        index: (lines[index].top - lines[index - 1].bottom) / lines[index].size
        for index in range(start + 1, len(lines))
    }
    is_ruled = {index: 2 * len(layout.ruled_under[index - 1]) >= layout.width for index in spaces}
    row_space = _space_between_rows(links, spaces)
    in_ruled_row = _lines_in_ruled_rows(range(start, len(lines)), is_ruled, links)
    _score_spacing(links, row_space, in_ruled_row)

    # The score for keeping each line in the row of the line before it.
    joins = {}
    for index, space in spaces.items():
        joins[index] = _NEXT_LINE
        if space < _OVERLAP:
            joins[index] += _NEXT_LINE_OVERLAPS
        elif row_space is not None and space < row_space - _TELLING_DIFFERENCE:
            joins[index] += _NEXT_LINE_IS_CLOSE
        if _is_text_without_label(layout, index) and space < _BLANK_LINE:
            joins[index] += _NEXT_LINE_HAS_NO_LABEL
        if index in in_ruled_row:
            joins[index] += _NEXT_LINE_IN_RULED_ROW
        if index in layout.lines_on_rules:
            joins[index] += _NEXT_LINE_IS_ON_A_RULE
        have_leaders = lines[index - 1].has_leader and lines[index].has_leader
        if is_ruled[index] or have_leaders or index - 1 in layout.lines_on_rules:
            joins[index] = RULED
    rows = _best_rows(range(start, len(lines)), joins, links)
    _doubt_close_calls(layout, rows, joins, links)
    return rows


def _is_text_without_label(layout: Layout, index: int) -> bool:
    phrases = layout.lines[index].phrases
    is_partial = phrases[0].first > 0 and len(phrases) < max(2, layout.width - 1)
    return is_partial and not any(phrase.is_value for phrase in phrases)


def _space_between_rows(links: list[Link], spaces: dict[int, float]) -> float | None:
    """Between two different cells of a column, the widest space is where their rows meet."""
    sure = [link for link in links if link.joins_values and link.score <= _SURELY_TWO_CELLS]
    if not sure:
        sure = [link for link in links if link.score <= _SURELY_TWO_CELLS]
    stretches = {
        (link.upper_index, link.lower_index)
        for link in sure
        if link.lower_index - link.upper_index <= _MOST_LINES_OF_A_ROW
    }
    widest = {
        max(range(upper + 1, lower + 1), key=spaces.__getitem__) for upper, lower in stretches
    }
    if not widest:
        return None
    return sorted(spaces[index] for index in widest)[len(widest) // 4]


def _lines_in_ruled_rows(body: range, is_ruled: dict[int, bool], links: list[Link]) -> set[int]:
    """Rules may part each row from the next, or only groups of rows."""
    starts = [index for index in body if is_ruled.get(index, True)]
    bands = [range(*ends) for ends in pairwise([*starts, body.stop])]
    band_of = {index: band for band in bands for index in band}
    stacked_values = Counter(
        (band_of[link.lower_index], link.lower.first)
        for link in links
        if link.joins_values and link.upper_index in band_of[link.lower_index]
        if link.hint is not Hint.TOGETHER
    )
    groups = {band for (band, _), count in stacked_values.items() if count > 1}
    if len(bands) < _FEWEST_RULED_ROWS - 1 or 2 * len(groups) >= len(bands):
        return set()
    if len(bands) < _FEWEST_RULED_ROWS and stacked_values:
        return set()
    return {index for band in bands if band not in groups for index in band}


def _score_spacing(links: list[Link], row_space: float | None, in_ruled_row: set[int]) -> None:
    line_space = min((link.space for link in links if link.space > _OVERLAP), default=0)
    for link in links:
        if link.score == RULED:
            continue
        space = link.space
        if space > max(_BLANK_LINE, line_space + _TELLING_DIFFERENCE):
            link.score += _FAR_APART
        elif row_space is not None and space < row_space - _TELLING_DIFFERENCE:
            link.score += 0 if link.joins_values else _CLOSER_THAN_ROWS
        elif space > _BLANK_LINE or space > line_space + 2 * _TELLING_DIFFERENCE:
            link.score += _AS_FAR_AS_ROWS
        if link.lower_index in in_ruled_row:
            link.score += _LINK_IN_RULED_ROW
            if link.lower.first > 0:
                link.score = max(link.score, _LOWEST_IN_RULED_ROW)


def _best_rows(body: range, joins: dict[int, float], links: list[Link]) -> list[range]:
    """The rows that have the highest sum of scores within them, by dynamic programming."""
    scores: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for link in links:
        scores[link.lower_index][link.upper_index] += link.score
    for index, score in joins.items():
        scores[index][index - 1] += score

    best = {body.start: 0.0}  # for the lines before each index
    last_row_start = {}
    within: dict[int, float] = {}  # for a row from each index to the present line
    for index in body:
        within[index] = 0.0
        added = 0.0
        earliest = max(body.start, index - _MOST_LINES_OF_A_ROW + 1)
        for first in range(index - 1, earliest - 1, -1):
            added += scores[index].get(first, 0)
            within[first] += added
        choices = range(index, earliest - 1, -1)
        last_row_start[index + 1] = max(choices, key=lambda first: best[first] + within[first])
        best[index + 1] = best[last_row_start[index + 1]] + within[last_row_start[index + 1]]
    rows = []
    stop = body.stop
    while stop > body.start:
        rows.append(range(last_row_start[stop], stop))
        stop = last_row_start[stop]
    return rows[::-1]


def _doubt_close_calls(
    layout: Layout, rows: list[range], joins: dict[int, float], links: list[Link]
) -> None:
    """A close call is doubtful unless the model made the same one."""
    row_of = {index: number for number, row in enumerate(rows) for index in row}
    totals = dict(joins)
    confirmed = set()
    for link in links:
        rows_apart = row_of[link.lower_index] - row_of[link.upper_index]
        if rows_apart > 1:
            continue
        index = rows[row_of[link.lower_index]].start if rows_apart else link.lower_index
        totals[index] += link.score
        if link.hint is (Hint.APART if rows_apart else Hint.TOGETHER):
            confirmed.add(index)
    unsure = [i for i, total in totals.items() if abs(total) < _UNSURE_SCORE and i not in confirmed]
    if len(unsure) > _UNSURE_SHARE * len(rows):
        layout.doubt(_UNSURE)
