"""A page's content as data. It stays in this form until `output/` renders it."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

ElementKind = Literal[
    "heading",
    "text",
    "list_item",
    "list",  # a whole list, from a model that writes Markdown
    "table",
    "picture",
    "caption",
    "footnote",
    "formula",
    "code",
    "page_header",
    "page_footer",
    "form_field",
]
HEADERS_AND_FOOTERS = ("page_header", "page_footer")
# Where an element's characters come from.
Origin = Literal["pdf", "model", "both"]


class Box(NamedTuple):
    """A rectangle. An element's is in shares of the page's sides, and a word's in pixels."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def area(self) -> float:
        return self.width * self.height

    @property
    def centre(self) -> tuple[float, float]:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2

    def overlap(self, other: "Box") -> float:
        """The area that both cover."""
        width = min(self.right, other.right) - max(self.left, other.left)
        height = min(self.bottom, other.bottom) - max(self.top, other.top)
        return max(0, width) * max(0, height)

    def scaled(self, across: float, down: float) -> "Box":
        return Box(self.left * across, self.top * down, self.right * across, self.bottom * down)

    def in_pixels(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Its edges on an image of (width, height), as Pillow's `crop` takes them."""
        width, height = size
        return (
            round(self.left * width),
            round(self.top * height),
            round(self.right * width),
            round(self.bottom * height),
        )

    def grown(self, margin: float) -> "Box":
        return Box(self.left - margin, self.top - margin, self.right + margin, self.bottom + margin)

    def contains(self, x: float, y: float) -> bool:
        return self.left <= x <= self.right and self.top <= y <= self.bottom


WHOLE_PAGE = Box(0, 0, 1, 1)


def bounds(boxes: Iterable[Box]) -> Box:
    """The smallest box around one or more boxes."""
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return Box(min(lefts), min(tops), max(rights), max(bottoms))


@dataclass(frozen=True)
class Cell:
    """A cell of a table. Rows and columns count from 0."""

    text: str
    row: int
    column: int
    rows: int = 1  # that it spans
    columns: int = 1
    header: bool = False


@dataclass(frozen=True)
class Element:
    """One part of a page, such as a paragraph or a table. Its text holds no markup."""

    kind: ElementKind
    text: str = ""  # A formula's is LaTeX. A table and a picture have none.
    box: Box | None = None  # on the upright page
    level: int = 1  # of a heading, from 1 to 6
    number: str = ""  # of a list item, such as "3." or "3)"; an item without one has a bullet
    checked: bool | None = None  # of a list item that is a checkbox
    language: str = ""  # of code
    cells: tuple[Cell, ...] = ()  # of a table
    # A model may write an HTML table and other text as one block. That is an element of kind
    # "text", which has the table's cells too, and here what stands outside them.
    text_outside_cells: str = ""
    picture_path: str = ""  # from the output file, once the picture is saved
    # What a model that writes Markdown wrote. It holds styles and links, which `text` lacks.
    models_markdown: str = ""
    in_body: bool = True  # False leaves it out of the page's Markdown and text.
    origin: Origin = "model"
    problems: tuple[str, ...] = ()  # why it is doubtful
    depth: int = 0  # of a list item: how many lists stand around its own
    # Whether its text or cells are what the model says of a picture, and so are not on the page.
    is_description: bool = False
    continues: bool = False  # whether it goes on with the paragraph before, as in a new column


@dataclass(frozen=True)
class PageContent:
    source: Path
    number: int | None  # from 1; None stands for a file, or a part of one, that could not be read
    elements: tuple[Element, ...] = ()
    problems: tuple[str, ...] = ()  # why it is missing or doubtful
    rotation: int = 0  # the degrees clockwise by which it was turned upright
    raw: str = ""  # the model's answer, in its own markup

    @property
    def body(self) -> list[Element]:
        return [element for element in self.elements if element.in_body]
