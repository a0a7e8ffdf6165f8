"""A table's words, placed so that its lines run to the right and its first column is leftmost."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from PIL import Image

from lorgnette.documents.elements import Box
from lorgnette.documents.reconcile.lines import is_right_to_left, spell, split_lines
from lorgnette.documents.sources.text_layer import Word

_TURNED_MAJORITY = 0.8  # of the words; fewer may be the turned headers of an upright table


class Token(NamedTuple):
    """A word, or the part of one that lies beside a dot leader."""

    word: Word
    text: str
    box: Box  # in the table's frame
    is_turned: bool  # against the table's lines

    @property
    def size(self) -> float:
        return max(1.0, self.word.size)


class Frame:
    """Turns a table that lies on its side, and mirrors one that is read from right to left."""

    def __init__(self, words: Sequence[Word], graphics: Image.Image) -> None:
        turn, count = Counter(word.turn for word in words).most_common(1)[0]
        is_turned = turn % 90 == 0 and count >= _TURNED_MAJORITY * len(words)
        self._degrees = -turn % 360 if is_turned else 0
        self._page_size = graphics.size
        text = "".join(word.text for word in words)
        self._is_mirrored = not text.isascii() and is_right_to_left(text)
        if self._degrees:
            graphics = graphics.rotate(-self._degrees, expand=True)
        if self._is_mirrored:
            graphics = graphics.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        self.graphics = graphics

    def tokens(self, words: Iterable[Word]) -> list[Token]:
        tokens = []
        for word in words:
            upright = word.rotated(self._degrees, self._page_size) if self._degrees else word
            box = upright.box
            if self._is_mirrored:
                width = self.graphics.width
                box = Box(width - box.right, box.top, width - box.left, box.bottom)
            tokens.append(Token(word, word.text, box, upright.turn != 0))
        return tokens


def spell_tokens(tokens: Sequence[Token], models_text: str) -> str:
    if len(tokens) == 1:
        return tokens[0].text
    lines = split_lines(token.word._replace(text=token.text) for token in tokens)
    # The model's whole text is searched only where a line may end in a hyphen, as that is slow.
    has_hyphen = any(re.search("[-\u2010]$", line[-1].text) for line in lines[:-1])
    return spell(lines, models_text if has_hyphen else "")
