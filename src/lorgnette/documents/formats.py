"""A file's pages as text, piece by piece, with a mark wherever something is missing or doubtful."""

import base64
import io
import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from html import escape
from pathlib import Path

from markdown_it import MarkdownIt
from PIL.Image import Image

from lorgnette.documents.page import FURNITURE, Block, Page

JSON_VERSION = 1
_PREVIEW_SIDE = 1400
_MARKDOWN = (
    MarkdownIt(options_update={"html": False})
    .enable("table")
    .disable(["image", "link", "autolink"])
)
_HEAD = """<!doctype html>
<meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; margin: 1rem }
section { display: grid; grid-template-columns: 1fr 1fr; gap: 0 2rem; border-top: 1px solid #bbb }
section > h2, .problem { grid-column: 1 / -1 }
section > div { min-width: 0; overflow-x: auto }
img { width: 100%; position: sticky; top: 0; align-self: start }
table { border-collapse: collapse; margin: 1em 0 } td, th { border: 1px solid #bbb; padding: 0.2em 0.5em }
pre { white-space: pre-wrap; background: #f3f3f3; padding: 0.5em } .aside { color: #777 }
.problem { background: #fde7c8; padding: 0.5em }
@media (max-width: 50rem) { section { display: block } img { position: static } }
</style>
"""


@dataclass
class Format:
    """One for each file. This base writes Markdown."""

    source: Path
    page_markers: bool = False
    _begun: bool = False
    suffix = "md"

    def add(self, page: Page, image: Callable[[], Image | None]) -> str:
        where = f"page {page.number}" if page.number else self.source.name
        parts = [self._mark(where)] if self.page_markers and page.number else []
        parts += [
            self._content(page),
            *(self._mark(f"lorgnette: {where}: {problem}") for problem in page.problems),
        ]
        text = "\n\n".join(filter(None, parts))
        return text and self._after("", "\n\n") + text

    def end(self) -> str:
        return "\n"

    def _after(self, start: str, separator: str) -> str:
        begun, self._begun = self._begun, True
        return separator if begun else start

    def _content(self, page: Page) -> str:
        return page.markdown

    def _mark(self, note: str) -> str:
        return "<!-- " + re.sub("(--!?)>", r"\1 >", note) + " -->"


class DocTags(Format):
    suffix = "doctags"

    def _content(self, page: Page) -> str:
        return page.raw + "".join(
            f"\n<text>{each.text}</text>" for each in page.blocks if each.kind == "form_field"
        )


class Text(Format):
    suffix = "txt"

    def _content(self, page: Page) -> str:
        return page.text

    def _mark(self, note: str) -> str:
        return f"[{note}]"


class Json(Format):
    suffix = "json"
    _problems: tuple[str, ...] = ()  # of the file itself

    def add(self, page: Page, image: Callable[[], Image | None]) -> str:
        if page.number is None:
            self._problems = page.problems
            return ""
        return self._after(self._start(), ",\n") + json.dumps(described(page), ensure_ascii=False)

    def end(self) -> str:
        return f'{self._after(self._start(), "")}\n], "problems": {json.dumps(self._problems)}}}\n'

    def _start(self) -> str:
        return (
            f'{{"version": {JSON_VERSION}, "source": {json.dumps(str(self.source))}, "pages": [\n'
        )


class Html(Format):
    suffix = "html"

    def add(self, page: Page, image: Callable[[], Image | None]) -> str:
        parts = [f"<h2>Page {page.number}</h2>"] if page.number else []
        parts += [f'<p class="problem">{escape(problem)}</p>' for problem in page.problems]
        if picture := image():
            parts.append(f'<img alt="Page {page.number}" src="{preview(picture)}">')
        text = "".join(_html(block) for block in page.blocks).replace("</ul>\n<ul>\n", "")
        name = escape(self.source.name)
        start = self._after(f"{_HEAD}<title>{name}</title>\n<h1>{name}</h1>\n", "\n")
        return f'{start}<section id="page-{page.number or 0}">{"".join(parts)}<div>{text}</div></section>'


FORMATS: dict[str, type[Format]] = {
    "md": Format,
    "json": Json,
    "html": Html,
    "text": Text,
    "doctags": DocTags,
}


def described(page: Page) -> dict[str, object]:
    blocks = [
        {key: value for key, value in asdict(block).items() if value != ()} for block in page.blocks
    ]
    facts = {"page": page.number, "problems": page.problems, "rotation": page.rotation}
    return facts | {"markdown": page.markdown, "blocks": blocks}


def preview(image: Image) -> str:
    (image := image.copy()).thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _html(block: Block) -> str:
    if block.cells:
        rows = [""] * (block.cells[-1].row + 1)
        for cell in block.cells:
            tag = "th" if cell.header else "td"
            rows[cell.row] += (
                f"<{tag} rowspan={cell.rows} colspan={cell.columns}>{escape(cell.text)}</{tag}>"
            )
        return f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>\n"
    if block.kind == "formula":
        return f"<pre>{escape(block.text)}</pre>\n"
    if block.kind in ("picture", *FURNITURE):
        return f'<p class="aside">{escape(block.text or "[picture]")}</p>\n'
    return re.sub(
        r"<(/?)h([1-4])>",
        lambda tag: f"<{tag[1]}h{int(tag[2]) + 2}>",
        _MARKDOWN.render(block.markdown),
    )
