"""Cuts text into the units in which the model's words are compared with the PDF's."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from lorgnette.documents.latex import INLINE_LATEX
from lorgnette.documents.sources.text_layer import UNKNOWN, Word

# Thai, Lao, Khmer, Japanese and Chinese have no spaces, so each character is a token.
UNSPACED = "\u0e00-\u0eff\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
# A word with an unknown glyph is one token, which equals none of the model's.
_TOKEN = re.compile(rf"[{UNSPACED}]|(?:[^\W_{UNSPACED}]|[{UNKNOWN}\u0300-\u036f])+")
FORMULA = re.compile(INLINE_LATEX)
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_BETWEEN_DIGITS = re.compile(r"\\[a-zA-Z]+|\\[,;!]|[\s{}^_]")  # what LaTeX may put there


class Token(NamedTuple):
    key: str  # without case and accents, which are what a model most often gets wrong
    start: int
    end: int


def tokenize(text: str) -> list[Token]:
    return [Token(_key(match[0]), *match.span()) for match in _TOKEN.finditer(text)]


def tokenize_prose(text: str) -> list[Token]:
    """Leaves out the formulas in a model's text, since the PDF does not spell them as LaTeX."""
    return tokenize(FORMULA.sub(lambda formula: " " * len(formula[0]), text))


def keys_of(text: str) -> list[str]:
    return list(map(_key, _TOKEN.findall(text)))


def keys_of_words(words: Iterable[Word]) -> list[str]:
    return [key for word in words for key in keys_of(word.text)]


def count_letters(text: str) -> int:
    """Digits count too."""
    return sum(map(len, _TOKEN.findall(text)))


def letters_in(words: Iterable[Word]) -> int:
    return count_letters(" ".join(word.text for word in words))


def digits_of(text: str) -> list[str]:
    """Gives them sorted, since a formula's are drawn in another order than they are typed."""
    return sorted(re.findall(r"\d", unicodedata.normalize("NFKC", text)))


def keeps_numbers(pdfs: str, models: str) -> bool:
    """Whether each of the PDF's numbers stands whole in the model's text, which may be LaTeX."""
    plain = _BETWEEN_DIGITS.sub("", models)
    return all(number in plain for number in _NUMBER.findall(pdfs))


@lru_cache(maxsize=4096)
def _key(token: str) -> str:
    if token.isascii():
        return token.lower()
    decomposed = unicodedata.normalize("NFKD", token).casefold()
    return "".join(letter for letter in decomposed if not unicodedata.combining(letter))


def aligned_runs(one: list[str], other: list[str]) -> Iterator[tuple[bool, slice, slice]]:
    """Yields stretches that are equal and that differ in turn: which it is, and where in each."""
    steps = Levenshtein.opcodes(one, other)
    for is_equal, group in groupby(steps, lambda step: step.tag == "equal"):
        run = list(group)
        in_one = slice(run[0].src_start, run[-1].src_end)
        yield is_equal, in_one, slice(run[0].dest_start, run[-1].dest_end)
