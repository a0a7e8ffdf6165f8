"""Renders elements as HTML, for the review file and the web page. All its escaping is here.

The result never holds a script, a link, or anything that a browser would fetch.
"""

import base64
import io
import re
from collections.abc import Iterable, Sequence
from html import escape
from itertools import groupby

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from PIL.Image import Image

from lorgnette.documents.elements import HEADERS_AND_FOOTERS, Cell, Element
from lorgnette.documents.latex import INLINE_LATEX
from lorgnette.documents.output.markdown import PICTURE_MARK
from lorgnette.documents.output.text import checkbox

_PREVIEW_SIDE = 1400  # pixels
_PREVIEW_QUALITY = 80
_HEADING_OFFSET = 2  # <h1> and <h2> are taken by the file's name and the page's number.
_INLINE_LATEX = re.compile(INLINE_LATEX)
_LINE_BREAK = re.compile(r"<br\s*/?>", re.IGNORECASE)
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
.problem { background: #fde7c8; padding: 0.5em }
@media (max-width: 50rem) { section { display: block } img { position: static } }
</style>
"""


def _keep_latex(state: StateInline, silent: bool) -> bool:
    """A rule for markdown-it, which would take a formula's _ and * for emphasis."""
    formula = _INLINE_LATEX.match(state.src, state.pos, state.posMax)
    if formula is None:
        return False
    if not silent:
        state.pending += formula[0]
    state.pos = formula.end()
    return True


def _keep_line_break(state: StateInline, silent: bool) -> bool:
    """A rule for markdown-it. <br> is the only way to break a line in a table of pipes."""
    tag = _LINE_BREAK.match(state.src, state.pos, state.posMax)
    if tag is None:
        return False
    if not silent:
        state.push("hardbreak", "br", 0)
    state.pos = tag.end()
    return True


_MARKDOWN = MarkdownIt(options_update={"html": False})
_MARKDOWN.enable("table").disable(["image", "link", "autolink"])
_MARKDOWN.inline.ruler.after("text", "latex", _keep_latex)
_MARKDOWN.inline.ruler.after("text", "line_break", _keep_line_break)


def render_html(elements: Iterable[Element]) -> str:
    parts = []
    for list_tag, run in groupby(elements, _list_tag):
        html = "".join(map(_element, run))
        parts.append(f"<{list_tag}>\n{html}</{list_tag}>\n" if list_tag else html)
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


def _list_tag(element: Element) -> str:
    """The tag of the list that the element stands in, or "" if it is no item."""
    if element.kind != "list_item":
        return ""
    return "ol" if element.number else "ul"


def _element(element: Element) -> str:
    text = escape(element.text)
    if element.kind == "table":
        # A model's table of pipes keeps its styles. Its HTML is never passed on, only its cells.
        html = _from_markdown(element.models_markdown)
        return html if html.startswith("<table>") else _table(element.cells)
    if element.cells:
        return f"{_table(element.cells)}<p>{escape(element.text_outside_cells)}</p>\n"
    if element.kind == "picture" or element.models_markdown == PICTURE_MARK:
        return '<p class="aside">[picture]</p>\n'
    if element.kind == "formula":
        return f"<pre>{text}</pre>\n"
    if element.models_markdown:
        return _from_markdown(element.models_markdown)
    if element.kind == "heading":
        tag = _heading_tag(element.level)
        return f"<{tag}>{text}</{tag}>\n"
    if element.kind == "list_item":
        return _list_item(element)
    if element.kind == "code":
        return f"<pre><code>{text}</code></pre>\n"
    if element.kind in HEADERS_AND_FOOTERS:
        return f'<p class="aside">{text}</p>\n'
    return f"<p>{text}</p>\n"


def _from_markdown(markdown: str) -> str:
    def lower_heading(tag: re.Match[str]) -> str:
        return f"<{tag['slash']}{_heading_tag(int(tag['level']))}>"

    # markdown-it has escaped every "<" of the text, so these patterns find only its own tags.
    html = re.sub(r"<(?P<slash>/?)h(?P<level>[1-6])>", lower_heading, _MARKDOWN.render(markdown))
    # The web page's security policy forbids style attributes.
    return re.sub(r'(<t[dh]) style="text-align:', r'\1 class="', html)


def _heading_tag(level: int) -> str:
    return f"h{min(6, level + _HEADING_OFFSET)}"


def _list_item(item: Element) -> str:
    text = escape(item.text)
    if item.checked is not None:
        return f"<li>{checkbox(item.checked)} {text}</li>\n"
    if item.number:
        return f'<li value="{int(item.number.rstrip(".)"))}">{text}</li>\n'
    return f"<li>{text}</li>\n"


def _table(cells: Sequence[Cell]) -> str:
    rows = [""] * (cells[-1].row + 1)
    for cell in cells:
        tag = "th" if cell.header else "td"
        spans = f"rowspan={cell.rows} colspan={cell.columns}"
        rows[cell.row] += f"<{tag} {spans}>{escape(cell.text)}</{tag}>"
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>\n"
