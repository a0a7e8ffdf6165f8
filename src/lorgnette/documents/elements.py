"""A page's content as data. It stays in this form until `output/` renders it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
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
    "comment",
    "attachment",
]
HEADERS_AND_FOOTERS = ("page_header", "page_footer")
LISTS = ("list_item", "list")
FLOATS = ("picture", "table")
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

    def rotated(self, degrees: int, size: tuple[int, int] = (1, 1)) -> "Box":
        """Gives it as it is once a page of (width, height) is turned clockwise by right angles."""
        width, height = size
        box = self
        for _ in range(degrees // 90):
            box = Box(height - box.bottom, box.left, height - box.top, box.right)
            width, height = height, width
        return box

    def grown(self, margin: float) -> "Box":
        return Box(self.left - margin, self.top - margin, self.right + margin, self.bottom + margin)

    def is_beside(self, other: "Box") -> bool:
        """Whether it lies wholly to the left or to the right of the other."""
        return self.right <= other.left or other.right <= self.left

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


def grid_size(cells: Sequence[Cell]) -> tuple[int, int]:
    """How many rows and columns these cells take."""
    height = max((cell.row + cell.rows for cell in cells), default=0)
    width = max((cell.column + cell.columns for cell in cells), default=0)
    return height, width


class Span(NamedTuple):
    """What sets a stretch of text apart. Spans may overlap in any way."""

    start: int
    end: int
    # A style has its name in HTML: strong, em, s, sup, sub, a, and from a model u, mark and code.
    # "repaired" and "unsure" are no styles, and are shown only to a person who reviews the page.
    tag: str
    value: str = ""  # a link's target, or what the model had read where the text was repaired


Spans = tuple[Span, ...]
REVIEW_TAGS = ("repaired", "unsure")


class Typesetting(NamedTuple):
    """How the PDF sets an element. Places are in shares of the upright page."""

    size: float  # of its font, as a share of the page's longer side
    is_bold: bool
    is_italic: bool
    lines: tuple[Box, ...]
    first_word: Box  # of a list item, this is its bullet or number, unless that is only drawn
    marker: str = ""  # of a list item: that bullet or number
    text_start: float = 0  # of a list item: the edge at which its text begins, after the marker
    tagged_level: int = 0  # from 1 to 6, if the PDF's structure tags it as a heading
    columns: tuple[tuple[float, float], ...] = ()  # of a table: their left and right edges


class Place(NamedTuple):
    """Which element of a file."""

    page: int | None
    position: int  # among the page's elements, from 0


class Joint(NamedTuple):
    """How an element goes on from an earlier one, which a page or a column break has cut."""

    earlier: Place
    separator: str = " "  # between two parts of a paragraph
    drops_hyphen: bool = False  # whether the earlier part's hyphen only breaks a word
    repeated_rows: int = 0  # of a table: its first rows, which repeat the header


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
    saved_path: str = ""  # of a picture or an attachment: from the output file, once it is saved
    # What a model that writes Markdown wrote. It holds styles and links, which `text` lacks.
    models_markdown: str = ""
    in_body: bool = True  # False leaves it out of the page's Markdown and text.
    origin: Origin = "model"
    problems: tuple[str, ...] = ()  # why it is doubtful
    depth: int = 0  # of a list item: how many lists stand around its own
    # Whether its text or cells are what the model says of a picture, and so are not on the page.
    is_description: bool = False
    continues: bool = False  # whether the model says that it goes on with the paragraph before
    spans: Spans = ()  # of `text`
    cell_spans: tuple[Spans, ...] = ()  # of the text of each of `cells`, unless none has any
    typesetting: Typesetting | None = None  # An element that only the model has read has none.
    joint: Joint | None = None
    is_repeat: bool = False  # whether it only repeats a cut table's caption, as "Table 2 (cont.)"

    @property
    def may_have_formulas(self) -> bool:
        """Only a model writes LaTeX. In the PDF's own text a dollar sign is a dollar sign."""
        return self.origin != "pdf" and self.kind not in ("form_field", "comment", "attachment")

    @property
    def cells_with_spans(self) -> list[tuple[Cell, Spans]]:
        return list(zip(self.cells, self.cell_spans or [()] * len(self.cells), strict=True))

    @property
    def texts(self) -> list[tuple[int | None, str]]:
        """Each cell's text with its index, or else its own text with None."""
        if self.cells:
            return [(index, cell.text) for index, cell in enumerate(self.cells)]
        return [(None, self.text)]

    def with_spans(self, more: Mapping[int | None, Sequence[Span]]) -> "Element":
        """Adds spans, which have the keys of `texts`."""
        if not any(more.values()):
            return self
        if not self.cells:
            return replace(self, spans=(*self.spans, *more[None]))
        numbered = enumerate(self.cells_with_spans)
        cell_spans = tuple((*spans, *more.get(index, ())) for index, (_, spans) in numbered)
        return replace(self, cell_spans=cell_spans)


@dataclass(frozen=True)
class PageContent:
    source: Path
    number: int | None  # from 1; None stands for a file, or a part of one, that could not be read
    elements: tuple[Element, ...] = ()
    problems: tuple[str, ...] = ()  # why it is missing or doubtful
    rotation: int = 0  # the degrees clockwise by which it was turned upright
    raw: str = ""  # the model's answer, in its own markup
    # The elements, of this page or an earlier one, that the next page may go on from.
    open_ends: tuple[Place, ...] = ()
    left_out: tuple[ElementKind, ...] = ()  # one for each comment and attachment that it lacks

    @property
    def body(self) -> list[Element]:
        return [element for element in self.elements if element.in_body]

    def keeping(self, *, comments: bool, attachments: bool) -> "PageContent":
        """Takes out those that are not wanted, and counts them."""
        wanted = {"comment": comments, "attachment": attachments}
        kinds = [kind for kind, is_wanted in wanted.items() if not is_wanted]
        kept = tuple(element for element in self.elements if element.kind not in kinds)
        left_out = tuple(element.kind for element in self.elements if element.kind in kinds)
        return replace(self, elements=kept, left_out=self.left_out + left_out)
