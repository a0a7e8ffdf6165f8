"""What a PDF itself says is on a page."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from PIL import Image

from lorgnette.documents.elements import Box, ElementKind, Spans

UNKNOWN = "\ufffd"  # stands for a glyph of which the font does not say what character it is


class Word(NamedTuple):
    """What stands between two spaces. Lengths are in pixels of the layer's `graphics`."""

    text: str
    box: Box  # It is `size` high, and the baseline lies a fifth of that above its bottom.
    size: float  # of its font
    turn: int = 0  # the degrees clockwise from "to the right" in which its line runs
    font: int = 0  # a number that is the same for the page's words in one font
    is_bold: bool = False
    order: int = 0  # its place among the page's words in the PDF, which need not be reading order
    spans: Spans = ()  # the styles and links of `text`
    tagged_level: int = 0  # from 1 to 6, if the PDF's structure makes it part of a heading

    def rotated(self, degrees: int, size: tuple[int, int]) -> "Word":
        """Gives it as it is once a page of (width, height) is turned clockwise by right angles."""
        box = self.box.rotated(degrees, size)
        return self._replace(box=box, turn=(self.turn + degrees) % 360)


class FormField(NamedTuple):
    """A filled field. The value of a ticked box starts with "[x]"."""

    name: str  # Records store this and `value`, so both stay as the PDF has them.
    value: str
    box: Box  # in shares of the page as it is displayed
    shown_value: str = ""  # what the page shows, such as "Germany" where the value is "07"
    label: str = ""  # its name for people, such as "First name" where the name is "f1_01[0]"


class Note(NamedTuple):
    """A comment, or an attachment that is pinned to the page."""

    kind: ElementKind
    text: str  # of an attachment, its name
    box: Box  # in shares of the page as it is displayed
    is_icon: bool  # If not, it marks a part of the page, as a highlight does.


def _no_graphics() -> Image.Image:
    return Image.new("L", (1, 1), "white")


@dataclass(frozen=True)
class TextLayer:
    """An image's is empty. A scan's has no words, even if an OCR program has added text to it."""

    words: Sequence[Word] = ()  # those that a viewer shows
    # The page in grey without those words: rules, pictures, and any text that is only drawn.
    graphics: Image.Image = field(default_factory=_no_graphics)
    # All the PDF's text, to draft the model's answer from. It must reach no output and no message,
    # since it holds the words that are invisible or lie under a black box.
    text: str = ""
    rotation: int | None = None  # the degrees clockwise that make most of that text upright
    fields: Sequence[FormField] = ()
    problems: Sequence[str] = ()  # what the file holds that the page's picture does not show
    notes: Sequence[Note] = ()

    def rotated(self, degrees: int) -> "TextLayer":
        """Turns its words and graphics clockwise by a multiple of 90 degrees."""
        if degrees == 0:
            return self
        words = [word.rotated(degrees, self.graphics.size) for word in self.words]
        return replace(self, words=words, graphics=self.graphics.rotate(-degrees, expand=True))
