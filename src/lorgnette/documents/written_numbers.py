"""Finds the numbers in a model's answer, or in the text of one of its blocks."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# The digits within a tag, such as <loc_12> or <td colspan="2">, are not the page's.
_TAG = r"</?[a-zA-Z_]\w*(?:\s+\w+=[^<>]{0,200})?>"
_TERM = re.compile(rf"{_TAG}|(?P<number>[0-9]+(?:[.,][0-9]+)*)|(?P<word>[^\W0-9_]+)")


class Number(NamedTuple):
    text: str
    previous_word: str  # or number; it is empty at the start of the text
    start: int


def find_numbers(text: str) -> Iterator[Number]:
    previous_word = ""
    for term in _TERM.finditer(text):
        if term["number"]:
            yield Number(term["number"], previous_word, term.start())
        previous_word = term["number"] or term["word"] or previous_word
