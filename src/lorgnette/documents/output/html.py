"""Renders elements as HTML, for the review file and the web page. `review.css` styles it.

The result never holds a script or anything that a browser would fetch. A model's own HTML is never
passed on, only the text, cells and styles that were read from it.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from html import escape
from itertools import groupby

from lorgnette.documents.elements import HEADERS_AND_FOOTERS, Cell, Element, Spans
from lorgnette.documents.latex import kept_latex
from lorgnette.documents.markup import styled_text
from lorgnette.documents.markup.dialect import block_tokens
from lorgnette.documents.markup.spans import sliced, without_models_markdown
from lorgnette.documents.markup.styled_text import LINE_BREAK
from lorgnette.documents.output.html_text import render_formula, render_inline, render_preformatted
from lorgnette.documents.output.layout import rows_of
from lorgnette.documents.output.text import description_label, item_label, item_marker

_HEADING_OFFSET = 2  # <h1> and <h2> are taken by the file's name and the page's number.
_DEEPEST_LIST = 12  # An item that is deeper stands at this depth.

# Takes an element's index and its HTML, and gives what stands in the place of that HTML.
Wrap = Callable[[int, str], str]


def _unwrapped(index: int, html: str) -> str:
    return html


def render_html(elements: Iterable[Element], wrap: Wrap = _unwrapped) -> str:
    """An element's problems follow it."""
    parts = []
    for are_items, run in groupby(enumerate(elements), lambda pair: pair[1].kind == "list_item"):
        if are_items:
            parts.append(_lists((item, wrap(index, _item(item))) for index, item in run))
        else:
            parts += [wrap(index, _block(element)) for index, element in run]
    return "".join(parts)


def _block(element: Element) -> str:
    return _label(element) + _content(element) + _doubts(element)


def _label(element: Element) -> str:
    if not element.is_description or element.kind == "picture":
        return ""
    return f"<p><em>{description_label(element)}</em></p>\n"


def _doubts(element: Element) -> str:
    problems = dict.fromkeys(element.problems)
    kind = element.kind.replace("_", " ")
    return "".join(f'<p class="doubt">The {kind} above: {escape(text)}</p>\n' for text in problems)


def _content(element: Element) -> str:
    if element.kind == "list":
        return _lists((item, _item(item)) for item in _items_of(element))
    markdown = element.models_markdown
    (plain,) = without_models_markdown(element)
    if plain.cells:
        table = _table(_with_line_breaks(plain, markdown), _alignments(markdown))
        return table + _text_outside_cells(plain)
    match plain.kind:
        case "picture":
            return _picture(plain)
        case "formula":
            return render_formula(plain.text, plain.spans) + "\n"
        case "code":
            return f"<pre><code>{render_preformatted(plain.text, plain.spans)}</code></pre>\n"
        case "heading":
            return _heading(plain)
        case "comment" | "attachment":
            label = f'<span class="label">{plain.kind.capitalize()}</span>'
            return f'<p class="{plain.kind}">{label} {_text(plain)}</p>\n'
    if plain.kind in HEADERS_AND_FOOTERS:
        return f'<p class="aside">{_text(plain)}</p>\n'
    if markdown.startswith(">"):
        return f"<blockquote>{_text(plain)}</blockquote>\n"
    return f"<p>{_text(plain)}</p>\n"


def _text(element: Element) -> str:
    spans = element.spans
    if element.kind == "attachment":  # Its name leads nowhere.
        spans = ()
    return render_inline(element.text, spans, formulas=element.may_have_formulas)


def _picture(picture: Element) -> str:
    text = "[picture]"
    if picture.is_description and picture.text:
        text += f" <em>{description_label(picture)}</em> {escape(picture.text)}"
    return f'<p class="aside">{text}</p>\n'


def _heading(heading: Element) -> str:
    level = heading.level + _HEADING_OFFSET
    if level > 6:
        return f'<h6 aria-level="{level}">{_text(heading)}</h6>\n'
    return f"<h{level}>{_text(heading)}</h{level}>\n"


