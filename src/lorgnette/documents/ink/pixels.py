"""What a page's pixels alone say: is it blank, how much text has it, and which way is up.

Sizes are in pixels of a page at about 144 dpi, where a line of body text is some 20 pixels high.
The thresholds were tuned on sample scans rather than derived.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

from lorgnette.documents.elements import Box

Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]

# Finding ink. A larger page is shrunk by a whole factor, unless its short side would get too small.
_MOST_PIXELS = 2_500_000
_LEAST_SIDE = 600
_SAMPLE_STEP = 3  # Statistics look at every third row and column.
_NOISE_BASE = 12  # Contrast counts as a mark above this many grey levels,
_NOISE_FACTOR = 10  # plus this many times the paper's median contrast,
_NOISE_CEILING = 30  # but always above this many.
_STROKE_LEVEL = 0.35  # A stroke's core has this share of the contrast of the strongest marks.

# Telling a blank page.
_SMALLEST_PAGE = 200  # On a smaller image, any mark at all may be content.
_MOST_BLANK_MARKS = 0.1  # the share of its pixels
_RIM = 6  # The paper's own rim is often chipped.
_EDGE_LENGTH = 0.6  # A scanner's edge runs along this share of a side,
_EDGE_DEPTH = 25  # within this fraction of the page from it,
_EDGE_BLUR = 8  # and fades out over this many pixels.
_CELL = 4  # Marks are counted in windows of three by three cells of this size.
_SMALLEST_DIGIT = 14  # marked pixels

# Finding lines of text. The page is cut into upright strips, and each piece of a line is judged by
# itself. A strip is wide enough for a short word, and narrow enough that a skewed line stays level
# in it. Its row also fills one 64-bit word.
STRIP_WIDTH = 64
_LOWEST_PIECE = 4
_LOWEST_TEXT = 6
_TALLEST_TEXT = 48
_LEAST_STROKES = 4  # that an average row of a piece of text crosses
_TYPICAL_HEIGHT = 20  # A taller piece is taken for several lines that touch.
_GLYPHS_PER_STROKE = 1.1
_FRINGE = 4  # Ascenders and descenders are sought this many rows beyond a piece.

# Deciding which way is up.
_DIRECTION_RATIO = 1.25  # Lines run one way if that has this many times the other's pieces of text,
_DIRECTION_MARGIN = 8  # plus this many.
_SURE_DIRECTION_RATIO = 2
_LEAST_LEAN = 0.04  # for a piece to vote for upright or upside down
_SURE_DEVIATIONS = 4.5  # The vote is sure if its lead is this far beyond chance,
_SURE_LEAD_SHARE = 0.25  # and at least this share of all pieces.

# A form field shows its value if this much contrast lies inside its border.
_FIELD_BORDER = 4
_FIELD_BORDER_SHARE = 0.2  # of a small field, such as a checkbox
_VISIBLE_CONTRAST = 48


class Strokes:
    """The cores of a page's strokes, packed so that a page can keep them while it is being read."""

    def __init__(self, mask: Mask, scale: int) -> None:
        self.scale = scale  # the factor by which the mask is smaller than the image
        self._bits = np.packbits(mask, axis=1)
        self._width = mask.shape[1]

    def unpack(self) -> Mask:
        return np.unpackbits(self._bits, axis=1, count=self._width).view(np.bool_)

    def count_within(self, box: Box) -> int:
        """Counts the strokes' pixels there, give or take a few columns."""
        left, top, right, bottom = box.in_pixels((self._bits.shape[1], len(self._bits)))
        return int(np.bitwise_count(self._bits[top:bottom, left:right]).sum())


@dataclass(frozen=True)
class Ink:
    strokes: Strokes
    blank: bool = False  # whether there is nothing to read; in doubt, False
    glyphs: int = 0  # a rough count of characters, which errs high
    rotation: int = 0  # the degrees clockwise that most likely make the text upright
    rotation_is_sure: bool = False
    has_lines: bool = False  # whether it clearly shows lines of text
    line_height: float = 0  # of those lines' dense part, in pixels of the image
    contrast: float = 0  # in grey levels, between its strong marks and the paper around them

    @property
    def is_sideways(self) -> bool:
        return self.rotation in (90, 270)


class _Lines(NamedTuple):
    """What a page shows if its lines of text are taken to run across."""

    text_pieces: int
    glyphs: int
    leans: NDArray[np.float64]  # for each piece of text; positive if it looks upright
    heights: Indices  # likewise


class _Thresholded(NamedTuple):
    cores: Mask  # of the strokes
    marks: Mask  # all that is above the noise
    scale: int  # the factor by which both are smaller than the image
    contrast: float


class TextPieces(NamedTuple):
    """The pieces into which upright strips cut a page's lines. Each array has an entry for each."""

    strips: Indices  # counted from the left
    tops: Indices
    bottoms: Indices
    glyphs: NDArray[np.float64]


