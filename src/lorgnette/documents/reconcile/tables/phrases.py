"""Joins a table's words into phrases: the runs of words on one line that belong to one cell."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from lorgnette.documents.elements import Box, bounds
from lorgnette.documents.reconcile.tables import text_kinds
from lorgnette.documents.reconcile.tables.hints import Hint, Hints
from lorgnette.documents.reconcile.tables.leaders import has_leaders, typed_rules, without_leaders
from lorgnette.documents.reconcile.tables.rules import Rule, Rules
from lorgnette.documents.reconcile.tables.tokens import Token

# These lengths are shares of the font's size.
WIDEST_SPACE = 0.5
_USUAL_SPACE = 0.36  # Most fonts have a space of a quarter to a third.
_WIDEST_RUN_GAP = 0.8
_BULLET_REACH = 3.0
_SIGN_REACH = 1.2
_SHARED_HEIGHT = 0.55  # of the lower of two boxes on one line

_MONOSPACE_WIDTHS = (0.45, 0.65)
_MONOSPACE_SPREAD = 0.02
_MONOSPACE_SLACK = 1.3
_FEWEST_TELLING_WORDS = 3
_LEADING_DIGITS = re.compile(r"[^\d.,]*\d{1,3}")
_GROUP_OF_THOUSANDS = re.compile(r"\d{3}(?:[.,]\d+)?\D*")
_SUFFIX = re.compile(r"[%)*†‡±⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_PREFIX = re.compile(r"[(±<>≤≥]")


class Phrase:
    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.text = " ".join(token.text for token in tokens)
        self.size = max(token.size for token in tokens)
        self.is_value = text_kinds.is_value(self.text)
        self.is_turned = tokens[0].is_turned
        self.is_bold = all(token.word.is_bold for token in tokens)
        self.box = tokens[0].box if len(tokens) == 1 else bounds(token.box for token in tokens)
        self.x, self.y = self.box.centre
        # The first and the last column that it lies in, once those are known.
        self.first = 0
        self.last = 0

    @property
    def columns(self) -> range:
        return range(self.first, self.last + 1)


class Line:
    """Phrases at one height, from left to right."""

    def __init__(self, phrases: list[Phrase], *, has_leader: bool) -> None:
        self.phrases = phrases
        self.has_leader = has_leader
        self.y = sorted(phrase.y for phrase in phrases)[len(phrases) // 2]
        self.size = sorted(phrase.size for phrase in phrases)[len(phrases) // 2]
        self.top = self.y - self.size / 2
        self.bottom = self.y + self.size / 2

    @property
    def tokens(self) -> list[Token]:
        return [token for phrase in self.phrases for token in phrase.tokens]

    @property
    def text(self) -> str:
        return " ".join(phrase.text for phrase in self.phrases)


def build_lines(tokens: Sequence[Token], rules: Rules, hints: Hints) -> list[Line]:
    """Gives them from the top down. Lines of dashes are added to the rules instead."""
    spaces = _monospace_widths(tokens)
    lines = []
    typed = []
    are_spaced = has_leaders(sorted(tokens, key=lambda token: token.word.order))
    for runs in _level(_runs(tokens)):
        level = [token for run in runs if not run[0].is_turned for token in run]
        level.sort(key=lambda token: token.box.left)
        phrases = [Phrase(run) for run in runs if run[0].is_turned]
        kept = without_leaders(level, are_spaced=are_spaced)
        if strokes := typed_rules(level):
            typed += strokes
        else:
            phrases += _split(kept, spaces, rules, hints)
        if phrases:
            phrases.sort(key=lambda phrase: phrase.box.left)
            lines.append(Line(phrases, has_leader=kept != level))
    if typed:
        rules.add_horizontal(typed)
    return sorted(lines, key=lambda line: line.y)


def _runs(tokens: Sequence[Token]) -> list[list[Token]]:
    """Words that the PDF writes one after the other stay on one line, even a raised mark."""
    runs: list[list[Token]] = []
    for token in sorted(tokens, key=lambda token: token.word.order):
        if runs and _continues(runs[-1][-1], token):
            runs[-1].append(token)
        else:
            runs.append([token])
    return runs


def _continues(previous: Token, token: Token) -> bool:
    if previous.word.turn != token.word.turn:
        return False
    one, other = previous.box, token.box
    across = max(other.left - one.right, one.left - other.right)
    down = max(other.top - one.bottom, one.top - other.bottom)
    along, aside = (down, across) if token.is_turned else (across, down)
    size = min(previous.size, token.size)
    return along < _WIDEST_RUN_GAP * size and -aside > _SHARED_HEIGHT * size


def _level(runs: list[list[Token]]) -> list[list[list[Token]]]:
    """Groups the runs by height. A turned one counts as standing at its middle."""
    placed = []
    for run in runs:
        main = max(run, key=lambda token: token.size)
        box = bounds(token.box for token in run) if main.is_turned else main.box
        placed.append((box.centre[1], main.size, run))
    placed.sort(key=lambda entry: entry[0])
    lines: list[list[list[Token]]] = []
    line_y = 0.0
    line_size = 0.0
    for y, size, run in placed:
        shared = (size + line_size) / 2 - (y - line_y)
        if not lines or shared < _SHARED_HEIGHT * min(size, line_size):
            lines.append([])
            line_size = 0.0
        lines[-1].append(run)
        if size > line_size:
            line_y, line_size = y, size
    return lines


def _monospace_widths(tokens: Sequence[Token]) -> dict[int, float]:
    """The width of a space in each typewriter font, where it is twice as wide as in others."""
    widths: dict[int, dict[str, float]] = defaultdict(dict)
    for token in tokens:
        # Digits have one width in nearly every font, so they prove nothing.
        if not token.is_turned and not token.text.isdigit():
            widths[token.word.font][token.text] = token.box.width / len(token.text) / token.size
    narrowest, widest = _MONOSPACE_WIDTHS
    spaces = {}
    for font, by_text in widths.items():
        ordered = sorted(by_text.values())
        outliers = len(ordered) // 10
        low, high = ordered[outliers], ordered[-1 - outliers]
        has_letters = sum(any(map(str.isalpha, text)) for text in by_text) >= _FEWEST_TELLING_WORDS
        if has_letters and high - low < _MONOSPACE_SPREAD and narrowest < low < widest:
            spaces[font] = high
    return spaces


def _split(line: list[Token], spaces: dict[int, float], rules: Rules, hints: Hints) -> list[Phrase]:
    if not line:
        return []
    groups = [line[:1]]
    for previous, token in pairwise(line):
        space = spaces.get(previous.word.font, 0) * _MONOSPACE_SLACK
        is_ruled = bool(rules_between(previous.box, token.box, rules))
        if is_ruled or not _is_one_phrase(groups[-1], token, space, hints):
            groups.append([])
        groups[-1].append(token)
    return [Phrase(group) for group in _with_currency_on_amounts(groups, rules)]


def rules_between(left: Box, right: Box, rules: Rules) -> list[Rule]:
    # A full cell's text may touch its rule, or run a pixel over it.
    return rules.vertical_at(left.centre[1], left.right - 1, right.left + 1)


def _is_one_phrase(group: list[Token], token: Token, monospace: float, hints: Hints) -> bool:
    previous = group[-1]
    gap = (token.box.left - previous.box.right) / max(previous.size, token.size)
    if len(group) == 1 and text_kinds.is_bullet(previous.text):
        return gap < _BULLET_REACH and any(map(str.isalpha, token.text))
    if gap > max(WIDEST_SPACE, monospace):
        is_sign = _SUFFIX.fullmatch(token.text) and previous.text[-1].isdigit()
        return gap < _SIGN_REACH and bool(is_sign or _PREFIX.fullmatch(previous.text))
    numbers = text_kinds.is_number(previous.text) + text_kinds.is_number(token.text)
    if numbers == 0:
        return True
    if numbers == 1:
        # A number at the right of its column may nearly touch the text of the next one.
        text = " ".join(member.text for member in group)
        is_cell = text_kinds.is_value(text) and hints.cell_with(text) is not None
        return not is_cell or hints.between(text, token.text) is not Hint.APART
    # Columns of numbers may stand as close as words do, and one number may hold spaces.
    hint = hints.between(previous.text, token.text)
    is_usual_space = gap < max(_USUAL_SPACE, monospace)
    if _LEADING_DIGITS.fullmatch(previous.text) and _GROUP_OF_THOUSANDS.fullmatch(token.text):
        return is_usual_space or hint is Hint.TOGETHER
    if previous.text.isdigit() or token.text.isdigit() or token.text[0] in "([":
        return is_usual_space and hint is not Hint.APART
    return False


def _with_currency_on_amounts(groups: list[list[Token]], rules: Rules) -> list[list[Token]]:
    """Accounts set "$" at the left of its cell, where it is nearer to the amount before it."""
    for group, following in pairwise(groups):
        sign = group[-1]
        if not text_kinds.is_currency(sign.text):
            continue
        amount = " ".join(token.text for token in following)
        # Other currencies may follow their amount, as in "5 €".
        leads = len(group) == 1 or sign.text[-1] in "$£¥"
        has_own_sign = text_kinds.is_currency(following[0].text)
        is_ruled_off = bool(rules_between(sign.box, following[0].box, rules))
        if leads and not has_own_sign and not is_ruled_off and text_kinds.is_value(amount):
            following.insert(0, group.pop())
    return [group for group in groups if group]
