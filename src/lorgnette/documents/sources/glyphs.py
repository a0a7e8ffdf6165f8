"""One drawn character. Only the PDF's process sees these, and its parent gets whole words."""

import math
from dataclasses import dataclass

from lorgnette.documents.elements import Box


@dataclass(slots=True)
class TextRun:
    """What the glyphs of one of the PDF's text objects share."""

    address: int  # of pdfium's object
    font: int  # a number that is the same for all runs in one font
    size: float  # in pixels
    turn: int  # the degrees clockwise by which its glyphs are turned on the displayed page
    is_bold: bool
    is_painted: bool  # False for the mode that draws nothing, in which OCR programs write
    is_vertical: bool = False  # whether upright glyphs stand below each other, as in Japanese

    @property
    def direction(self) -> int:
        """The degrees clockwise from "to the right" in which its line runs."""
        return (self.turn + 90) % 360 if self.is_vertical else self.turn


@dataclass(slots=True)
class Glyph:
    """Places are in pixels of the displayed page."""

    text: str
    run: TextRun
    x: float  # of its origin, which is on the baseline
    y: float
    ink: Box  # the outline's own bounds
    cell: Box  # the bounds of the room that it takes in its line
    follows_space: bool

    def extent(self) -> tuple[float, float, float]:
        """Where it starts and ends along its line, and where that line's baseline lies."""
        direction = self.run.direction
        if direction == 0:
            return self.cell.left, self.cell.right, self.y
        cosine = math.cos(math.radians(direction))
        sine = math.sin(math.radians(direction))
        baseline = self.y * cosine - self.x * sine
        if direction % 90:
            start = self.x * cosine + self.y * sine
            return start, start + max(self.ink.width, self.ink.height), baseline
        one_end = self.cell.left * cosine + self.cell.top * sine
        other_end = self.cell.right * cosine + self.cell.bottom * sine
        return min(one_end, other_end), max(one_end, other_end), baseline
