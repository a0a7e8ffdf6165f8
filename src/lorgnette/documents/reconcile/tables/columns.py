"""Finds a table's columns from the gaps between its phrases, and puts each phrase in them."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from lorgnette.documents.reconcile.tables import text_kinds
from lorgnette.documents.reconcile.tables.hints import Hint, Hints
from lorgnette.documents.reconcile.tables.phrases import WIDEST_SPACE, Line, Phrase, rules_between
from lorgnette.documents.reconcile.tables.rules import Rules
from lorgnette.documents.reconcile.tables.stray_headers import join_stray_headers

MOST_COLUMNS = 200
_MOST_TRIALS = 3 * MOST_COLUMNS
_FEWEST_LONE_VALUES = 3

# These lengths are shares of the font's size.
_WIDE_GAP = 1.0
_VERY_WIDE_GAP = 2.5  # Even justified text seldom has such a space.
_SPANNING_OVERLAP = 0.3
_ALIGNED = 0.1
_NEARLY_ALIGNED = 0.3
_WIDER_SPACE = 0.1
_STROKE_REACH = 0.15

# Each gap votes for a separator within it, and each phrase against one through it.
_ENOUGH_VOTES = 1.0
_RULE_VOTE = 3.0
_WIDE_VOTE = 1.0
_NARROW_VOTE = 0.5
_SPACE_VOTE = 0.35  # for a mere space, at which the model parts two cells
_MODELS_VOTE = 0.45  # With a narrow gap in just one line, this is not enough.
_PROSE_WEIGHT = 0.5
_UNRULED_WEIGHT = 0.3  # in a table that has rules between most of its columns
_RULED_SHARE = 0.6
_LONE_PHRASE_VOTE = 0.5  # It may be the title of a section.
_HEADER_WEIGHT = 0.25  # What stands above all the gaps may be the header of a group.


class Column(NamedTuple):
    """How far the phrases reach that lie in it alone."""

    left: float
    right: float

    @property
    def middle(self) -> float:
        return (self.left + self.right) / 2


class Columns(NamedTuple):
    separators: list[float]
    extents: list[Column]

    def reached_by(self, phrase: Phrase) -> tuple[int, int]:
        """Its first and last column. One that only juts into the space between two is in one."""
        box = phrase.box
        first = bisect_right(self.separators, box.left)
        last = max(first, bisect_left(self.separators, box.right))
        if first == last:
            return first, last
        if phrase.is_turned:  # A slanted header starts over its column.
            return first, first
        least = _SPANNING_OVERLAP * phrase.size
        reached = [
            index
            for index in range(first, last + 1)
            if min(box.right, self.extents[index].right) - max(box.left, self.extents[index].left)
            > least
        ]
        return (reached[0], reached[-1]) if reached else (first, last)


class _Gap(NamedTuple):
    left: float
    right: float
    y: float
    vote: float


def find_columns(lines: Sequence[Line], rules: Rules, hints: Hints) -> Columns:
    """It sets each phrase's columns, and splits those phrases that turn out to be two cells."""
    separators = _choose_separators(lines, _weighted_gaps(lines, rules, hints))
    separators = sorted(separators + _between_lone_values(lines, separators))
    separators = join_stray_headers(lines, separators, rules)
    columns = measure_columns(lines, separators)
    for line in lines:
        line.phrases = _split_full_cells(line, columns, hints)
    place_phrases(lines, columns)
    return columns


def measure_columns(lines: Sequence[Line], separators: list[float]) -> Columns:
    """A column that no phrase has to itself is left out."""
    extents: dict[int, Column] = {}
    for line in lines:
        for phrase in line.phrases:
            left, _, right, _ = phrase.box
            index = bisect_right(separators, left)
            if index == len(separators) or right <= separators[index]:
                known = extents.get(index, Column(left, right))
                extents[index] = Column(min(left, known.left), max(right, known.right))
    if not extents:
        return measure_columns(lines, [])
    used = sorted(extents)
    return Columns([separators[index] for index in used[:-1]], [extents[index] for index in used])


def place_phrases(lines: Sequence[Line], columns: Columns) -> None:
    for line in lines:
        for phrase in line.phrases:
            phrase.first, phrase.last = columns.reached_by(phrase)
        # A wide phrase gives way where its neighbour stands in the same column.
        for phrase, following in pairwise(line.phrases):
            if phrase.last != following.first:
                continue
            if phrase.first < phrase.last:
                phrase.last -= 1
            elif following.first < following.last:
                following.first += 1


