"""What the model's cells say about which words belong together.

A hint is looked up by text and not by its place in the model's grid. So it survives dropped rows,
shifted cells and loops, which are the model's usual faults.
"""

import re
import unicodedata
from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from itertools import pairwise

from lorgnette.documents.elements import Cell

_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"
_TERM = re.compile(rf"\d+(?:[.,]\d+)*|[{_IDEOGRAPHS}]|[^\W\d_{_IDEOGRAPHS}]+|%")


class Hint(Enum):
    TOGETHER = "together"
    APART = "apart"
    NONE = "none"


def split_terms(text: str) -> tuple[str, ...]:
    """Its words and numbers, without the case and punctuation that a model often changes."""
    return tuple(_TERM.findall(unicodedata.normalize("NFKC", text).casefold()))


class Hints:
    def __init__(self, cells: Sequence[Cell]) -> None:
        self.cells = cells
        self.text = " ".join(cell.text for cell in cells)
        self.terms = lru_cache(maxsize=None)(split_terms)
        self._cell_by_terms: dict[tuple[str, ...], Cell] = {}
        self._neighbours: set[tuple[str, str]] = set()
        self._vocabulary: set[str] = set()
        for cell in cells:
            if terms := self.terms(cell.text):
                self._cell_by_terms.setdefault(terms, cell)
                self._neighbours.update(pairwise(terms))
                self._vocabulary.update(terms)
        self._firsts = {terms[0] for terms in self._cell_by_terms}
        self._lasts = {terms[-1] for terms in self._cell_by_terms}

    def cell_with(self, text: str) -> Cell | None:
        """The model's first cell that has just this text."""
        return self._cell_by_terms.get(self.terms(text))

    def has_all_of(self, text: str) -> bool:
        terms = self.terms(text)
        return bool(terms) and self._vocabulary.issuperset(terms)

    def between(self, first: str, second: str) -> Hint:
        """Whether the model wrote the second text right after the first, in one cell."""
        before = self.terms(first)
        after = self.terms(second)
        if not before or not after:
            return Hint.NONE
        if before + after in self._cell_by_terms:
            are_cells_too = before in self._cell_by_terms and after in self._cell_by_terms
            return Hint.NONE if are_cells_too else Hint.TOGETHER
        if before in self._cell_by_terms and after in self._cell_by_terms:
            return Hint.APART
        if (before[-1], after[0]) in self._neighbours:
            return Hint.TOGETHER
        if first.endswith("-") and before[-1] + after[0] in self._vocabulary:
            return Hint.TOGETHER
        if before[-1] in self._lasts and after[0] in self._firsts:
            return Hint.APART
        return Hint.NONE