def _items_of(whole: Element) -> Iterator[Element]:
    """Takes a list that is one element, whose text has an item on each line."""
    for element in without_models_markdown(replace(whole, problems=())):
        if element.kind == "list_item":
            yield element
            continue
        for line in re.finditer(r"[^\r\n]+", element.text):
            spans = sliced(element.spans, line.start(), line.end())
            yield replace(element, kind="list_item", text=line[0], spans=spans)


def _item(item: Element) -> str:
    (plain,) = without_models_markdown(item)
    return escape(item_label(plain)) + _text(plain) + _doubts(plain)


def _lists(items: Iterable[tuple[Element, str]]) -> str:
    """Takes each item with its HTML."""
    parts = []
    open_lists: list[str] = []  # their tags; each has an open item

    def close_lists(depth: int) -> None:
        while len(open_lists) > depth:
            parts.append(f"</li>\n</{open_lists.pop()}>\n")

    for item, html in items:
        marker = item_marker(item)
        tag = "ul" if marker == "-" else "ol"
        depth = min(item.depth, _DEEPEST_LIST)
        close_lists(depth + 1)
        # The items that stand around this one may be on an earlier page.
        while len(open_lists) < depth:
            open_lists.append("ul")
            parts.append('<ul>\n<li class="unmarked">')
        if open_lists[depth:] == [tag]:
            parts.append("</li>\n")
        else:
            close_lists(depth)
            open_lists.append(tag)
            parts.append(f"<{tag}>\n")
        parts.append("<li>" if marker == "-" else f'<li value="{int(marker[:-1])}">')
        parts.append(html)
    close_lists(0)
    return "".join(parts)


def _with_line_breaks(table: Element, markdown: str) -> Element:
    """Where a model's Markdown breaks a cell's line, the cell's text has only a space."""
    written = {(cell.row, cell.column): text for cell, text in styled_text.read(markdown).cells}
    cells = []
    for cell in table.cells:
        content = written.get((cell.row, cell.column))
        if content is not None and content.text == cell.text:
            pairs = zip(content.characters, content.styles, strict=True)
            text = "".join("\n" if styles == LINE_BREAK else each for each, styles in pairs)
            cell = replace(cell, text=text)
        cells.append(cell)
    return replace(table, cells=tuple(cells))


def _alignments(markdown: str) -> list[str]:
    """Those of the columns of a model's table of pipes: "left", "center", "right" or ""."""
    headers = (token for token in block_tokens(markdown) if token.type == "th_open")
    return [str(token.attrs.get("style", "")).removeprefix("text-align:") for token in headers]


def _table(table: Element, alignments: Sequence[str]) -> str:
    spans = {(cell.row, cell.column): own for cell, own in table.cells_with_spans}
    alignment_of = dict(enumerate(alignments))
    rows = []
    for row in rows_of(table.cells):
        cells = []
        for cell in row:
            text = _cell_text(cell, spans.get((cell.row, cell.column), ()), table)
            cells.append(_cell(cell, text, alignment_of.get(cell.column, "")))
        rows.append(f"<tr>{''.join(cells)}</tr>")
    return f"<table>{''.join(rows)}</table>\n"


def _cell_text(cell: Cell, spans: Spans, table: Element) -> str:
    formulas = table.may_have_formulas or kept_latex(cell.text)
    return render_inline(cell.text, spans, formulas=formulas)


def _cell(cell: Cell, text: str, alignment: str) -> str:
    tag = "th" if cell.header else "td"
    attributes = f"rowspan={cell.rows} colspan={cell.columns}"
    if alignment:
        attributes += f' class="{alignment}"'
    return f"<{tag} {attributes}>{text}</{tag}>"


def _text_outside_cells(element: Element) -> str:
    if not element.text_outside_cells:
        return ""
    text = render_inline(element.text_outside_cells, formulas=element.may_have_formulas)
    return f"<p>{text}</p>\n"
