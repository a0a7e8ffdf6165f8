"""Finds the title and the notes that a table's box took in."""

from collections.abc import Sequence
from itertools import pairwise

from lorgnette.documents.reconcile.tables import text_kinds
from lorgnette.documents.reconcile.tables.header_end import is_data
from lorgnette.documents.reconcile.tables.layout import Layout
from lorgnette.documents.reconcile.tables.phrases import Line

_FEWEST_WORDS_OF_PROSE = 6
_WIDEST_WORD_GAP = 1.5  # of the font's size
_RULE_REACH = 2.0


def count_title_lines(layout: Layout) -> int:
    lines = layout.lines
    count = 0
    in_caption = False
    for index, line in enumerate(lines[:-1]):
        if text_kinds.starts_caption(line.text) and len(line.phrases) <= 2:
            in_caption = True
        elif not _is_running_text(line):
            break
        is_ruled_off = len(layout.ruled_under[index]) == layout.width
        if in_caption or _is_title(layout, index):
            count = index + 1
        if is_ruled_off:
            if _is_top_rule(layout, index):
                count = index + 1
            if count == index + 1 and not text_kinds.starts_caption(lines[index + 1].text):
                in_caption = False
        elif line.phrases[0].first > 0 and abs(line.size - lines[index + 1].size) > 0.5:
            in_caption = False
    return count if _has_table(lines[count:]) else 0


def count_note_lines(layout: Layout) -> int:
    lines = layout.lines
    start = len(lines)
    for index in range(len(lines) - 1, 0, -1):
        line = lines[index]
        if not _is_running_text(line) and not _is_marked_note(line):
            break
        phrase = line.phrases[0]
        is_wide = phrase.first == 0 < line.phrases[-1].last and not line.phrases[-1].is_value
        is_prose = is_wide and len(line.tokens) >= _FEWEST_WORDS_OF_PROSE
        is_outside = _is_bottom_rule(layout, index - 1) and not layout.hints.has_all_of(line.text)
        if text_kinds.starts_note(line.text) or is_prose or is_outside:
            start = index
    return len(lines) - start if _has_table(lines[:start]) else 0


def _has_table(lines: Sequence[Line]) -> bool:
    return any(len(line.phrases) > 1 for line in lines)


def _is_running_text(line: Line) -> bool:
    phrases = line.phrases
    if len(phrases) == 1:
        return True
    gaps = [right.box.left - left.box.right for left, right in pairwise(phrases)]
    is_close = max(gaps) < _WIDEST_WORD_GAP * line.size
    crosses = any(phrase.first < phrase.last for phrase in phrases)
    is_long = len(line.tokens) >= _FEWEST_WORDS_OF_PROSE
    has_values = 2 * sum(phrase.is_value for phrase in phrases) > len(phrases)
    return is_close and crosses and is_long and phrases[0].first == 0 and not has_values


def _is_marked_note(line: Line) -> bool:
    """A note's mark, or the word "Source:", may stand a tab's width before its text."""
    if len(line.phrases) != 2:
        return False
    mark, text = line.phrases
    is_mark = len(mark.text) <= 3 and text.first < text.last and not text.is_value
    return is_mark or text_kinds.starts_note(line.text)


def _is_title(layout: Layout, index: int) -> bool:
    """A group's header does not reach over the first column, except within the table's frame."""
    line = layout.lines[index]
    is_wide = line.phrases[0].first == 0 < line.phrases[-1].last
    return is_wide and not _has_rule_over(layout, index) and not layout.hints.cell_with(line.text)


def _has_rule_over(layout: Layout, index: int) -> bool:
    first = layout.lines[0]
    rules = layout.rules.horizontal(first.top - _RULE_REACH * first.size, layout.lines[index].y)
    return 2 * len(layout.columns_under(rules)) > layout.width


def _is_top_rule(layout: Layout, index: int) -> bool:
    """Whether the rule under a line is the table's first, with the header still to come."""
    line = layout.lines[index]
    if _has_rule_over(layout, index) or layout.hints.cell_with(line.text):
        return False
    following = layout.lines[index + 1]
    is_row = following.phrases[0].first == 0 and is_data(following)
    return not is_row


def _is_bottom_rule(layout: Layout, index: int) -> bool:
    if len(layout.ruled_under[index]) < layout.width:
        return False
    following = layout.lines[index + 1]
    last = layout.lines[-1]
    rules = layout.rules.horizontal(following.y, last.bottom + _RULE_REACH * last.size)
    return not following.phrases[0].is_value and len(layout.columns_under(rules)) < layout.width
