"""A converted page as `lorgnette.convert` gives it, and a chunk of a document."""

from dataclasses import dataclass
from pathlib import Path

from lorgnette.documents.elements import Cell


@dataclass(frozen=True)
class Block:
    """An `Element` of a page, rendered."""

    kind: str
    markdown: str
    text: str
    # Left, top, right and bottom, as shares of the upright page.
    box: tuple[float, float, float, float] | None = None
    cells: tuple[Cell, ...] = ()  # of a table
    origin: str = "model"  # where its characters come from: "pdf", "model" or "both"
    problems: tuple[str, ...] = ()  # why it is doubtful
    is_description: bool = False  # whether it is what the model says of a picture
    level: int | None = None  # of a heading, from 1 to 6
    depth: int | None = None  # of a list item, from 0
    continues: bool = False  # whether it goes on with a block from which a break has parted it


@dataclass(frozen=True)
class Page:
    source: Path
    number: int | None  # from 1; None stands for a file, or a part of one, that could not be read
    markdown: str = ""
    text: str = ""
    blocks: tuple[Block, ...] = ()  # These include running headers and footers.
    problems: tuple[str, ...] = ()  # why it, or a block of it, is missing or doubtful
    rotation: int = 0  # the degrees clockwise by which it was turned upright
    raw: str = ""  # the model's answer, in its own markup


@dataclass(frozen=True)
class Chunk:
    """A piece of a document for a search index."""

    id: str  # It stays the same for as long as `source`, `headings` and `text` do.
    text: str  # in Markdown
    tokens: int  # of `text`
    headings: tuple[str, ...]  # of the sections that it lies in, from the outermost
    source: Path
    pages: tuple[int, ...]
    # The page and the box of each block that it holds, in whole or in part.
    boxes: tuple[tuple[int, tuple[float, float, float, float]], ...]
    problems: tuple[str, ...]  # of those blocks and pages, and of any page that is missing there
