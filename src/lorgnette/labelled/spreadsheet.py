"""Reads a data file of CSV, as spreadsheets save it. Every value stays text."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.extraction.formats import without_guard
from lorgnette.labelled.rows import ROW_KEYS, Entry

# Where the decimal mark is a comma, spreadsheets separate cells by semicolons.
_DELIMITERS = ",;\t"
_EXCELS_HINT = re.compile(r"sep=.\n")
_PAGE = re.compile(r"([0-9]{1,9})(?:[.,]0+)?")
# What a spreadsheet saves in place of a long number, or of a formula that failed.
_SPOILT = re.compile(r"-?[0-9](?:[.,][0-9]+)?E\+[0-9]{2}|#{4,}|#(?:N/A|NV|DIV/0!|[A-Z]{3,8}[!?])")


def read_spreadsheet(text: str) -> Iterator[Entry]:
    hint = _EXCELS_HINT.match(text)
    if hint is not None:
        text = text[hint.end() :]
    rows = csv.reader(
        io.StringIO(text), delimiter=_delimiter(text), skipinitialspace=True, strict=True
    )
    columns: list[str] | None = None
    number = 0
    try:
        for number, row in enumerate(rows, 1):
            cells = [cell.strip() for cell in row]
            if not any(cells):
                continue
            if columns is None:
                columns = _checked_columns(cells)
            else:
                yield Entry(number, _values(columns, cells))
    except csv.Error as error:
        cause = f"It cannot be read, nor can the rows after it ({error}). "
        cause += "Check its quotes, or use JSON lines for a very long value."
        yield Entry(number + 1, InputError(cause))


def _delimiter(text: str) -> str:
    """Returns the one by which the header has a column `file`."""
    text = text.lstrip(f"\n {_DELIMITERS}")
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):
            rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            if "file" in [name.strip().casefold() for name in next(rows, [])]:
                return delimiter
    header = text.partition("\n")[0]
    raise InputError(
        f"its first row, {checks.show(header)}, has no column named file. "
        "Give that name to the column of paths"
    )


def _checked_columns(names: list[str]) -> list[str]:
    columns = [name.casefold() if name.casefold() in ROW_KEYS else name for name in names]
    seen = set()
    for name in filter(None, columns):
        if name in seen:
            raise InputError(f"two of its columns are named {checks.show(name)}. Rename one")
        seen.add(name)
    if seen <= {"file", "page", "prompt"}:
        raise InputError("it has no labels. Add a column for each field, or one named answer")
    return columns


def _values(columns: list[str], cells: list[str]) -> object:
    """Returns the row in the form of a JSON line, or else what is wrong with it."""
    named: dict[str, str | None] = dict.fromkeys(filter(None, columns))
    for index, cell in enumerate(cells):
        if not cell:
            continue
        if index >= len(columns) or not columns[index]:
            return InputError(
                f"Its value {checks.show(cell)} is in column {index + 1}, which has no name. "
                "Name that column, or put quotes around a value that holds the separator."
            )
        if _SPOILT.fullmatch(cell):
            return InputError(
                f"{columns[index]} is {cell}, which a spreadsheet writes in place of the real "
                "value. Format the column as text, and type the value again."
            )
        named[columns[index]] = without_guard(cell)
    row: dict[str, object] = {key: named.pop(key, None) for key in ("file", "page", "prompt")}
    page = _PAGE.fullmatch(str(row["page"]))
    if page is not None:
        row["page"] = int(page[1])
    row["answer"] = named["answer"] if list(named) == ["answer"] else named
    return row
