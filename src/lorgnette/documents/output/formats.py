"""The output formats. Each turns one file's pages into text, a page at a time.

To add one, subclass `Format`, or `RunningText` if it is only the pages' text, and list it in
`FORMATS`. The `--format` flag takes its choices there. Every format is written as UTF-8.
"""

import json
from abc import ABC, abstractmethod
from dataclasses import asdict
from html import escape
from pathlib import Path
from typing import ClassVar

from PIL.Image import Image

from lorgnette.documents.assemble.flow import Flow
from lorgnette.documents.chunks.budget import Budget
from lorgnette.documents.chunks.chunker import Chunker
from lorgnette.documents.elements import PageContent
from lorgnette.documents.output.markdown import comment
from lorgnette.documents.output.passages import PassageWriter, write_page
from lorgnette.documents.output.problems import note_of, page_problems
from lorgnette.documents.output.public_page import to_json
from lorgnette.documents.output.review_file import ReviewFile
from lorgnette.documents.output.syntax import MarkdownSyntax, Syntax, TextSyntax
from lorgnette.documents.output.text import render_labelled_text
from lorgnette.documents.page import Chunk
from lorgnette.system.notices import printable

JSON_VERSION = 1
CHUNKS_VERSION = 1


class Format(ABC):
    """A file is its `head`, its pages with `separator` between them, and its `tail`."""

    suffix: ClassVar[str]  # of its files, without a dot
    separator: ClassVar[str] = "\n\n"
    # On stdout, this keeps one file's last paragraph from running into the next one's first.
    between_files: ClassVar[str] = "\n"
    shows_page_images: ClassVar[bool] = False  # whether `render_page` is given the page's image
    links_pictures: ClassVar[bool] = False  # whether it can refer to pictures saved beside it
    takes_page_markers: ClassVar[bool] = False  # A format that does not must number its pages.
    needs_doctags: ClassVar[bool] = False  # whether it refuses a model that writes Markdown

    def __init__(self, source: Path, *, page_markers: bool = False) -> None:
        self.source = source
        self.page_markers = page_markers
        self._has_pages = False

    def add(self, page: PageContent, image: Image | None = None) -> str:
        """Returns what this page adds to the file."""
        text = self.render_page(page, image)
        if not text:
            return ""
        before = self.separator if self._has_pages else self.head()
        self._has_pages = True
        return before + text

    def finish(self) -> str:
        """Returns the rest of the file."""
        if self._has_pages:
            return self.tail()
        return self.head() + self.tail()

    @abstractmethod
    def render_page(self, page: PageContent, image: Image | None) -> str:
        """It must show the problems of the page and its elements, so that none goes unnoticed.

        `page.body` is the running text, which has the headers and footers only if the user asked
        for them. `page.elements` has everything. A file that could not be opened, in whole or in
        part, ends with a page whose `number` is None and whose problems say why.
        """

    def head(self) -> str:
        return ""

    def tail(self) -> str:
        return "\n"


class RunningText(Format):
    """A format that is the document's text, with a note wherever something is missing or doubtful.

    With page markers, nothing is joined across pages, so that all text stands under its own page.
    """

    takes_page_markers = True
    syntax: ClassVar[type[Syntax]]

    def __init__(self, source: Path, *, page_markers: bool = False) -> None:
        super().__init__(source, page_markers=page_markers)
        self._flow = Flow()
        self._writer = PassageWriter(self.syntax(), source)

    def add(self, page: PageContent, image: Image | None = None) -> str:
        """The page's last elements may be held back, until the next page shows how they go on."""
        if self.page_markers:
            return super().add(page, image)
        return self._writer.add(self._flow.add(page))

    def finish(self) -> str:
        return self._writer.add(self._flow.finish()) + self._writer.finish() + self.tail()

    def render_page(self, page: PageContent, image: Image | None = None) -> str:
        parts = [write_page(page, self.syntax(), self.source)]
        if self.page_markers and page.number is not None:
            parts.insert(0, self.syntax().note(f"page {page.number}"))
        return "\n\n".join(filter(None, parts))

    def body(self, page: PageContent) -> str:
        """One page's text, without notes."""
        return write_page(page, self.syntax())


class MarkdownFormat(RunningText):
    suffix = "md"
    links_pictures = True
    syntax = MarkdownSyntax


class TextFormat(RunningText):
    suffix = "txt"
    syntax = TextSyntax


class DocTagsFormat(Format):
    suffix = "doctags"
    takes_page_markers = True
    needs_doctags = True

    def render_page(self, page: PageContent, image: Image | None) -> str:
        texts = [element.text for element in page.elements if element.kind == "form_field"]
        for element in page.elements:
            if element.kind in ("comment", "attachment"):
                texts.append(escape(render_labelled_text(element), quote=False))
        parts = [page.raw + "".join(f"\n<text>{text}</text>" for text in texts)]
        if self.page_markers and page.number is not None:
            parts.insert(0, comment(f"page {page.number}"))
        problems = page_problems(page)
        parts += [comment(note_of(self.source, page.number, problem)) for problem in problems]
        return "\n\n".join(filter(None, parts))


class JsonFormat(Format):
    suffix = "json"
    separator = ",\n"
    links_pictures = True
    _file_problems: tuple[str, ...] = ()

    def render_page(self, page: PageContent, image: Image | None) -> str:
        if page.number is None:
            self._file_problems = page.problems
            return ""
        return json.dumps(to_json(page), ensure_ascii=False)

    def head(self) -> str:
        source = json.dumps(str(self.source))
        return f'{{"version": {JSON_VERSION}, "source": {source}, "pages": [\n'

    def tail(self) -> str:
        return f'\n], "problems": {json.dumps(self._file_problems)}}}\n'


class ChunksFormat(Format):
    """One line of JSON for each chunk."""

    suffix = "jsonl"
    between_files = ""
    links_pictures = True

    def __init__(self, source: Path, budget: Budget) -> None:
        super().__init__(source)
        self._chunker = Chunker(source, budget)

    def add(self, page: PageContent, image: Image | None = None) -> str:
        return self.render_page(page, image)

    def finish(self) -> str:
        return "".join(map(_chunk_line, self._chunker.finish()))

    def render_page(self, page: PageContent, image: Image | None) -> str:
        """Gives the chunks that are complete with this page."""
        return "".join(map(_chunk_line, self._chunker.add(page)))


def _chunk_line(chunk: Chunk) -> str:
    fields = {"version": CHUNKS_VERSION} | asdict(chunk)
    fields["source"] = str(chunk.source)
    fields["boxes"] = [{"page": page, "box": box} for page, box in chunk.boxes]
    # Some readers of JSON lines also end a line at U+2028 and the like, so all such are escaped.
    return json.dumps(fields) + "\n"


class HtmlFormat(Format):
    suffix = "html"
    separator = "\n"
    shows_page_images = True

    def __init__(self, source: Path, *, page_markers: bool = False) -> None:
        super().__init__(source, page_markers=page_markers)
        self._file = ReviewFile(printable(source.name))

    def render_page(self, page: PageContent, image: Image | None) -> str:
        return self._file.section(page, image)

    def head(self) -> str:
        return self._file.head()

    def tail(self) -> str:
        return self._file.tail()


FORMATS: dict[str, type[Format]] = {
    "md": MarkdownFormat,
    "json": JsonFormat,
    "html": HtmlFormat,
    "text": TextFormat,
    "doctags": DocTagsFormat,
    "chunks": ChunksFormat,
}
