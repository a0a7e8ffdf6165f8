"""How much a heading stands out, by its font, or on a scan by the size of its box."""

import math
from typing import NamedTuple

from lorgnette.documents.elements import Box, Element
from lorgnette.documents.reconcile.lines import is_unspaced

# Sizes within these factors are the same. A model's box is far less exact than a font's size.
_SAME_FONT_SIZE = 1.04
_SAME_BOX_SIZE = 1.12
_PAGE_SHAPE = 0.75  # a usual page's width, as a share of its height
_LETTER_WIDTH = 0.5  # of the font's size
_LINE_HEIGHT = 1.2
_LINES_SLACK = 0.35  # by which an estimated number of lines may be too high
_WIDTHS_SAY = 1 / 3
_FEWEST_CAPITALS = 5  # Fewer may be an abbreviation.


class Prominence(NamedTuple):
    size: float  # as a share of the page's longer side
    is_exact: bool  # whether that is the font's size
    is_bold: bool
    is_upper_case: bool
    is_italic: bool

    def compare(self, other: "Prominence") -> int:
        """Gives 1 if it stands out more than the other, -1 if less, and 0 if they look alike."""
        are_exact = self.is_exact and other.is_exact
        tolerance = _SAME_FONT_SIZE if are_exact else _SAME_BOX_SIZE
        if self.size > tolerance * other.size:
            return 1
        if other.size > tolerance * self.size:
            return -1
        own = self._marks(are_exact)
        others = other._marks(are_exact)
        return (own > others) - (own < others)

    def _marks(self, with_font: bool) -> tuple[bool, ...]:
        """What sets headings of one size apart, from the strongest sign."""
        if with_font:
            return self.is_bold, self.is_upper_case, not self.is_italic
        return (self.is_upper_case,)


def prominence_of(heading: Element) -> Prominence | None:
    capitals = sum(map(str.isupper, heading.text))
    is_upper_case = heading.text.isupper() and capitals >= _FEWEST_CAPITALS
    font = heading.typesetting
    if font is not None:
        return Prominence(font.size, True, font.is_bold, is_upper_case, font.is_italic)
    if heading.box is None or min(heading.box.width, heading.box.height, len(heading.text)) <= 0:
        return None
    return Prominence(_size_in(heading.box, heading.text), False, False, is_upper_case, False)


def _size_in(box: Box, text: str) -> float:
    """The height of one of the box's lines."""
    width = box.width * _PAGE_SHAPE
    ems = sum(1 if is_unspaced(character) else _LETTER_WIDTH for character in text)
    # With n lines, each letter is about height / n high, and n lines' width holds all the letters.
    lines = math.ceil(math.sqrt(ems * box.height / (_LINE_HEIGHT * width)) - _LINES_SLACK)
    if lines > 1:
        return box.height / (1 + (lines - 1) * _LINE_HEIGHT)
    # A model gives heights in steps of a tenth of a line, so the line's width has a say too.
    return float(box.height ** (1 - _WIDTHS_SAY) * (width / ems) ** _WIDTHS_SAY)
