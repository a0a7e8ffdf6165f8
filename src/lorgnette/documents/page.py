"""A converted page, as Python callers and the output formats see it."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

Box = tuple[float, float, float, float]  # left, top, right, bottom, as shares of the upright page
FURNITURE = ("page_header", "page_footer")
PICTURE_MARK = "<!-- image -->"


@dataclass(frozen=True)
class Cell:
    text: str
    row: int
    column: int
    rows: int = 1
    columns: int = 1
    header: bool = False


@dataclass(frozen=True)
class Block:
    kind: str
    markdown: str
    text: str
    box: Box | None = None
    cells: tuple[Cell, ...] = ()  # of a table


@dataclass(frozen=True)
class Page:
    source: Path
    number: int | None  # from 1; None stands for a file, or the part of one, that could not be read
    markdown: str = ""
    text: str = ""
    blocks: tuple[Block, ...] = ()  # with running headers and footers
    problems: tuple[str, ...] = ()  # why it is missing or doubtful
    rotation: int = 0  # degrees clockwise by which it was turned upright
    raw: str = ""  # in the model's own markup


def joined(blocks: Iterable[Block], field: str) -> str:
    """The blocks' `markdown` or `text`, with the items of a list kept together."""
    parts, before = [], ""
    for block in blocks:
        if content := getattr(block, field):
            parts += ["\n" if block.kind == before == "list_item" else "\n\n", content]
            before = block.kind
    return "".join(parts[1:])


def table_text(cells: Iterable[Cell]) -> str:
    rows: dict[int, list[str]] = {}
    for cell in cells:
        rows.setdefault(cell.row, []).append(cell.text)
    return "\n".join("\t".join(row) for row in rows.values())
