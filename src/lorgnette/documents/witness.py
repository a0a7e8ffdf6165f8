"""What a PDF itself knows of a page, held against what the model wrote."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lorgnette.documents.page import Block

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # scripts in which each character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_MISSED_SHARE, _MISSED_LETTERS = 0.1, 40
_PASSAGE_WORDS, _PASSAGE_SHARE = 20, 0.6


def unbroken(text: str) -> str:
    """pdfium writes U+0002 or U+FFFE for a hyphen that breaks a word across lines."""
    return re.sub("[\x02\ufffe\xad]", "", text)


def words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", unbroken(text)).casefold())


def letters(found: Sequence[str]) -> int:
    return sum(map(len, found))


@dataclass(frozen=True)
class Layer:
    """Empty for a scan."""

    pieces: Sequence[
        tuple[str, float, float]
    ] = ()  # between spaces, each with its place on the page as displayed
    turn: int | None = None  # degrees clockwise that make most of them upright
    fields: Sequence[tuple[str, str]] = ()  # the names and values of a form's filled fields

    @property
    def text(self) -> str:
        return " ".join(piece for piece, _, _ in self.pieces)

    def outside_pictures(self, blocks: Sequence[Block], turn: int) -> list[str]:
        """A model rightly leaves out the labels of a chart, but not a page that it takes for one picture."""
        boxes = [block.box for block in blocks if block.kind == "picture" and block.box]
        boxes = [(x0, y0, x1, y1) for x0, y0, x1, y1 in boxes if (x1 - x0) * (y1 - y0) < 0.5]
        kept = []
        for piece, x, y in self.pieces:
            for _ in range(turn // 90):
                x, y = 1 - y, x
            if not any(
                x0 - 0.01 <= x <= x1 + 0.01 and y0 - 0.01 <= y <= y1 + 0.01
                for x0, y0, x1, y1 in boxes
            ):
                kept.append(piece)
        return words(" ".join(kept))

    def overlooked(self, blocks: Sequence[Block]) -> tuple[tuple[str, str], ...]:
        """A short value, or a tick, proves nothing by appearing somewhere on the page."""
        written = f" {' '.join(word for block in blocks for word in words(block.text))} "
        return tuple(
            (name, value)
            for name, value in self.fields
            if letters(words(value)) < 4
            or value.startswith("[x]")
            or f" {' '.join(words(value))} " not in written
        )


def missed(wanted: Sequence[str], written: Sequence[str]) -> tuple[float, str] | None:
    """The share of the text layer that the answer lacks, and an example, if that is much."""
    lost = _unmatched(wanted, written)
    share = sum(lost) / max(1, letters(wanted))
    if share < _MISSED_SHARE or sum(lost) < (_MISSED_LETTERS if share < 0.5 else 10):
        return None
    return share, _worst_passage(wanted, lost)[1]


def added(known: Sequence[str], written: Sequence[str]) -> tuple[float, str] | None:
    """The share of the answer that the text layer lacks, and an example, if a whole passage is."""
    new = _unmatched(written, known)
    density, example = _worst_passage(written, new)
    return (
        (sum(new) / letters(written), example)
        if density >= _PASSAGE_SHARE and sum(new) >= 25
        else None
    )


def _unmatched(these: Sequence[str], those: Sequence[str]) -> list[int]:
    """For each word, its length if it has no partner. Order is ignored, and so are words split or run together."""
    left, unspaced, found = Counter(those), "".join(those), []
    for word in these:
        if word in left:
            left[word] -= 1
        found.append(0 if (left[word] >= 0 if word in left else word in unspaced) else len(word))
    return found


def _worst_passage(found: Sequence[str], unmatched: Sequence[int]) -> tuple[float, str]:
    windows = [
        slice(start, start + _PASSAGE_WORDS)
        for start in range(max(1, len(found) - _PASSAGE_WORDS + 1))
    ]
    density, window = max(
        ((sum(unmatched[w]) / max(1, letters(found[w])), w) for w in windows),
        key=lambda each: each[0],
    )
    first = next((index for index in range(*window.indices(len(found))) if unmatched[index]), 0)
    return density, " ".join(found[first : first + 6])[:80]
