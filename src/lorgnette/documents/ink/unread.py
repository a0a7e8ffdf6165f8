"""Finds the text on an upright page that lies in none of an answer's boxes."""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lorgnette.documents.elements import Box
from lorgnette.documents.ink.pixels import STRIP_WIDTH, Strokes, TextPieces, find_text_pieces

# A model's box may miss its text by these shares of the page. The margin above and below is less
# than a line, or a skipped line next to a paragraph would count as read.
_SIDE_MARGIN = 0.015
_TOP_MARGIN = 0.003
# Text counts only if it fills this many neighbouring strips, which is two or three words. A stamp's
# rim, a punched hole or a speck may pass for text in one strip.
_LEAST_STRIPS = 2
_LEAST_GLYPHS = 12
# A box is often too narrow for its longest line, which then runs on for up to this many strips.
_MOST_OVERHANGING_STRIPS = 3
_MOST_NAMED_PLACES = 4
_ONE_PLACE = 0.03  # Unread lines that are closer than this share of the page are named together.


class Unread(NamedTuple):
    glyphs: int  # a rough count
    heights: list[float]  # the middles of its lines as shares of the page, from the top down

    @property
    def message(self) -> str:
        heights = self.heights
        starts = heights[:1]
        starts += [lower for upper, lower in pairwise(heights) if lower - upper > _ONE_PLACE]
        places = ", ".join(f"{height:.0%}" for height in starts[:_MOST_NAMED_PLACES])
        message = f"has text outside all that the model read, at {places} of the way down the page"
        if len(starts) > _MOST_NAMED_PLACES:
            message += " and further down"
        return message


def find_unread_text(strokes: Strokes, boxes: Iterable[Box]) -> Unread | None:
    mask = strokes.unpack()
    height, width = mask.shape
    is_read = np.zeros_like(mask)
    for box in boxes:
        left = max(0, int((box.left - _SIDE_MARGIN) * width))
        top = max(0, int((box.top - _TOP_MARGIN) * height))
        right = int((box.right + _SIDE_MARGIN) * width) + 1
        bottom = int((box.bottom + _TOP_MARGIN) * height) + 1
        is_read[top:bottom, left:right] = True
    pieces = find_text_pieces(mask & ~is_read)

    glyphs = 0
    heights = []
    for line in _join_into_lines(pieces):
        line_glyphs = int(pieces.glyphs[line].sum())
        if len(line) < _LEAST_STRIPS or line_glyphs < _LEAST_GLYPHS:
            continue
        first = line[0]
        row = (pieces.tops[first] + pieces.bottoms[first]) // 2
        strip = pieces.strips[first]
        beside = slice(max(0, strip - 1) * STRIP_WIDTH, (strip + 1) * STRIP_WIDTH)
        continues_read_text = (mask[row, beside] & is_read[row, beside]).any()
        if continues_read_text and len(line) <= _MOST_OVERHANGING_STRIPS:
            continue
        glyphs += line_glyphs
        heights.append(float(row / height))
    return Unread(glyphs, sorted(heights)) if heights else None


def _join_into_lines(pieces: TextPieces) -> list[list[int]]:
    """Gives the indices of each line's pieces, from left to right."""
    lines: list[list[int]] = []
    line_at: dict[tuple[int, int], list[int]] = {}  # by the strip and middle row of each piece
    # Pieces come strip by strip from the left, so each can look for the line that reaches it.
    for index, strip in enumerate(pieces.strips.tolist()):
        rows = range(pieces.tops[index], pieces.bottoms[index])
        line = next((line_at[strip - 1, row] for row in rows if (strip - 1, row) in line_at), [])
        if not line:
            lines.append(line)
        line.append(index)
        line_at[strip, rows[len(rows) // 2]] = line
    return lines
