"""Reads the JSON or Markdown that a converter wrote for a PDF, for `values.py`."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from lorgnette.documents.elements import Box

_FLAG = re.compile(r"<!-- lorgnette: page (\d+)")
_RULE = re.compile(r"(\|\s*:?-+:?\s*)+\|")
_UNESCAPED_PIPE = re.compile(r"(?<!\\)\|")


class TableCell(NamedTuple):
    row: int
    column: int
    last_row: int
    last_column: int
    text: str

    def transposed(self) -> "TableCell":
        return TableCell(self.column, self.row, self.last_column, self.last_row, self.text)


Table = list[TableCell]


@dataclass(frozen=True)
class PageAnswer:
    number: int | None  # from 1; None stands for all pages, since Markdown does not part them
    text: str
    tables: Sequence[Table]
    flagged_pages: int
    pictures: Sequence[Box] = ()


def read_answers(pdf: Path, folders: Sequence[Path]) -> list[PageAnswer]:
    """Another converter's JSON needs only {"pages": [{"page": 1, "markdown": "..."}]}."""
    for folder in folders:
        json_file = folder / f"{pdf.stem}.json"
        markdown_file = folder / f"{pdf.stem}.md"
        if json_file.exists():
            pages = json.loads(json_file.read_text(encoding="utf-8"))["pages"]
            # A file that a converter could not read lacks all its numbers.
            return list(map(_from_json, pages)) or [PageAnswer(None, "", (), flagged_pages=1)]
        if markdown_file.exists():
            markdown = markdown_file.read_text(encoding="utf-8")
            flagged_pages = len(set(_FLAG.findall(markdown)))
            return [PageAnswer(None, markdown, list(_pipe_tables(markdown)), flagged_pages)]
    places = " or ".join(map(str, folders))
    raise SystemExit(f"There is no {pdf.stem}.json or {pdf.stem}.md in {places}. Convert it first.")


def _from_json(page: dict[str, Any]) -> PageAnswer:
    flagged_pages = int(bool(page.get("problems")))
    blocks = page.get("blocks")
    if not blocks:
        markdown = page["markdown"]
        return PageAnswer(page["page"], markdown, list(_pipe_tables(markdown)), flagged_pages)
    tables = []
    pictures = []
    for block in blocks:
        if block.get("cells"):
            tables.append(list(map(_cell_from_json, block["cells"])))
        if block["kind"] == "picture" and block.get("box"):
            pictures.append(Box(*block["box"]))
    text = "\n".join(block["text"] for block in blocks)
    return PageAnswer(page["page"], text, tables, flagged_pages, pictures)


def _cell_from_json(cell: dict[str, Any]) -> TableCell:
    last_row = cell["row"] + cell["rows"] - 1
    last_column = cell["column"] + cell["columns"] - 1
    return TableCell(cell["row"], cell["column"], last_row, last_column, cell["text"])


def _pipe_tables(markdown: str) -> Iterator[Table]:
    """Unlike olmOCR-Bench's rule in `check_tables.py`, this keeps escaped pipes and empty rows."""
    for is_table, lines in groupby(markdown.splitlines(), lambda line: line.startswith("|")):
        if not is_table:
            continue
        rows = [line for line in map(str.strip, lines) if not _RULE.fullmatch(line)]
        cells = []
        for row, line in enumerate(rows):
            for column, text in enumerate(_UNESCAPED_PIPE.split(line)[1:-1]):
                cells.append(TableCell(row, column, row, column, text))
        yield cells
