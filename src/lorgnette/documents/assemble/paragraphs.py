"""Tells whether a break has cut a paragraph, and how its two parts are joined."""

import re
from collections.abc import Container

from lorgnette.documents.elements import Element, Joint, Place, Typesetting
from lorgnette.documents.reconcile.lines import CONJUNCTIONS, is_right_to_left, is_unspaced
from lorgnette.documents.reconcile.markers import is_label

PROSE = ("text", "list_item", "list", "footnote")  # the kinds that a later part is merged into

# After the sign may come quotes, brackets and the number of a note.
_SENTENCE_END = re.compile(
    "[.!?:;…\u3002\uff01\uff1f\uff1a\uff1b\u061f\u0964][\"'\u2019”»)\\]\u300d\uff09]*"
    r"(?:[⁰¹²³⁴⁵⁶⁷⁸⁹*†‡,]+|\[[\d, -]+\])?$"
)
_ABBREVIATION = re.compile(r"\b(?:e\.g|i\.e|et al|cf|vs|Figs?|Eqs?|Mrs?|Dr|z\. ?B|bzw)\.$")
_ADDRESS = re.compile(r"www\.|\w+://|\S+@\S")
_CAPTION = re.compile(r"[A-Z]\w+\.? \d[\d.]*:")
_BROKEN_WORD = re.compile(r"(?P<hyphen_before>-?)(?P<start>\w+)[-\u2010\xad]$")
_FIRST_WORD = re.compile(r"\w+")
# In English, these are part of a compound more often than of a word that is only broken there.
_COMPOUND_STARTS = ("well", "self", "non", "half", "third")
_COMPOUND_ENDS = ("based", "related", "specific", "oriented", "driven", "owned", "making", "term")
_SHORTEST_WORD = 4  # letters of a part that may be a word of its own

_SHORTEST_PROSE = 25  # characters; anything shorter is rather a label
_LONGEST_LINE = 100  # characters; anything longer is a paragraph of several lines
_SAME_SIZE = 1.08
_SLACK = 0.03  # of the page's width, by which a line may be shorter than the next word explains
_LEAST_INDENT = 0.8  # of the font's size
_FULL_LINE = 0.8  # of the width of another paragraph
_LOWER_HALF = 0.5


def may_be_cut(element: Element) -> bool:
    """Whether it is prose that stops within a sentence."""
    text = element.text.rstrip()
    if element.kind not in PROSE or element.cells or element.is_description:
        return False
    if _SENTENCE_END.search(text[-40:]) and not _ABBREVIATION.search(text[-10:]):
        return False
    is_long = _width(text.rpartition("\n")[2]) >= _SHORTEST_PROSE
    return is_long or _BROKEN_WORD.search(text[-40:]) is not None


def _width(text: str) -> int:
    """In letters. A Chinese or Japanese character is as wide as two."""
    return len(text) + sum(map(is_unspaced, text))


def is_smaller(element: Element, paragraph: Element) -> bool:
    if element.typesetting is None or paragraph.typesetting is None:
        return False
    return element.typesetting.size * _SAME_SIZE < paragraph.typesetting.size


def goes_on(earlier: Element, later: Element, *, at_break: bool) -> bool:
    """`earlier` may be cut. Without `at_break`, only a picture or a note stands between them."""
    text = later.text.lstrip()
    if not text or _ADDRESS.match(text) or _starts_with_label(text):
        return False
    first = text.lstrip("([\"'“\u2018")[:1]
    is_sure = first.islower() or _BROKEN_WORD.search(earlier.text[-40:]) is not None
    before = earlier.typesetting
    after = later.typesetting
    if before is not None and after is not None:
        if is_smaller(later, earlier) or is_smaller(earlier, later):
            return False
        if is_sure and not first.islower():
            return True
        if not _fills_last_line(earlier.text, before, after):
            return False
        is_prose = len(before.lines) > 1 and not _is_indented(later.text, after)
        is_prose = is_prose and before.is_bold == after.is_bold and "\n" not in earlier.text
    else:
        # A scan does not tell how full its lines are. So a capital is taken to begin a sentence.
        has_no_case = first.isalpha() and not first.isupper()
        has_lines = _width(earlier.text) >= _LONGEST_LINE
        is_prose = earlier.text.endswith(",") or (has_no_case and has_lines)
    is_low = earlier.box is None or earlier.box.bottom > _LOWER_HALF
    return is_sure or (is_prose and at_break and is_low)


def joint_between(place: Place, earlier: str, later: str, known_words: Container[str]) -> Joint:
    """`known_words` are those near the break, in lower case. They tell which hyphen is a word's."""
    if is_unspaced(earlier[-1]) and is_unspaced(later[0]):
        return Joint(place, separator="")
    broken = _BROKEN_WORD.search(earlier[-100:])
    rest = _FIRST_WORD.match(later)
    if broken is None or rest is None or rest[0] in CONJUNCTIONS:
        return Joint(place)
    start = broken["start"].casefold()
    end = rest[0].casefold()
    keeps_case = rest[0][0].islower() or (broken["start"] + rest[0]).isupper()
    if not (start + end).isalpha() or not keeps_case or f"{start}-{end}" in known_words:
        return Joint(place, separator="")
    if start + end in known_words:
        return Joint(place, separator="", drops_hyphen=True)
    has_word = start in _COMPOUND_STARTS or end in _COMPOUND_ENDS
    has_word = has_word or (start in known_words and end in known_words)
    is_compound = broken["hyphen_before"] or (has_word and len(end) >= _SHORTEST_WORD)
    return Joint(place, separator="", drops_hyphen=not is_compound)


def _starts_with_label(text: str) -> bool:
    """One such as "(b)" begins a clause of its own, and one such as "Algorithm 2:" a caption."""
    first_word = text.split(maxsplit=1)[0]
    return (is_label(first_word) and first_word.endswith(")")) or bool(_CAPTION.match(text))


def _fills_last_line(text: str, before: Typesetting, after: Typesetting) -> bool:
    """Whether the later part's first word would not have fitted at the end of the earlier one."""
    last = before.lines[-1]
    if len(before.lines) == 1:
        # A line alone does not show the margin, so the other part must.
        widest = max(line.width for line in after.lines)
        return last.width + after.first_word.width >= _FULL_LINE * widest
    if is_right_to_left(text):
        room = last.left - min(line.left for line in before.lines)
    else:
        room = max(line.right for line in before.lines) - last.right
    return room <= after.first_word.width + _SLACK


def _is_indented(text: str, typesetting: Typesetting) -> bool:
    """Whether its first line is set in or out, as that of a new paragraph or entry is."""
    if len(typesetting.lines) == 1:
        return False
    first, second, *_ = typesetting.lines
    indent = first.right - second.right if is_right_to_left(text) else first.left - second.left
    return abs(indent) > _LEAST_INDENT * typesetting.size
