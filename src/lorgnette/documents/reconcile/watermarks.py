"""Finds the words that are stamped across a page, and belong to none of its blocks."""

from collections.abc import Sequence
from statistics import median

from lorgnette.documents.sources.text_layer import Word

# These sizes are multiples of the page's usual one.
_SLANTED_SIZE = 1.8  # A chart's slanted labels are smaller.
_LEVEL_SIZE = 3
_FEWEST_COVERED_WORDS = 4  # A title or a drop cap is as large, but lies over no other words.
_MOST_CANDIDATES = 50


def find_watermarks(words: Sequence[Word]) -> set[Word]:
    usual_size = median(word.size for word in words)
    stamps = {word for word in words if word.turn % 90 and word.size > _SLANTED_SIZE * usual_size}
    large = [word for word in words if word.size > _LEVEL_SIZE * usual_size]
    if len(large) > _MOST_CANDIDATES:
        return stamps
    for word in large:
        small = (other for other in words if other.size < word.size / 2)
        covered = sum(word.box.contains(*other.box.centre) for other in small)
        if covered >= _FEWEST_COVERED_WORDS and len(word.text) > 1:
            stamps.add(word)
    return stamps
