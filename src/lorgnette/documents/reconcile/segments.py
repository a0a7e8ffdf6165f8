"""Groups a page's words into segments: the parts of lines that no wide gap divides.

A segment lies within one column or one cell, so its words nearly always belong to one block.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from lorgnette.documents.elements import Box, bounds
from lorgnette.documents.reconcile.lines import Line, are_level, in_reading_order, upright_box
from lorgnette.documents.sources.text_layer import Word

# These are shares of the font's size. LaTeX sets columns just one size apart.
_WIDEST_SPACE = 0.8
_MOST_OVERLAP = 0.5
_WIDEST_LEADING = 0.6  # between the boxes of a paragraph's lines
_SIZE_STEP = 1.12  # Lines whose sizes differ by this factor are not of one paragraph.
_BAND = 8  # pixels; only what touches the same band of the page is compared


@dataclass(eq=False)
class Segment:
    words: Line
    box: Box  # as `upright_box` gives it

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)

    @property
    def size(self) -> float:
        return self.words[len(self.words) // 2].size

    @property
    def turn(self) -> int:
        return self.words[0].turn


def find_segments(words: Iterable[Word]) -> list[Segment]:
    """Returns them in the PDF's own order, which most often follows each column down."""
    lines: list[Line] = []
    latest_in_band: dict[tuple[int, int], Line] = {}
    for word in sorted(words, key=lambda word: upright_box(word).left):
        box = upright_box(word)
        bands = [(word.turn, band) for band in _bands(box.top, box.bottom)]
        near = [latest_in_band[band] for band in bands if band in latest_in_band]
        line = next((line for line in near if _continues(line[-1], word)), None)
        if line is None:
            line = []
            lines.append(line)
        line.append(word)
        latest_in_band.update(dict.fromkeys(bands, line))
    lines.sort(key=lambda line: min(word.order for word in line))
    return [Segment(in_reading_order(line), bounds(map(upright_box, line))) for line in lines]


class Neighbours:
    """Finds the segments around a segment."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._by_band: dict[tuple[int, int], list[Segment]] = defaultdict(list)
        for segment in segments:
            for band in _bands(segment.box.top, segment.box.bottom):
                self._by_band[segment.turn, band].append(segment)

    def next_on_line(self, segment: Segment) -> Segment | None:
        box = segment.box
        following = [
            other
            for other in self._between(segment, box.top, box.bottom)
            if other.box.left > box.left and are_level(box, other.box)
        ]
        return min(following, key=lambda other: other.box.left, default=None)

    def lines_below(self, segment: Segment) -> list[Segment]:
        """Those that stand directly under it, as the next line of a paragraph does."""
        box = segment.box
        lowest = box.bottom + _WIDEST_LEADING * segment.size
        return [
            other
            for other in self._between(segment, box.bottom, lowest)
            if box.centre[1] < other.box.top < lowest
            and other.box.left < box.right
            and other.box.right > box.left
            and 1 / _SIZE_STEP < other.size / segment.size < _SIZE_STEP
        ]

    def _between(self, segment: Segment, top: float, bottom: float) -> Iterator[Segment]:
        found = (self._by_band.get((segment.turn, band), []) for band in _bands(top, bottom))
        yield from dict.fromkeys(other for others in found for other in others)


def _bands(top: float, bottom: float) -> range:
    return range(int(top // _BAND), int(bottom // _BAND) + 1)


def _continues(last: Word, word: Word) -> bool:
    last_box = upright_box(last)
    box = upright_box(word)
    gap = (box.left - last_box.right) / min(last.size, word.size)
    return -_MOST_OVERLAP < gap < _WIDEST_SPACE and are_level(last_box, box)
