"""Finds the text on an upright page that lies in none of an answer's boxes."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lorgnette.documents.elements import Box
from lorgnette.documents.reading.pixels import Strokes, find_text_pieces

# A model's box may miss its text by these shares of the page. The margin above and below is less
# than a line, or a skipped line next to a paragraph would count as read.
_SIDE_MARGIN = 0.015
_TOP_MARGIN = 0.003
# Text counts only if it fills this many neighbouring strips, which is two or three words. A stamp's
# rim, a punched hole or a speck may pass for text in one strip.
_LEAST_STRIPS = 2
_LEAST_GLYPHS = 12


class Unread(NamedTuple):
    glyphs: int  # a rough count
    heights: list[float]  # the middles of its lines as shares of the page, from the top down


def find_unread_text(strokes: Strokes, boxes: Iterable[Box]) -> Unread | None:
    mask = strokes.unpack()
    height, width = mask.shape
    for box in boxes:
        left = max(0, int((box.left - _SIDE_MARGIN) * width))
        top = max(0, int((box.top - _TOP_MARGIN) * height))
        right = int((box.right + _SIDE_MARGIN) * width) + 1
        bottom = int((box.bottom + _TOP_MARGIN) * height) + 1
        mask[top:bottom, left:right] = False
    pieces = find_text_pieces(mask)
    middles = (pieces.tops + pieces.bottoms) // 2

    # Pieces come strip by strip from the left, so each finds the line that reaches it.
    line_at: dict[tuple[int, int], list[int]] = {}  # by strip and middle row
    lines: list[list[int]] = []  # each holds the indices of its pieces
    for index, strip in enumerate(pieces.strips.tolist()):
        places = ((strip - 1, row) for row in range(pieces.tops[index], pieces.bottoms[index]))
        line = next((line_at[place] for place in places if place in line_at), [])
        if not line:
            lines.append(line)
        line.append(index)
        line_at[strip, int(middles[index])] = line

    glyphs = 0
    heights = []
    for line in lines:
        line_glyphs = int(pieces.glyphs[line].sum())
        if len(line) >= _LEAST_STRIPS and line_glyphs >= _LEAST_GLYPHS:
            glyphs += line_glyphs
            heights.append(float(np.mean(middles[line])) / height)
    return Unread(glyphs, sorted(heights)) if heights else None
