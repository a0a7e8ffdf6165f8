"""Cuts an upright page that is too tall or too large to read at once into slices.

A model scales what it is given down to some 2,000 pixels. The print of a long screenshot or of a
poster is then a blur, from which the model invents. Slices neither overlap nor leave gaps.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from lorgnette.documents.elements import Box
from lorgnette.documents.ink import pixels
from lorgnette.documents.ink.pixels import Ink, Mask, Strokes
from lorgnette.documents.ink.writing import count_written_cells
from lorgnette.documents.markup import move_boxes
from lorgnette.documents.reading.halves import upright_rules
from lorgnette.documents.transcript import ScoredNumber, Transcript

MOST_SLICES = 32  # Each costs as much as a page.

# Which pages are cut. Sizes are in pixels of the image.
_MODEL_SIDE = 2048  # to which the default model scales the long side
_TALL_RATIO = 2.5  # Paper and a phone's screen are less tall than this for their width.
_LARGE_SIDE = 2900  # Slices of a smaller page would hardly enlarge its print.
_LOWEST_READABLE_LINE = 7  # as the model sees it; on A4 this is print of about 4.5 points
_MOST_GLYPHS_PER_CELL = 20  # Even the smallest print has fewer in a cell that holds writing.

# How large the slices are.
_SLICE_RATIO = 1.5  # A tall page's slices are shaped like paper,
_NARROW_SLICE_HEIGHT = 1600  # or are this high if the page is narrow.
_WANTED_LINE = 8  # the height of a line in a slice, as the model sees it
_SHORTEST_SLICE = 0.5  # as a share of the longest
_SHORTEST_REST = 0.15  # likewise, of what a cut leaves over

# Where to cut. Sizes are in pixels of the page's `Strokes`.
_PLAIN_RANGE = 24  # A row whose grey levels differ by less holds nothing, not even a pale picture.
_LOWEST_GAP = 4  # A lower one may lie between a letter and its accent.
_NARROWEST_GUTTER = 14  # A narrower one may lie between two words.
_AMPLE_GAP = 40  # Among gaps of this size or more, the last is best, since it saves slices.


class Slice(NamedTuple):
    box: Box
    cuts_text: bool = False  # whether its lower or right edge had to run through text


class _Cut(NamedTuple):
    position: int
    is_clear: bool


def is_tall(size: tuple[int, int]) -> bool:
    width, height = size
    return height > max(_MODEL_SIDE, _TALL_RATIO * width)


def is_large(size: tuple[int, int]) -> bool:
    return max(size) > _LARGE_SIDE


def has_small_print(image: Image, ink: Ink) -> bool:
    """Whether a large page's lines are too low to read once the model has scaled it down."""
    if not is_large(image.size) or not ink.has_lines:
        return False
    if ink.line_height * _MODEL_SIDE / max(image.size) >= _LOWEST_READABLE_LINE:
        return False
    # The grain of the desk around a photographed sheet passes for lines too.
    return count_written_cells(image) * _MOST_GLYPHS_PER_CELL >= ink.glyphs


def find_slices(upright: Image, strokes: Strokes, small_line: float | None) -> Iterator[Slice]:
    """Yields them in reading order. `small_line` is the height of any small print's lines."""
    longest = float(max(upright.size))
    if small_line is not None:
        longest = _MODEL_SIDE * max(1, small_line / _WANTED_LINE)
    if is_tall(upright.size):
        longest = min(longest, max(_NARROW_SLICE_HEIGHT, _SLICE_RATIO * upright.width))
    limit = math.ceil(longest / strokes.scale)
    mask = strokes.unpack()
    grey = np.asarray(upright.convert("L").reduce(strokes.scale))
    height, width = mask.shape

    pending = [Slice(Box(0, 0, width, height))]  # a stack of parts, in pixels of the mask
    while pending:
        part = pending.pop()
        if max(part.box.width, part.box.height) <= limit:
            yield part._replace(box=part.box.scaled(1 / width, 1 / height))
        else:
            pending += reversed(_cut_in_two(part, mask, grey, limit))


