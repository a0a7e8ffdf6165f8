"""What differs between Markdown and plain text when passages are written."""

from abc import ABC, abstractmethod
from typing import ClassVar

from lorgnette.documents.elements import Element
from lorgnette.documents.output import markdown
from lorgnette.documents.output.text import render_labelled_text, with_struck_labelled

_HTML_TABLE_END = "</table>"


class Syntax(ABC):
    list_break: ClassVar[str] = ""  # the line that parts two lists

    @abstractmethod
    def render(self, element: Element) -> str: ...

    @abstractmethod
    def note(self, text: str) -> str: ...

    @abstractmethod
    def more_rows(self, rows: Element, table_end: str) -> str:
        """Renders further rows of a table that will close with `table_end`."""

    def table_end(self, rendered: str) -> str:
        """The end of a rendered table that must follow its last row."""
        return ""


class MarkdownSyntax(Syntax):
    list_break = markdown.LIST_BREAK

    def render(self, element: Element) -> str:
        return markdown.render_markdown(element)

    def note(self, text: str) -> str:
        return markdown.comment(text)

    def more_rows(self, rows: Element, table_end: str) -> str:
        return "\n".join(markdown.html_rows(rows) if table_end else markdown.pipe_rows(rows))

    def table_end(self, rendered: str) -> str:
        if not rendered.endswith(_HTML_TABLE_END):
            return ""
        return rendered[len(rendered.removesuffix(_HTML_TABLE_END).rstrip()) :]


class TextSyntax(Syntax):
    def render(self, element: Element) -> str:
        return render_labelled_text(with_struck_labelled(element))

    def note(self, text: str) -> str:
        return f"[{text}]"

    def more_rows(self, rows: Element, table_end: str) -> str:
        return self.render(rows)
