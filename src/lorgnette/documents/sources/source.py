"""One input file: what it is, which of its pages to convert, and whether it has changed since."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

from lorgnette.core.errors import InputError, OptionError
from lorgnette.core.hashing import file_digest
from lorgnette.documents.sources import file_types, tiff
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.sources.selection import Selection
from lorgnette.documents.sources.stamp import FileStamp
from lorgnette.inputs.media.formats import UnknownFormatError
from lorgnette.inputs.media.images import check_format

FileType = Literal["pdf", "tiff", "image"]

CHANGED = "changed while it was being converted. Convert it again"
_URL = re.compile(r"[a-zA-Z][\w+.-]+:/")  # A Path has made the two slashes one.


@dataclass(frozen=True, eq=False)
class Source:
    path: Path
    file_type: FileType = "image"
    pages: Sequence[int] = ()  # the numbers to convert, from 1
    error: InputError | None = None  # why the file, or some pages asked for, cannot be converted
    digest: str = ""  # of its content when it was opened
    stamp: FileStamp | None = None  # likewise
    page_count: int = 0  # of the whole file

    def has_changed(self) -> bool:
        """Whether the path no longer gives the content that `digest` names."""
        try:
            stamp = FileStamp.of(self.path)
            if stamp == self.stamp:
                return False
            return not self.path.is_file() or _digest_at(self.path, stamp) != self.digest
        except OSError:
            return True

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Wraps a read of the file, and raises InputError unless it read what `digest` names.

        The record files a page under that digest, so other content would stay there for good.
        """
        try:
            before = FileStamp.of(self.path)
            if self.has_changed():
                raise InputError(CHANGED)
            yield
            if FileStamp.of(self.path) != before:
                raise InputError(CHANGED)
        except OSError as error:
            raise unreadable(error) from None


@lru_cache(maxsize=16)
def _digest_at(path: Path, stamp: FileStamp) -> str:
    """`stamp` is part of the cache's key, so a file that was only touched is hashed once."""
    return file_digest(path)


def unreadable(error: OSError) -> InputError:
    return InputError(f"cannot be read ({error.strerror}). Check the path and its permissions")


def open_source(path: Path, selection: Selection, pdfs: PdfReader) -> Source:
    """Never raises for a bad file, which must cost only itself. Its `error` says what is wrong."""
    try:
        _check_is_file(path)
        stamp = FileStamp.of(path)
        file_type, page_count = _identify(path, pdfs)
        digest = file_digest(path)
        if FileStamp.of(path) != stamp:
            raise InputError(CHANGED)
    except InputError as error:
        # A job keeps this until it ends, and a traceback would keep every frame alive with it.
        error.__context__ = None
        return Source(path, error=error.with_traceback(None))
    except OSError as error:
        return Source(path, error=unreadable(error))
    pages = tuple(selection.within(page_count))
    missing_pages = selection.beyond(page_count)
    problem = None
    if missing_pages:
        cause = f"ends at page {page_count}, so it has no page {missing_pages}."
        problem = OptionError(cause + " Change {option}", "pages")
    return Source(path, file_type, pages, problem, digest, stamp, page_count)


def _check_is_file(path: Path) -> None:
    if _URL.match(str(path)) and not os.path.lexists(path):
        raise InputError("is a URL, and only files are converted. Download it first")
    if path.is_dir():
        next(path.iterdir(), None)  # This raises if the folder's permissions are the cause.
        raise InputError("is a folder without PDFs or images. Check the path")
    if path.exists() and not path.is_file():
        raise InputError(
            "is a pipe or a device, which cannot be read twice. Save it to a file first"
        )


def _identify(path: Path, pdfs: PdfReader) -> tuple[FileType, int]:
    """Returns the file's type and its number of pages."""
    head = file_types.read_head(path)
    if not head:
        raise InputError("is empty. Download or export it again")
    if file_types.is_pdf(head):
        return "pdf", pdfs.count_pages(path)
    if tiff.is_tiff(head):
        return "tiff", tiff.count_pages(path)
    if path.suffix.lower() == ".pdf" and not file_types.is_image(head):
        # Text under this name is most often a web server's error page, saved in place of the PDF.
        description = None if file_types.is_text(head) else file_types.describe(path, head)
        raise InputError(
            description
            or "is not a PDF, despite its name. Open it to see what it is, and export it as one"
        )
    try:
        with path.open("rb") as file:
            check_format(file)
    except UnknownFormatError as error:
        raise InputError(file_types.describe(path, head) or str(error)) from None
    return "image", 1
