"""Renders elements as HTML, for the review file and the web page. All its escaping is here.

The result never holds a script, a link, or anything that a browser would fetch.
"""

import base64
import io
import re
from collections.abc import Iterable, Sequence
from html import escape
from itertools import groupby

from PIL.Image import Image

from lorgnette.documents.elements import HEADERS_AND_FOOTERS, Cell, Element
from lorgnette.documents.markup.dialect import STYLE_TAGS, to_html
from lorgnette.documents.markup.styled_text import is_html_table
from lorgnette.documents.output.layout import rows_of
from lorgnette.documents.output.text import description_label, item_label, item_marker

_PREVIEW_SIDE = 1400  # pixels
_PREVIEW_QUALITY = 80
_HEADING_OFFSET = 2  # <h1> and <h2> are taken by the file's name and the page's number.
_PICTURE = "[picture]"
_PICTURE_COMMENT = re.compile(r"<!-- image[^<>]* -->")
_REVIEW_HEAD = """<!doctype html>
<meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; margin: 1rem }
section { display: grid; grid-template-columns: 1fr 1fr; gap: 0 2rem; border-top: 1px solid #bbb }
section > h2, .problem { grid-column: 1 / -1 }
section > div { min-width: 0; overflow-x: auto }
img { width: 100%; position: sticky; top: 0; align-self: start }
table { border-collapse: collapse; margin: 1em 0 }
td, th { border: 1px solid #bbb; padding: 0.2em 0.5em }
pre { white-space: pre-wrap; background: #f3f3f3; padding: 0.5em }
.aside { color: #777 }
.right { text-align: right }
.center { text-align: center }
.problem, .doubt { background: #fde7c8; padding: 0.5em }
@media (max-width: 50rem) { section { display: block } img { position: static } }
</style>
"""


def render_html(elements: Iterable[Element]) -> str:
    """An element's problems follow it."""
    parts = []
    for are_items, run in groupby(elements, lambda element: element.kind == "list_item"):
        if are_items:
            parts.append(_lists(run))
        else:
            parts += [_label(element) + _element(element) + _doubts(element) for element in run]
    return "".join(parts)


def review_head(name: str) -> str:
    return f"{_REVIEW_HEAD}<title>{escape(name)}</title>\n<h1>{escape(name)}</h1>\n"


def review_section(
    number: int | None, problems: Iterable[str], image: Image | None, elements: Iterable[Element]
) -> str:
    """One page of the review file: its picture beside its text."""
    parts = [f'<section id="page-{number or 0}">']
    if number is not None:
        parts.append(f"<h2>Page {number}</h2>")
    parts += [f'<p class="problem">{escape(problem)}</p>' for problem in problems]
    if image is not None:
        parts.append(f'<img alt="Page {number}" src="{preview_url(image)}">')
    parts.append(f"<div>{render_html(elements)}</div></section>")
    return "".join(parts)


def preview_url(image: Image) -> str:
    """A small copy of a page's picture, as a data: URL."""
    preview = image.copy()
    preview.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    file = io.BytesIO()
    preview.save(file, "JPEG", quality=_PREVIEW_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _text(text: str) -> str:
    return "<br>\n".join(map(escape, text.splitlines()))


def _label(element: Element) -> str:
    if not element.is_description or element.kind == "picture":
        return ""
    return f"<p><em>{description_label(element)}</em></p>\n"


def _doubts(element: Element) -> str:
    problems = dict.fromkeys(element.problems)
    kind = element.kind.replace("_", " ")
    return "".join(f'<p class="doubt">The {kind} above: {escape(text)}</p>\n' for text in problems)


def _element(element: Element) -> str:
    markdown = element.models_markdown
    if element.cells:
        return _table_and_text(element)
    if element.kind == "picture":
        return _picture(element)
    if element.kind == "formula":
        return f"<pre>{escape(element.text)}</pre>\n"
    if element.kind in HEADERS_AND_FOOTERS:
        return f'<p class="aside">{_text(element.text)}</p>\n'
    if markdown:
        return _from_markdown(markdown)
    if element.kind == "heading":
        tag = _heading_tag(element.level)
        return f"<{tag}>{_text(element.text)}</{tag}>\n"
    if element.kind == "list":
        return _lists(Element("list_item", line) for line in element.text.splitlines())
    if element.kind == "code":
        return f"<pre><code>{escape(element.text)}</code></pre>\n"
    return f"<p>{_text(element.text)}</p>\n"


def _picture(picture: Element) -> str:
    text = _PICTURE
    if picture.is_description and picture.text:
        text += f" <em>{description_label(picture)}</em> {escape(picture.text)}"
    return f'<p class="aside">{text}</p>\n'


def _table_and_text(element: Element) -> str:
    """A model's table of pipes keeps its styles. Its HTML is never passed on, only its cells."""
    if element.models_markdown and not is_html_table(element.models_markdown):
        return _from_markdown(element.models_markdown)
    html = _table(element.cells)
    if element.text_outside_cells:
        html += f"<p>{_text(element.text_outside_cells)}</p>\n"
    return html


def _from_markdown(markdown: str) -> str:
    def lower_heading(tag: re.Match[str]) -> str:
        return f"<{tag['slash']}{_heading_tag(int(tag['level']))}>"

    # markdown-it has escaped every "<" of the text, so these patterns find only its own tags.
    html = to_html(markdown, links=False)
    html = re.sub(r"<(?P<slash>/?)h(?P<level>[1-6])>", lower_heading, html)
    html = _PICTURE_COMMENT.sub(_PICTURE, html)
    for tag in STYLE_TAGS:  # One that the model left open would style all later pages.
        html += f"</{tag}>" * (html.count(f"<{tag}>") - html.count(f"</{tag}>"))
    # The web page's security policy forbids style attributes.
    return re.sub(r'(<t[dh]) style="text-align:', r'\1 class="', html)


def _heading_tag(level: int) -> str:
    return f"h{min(6, level + _HEADING_OFFSET)}"


def _lists(items: Iterable[Element]) -> str:
    parts = []
    open_lists: list[str] = []  # their tags; each has an open item

    def close_lists(depth: int) -> None:
        while len(open_lists) > depth:
            parts.append(f"</li>\n</{open_lists.pop()}>\n")

    for item in items:
        marker = item_marker(item)
        tag = "ul" if marker == "-" else "ol"
        depth = min(item.depth, len(open_lists))
        close_lists(depth + 1)
        if open_lists[depth:] == [tag]:
            parts.append("</li>\n")
        else:
            close_lists(depth)
            open_lists.append(tag)
            parts.append(f"<{tag}>\n")
        parts.append("<li>" if marker == "-" else f'<li value="{int(marker[:-1])}">')
        parts.append(_text(item_label(item) + item.text) + _doubts(item))
    close_lists(0)
    return "".join(parts)


def _table(cells: Sequence[Cell]) -> str:
    rows = ("".join(map(_cell, row)) for row in rows_of(cells))
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>\n"


def _cell(cell: Cell) -> str:
    tag = "th" if cell.header else "td"
    return f"<{tag} rowspan={cell.rows} colspan={cell.columns}>{_text(cell.text)}</{tag}>"