def join_slices(
    slices: Sequence[Slice], transcripts: Mapping[Slice, Transcript], markup: str
) -> Transcript:
    """Makes one transcript of the slices'. Any slice beyond `MOST_SLICES` has none."""
    texts = []
    problems = []
    numbers: list[ScoredNumber] = []
    for each in slices[:MOST_SLICES]:
        transcript = transcripts[each]
        texts.append(move_boxes(transcript.raw, markup, each.box))
        numbers += transcript.numbers
        own_problems = [problem.replace("the page", "that part") for problem in transcript.problems]
        if each.cuts_text:
            own_problems.append("had to be cut through text, so words at its edge may be wrong")
        problems += [f"{_describe(each.box)}: {problem}" for problem in own_problems]
    if len(slices) > MOST_SLICES:
        problems.append(
            f"needs more than {MOST_SLICES} slices, so it was not read from "
            f"{slices[MOST_SLICES].box.top:.0%} of the way down. Cut it into several images"
        )
    return Transcript(
        markup=markup,
        raw="\n\n".join(filter(None, texts)),
        problems=tuple(problems),
        failed=any(transcript.failed for transcript in transcripts.values()),
        numbers=tuple(numbers),
    )


def _describe(box: Box) -> str:
    place = f"the part from {box.top:.0%} to {box.bottom:.0%} of the way down"
    if round(box.width, 2) < 1:
        place += f" and {box.left:.0%} to {box.right:.0%} across"
    return place


def _cut_in_two(part: Slice, mask: Mask, grey: NDArray[np.uint8], limit: int) -> list[Slice]:
    """Prefers a gutter, so that a column is read to its end before the next."""
    left, top, right, bottom = map(int, part.box)
    mask = mask[top:bottom, left:right]
    grey = grey[top:bottom, left:right]
    if part.box.width > limit:
        cut = _find_cut(mask.T, grey.T, limit, _NARROWEST_GUTTER)
        if cut.is_clear or part.box.height <= limit:
            x = left + cut.position
            cuts_text = not cut.is_clear and _has_text_beside(mask, cut.position)
            first = Slice(Box(left, top, x, bottom), part.cuts_text or cuts_text)
            return [first, Slice(Box(x, top, right, bottom), part.cuts_text)]
    cut = _find_cut(mask, grey, limit, _LOWEST_GAP)
    y = top + cut.position
    cuts_text = not cut.is_clear and _has_text_across(mask[: 2 * limit], cut.position)
    first = Slice(Box(left, top, right, y), cuts_text)
    return [first, Slice(Box(left, y, right, bottom), part.cuts_text)]


def _find_cut(mask: Mask, grey: NDArray[np.uint8], limit: int, least_gap: int) -> _Cut:
    """Finds the row at which to end a slice that starts at the first row."""
    start = int(_SHORTEST_SLICE * limit)
    end = min(limit, len(mask) - int(_SHORTEST_REST * limit))
    mask = mask[start:end]
    marks_by_row = (mask & ~upright_rules(mask)).sum(1)
    # From best to worst: outside all pictures, outside all tables, and between two lines.
    is_empty = mask.sum(1) == 0
    is_plain = is_empty & (np.ptp(grey[start:end], axis=1) < _PLAIN_RANGE)
    for is_clear in is_plain, is_empty, marks_by_row == 0:
        tops, bottoms = pixels.runs_of_true(is_clear)
        gaps = np.minimum(bottoms - tops, _AMPLE_GAP)
        if gaps.size and gaps.max() >= least_gap:
            best = np.flatnonzero(gaps == gaps.max())[-1]
            return _Cut(start + int(bottoms[best] - gaps[best] // 2), is_clear=True)
    marks_by_band = np.convolve(marks_by_row, np.ones(least_gap, int), "valid")
    return _Cut(start + int(marks_by_band.argmin()) + least_gap // 2, is_clear=False)


def _has_text_across(mask: Mask, row: int) -> bool:
    pieces = pixels.find_text_pieces(mask)
    return bool(((pieces.tops < row) & (row < pieces.bottoms)).any())


def _has_text_beside(mask: Mask, column: int) -> bool:
    return bool((pixels.find_text_pieces(mask).strips == column // pixels.STRIP_WIDTH).any())
