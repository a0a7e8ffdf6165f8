"""Reads a data file and opens its documents. It collects what is wrong, to name it all at once."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from lorgnette.core.errors import InputError
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.sources.selection import Selection
from lorgnette.documents.sources.source import Source, open_source
from lorgnette.labelled.json_lines import read_json_lines
from lorgnette.labelled.rows import Entry, Row, checked_row
from lorgnette.labelled.spreadsheet import read_spreadsheet
from lorgnette.system.cores import usable_cores

log = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_CHARACTERS = 1 << 28
_NAMED_ROWS = 20
_MOST_THREADS = 4  # Each holds a decoded document.
_SPREADSHEET_SUFFIXES = (".csv", ".tsv")


@dataclass(frozen=True, eq=False)
class LabelledDocument:
    row: Row
    source: Source  # Its pages are those that the row is about.
    place: str  # names the row in a message


class LabelledData:
    """`documents` are the rows that are good so far. All have fields, or all have text."""

    def __init__(self, path: Path, pdfs: PdfReader) -> None:
        self.path = path
        self.documents: list[LabelledDocument] = []
        self._is_spreadsheet = path.suffix.lower() in _SPREADSHEET_SUFFIXES
        self._problems: dict[int, str] = {}  # by the row's number
        self._sources: dict[Path, Source] = {}
        for entry in self._entries():
            try:
                row = checked_row(entry, path.parent)
                source = self._open(row, pdfs)
            except InputError as error:
                self._problems[entry.number] = str(error)
            else:
                self.documents.append(LabelledDocument(row, source, self._place(row.number)))
        self._keep_one_kind_of_answer()
        if not self.documents:
            self._refuse_bad_rows()
            raise InputError(f"{path} has no rows. Add some.")

    @property
    def has_fields(self) -> bool:
        return isinstance(self.documents[0].row.answer, dict)

    def checked(self, check: Callable[[LabelledDocument], T]) -> list[T]:
        """Returns what `check` gives for each document. It raises InputError for a bad one.

        If any row is bad, here or earlier, each is logged, and then InputError is raised.
        """
        results = []
        pool = ThreadPoolExecutor(min(_MOST_THREADS, usable_cores()))
        try:
            futures = [pool.submit(check, document) for document in self.documents]
            for document, future in zip(self.documents, futures, strict=True):
                try:
                    results.append(future.result())
                except InputError as error:
                    self._problems[document.row.number] = f"{document.row.path}: {error}"
        finally:
            pool.shutdown(cancel_futures=True)
        self._refuse_bad_rows()
        self._warn_of_rows_without_values()
        return results

    def require_use_of(self, prompt: str | None) -> None:
        """Refuses a prompt for the rows without one, if there are none."""
        if prompt is not None and all(each.row.prompt is not None for each in self.documents):
            raise InputError(f"Every row of {self.path} has its own prompt. Leave out --prompt.")

    def _entries(self) -> Iterator[Entry]:
        read = read_spreadsheet if self._is_spreadsheet else read_json_lines
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                text = file.read(_MOST_CHARACTERS + 1)
            if len(text) > _MOST_CHARACTERS:
                raise InputError(f"it has over {_MOST_CHARACTERS:,} characters. Take fewer rows")
            yield from read(text)
        except OSError as error:
            raise InputError(
                f"Cannot read {self.path} ({error.strerror}). Name a .jsonl or a .csv file."
            ) from None
        except UnicodeDecodeError:
            raise InputError(
                f'{self.path} is not UTF-8 text. Save it as UTF-8: in Excel, as "CSV UTF-8".'
            ) from None
        except InputError as error:
            form = "CSV" if self._is_spreadsheet else "JSON lines"
            raise InputError(f"Cannot read {self.path} as {form}: {error}.") from None

    def _open(self, row: Row, pdfs: PdfReader) -> Source:
        if row.path not in self._sources:
            self._sources[row.path] = open_source(row.path, Selection(), pdfs)
        source = self._sources[row.path]
        if source.error is not None:
            raise InputError(f"{row.path}: {source.error}")
        if row.page is None:
            return source
        if row.page > source.page_count:
            raise InputError(
                f"{row.path} ends at page {source.page_count}, so it has no page {row.page}. "
                "Pages count from 1."
            )
        return replace(source, pages=(row.page,))

    def _keep_one_kind_of_answer(self) -> None:
        """The kind that fewer rows have is taken for the mistake."""
        texts = [each for each in self.documents if isinstance(each.row.answer, str)]
        objects = [each for each in self.documents if not isinstance(each.row.answer, str)]
        if len(texts) > len(objects):
            self.documents, others, kind = texts, objects, "text"
        else:
            self.documents, others, kind = objects, texts, "objects"
        for document in others:
            self._problems[document.row.number] = (
                f"The other rows' answers are {kind}, and this one is not. Use one kind in a file."
            )

    def _warn_of_rows_without_values(self) -> None:
        """Such a row may be a document that has none of the fields, or one not labelled yet."""
        numbers = [
            str(row.number)
            for row in (document.row for document in self.documents)
            if isinstance(row.answer, dict) and all(each is None for each in row.answer.values())
        ]
        if numbers:
            log.warning(
                "%s has rows with no value at all (%d): %s. They say that a document has none of "
                "the fields. If they are only not labelled yet, remove them.",
                self.path,
                len(numbers),
                ", ".join(numbers[:_NAMED_ROWS]) + (", ..." if len(numbers) > _NAMED_ROWS else ""),
            )

    def _refuse_bad_rows(self) -> None:
        if not self._problems:
            return
        for number, problem in sorted(self._problems.items()):
            log.error("%s: %s.", self._place(number), problem.rstrip("."))
        count = len(self._problems)
        rows = "1 bad row" if count == 1 else f"{count:,} bad rows"
        raise InputError(f"{self.path} has {rows}, named above. Correct that, and run this again.")

    def _place(self, number: int) -> str:
        return f"{self.path}, {'row' if self._is_spreadsheet else 'line'} {number}"
