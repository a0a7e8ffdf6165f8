"""Saves the files that are attached to a PDF, in a folder beside its output."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lorgnette.core.errors import InputError
from lorgnette.documents.elements import PageContent
from lorgnette.documents.output.folder import save_new
from lorgnette.documents.sources.contents import ATTACHED_PDFS, MOST_ATTACHMENTS, PORTFOLIO
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.sources.search import is_document
from lorgnette.documents.sources.source import Source

_DIGEST_DIGITS = 12
_LONGEST_NAME = 180  # bytes, which leaves room for a number and the suffix of its own output
_MOST_BYTES = 1 << 30  # of one file's attachments together, which may be packed very tightly
_NOT_IN_A_NAME = re.compile(r'[\x00-\x1f\x7f<>:"|?*\ud800-\udfff]')


class SavedAttachments:
    """The folder's name has the file's digest in it, so nothing in it is ever replaced."""

    def __init__(self, source: Source, pdfs: PdfReader, root: Path, output_path: Path) -> None:
        """`output_path` is the input's own name and folder under `root`."""
        self._source = source
        self._pdfs = pdfs
        self._root = root
        name = f"{_shortened(output_path.stem)}_attachments-{source.digest[:_DIGEST_DIGITS]}"
        self._folder = root / output_path.parent / name
        # Each one's path, or why it is left out, by the page that lists it and in that order.
        self._results: dict[int | None, list[Path | InputError]] = defaultdict(list)
        self._names: set[str] = set()  # in lower case, since some disks ignore case
        self._bytes = 0
        if source.file_type == "pdf" and source.pages:
            self._save_all()

    def documents(self) -> Iterator[Path]:
        """The PDFs and images among them."""
        for results in self._results.values():
            yield from (path for path in results if isinstance(path, Path) and is_document(path))

    def link(self, output: Path, page: PageContent) -> PageContent:
        """Gives the page's attachments their paths from the output file, or their problems."""
        results = iter(self._results.get(page.number, ()))
        elements = []
        for element in page.elements:
            if element.kind == "attachment":
                result = next(results, InputError("it could not be read"))
                if isinstance(result, Path):
                    element = replace(element, saved_path=os.path.relpath(result, output.parent))
                else:
                    element = replace(element, problems=(f"is left out: {result}",))
            elements.append(element)
        problems = tuple(each for each in page.problems if each not in (ATTACHED_PDFS, PORTFOLIO))
        return replace(page, elements=tuple(elements), problems=problems)

    def _save_all(self) -> None:
        source = self._source
        for number in source.pages:
            self._results[number] += self._save_those_of(number - 1)
        self._results[source.pages[-1]] += self._save_those_of(None)

    def _save_those_of(self, index: int | None) -> Iterator[Path | InputError]:
        """Takes a page's index, or None for the attachments that are pinned to no page."""
        path = self._source.path
        try:
            if index is None:
                names = self._pdfs.contents(path).attachments
            else:
                names = self._pdfs.pinned_files(path, index)
        except InputError:
            return  # The page's own result says why it cannot be read.
        for position, name in enumerate(names):
            try:
                content = self._content(index, position)
            except InputError as error:
                yield error
            else:
                yield self._save(name, content, index)

    def _content(self, index: int | None, position: int) -> bytes:
        if len(self._names) >= MOST_ATTACHMENTS or self._bytes > _MOST_BYTES:
            raise InputError(
                f"the file has more than {MOST_ATTACHMENTS} attachments, or "
                f"{_MOST_BYTES >> 30} GiB of them. Save the rest from a PDF viewer"
            )
        with self._source.unchanged():
            content = self._pdfs.attachment(self._source.path, index, position)
        self._bytes += len(content)
        return content

    def _save(self, name: str, content: bytes, index: int | None) -> Path:
        # The PDF chose this name, and it must not lead out of the folder or hide the file.
        last_part = re.split(r"[/\\]", name)[-1]
        plain = Path(_shortened(_NOT_IN_A_NAME.sub("_", last_part).strip(". ")) or "attachment")
        if index is not None:  # The name then means the same file, whichever pages are converted.
            plain = Path(f"page-{index + 1}-{plain}")
        unique = plain.name
        copies = 1
        while unique.casefold() in self._names:
            copies += 1
            unique = f"{plain.stem}-{copies}{plain.suffix}"
        self._names.add(unique.casefold())
        save_new(self._root, self._folder / unique, content)
        return self._folder / unique


def _shortened(name: str) -> str:
    """Its end is kept, since that says what kind of file it is."""
    name = name[-_LONGEST_NAME:]
    while len(os.fsencode(name)) > _LONGEST_NAME:
        name = name[1:]
    return name
