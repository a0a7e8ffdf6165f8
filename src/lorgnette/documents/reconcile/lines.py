"""Puts words of the text layer into lines, and spells those lines as one text."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise

from lorgnette.documents.elements import Box
from lorgnette.documents.sources.text_layer import Word

Line = list[Word]

_SHARED_HEIGHT = 0.45  # Two words are on one line if they share this much of the lower one.
# Thai, Lao, Khmer, Japanese and Chinese put no space where a line breaks.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")
_HANGUL = re.compile("[\uac00-\ud7af]+")
_BROKEN_WORD = re.compile(r"(\w+)[-\u2010]$")
_WORD_START = re.compile(r"\w+")
# Before these, a hyphen may stand for a word that follows later, as in "pre- and post-war".
CONJUNCTIONS = ("and", "or", "und", "oder")


def upright_box(word: Word) -> Box:
    """Its box on a page that is turned until the word's line runs to the right."""
    box = word.box
    for _ in range(round(word.turn / 90) % 4):
        box = Box(box.top, -box.right, box.bottom, -box.left)
    return box


def are_level(one: Box, other: Box) -> bool:
    """Whether two upright boxes stand on one line."""
    shared = min(one.bottom, other.bottom) - max(one.top, other.top)
    return shared > _SHARED_HEIGHT * min(one.height, other.height)


def split_lines(words: Iterable[Word]) -> list[Line]:
    """Takes the words of one column or cell. Lines and their words come in reading order."""
    by_turn = defaultdict(list)
    for word in words:
        by_turn[word.turn].append(word)
    lines: list[Line] = []
    for turn, turned in sorted(by_turn.items()):
        if turn % 90:  # A slanted word's box says little, so the PDF's own order must do.
            lines.append(sorted(turned, key=lambda word: word.order))
        else:
            lines += map(in_reading_order, _level_lines(turned))
    return lines


def spell(lines: Sequence[Line], models_text: str = "") -> str:
    """Gives the lines as running text. The model's text tells which hyphens only break a word."""
    texts = [" ".join(word.text for word in line) for line in lines]
    models_text = models_text.casefold()
    parts = [join_line(text, following, models_text) for text, following in pairwise(texts)]
    return "".join(parts + texts[-1:])


def join_line(line: str, following: str, models_text: str) -> str:
    """Gives a line with the ending that joins it to the next. `models_text` is in lower case."""
    if is_unspaced(line[-1]) and is_unspaced(following):
        return line
    seam = line[-1] + following[0]
    if _HANGUL.fullmatch(seam):  # Korean has spaces, but may break a line within a word.
        is_one_word = seam in models_text and " ".join(seam) not in models_text
        return line if is_one_word else line + " "
    before = _BROKEN_WORD.search(line)
    after = _WORD_START.match(following)
    if before is None or after is None:
        return line + " "
    start = before[1].casefold()
    end = after[0].casefold()
    if start[-1].isdigit() or not after[0][0].islower() or f"{start}-{end}" in models_text:
        return line
    if start + end in models_text:
        return line[:-1]
    if end in CONJUNCTIONS:
        return line + " "
    return line


def is_unspaced(text: str) -> bool:
    """Whether it begins in a script that puts no spaces between words."""
    return _UNSPACED.match(text) is not None


def is_right_to_left(text: str) -> bool:
    directions = Counter(map(unicodedata.bidirectional, text))
    return directions["R"] + directions["AL"] > directions["L"]


def _level_lines(words: list[Word]) -> list[Line]:
    lines: list[Line] = []
    tallest = Box(0, 0, 0, 0)  # of the last line
    for word in sorted(words, key=lambda word: upright_box(word).centre[1]):
        box = upright_box(word)
        if lines and are_level(box, tallest):
            lines[-1].append(word)
            tallest = max(tallest, box, key=lambda box: box.height)
        else:
            lines.append([word])
            tallest = box
    return lines


def in_reading_order(line: Line) -> Line:
    """A line of Hebrew runs to the left, but an English phrase within it to the right."""
    line = sorted(line, key=lambda word: upright_box(word).left)
    text = "".join(word.text for word in line)
    if text.isascii():
        return line
    leftwards = is_right_to_left(text)
    if leftwards:
        line.reverse()

    def is_against_the_line(word: Word) -> bool:
        return set(map(is_right_to_left, filter(str.isalpha, word.text))) == {not leftwards}

    ordered: Line = []
    for is_against, group in groupby(line, is_against_the_line):
        run = list(group)
        ordered += reversed(run) if is_against else run
    return ordered
