"""Finds the words that are stamped across a page's text, and belong to none of its blocks."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from lorgnette.documents.elements import Box
from lorgnette.documents.sources.text_layer import Word

# These sizes are multiples of the page's usual one.
_SLANTED_SIZE = 1.8  # A chart's slanted labels are smaller.
_LEVEL_SIZE = 3
_FEWEST_COVERED_WORDS = 4  # A title or a drop cap is as large, but lies over no other words.
_MOST_CANDIDATES = 500
_DESCENT = 0.2  # of a word's box, which lies below its baseline and is mostly empty


def find_watermarks(words: Sequence[Word]) -> set[Word]:
    usual_size = median(word.size for word in words)
    large = [
        word
        for word in words
        if word.size > (_SLANTED_SIZE if word.turn % 90 else _LEVEL_SIZE) * usual_size
    ]
    # The words of one stamp look alike, and only some of them need to cross the text.
    stamps = defaultdict(list)
    for word in large[:_MOST_CANDIDATES]:
        stamps[word.turn, word.font, round(word.size)].append(word)
    found = set()
    for stamp in stamps.values():
        small = [word.box.centre for word in words if word.size < stamp[0].size / _SLANTED_SIZE]
        boxes = [_inked_box(word) for word in stamp if len(word.text) > 1]
        covered = sum(any(box.contains(*centre) for box in boxes) for centre in small)
        if covered >= _FEWEST_COVERED_WORDS:
            found.update(stamp)
    return found


def _inked_box(word: Word) -> Box:
    if word.turn:
        return word.box
    return word.box._replace(bottom=word.box.bottom - _DESCENT * word.size)
