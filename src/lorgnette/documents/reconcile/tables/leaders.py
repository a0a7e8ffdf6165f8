"""Takes out dot leaders and typed rules, which guide the eye and say nothing."""

import re
from collections.abc import Sequence
from itertools import dropwhile, groupby

from lorgnette.documents.reconcile.tables import text_kinds
from lorgnette.documents.reconcile.tables.rules import Rule
from lorgnette.documents.reconcile.tables.tokens import Token

_FEWEST_DOTS = 4  # Three may stand for a missing value.
_DOTS = ".·…\u2024"
_LEADER = re.compile(f"[{_DOTS}]{{{_FEWEST_DOTS},}}|…{{2,}}")
_STROKES = re.compile("[-_=+\u2013\u2014\u2500\u2550]{4,}")
_WORD_WITH_DOT = re.compile(r"[^.]{4,}\.")  # A shorter one may be an abbreviation.
_DOT_WIDTH = 0.5  # of another character's
_REACH = 1.5  # of the font's size, from a label to its leader or between two dots


def typed_rules(line: list[Token]) -> list[Rule]:
    """Gives none unless the line is made of dashes alone."""
    if not all(_STROKES.fullmatch(token.text) for token in line):
        return []
    return [Rule(token.box.centre[1], token.box.left, token.box.right) for token in line]


def has_leaders(tokens: Sequence[Token]) -> bool:
    """Takes a table's tokens in the PDF's order."""
    runs = groupby(tokens, lambda token: token.text == ".")
    return any(is_dots and len(list(run)) > _FEWEST_DOTS for is_dots, run in runs)


def without_leaders(line: list[Token], *, are_spaced: bool) -> list[Token]:
    """Takes a line's tokens from left to right. `are_spaced` if the table `has_leaders`."""
    kept: list[Token] = []
    for is_dots, group in groupby(line, lambda token: not token.text.strip(_DOTS)):
        tokens = list(group)
        if not is_dots:
            kept += [part for token in tokens for part in _beside_leader(token)]
            continue
        run = _first_run(tokens)
        is_leader = _LEADER.fullmatch("".join(token.text for token in run)) is not None
        # Dots that stand in a column of their own say that a value is missing.
        follows_label = not kept or _is_near(kept[-1], run[0])
        if are_spaced and kept and not text_kinds.is_value(kept[-1].text):
            # pdfium drops some of a leader's dots as copies, which leaves holes in it.
            if _WORD_WITH_DOT.fullmatch(kept[-1].text):
                kept[-1] = kept[-1]._replace(text=kept[-1].text[:-1])
            rest = tokens[len(run) :] if is_leader else tokens
            kept += dropwhile(lambda token: token.text == ".", rest)
        else:
            kept += tokens[len(run) :] if is_leader and follows_label else tokens
    return kept


def _first_run(dots: list[Token]) -> list[Token]:
    for index in range(1, len(dots)):
        is_other_piece = len(dots[index - 1].text) >= _FEWEST_DOTS > len(dots[index].text)
        if is_other_piece or not _is_near(dots[index - 1], dots[index]):
            return dots[:index]
    return dots


def _is_near(token: Token, following: Token) -> bool:
    return following.box.left - token.box.right < _REACH * token.size


def _beside_leader(token: Token) -> list[Token]:
    """A word has no boxes for its characters, so those of its parts are estimates."""
    leader = _LEADER.search(token.text)
    if leader is None:
        return [token]
    before = token.text[: leader.start()]
    after = token.text[leader.end() :].lstrip(_DOTS)
    box = token.box
    character_width = box.width / (len(before) + len(after) + _DOT_WIDTH * len(leader[0]))
    before_box = box._replace(right=box.left + character_width * len(before))
    after_box = box._replace(left=box.right - character_width * len(after))
    parts = token._replace(text=before, box=before_box), token._replace(text=after, box=after_box)
    return [part for part in parts if part.text]
