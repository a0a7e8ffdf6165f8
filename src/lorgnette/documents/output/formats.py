"""The output formats. Each turns one file's pages into text, a page at a time.

To add one, subclass `Format`, or `RunningText` if it is only the pages' text, and list it in
`FORMATS`. The `--format` flag takes its choices there. Every format is written as UTF-8.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from PIL.Image import Image

from lorgnette.documents.elements import PageContent
from lorgnette.documents.output.markdown import comment, join_markdown
from lorgnette.documents.output.problems import page_problems, placed_problems
from lorgnette.documents.output.public_page import to_json
from lorgnette.documents.output.review_file import ReviewFile
from lorgnette.documents.output.text import join_elements, render_labelled_text
from lorgnette.system.notices import printable

JSON_VERSION = 1


class Format(ABC):
    """A file is its `head`, its pages with `separator` between them, and its `tail`."""

    suffix: ClassVar[str]  # of its files, without a dot
    separator: ClassVar[str] = "\n\n"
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
    """A format that is the pages' text, with a note wherever something is missing or doubtful."""

    takes_page_markers = True
    notes_follow_elements: ClassVar[bool] = True  # If not, all notes end the page.

    def render_page(self, page: PageContent, image: Image | None = None) -> str:
        place = self.source.name if page.number is None else f"page {page.number}"

        def notes_of(problems: Sequence[str]) -> list[str]:
            return [self.note(printable(f"lorgnette: {place}: {text}")) for text in problems]

        notes = []
        if self.notes_follow_elements:
            for index, element in enumerate(page.elements):
                if element.in_body:
                    notes.append(notes_of(placed_problems(element, index)))
        in_body = {note for own_notes in notes for note in own_notes}

        parts = []
        if self.page_markers and page.number is not None:
            parts.append(self.note(place))
        parts.append(self.body(page, notes))
        parts += [note for note in notes_of(page_problems(page)) if note not in in_body]
        return "\n\n".join(part for part in parts if part)

    @abstractmethod
    def body(self, page: PageContent, notes: Sequence[Sequence[str]] = ()) -> str:
        """`notes` has the lines that follow each element of `page.body`."""

    def note(self, text: str) -> str:
        return comment(text)


class MarkdownFormat(RunningText):
    suffix = "md"
    links_pictures = True

    def body(self, page: PageContent, notes: Sequence[Sequence[str]] = ()) -> str:
        return join_markdown(page.body, notes)


class TextFormat(RunningText):
    suffix = "txt"

    def body(self, page: PageContent, notes: Sequence[Sequence[str]] = ()) -> str:
        return join_elements(page.body, render_labelled_text, notes)

    def note(self, text: str) -> str:
        return f"[{text}]"


class DocTagsFormat(RunningText):
    suffix = "doctags"
    needs_doctags = True
    notes_follow_elements = False

    def body(self, page: PageContent, notes: Sequence[Sequence[str]] = ()) -> str:
        fields = [element for element in page.elements if element.kind == "form_field"]
        return page.raw + "".join(f"\n<text>{field.text}</text>" for field in fields)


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
}