def measure_ink(image: Image.Image, scale: int | None = None) -> Ink:
    """`scale` is the factor by which to shrink the image first, if its size is not to decide."""
    mask, marks, scale, contrast = _threshold(image, scale)
    strokes = Strokes(mask, scale)
    if _is_blank(marks):
        return Ink(strokes, blank=True)
    across = _find_lines(mask)
    down = _find_lines(np.rot90(mask, -1))
    if down.text_pieces > across.text_pieces:
        lines, other, rotation = down, across, 90
    else:
        lines, other, rotation = across, down, 0
    if lines.text_pieces < _DIRECTION_RATIO * other.text_pieces + _DIRECTION_MARGIN:
        return Ink(strokes, glyphs=max(across.glyphs, down.glyphs), contrast=contrast)

    upright_votes = int((lines.leans > _LEAST_LEAN).sum())
    inverted_votes = int((lines.leans < -_LEAST_LEAN).sum())
    if inverted_votes > upright_votes:
        rotation += 180
    chance_lead = math.sqrt(upright_votes + inverted_votes)
    needed_lead = max(_SURE_DEVIATIONS * chance_lead, _SURE_LEAD_SHARE * lines.text_pieces)
    direction_is_sure = lines.text_pieces > _SURE_DIRECTION_RATIO * other.text_pieces
    is_sure = direction_is_sure and abs(upright_votes - inverted_votes) > needed_lead
    return Ink(
        strokes,
        glyphs=lines.glyphs,
        rotation=rotation,
        rotation_is_sure=is_sure,
        has_lines=True,
        line_height=float(np.median(lines.heights)) * scale,
        contrast=contrast,
    )


def find_strokes(image: Image.Image, scale: int | None = None) -> Strokes:
    thresholded = _threshold(image, scale)
    return Strokes(thresholded.cores, thresholded.scale)


def find_text_pieces(mask: Mask) -> TextPieces:
    """Finds the text whose lines run across."""
    tops, bottoms, glyphs, is_text = _find_pieces(_stroke_crossings(mask))
    strips, rows = np.divmod(tops[is_text], len(mask) + 1)
    return TextPieces(strips, rows, rows + (bottoms - tops)[is_text], glyphs[is_text])


def shows_content(image: Image.Image, field: Box) -> bool:
    """Whether anything can be seen inside a form field's border.

    Nothing can if the field is off the page, covered, or written in the colour of its ground.
    """
    left, top, right, bottom = field.in_pixels(image.size)
    shorter_side = min(right - left, bottom - top)
    border = min(_FIELD_BORDER, round(_FIELD_BORDER_SHARE * shorter_side))
    left = max(0, left + border)
    top = max(0, top + border)
    right = min(image.width, right - border)
    bottom = min(image.height, bottom - border)
    if left >= right or top >= bottom:
        return False
    inside = np.asarray(image.crop((left, top, right, bottom)).convert("L"))
    return int(np.ptp(inside)) >= _VISIBLE_CONTRAST


def runs_of_true(flags: Mask) -> tuple[Indices, Indices]:
    """Returns where each run of True starts, and where it ends."""
    changes = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return changes[::2], changes[1::2]


