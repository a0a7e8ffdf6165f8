"""What a page's pixels alone say: whether it is blank, how much text it holds, which way is up, where to cut it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

Mask = NDArray[np.bool_]
Box = tuple[int, int, int, int]

MAX_PIXELS = 2_500_000
STRIP = 64  # wide enough for a short word, narrow enough that a skewed line stays level in it


@dataclass(frozen=True)
class Ink:
    blank: bool  # nothing to read; in doubt, False
    glyphs: int  # rough count of characters, erring high
    turn: int  # degrees clockwise that most likely make the text upright
    sure: bool  # whether the evidence for `turn` is strong
    sideways: bool | None  # whether lines of text run vertically; None without evidence


def measure(image: Image.Image) -> Ink:
    ink, marks, _ = _threshold(image)
    if _blank(marks):
        return Ink(blank=True, glyphs=0, turn=0, sure=False, sideways=None)
    across, down = _lines(ink), _lines(np.rot90(ink, -1))
    sideways = down[0] > across[0]
    (score, glyphs, leans), (other, other_glyphs, _) = (
        (down, across) if sideways else (across, down)
    )
    if score < 1.25 * other + 8:
        return Ink(blank=False, glyphs=max(glyphs, other_glyphs), turn=0, sure=False, sideways=None)
    up, under = int((leans > 0.04).sum()), int((leans < -0.04).sum())
    lead = abs(up - under)
    sure = score > 2 * other and lead > max(4.5 * math.sqrt(up + under), 0.25 * len(leans))
    return Ink(
        blank=False,
        glyphs=glyphs,
        turn=90 * sideways + 180 * (under > up),
        sure=sure,
        sideways=sideways,
    )


def outside(image: Image.Image, boxes: Iterable[tuple[float, float, float, float]]) -> int:
    """The glyphs that lie in none of the boxes, whose edges are shares of the upright page."""
    ink = _threshold(image)[0]
    height, width = ink.shape
    for left, top, right, bottom in boxes:
        rows = slice(max(0, int((top - 0.01) * height)), int((bottom + 0.01) * height))
        ink[rows, max(0, int((left - 0.01) * width)) : int((right + 0.01) * width)] = False
    return _lines(ink)[1]


def halves(image: Image.Image) -> tuple[Box, Box] | None:
    """Two crops in reading order that tile an upright page and cut through no line of its body."""
    ink, _, scale = _threshold(image)
    width, height = image.size
    starts = ink[:, 1:] & ~ink[:, :-1]
    if not starts.any():
        return None
    if x := _gutter(starts) * scale:
        return (0, 0, x, height), (x, 0, width, height)
    # The sides of tables and frames run on through every gap, and unlike letters they are long.
    solid = ink.copy()
    solid[:, 1:] |= ink[:, :-1]
    solid[:, :-1] |= ink[:, 1:]
    for step in (1, 2, 4, 8, 16):
        solid[:-step] &= solid[step:]
    for step in (1, 2, 4, 8, 16):
        solid[step:] |= solid[:-step]
    counts = (starts & ~solid[:, 1:]).sum(1)
    share = counts.cumsum() / max(counts.sum(), 1)
    clear = (counts == 0) & ((ink & solid).sum(1) < 0.05 * ink.shape[1])
    gaps = [
        (a, b) for a, b in zip(*_runs(clear), strict=True) if b - a >= 2 and 0.15 < share[a] < 0.85
    ]
    if not gaps:
        return None
    top, bottom = min(
        gaps, key=lambda gap: abs(share[gap[0]] - 0.5) - 0.005 * min(gap[1] - gap[0], 20)
    )
    y = int(top + bottom) // 2 * scale
    return (0, 0, width, y), (0, y, width, height)


def _threshold(image: Image.Image) -> tuple[Mask, Mask, int]:
    """The cores of strokes, everything that stands out from the noise, and the factor by which both are shrunk."""
    scale = max(
        1,
        min(math.ceil(math.sqrt(image.width * image.height / MAX_PIXELS)), min(image.size) // 600),
    )
    grey = image.convert("L").reduce(scale)
    around = grey.reduce(8).reduce(2).resize(grey.size, Image.Resampling.BILINEAR)
    darker, lighter = (
        np.asarray(ImageChops.subtract(around, grey)),
        np.asarray(ImageChops.subtract(grey, around)),
    )
    dark, light = (side[::3, ::3].astype(np.float32) for side in (darker, lighter))
    # Strokes are thinner than the paper between them, so they lie further from the local mean.
    contrast, sample = (darker, dark) if (dark**3).sum() >= (light**3).sum() else (lighter, light)
    floor = int(min(12 + 10 * np.median((dark + light)[::3, ::3]), 30))
    strong = sample[sample > floor]
    level = max(floor, int(0.35 * np.percentile(strong, 90))) if strong.size else floor
    return contrast > level, (darker > floor) | (lighter > floor), scale


def _blank(marks: Mask) -> bool:
    if min(marks.shape) < 200:
        return not marks.any()
    if marks.mean() > 0.1:
        return False
    marks = marks[6:-6, 6:-6].copy()  # the paper's own rim is often chipped
    edges = [(side, side.mean(1) > 0.6) for side in (marks, marks[::-1], marks.T, marks.T[::-1])]
    for side, long in edges:
        # A scanner's edge is a mark that runs along most of a side, close to it.
        if (found := np.flatnonzero(long[: min(marks.shape) // 25])).size:
            side[: found[-1] + 8] = False
    rows, columns = (size // 4 for size in marks.shape)
    bands = marks[: rows * 4, : columns * 4].reshape(rows, 4, -1).sum(1, dtype=np.uint8)
    cells = sum(bands[:, i::4] for i in range(1, 4)) + bands[:, ::4]
    cells = cells[:-2] + cells[1:-1] + cells[2:]
    return bool(
        (cells[:, :-2] + cells[:, 1:-1] + cells[:, 2:]).max() < 14
    )  # less than a small digit's worth


def _runs(flags: Mask) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    changes = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return changes[::2], changes[1::2]


def _lines(ink: Mask) -> tuple[float, int, NDArray[np.float64]]:
    """Taking lines as horizontal: the evidence for that, the glyphs, and how far each piece of a line leans up."""
    padded = np.pad(ink, ((0, 1), (1, -ink.shape[1] % STRIP)))
    starts = np.packbits(padded[:, 1:] & ~padded[:, :-1]).reshape(len(padded), -1, STRIP // 8)
    crossings = np.bitwise_count(starts.view(np.uint64)).T.ravel().astype(np.int64)
    # Upright rules would join all the lines beside them, so a piece needs several strokes and gets a fringe back.
    top, bottom = _runs(crossings > 1)
    tall = bottom - top >= 4
    top, bottom = top[tall], bottom[tall]
    total = np.concatenate([[0], crossings.cumsum()])
    height, mass = bottom - top, total[bottom] - total[top]
    glyphs = int((mass / np.minimum(height, 20)).sum() * 1.1)
    wordy = (mass >= 4 * height) & (height >= 6) & (height <= 48)
    top, bottom = top[wordy, None], bottom[wordy, None]
    rows = top + np.arange(-4, 52)
    profile = np.where(rows < bottom + 4, crossings.take(rows, mode="clip"), 0)
    gap = profile == 0
    profile[:, 4:][np.logical_or.accumulate(gap[:, 4:], axis=1)] = 0
    profile[:, 3::-1][np.logical_or.accumulate(gap[:, 3::-1], axis=1)] = 0
    dense = profile >= 0.5 * profile.max(1, keepdims=True)
    # Latin letters rise above their dense band more often than they hang below it. The row next to it is blur.
    above = (profile[:, :-1] * (dense.cumsum(1) == 0)[:, 1:]).sum(1)
    below = (profile[:, :0:-1] * (dense[:, ::-1].cumsum(1) == 0)[:, 1:]).sum(1)
    return float(wordy.sum()), glyphs, (above - below) / profile.sum(1)


def _gutter(starts: Mask) -> int:
    """Where an empty lane parts two columns of prose, or 0."""
    inked = np.flatnonzero(starts.any(1))
    rim = (inked[-1] - inked[0]) // 25  # a page number or a running head may lie across it
    if not (starts := starts[inked[0] + rim : inked[-1] + 1 - rim]).any():
        return 0
    counts = starts.sum(0)
    used = np.flatnonzero(counts)
    span, middle = used[-1] - used[0], (used[-1] + used[0]) / 2
    lanes = [
        (a, b)
        for a, b in zip(*_runs(counts == 0), strict=True)
        if b - a >= 8 and used[0] < a < used[-1]
    ]
    for left, right in sorted(lanes, key=lambda lane: abs(sum(lane) / 2 - middle)):
        reach = int(span // 4)
        if reach < 100 or left - reach < used[0] or right + reach > used[-1]:
            continue
        # Lines of prose fill their column; a table's cells leave holes.
        sides = (starts[:, left - reach : left], starts[:, right : right + reach])
        filled = [
            np.logical_or.reduceat(side[side.sum(1) > 5], np.arange(6) * reach // 6, axis=1)
            for side in sides
        ]
        if all(len(rows) > 100 and rows.all(1).mean() > 0.55 for rows in filled):
            return int(left + right) // 2 + 1
    return 0
