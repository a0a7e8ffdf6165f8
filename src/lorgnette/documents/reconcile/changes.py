"""Marks the words that the repairs changed or put back, for a person who reviews the page."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lorgnette.documents.elements import Element, Span
from lorgnette.documents.reconcile.tokens import UNSPACED, aligned_runs

# A number with its sign and separators, or a word. Punctuation is left out, since a curly quote in
# place of a straight one is not worth a look.
_WORD = re.compile(rf"[{UNSPACED}]|(?:(?<!\w)[-\u2212])?\d+(?:[.,]\d+)*|[^\W\d_{UNSPACED}]+")
_LONGEST_READING = 120  # characters of what the model had read that are kept


class _Word(NamedTuple):
    text: str
    element: int  # its index
    cell: int | None
    start: int
    end: int


def mark_repairs(repaired: Sequence[Element], models: Sequence[Element]) -> list[Element]:
    """A word that has only moved is not marked."""
    words = list(_words(repaired))
    models_words = [word.text for word in _words(models)]
    changes = _changes([word.text for word in words], models_words)
    moved = Counter(word for _, read in changes for word in read)
    spans: dict[int, dict[int | None, list[Span]]] = defaultdict(lambda: defaultdict(list))
    for indices, read in changes:
        kept = Counter(words[index].text for index in indices)
        reading = " ".join((Counter(read) - kept).elements())[:_LONGEST_READING]
        last_marked = None
        for index in indices:
            word = words[index]
            if moved[word.text] > 0 or repaired[word.element].origin == "model":
                moved[word.text] -= 1
                continue
            own = spans[word.element][word.cell]
            start = own.pop().start if own and last_marked == index - 1 else word.start
            own.append(Span(start, word.end, "repaired", reading))
            last_marked = index
    return [element.with_spans(spans[index]) for index, element in enumerate(repaired)]


def _changes(words: list[str], models_words: list[str]) -> list[tuple[range, list[str]]]:
    """Gives the indices of each stretch of words that differs, and what the model has there."""
    return [
        (range(own.start, own.stop), models_words[read])
        for is_equal, own, read in aligned_runs(words, models_words)
        if not is_equal
    ]


def _words(elements: Sequence[Element]) -> Iterator[_Word]:
    for index, element in enumerate(elements):
        for cell, text in element.texts:
            for word in _WORD.finditer(text):
                plain = unicodedata.normalize("NFKC", word[0]).replace("\u2212", "-")
                yield _Word(plain, index, cell, *word.span())