def _threshold(image: Image.Image, scale: int | None) -> _Thresholded:
    if scale is None:
        wanted_scale = math.ceil(math.sqrt(image.width * image.height / _MOST_PIXELS))
        scale = max(1, min(wanted_scale, min(image.size) // _LEAST_SIDE))
    grey = image.convert("L").reduce(scale)
    # Contrast is measured against the local mean, so that shadows and tinted paper are no marks.
    local_mean = grey.reduce(8).reduce(2).resize(grey.size, Image.Resampling.BILINEAR)
    darker = np.asarray(ImageChops.subtract(local_mean, grey))
    lighter = np.asarray(ImageChops.subtract(grey, local_mean))
    dark_sample = _sample(darker).astype(np.float32)
    light_sample = _sample(lighter).astype(np.float32)

    # Strokes are thinner than the paper between them, so they lie further from the local mean.
    # The sum of cubes therefore tells dark text on light paper from the reverse.
    if (dark_sample**3).sum() >= (light_sample**3).sum():
        contrast, sample = darker, dark_sample
    else:
        contrast, sample = lighter, light_sample
    paper_noise = np.median(_sample(dark_sample + light_sample))
    mark_level = int(min(_NOISE_BASE + _NOISE_FACTOR * paper_noise, _NOISE_CEILING))
    marked = sample[sample > mark_level]
    strong_contrast = float(np.percentile(marked, 90)) if marked.size else 0
    stroke_level = max(mark_level, int(_STROKE_LEVEL * strong_contrast))
    marks = (darker > mark_level) | (lighter > mark_level)
    return _Thresholded(contrast > stroke_level, marks, scale, strong_contrast)


def _sample(pixels: NDArray[np.number]) -> NDArray[np.number]:
    return pixels[::_SAMPLE_STEP, ::_SAMPLE_STEP]


def _is_blank(marks: Mask) -> bool:
    """A page is blank if no spot on it has a small digit's worth of marks."""
    if min(marks.shape) < _SMALLEST_PAGE:
        return not marks.any()
    if marks.mean() > _MOST_BLANK_MARKS:
        return False
    marks = marks[_RIM:-_RIM, _RIM:-_RIM].copy()
    _erase_scanner_edges(marks)

    rows = marks.shape[0] // _CELL
    columns = marks.shape[1] // _CELL
    marks = marks[: rows * _CELL, : columns * _CELL]
    bands = marks.reshape(rows, _CELL, -1).sum(1, dtype=np.uint8)
    cells = bands[:, ::_CELL].copy()
    for column in range(1, _CELL):  # numpy sums over a short last axis far more slowly.
        cells += bands[:, column::_CELL]
    three_high = cells[:-2] + cells[1:-1] + cells[2:]
    windows = three_high[:, :-2] + three_high[:, 1:-1] + three_high[:, 2:]
    return bool(windows.max() < _SMALLEST_DIGIT)


def _erase_scanner_edges(marks: Mask) -> None:
    # Each view has one side of the page as its first rows. All four are judged before any is
    # erased, since erasing one shortens its neighbours.
    sides = [marks, marks[::-1], marks.T, marks.T[::-1]]
    depth = min(marks.shape) // _EDGE_DEPTH
    edges = [np.flatnonzero(side[:depth].mean(1) > _EDGE_LENGTH) for side in sides]
    for side, edge_rows in zip(sides, edges, strict=True):
        if edge_rows.size:
            side[: edge_rows[-1] + _EDGE_BLUR] = False


def _find_lines(mask: Mask) -> _Lines:
    crossings = _stroke_crossings(mask)
    tops, bottoms, glyphs, is_text = _find_pieces(crossings)
    tops = tops[is_text]
    bottoms = bottoms[is_text]
    return _Lines(len(tops), int(glyphs.sum()), _leans(crossings, tops, bottoms), bottoms - tops)


def _find_pieces(
    crossings: NDArray[np.int64],
) -> tuple[Indices, Indices, NDArray[np.float64], Mask]:
    """Returns each piece's top and bottom in `crossings`, its glyphs, and whether it is text."""
    # An upright rule would join all the lines beside it, so a row counts only if it crosses more
    # than one stroke.
    tops, bottoms = runs_of_true(crossings > 1)
    tall_enough = bottoms - tops >= _LOWEST_PIECE
    tops = tops[tall_enough]
    bottoms = bottoms[tall_enough]
    heights = bottoms - tops
    running_total = np.concatenate([[0], crossings.cumsum()])
    piece_crossings = running_total[bottoms] - running_total[tops]

    glyphs = _GLYPHS_PER_STROKE * piece_crossings / np.minimum(heights, _TYPICAL_HEIGHT)
    is_text = piece_crossings >= _LEAST_STROKES * heights
    is_text &= (heights >= _LOWEST_TEXT) & (heights <= _TALLEST_TEXT)
    return tops, bottoms, glyphs, is_text


def _stroke_crossings(mask: Mask) -> NDArray[np.int64]:
    """Counts the strokes that each row of each strip crosses, with the strips laid end to end."""
    # The empty row at the bottom keeps one strip's last piece apart from the next one's first.
    padded = np.pad(mask, ((0, 1), (1, -mask.shape[1] % STRIP_WIDTH)))
    stroke_starts = padded[:, 1:] & ~padded[:, :-1]
    strip_rows = np.packbits(stroke_starts).reshape(len(padded), -1, STRIP_WIDTH // 8)
    return np.bitwise_count(strip_rows.view(np.uint64)).T.ravel().astype(np.int64)


def _leans(crossings: NDArray[np.int64], tops: Indices, bottoms: Indices) -> NDArray[np.float64]:
    """For each piece of text, how much more of it rises above its dense band than hangs below.

    Latin letters have ascenders more often than descenders, so upright text leans up.
    """
    rows = tops[:, None] + np.arange(-_FRINGE, _TALLEST_TEXT + _FRINGE)
    profile = np.where(rows < bottoms[:, None] + _FRINGE, crossings.take(rows, mode="clip"), 0)
    # Beyond the first empty row in either direction lies another line.
    is_empty = profile == 0
    for outwards in slice(_FRINGE, None), slice(_FRINGE - 1, None, -1):
        beyond_a_gap = np.logical_or.accumulate(is_empty[:, outwards], axis=1)
        profile[:, outwards][beyond_a_gap] = 0
    above = _sum_before_dense_band(profile)
    below = _sum_before_dense_band(profile[:, ::-1])
    leans: NDArray[np.float64] = (above - below) / profile.sum(1)
    return leans


def _sum_before_dense_band(profile: NDArray[np.int64]) -> NDArray[np.int64]:
    is_dense = profile >= 0.5 * profile.max(1, keepdims=True)
    is_before = is_dense.cumsum(1) == 0
    # The shift by one leaves out the row next to the band, which is only its blur.
    total: NDArray[np.int64] = (profile[:, :-1] * is_before[:, 1:]).sum(1)
    return total