def _neighbours(lines: Sequence[Line]) -> Iterator[tuple[Phrase, Phrase]]:
    """Each phrase and the next to its right, which may be half a line off in a centred cell."""
    lefts = [[phrase.box.left for phrase in line.phrases] for line in lines]
    for index, line in enumerate(lines):
        beside = [
            other
            for other in (index - 1, index + 1)
            if 0 <= other < len(lines)
            and min(line.bottom, lines[other].bottom) > max(line.top, lines[other].top)
        ]
        for place, phrase in enumerate(line.phrases):
            candidates = line.phrases[place + 1 : place + 2]
            for other in beside:
                start = bisect_right(lefts[other], phrase.box.right)
                candidates += lines[other].phrases[start : start + 1]
            if candidates:
                yield phrase, min(candidates, key=lambda candidate: candidate.box.left)


def _weighted_gaps(lines: Sequence[Line], rules: Rules, hints: Hints) -> list[_Gap]:
    pairs = list(_neighbours(lines))
    rules_in_gaps = [rules_between(left.box, right.box, rules) for left, right in pairs]
    is_ruled_table = sum(map(bool, rules_in_gaps)) > _RULED_SHARE * len(pairs)
    gaps = []
    for (left, right), found in zip(pairs, rules_in_gaps, strict=True):
        start, end = left.box.right, right.box.left
        vote = _RULE_VOTE if found else _vote(left, right, hints, is_ruled_table)
        if start >= end:
            continue
        strokes = _distinct([rule.position for rule in found if rule.is_stroke], left.size)
        if not strokes:
            gaps.append(_Gap(start, end, left.y, vote))
        # A stroke says just where the separator is, and several say that empty cells lie between.
        reach = _STROKE_REACH * left.size
        gaps += [_Gap(max(start, x - reach), min(end, x + reach), left.y, vote) for x in strokes]
    return gaps


def _distinct(positions: list[float], size: float) -> list[float]:
    """A stroke has two edges, and a double rule four."""
    following = [x for previous, x in pairwise(positions) if x - previous > size / 2]
    return positions[:1] + following


def _between_lone_values(lines: Sequence[Line], separators: list[float]) -> list[float]:
    """Debits and credits never share a line, so only a header has a gap between them."""
    members = defaultdict(list)
    for line in lines:
        for phrase in line.phrases:
            index = bisect_right(separators, phrase.box.left)
            if index > 0 and index == bisect_left(separators, phrase.box.right):
                members[index].append(phrase)
    found = []
    for phrases in members.values():
        phrases.sort(key=lambda phrase: phrase.box.left)
        amounts = [p.is_value and any(map(str.isdigit, p.text)) for p in phrases]
        amounts_before = list(accumulate(amounts))
        if amounts_before[-1] < _FEWEST_LONE_VALUES or _share_a_line(phrases):
            continue
        reaches = accumulate((phrase.box.right for phrase in phrases), max)
        for phrase, reach, before in zip(phrases[1:], reaches, amounts_before, strict=False):
            has_amounts_on_both_sides = 0 < before < amounts_before[-1]
            if has_amounts_on_both_sides and phrase.box.left - reach > _WIDE_GAP * phrase.size:
                found.append((reach + phrase.box.left) / 2)
    return found


def _share_a_line(phrases: list[Phrase]) -> bool:
    heights = sorted(phrase.y for phrase in phrases)
    return any(lower - upper < phrases[0].size / 2 for upper, lower in pairwise(heights))


def _vote(left: Phrase, right: Phrase, hints: Hints, is_ruled_table: bool) -> float:
    width = (right.box.left - left.box.right) / max(left.size, right.size)
    is_wide = width >= _WIDE_GAP
    vote = _WIDE_VOTE if is_wide else _NARROW_VOTE
    if left.is_turned and right.is_turned and not is_wide:
        return 0  # They may be two lines of one header.
    are_numbers = text_kinds.is_number(left.text) and text_kinds.is_number(right.text)
    are_values = are_numbers or (left.is_value and right.is_value and is_wide)
    if are_values and right.text[0] not in "([":
        return vote

    hint = hints.between(left.text, right.text)
    if hint is Hint.APART:
        return vote + _MODELS_VOTE if width > WIDEST_SPACE else _SPACE_VOTE
    is_prose = not left.is_value and right.text[0].islower() and width < _VERY_WIDE_GAP
    if hint is Hint.TOGETHER:
        if is_ruled_table or is_prose or not is_wide:
            return -_MODELS_VOTE
        if text_kinds.is_list_marker(left.text):
            return 0
        # The model merges columns at times. Their own headers then still part them.
        has_value = left.is_value or right.is_value
        return 0 if has_value and width < _VERY_WIDE_GAP else vote
    if is_prose:
        vote *= _PROSE_WEIGHT
    if not is_ruled_table:
        return vote
    return 0 if text_kinds.is_list_marker(left.text) else vote * _UNRULED_WEIGHT


