"""One drawn character. Only the PDF's process sees these, and its parent gets whole words."""

import math
from dataclasses import dataclass

from lorgnette.documents.elements import Box

_THINNEST_OUTLINE = 0.005  # of the font's size; pdfium gives a glyph without one a fifth of this


@dataclass(slots=True)
class TextRun:
    """What the glyphs of one of the PDF's text objects share."""

    address: int  # of pdfium's object
    font: int  # a number that is the same for all runs in one font
    size: float  # in pixels
    turn: int  # the degrees clockwise by which its glyphs are turned on the displayed page
    is_bold: bool
    is_painted: bool  # False for the mode that draws nothing, in which OCR programs write
    is_substituted: bool  # whether its font is only named, so that this machine must supply one
    is_italic: bool = False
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
    # `measure` sets these: where it starts and ends along its line, and where that line lies.
    start: float = 0
    end: float = 0
    baseline: float = 0
    script: str = ""  # "sup" or "sub" if it is raised or lowered, and its text does not say so

    @property
    def has_outline(self) -> bool:
        left, top, right, bottom = self.ink
        thinnest = _THINNEST_OUTLINE * self.run.size
        return right - left > thinnest and bottom - top > thinnest

    def gap_to(self, other: "Glyph") -> float:
        """Along their line, in either direction, since some scripts run from right to left."""
        return max(other.start - self.end, self.start - other.end)

    def measure(self) -> None:
        """This must wait until the direction of its run is known."""
        direction = self.run.direction
        if direction == 0:
            self.start = self.cell.left
            self.end = self.cell.right
            self.baseline = self.y
            return
        cosine = math.cos(math.radians(direction))
        sine = math.sin(math.radians(direction))
        self.baseline = self.y * cosine - self.x * sine
        if direction % 90:
            self.start = self.x * cosine + self.y * sine
            self.end = self.start + max(self.ink.width, self.ink.height)
            return
        one_end = self.cell.left * cosine + self.cell.top * sine
        other_end = self.cell.right * cosine + self.cell.bottom * sine
        self.start, self.end = sorted((one_end, other_end))
