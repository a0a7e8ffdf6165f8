"""What a PDF itself says is on a page.

A viewer need not show any of it: text may be invisible, or lie under a black box. So the words of
a text layer may be counted and compared, but must never be quoted in an output or a message.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lorgnette.documents.elements import Box


class LayerWord(NamedTuple):
    """What stands between two spaces. Its place is in shares of the page as it is displayed."""

    text: str
    x: float
    y: float

    def rotated(self, degrees: int) -> "LayerWord":
        """Gives its place once the page is turned clockwise by a multiple of 90 degrees."""
        word = self
        for _ in range(degrees // 90):
            word = LayerWord(word.text, x=1 - word.y, y=word.x)
        return word


class FormField(NamedTuple):
    """A filled field. The value of a ticked box starts with "[x]"."""

    name: str
    value: str
    box: Box  # on the page as it is displayed


@dataclass(frozen=True)
class TextLayer:
    """An image's is empty, and so is that of most scans."""

    words: Sequence[LayerWord] = ()
    rotation: int | None = None  # the degrees clockwise that make most of the words upright
    fields: Sequence[FormField] = ()

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)


def join_broken_words(text: str) -> str:
    """Removes soft hyphens. pdfium writes U+0002 or U+FFFE for a hyphen that ends a line."""
    return re.sub("[\x02\ufffe\xad]", "", text)