def _choose_separators(lines: Sequence[Line], gaps: list[_Gap]) -> list[float]:
    """Takes the place with the most votes, again and again. A gap votes until it has one.

    So an indented label, or a header that is not aligned like its values, makes no column: the gap
    beside it has its separator already.
    """
    if not gaps:
        return []
    gap_lefts, gap_rights, gap_ys, votes = np.array(gaps).T
    spans = [
        (phrase.box.left, phrase.box.right, phrase.y, _vote_against(line, phrase))
        for line in lines
        for phrase in line.phrases
    ]
    lefts, rights, ys, against = np.array(spans).T
    edges = np.unique(np.concatenate([lefts, rights, gap_lefts, gap_rights]))
    if len(edges) < 2:
        return []
    places = (edges[:-1] + edges[1:]) / 2

    def totals(starts: np.ndarray, ends: np.ndarray, weights: np.ndarray) -> np.ndarray:
        steps = np.bincount(np.searchsorted(places, starts), weights, len(edges))
        steps -= np.bincount(np.searchsorted(places, ends), weights, len(edges))
        return np.cumsum(steps)[:-1].round(6)

    crossings = totals(lefts, rights, against)
    is_open = np.ones(len(gaps), dtype=bool)
    is_untried = np.ones(len(places), dtype=bool)
    separators: list[float] = []
    for _ in range(_MOST_TRIALS):
        support = totals(gap_lefts, gap_rights, votes * is_open)
        is_possible = is_untried & (support >= _ENOUGH_VOTES)
        is_possible &= support > _HEADER_WEIGHT * crossings
        if not is_possible.any() or len(separators) + 1 == MOST_COLUMNS:
            break
        best = int(np.where(is_possible, support - crossings, -np.inf).argmax())
        is_untried[best] = False
        x = places[best]
        is_voter = is_open & (gap_lefts < x) & (x < gap_rights)
        is_crossed = (lefts < x) & (x < rights)
        weights = np.where(ys < gap_ys[is_voter].min(), _HEADER_WEIGHT, 1)
        if support[best] > (against * weights)[is_crossed].sum():
            separators.append(float(x))
            is_open &= ~is_voter
    return sorted(separators)


def _vote_against(line: Line, phrase: Phrase) -> float:
    is_slanted = phrase.is_turned and phrase.tokens[0].word.turn % 90 != 0
    if is_slanted:
        return 0
    return _LONE_PHRASE_VOTE if len(line.phrases) == 1 else 1


def _split_full_cells(line: Line, columns: Columns, hints: Hints) -> list[Phrase]:
    reached = [columns.reached_by(phrase) for phrase in line.phrases]
    # A title or a line of group headers has few phrases that lie in one column.
    single = sum(first == last for first, last in reached)
    is_row = single > 0 and 2 * (single + 1) >= len(columns.extents)
    return [part for phrase in line.phrases for part in _parts(phrase, columns, hints, is_row)]


def _parts(phrase: Phrase, columns: Columns, hints: Hints, is_in_row: bool) -> list[Phrase]:
    """Two full cells can be as close as two words. Then a space lies between their columns."""
    first, last = columns.reached_by(phrase)
    if first == last or len(phrase.tokens) == 1:
        return [phrase]
    tokens = phrase.tokens
    spaces = [following.box.left - token.box.right for token, following in pairwise(tokens)]
    usual_space = sorted(spaces)[(len(spaces) - 1) // 2]
    slack = _SPANNING_OVERLAP * phrase.size
    parts = []
    start = 0
    for before, after in pairwise(columns.extents[first : last + 1]):
        for index in range(start + 1, len(tokens)):
            if tokens[index - 1].box.right > after.left + slack:
                break
            if tokens[index].box.left < before.right - slack:
                continue
            head = Phrase(tokens[start:index])
            tail = Phrase(tokens[index:])
            hint = hints.between(head.text, tail.text)
            is_wider = spaces[index - 1] > usual_space + _WIDER_SPACE * phrase.size
            tail_offset = _misalignment(tail, after)
            offset = max(tail_offset, _misalignment(head, before))
            are_both_aligned = is_in_row and first > 0 and offset < _NEARLY_ALIGNED
            is_aligned = is_in_row and tail_offset < _ALIGNED
            seems_two_cells = hint is Hint.NONE and (is_wider or is_aligned)
            if hint is Hint.APART or are_both_aligned or seems_two_cells:
                parts.append(head)
                start = index
                break
    return [*parts, Phrase(tokens[start:])]


def _misalignment(phrase: Phrase, column: Column) -> float:
    offsets = (
        phrase.box.left - column.left,
        phrase.box.right - column.right,
        phrase.x - column.middle,
    )
    return min(map(abs, offsets)) / phrase.size
