"""A document's fields as a line of JSON or a row of CSV."""

import csv
import io
import json
import re
from collections.abc import Sequence

from lorgnette.documents.extraction import Extraction

JSON_LINES_VERSION = 1

# A spreadsheet runs a cell that starts like this as a formula, also if it is in quotes.
_STARTS_A_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_SIGNED_NUMBER = re.compile(r"-[0-9]+(?:[.,][0-9]+)*")
_OWN_COLUMNS = ("source", "problems")


class JsonLines:
    # What a file starts with, but not what is printed.
    file_mark = ""

    def head(self, names: Sequence[str]) -> str:
        return ""

    def line(self, extraction: Extraction) -> str:
        line = {
            "version": JSON_LINES_VERSION,
            "source": str(extraction.source),
            "fields": extraction.fields,
            "problems": extraction.problems,
        }
        return json.dumps(line) + "\n"


class Csv:
    file_mark = "\ufeff"  # Without it, Excel does not read the file as UTF-8.

    def head(self, names: Sequence[str]) -> str:
        if not set(names).isdisjoint(_OWN_COLUMNS):
            names = [f"fields.{name}" for name in names]
        return _row(["source", *names, "problems"])

    def line(self, extraction: Extraction) -> str:
        problems = "; ".join(extraction.problems)
        return _row([str(extraction.source), *extraction.fields.values(), problems])


FORMATS: dict[str, JsonLines | Csv] = {"jsonl": JsonLines(), "csv": Csv()}


def without_guard(cell: str) -> str:
    """Undoes the apostrophe that keeps a cell from being run as a formula."""
    if cell.startswith("'") and _STARTS_A_FORMULA.match(cell, 1):
        return cell[1:]
    return cell


def _row(values: Sequence[object]) -> str:
    """Text is quoted and numbers are not, by which a reader can tell "007" from 7."""
    row = io.StringIO()
    csv.writer(row, quoting=csv.QUOTE_NONNUMERIC).writerow(map(_cell, values))
    return row.getvalue()


def _cell(value: object) -> object:
    if value is None:
        return ""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and _STARTS_A_FORMULA.match(value):
        return value if _SIGNED_NUMBER.fullmatch(value) else f"'{value}"
    return value
