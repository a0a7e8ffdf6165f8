"""Renders elements as Markdown that shows their text unchanged."""

import os
import re
from dataclasses import replace
from urllib.parse import quote

from lorgnette.documents.elements import Element, Spans, grid_size
from lorgnette.documents.latex import DISPLAY_LATEX, INLINE_LATEX, kept_latex
from lorgnette.documents.links import is_safe_target
from lorgnette.documents.markup.dialect import CODE_SPAN
from lorgnette.documents.markup.spans import shifted, without_models_markdown
from lorgnette.documents.markup.styled_text import Style, StyledCell, is_html_table
from lorgnette.documents.output.escaping import (
    HARD_BREAK,
    escape,
    escape_heading_end,
    escape_line_starts,
    inert_latex,
    paragraph,
)
from lorgnette.documents.output.layout import rows_of
from lorgnette.documents.output.styled_markdown import (
    checked_markdown,
    html_row,
    styles_of,
    to_markdown,
    with_styles,
)
from lorgnette.documents.output.text import (
    description_label,
    item_label,
    item_marker,
    join_elements,
)

PICTURE_MARK = "<!-- image -->"
# A viewer counts on from a list's first number, so another number must start another list.
LIST_BREAK = "<!-- -->"
# A link's target that begins with a scheme, or with what a viewer may decode to one.
_TARGET_WITH_SCHEME = r"\](?=\(\s*<?(?P<target>[^/?#)\s]{0,100}[:&\\][^)]{0,100}))"
_LIVE_OUTSIDE_CODE = re.compile(
    rf"{CODE_SPAN}|\\.|(?P<formula>{DISPLAY_LATEX}|{INLINE_LATEX})|{_TARGET_WITH_SCHEME}"
)
_LIKE_A_CHECKBOX = re.compile(r"^(?=\[[ xX]\])")
_LANGUAGE = re.compile(r"[\w+#. -]*")


def render_markdown(element: Element) -> str:
    if element.kind == "picture":
        return _picture(element)
    if element.kind == "comment":
        return _quoted(f"Comment: {paragraph(element.text, formulas=False)}")
    if element.kind == "attachment":
        return f"Attachment: {_attachment(element)}"
    markdown = _markdown(element)
    if element.is_description and markdown:
        return f"*{description_label(element)}*\n\n{markdown}"
    return markdown


def comment(text: str) -> str:
    """An HTML comment, which the text cannot close early."""
    return "<!-- " + re.sub("(--!?)>", r"\1 >", text) + " -->"


def _markdown(element: Element) -> str:
    if element.models_markdown:
        return _restyled(element) if _has_styles(element) else _models_markdown(element)
    formulas = element.may_have_formulas
    if element.cells:
        outside = paragraph(element.text_outside_cells, formulas=formulas)
        header, *rows = pipe_rows(element)
        table = "\n".join([header, pipe_rule(element), *rows])
        return f"{outside}\n\n{table}".lstrip("\n")
    match element.kind:
        case "heading":
            return f"{'#' * element.level} {escape_heading_end(_line(element))}"
        case "list_item":
            return _list_item(element)
        case "list":
            items = (paragraph(line, formulas=formulas) for line in element.text.splitlines())
            return "\n".join(f"- {item}" for item in items if item)
        case "formula":
            return _formula(element.text)
        case "code":
            return _code_block(element.text, element.language)
    if not _has_styles(element):
        return paragraph(element.text, formulas=formulas)
    content = with_styles(element.text, element.spans, formulas=formulas)
    return escape_line_starts(checked_markdown(content, HARD_BREAK))


def _has_styles(element: Element) -> bool:
    return any(map(styles_of, (element.spans, *element.cell_spans)))


def _line(element: Element) -> str:
    """Its text on one line."""
    formulas = element.may_have_formulas
    if not _has_styles(element):
        return escape(_one_line(element.text), formulas=formulas)
    return checked_markdown(with_styles(element.text, element.spans, formulas=formulas), " ")


def _restyled(element: Element) -> str:
    """The model's Markdown lacks a style that the PDF has, so it is written anew."""
    markdown = join_elements(without_models_markdown(element), _markdown, (), LIST_BREAK)
    return _quoted(markdown) if element.models_markdown.startswith(">") else markdown


def _quoted(markdown: str) -> str:
    return "\n".join(f"> {line}" if line else ">" for line in markdown.split("\n"))


def _attachment(attachment: Element) -> str:
    name = with_styles(attachment.text or "unnamed", (), formulas=False)
    if not attachment.saved_path:
        return to_markdown(name, " ")
    name.styles = [(Style("a", _url_of(attachment.saved_path)),)] * len(name.characters)
    return to_markdown(name, " ")


def _url_of(path: str) -> str:
    return quote(os.fsencode(path))


def _models_markdown(element: Element) -> str:
    def inert(match: re.Match[str]) -> str:
        if match["formula"]:
            return inert_latex(match[0])
        if match["target"] and not is_safe_target(match["target"]):
            return f"\\{match[0]}"  # The link stays as text.
        return match[0]

    if element.kind == "code" or is_html_table(element.models_markdown):
        return element.models_markdown
    if element.kind == "formula":
        return inert_latex(element.models_markdown)
    return _LIVE_OUTSIDE_CODE.sub(inert, element.models_markdown)


def _picture(picture: Element) -> str:
    markdown = PICTURE_MARK
    if picture.saved_path:
        markdown = f"![]({_url_of(picture.saved_path)})"
    if picture.is_description and picture.text:
        markdown += f"\n\n*{description_label(picture)}* {escape(_one_line(picture.text))}"
    return markdown


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _list_item(item: Element) -> str:
    label = item_label(item)
    labelled = replace(item, text=label + item.text, spans=shifted(item.spans, len(label)))
    line = escape_line_starts(_line(labelled))
    if item.checked is None:
        line = _LIKE_A_CHECKBOX.sub(r"\\", line)
    if not line and not item.number:
        return ""
    return f"{item_marker(item)} {line}".rstrip()


def _formula(latex: str) -> str:
    """It takes one line, since a line that starts with + or = would end its paragraph."""
    line = inert_latex(_one_line(latex))
    if not line:
        return ""
    padding = " " if line.endswith("\\") else ""  # Or it would escape the closing sign.
    return f"$${line}{padding}$$"


def _code_block(code: str, language: str) -> str:
    longest_run = max(map(len, re.findall("`+", code)), default=0)
    fence = "`" * max(3, longest_run + 1)
    if not _LANGUAGE.fullmatch(language):
        language = ""
    return f"{fence}{language}\n{code}\n{fence}"


def pipe_rows(table: Element) -> list[str]:
    """Markdown has no spans, so a cell is repeated down its rows, and a header across too."""
    height, width = grid_size(table.cells)
    grid = [[""] * width for _ in range(height)]
    for cell, spans in table.cells_with_spans:
        text = _cell_text(cell.text, spans, table.may_have_formulas)
        columns = cell.columns if cell.header else 1
        for row in grid[cell.row : cell.row + cell.rows]:
            row[cell.column : cell.column + columns] = [text] * columns
    return [f"| {' | '.join(row)} |" for row in grid]


def pipe_rule(table: Element) -> str:
    """The line under the first row."""
    _, width = grid_size(table.cells)
    return "|" + " --- |" * width


def html_rows(table: Element) -> list[str]:
    """For a table that a model has begun in HTML."""
    spans = dict(table.cells_with_spans)
    rows = []
    for row in rows_of(table.cells):
        contents = (with_styles(cell.text, spans.get(cell, ()), formulas=False) for cell in row)
        rows.append(html_row(map(StyledCell, row, contents)))
    return rows


def _cell_text(text: str, spans: Spans, formulas: bool) -> str:
    formulas = formulas or kept_latex(text)
    if styles_of(spans):
        markdown = checked_markdown(with_styles(text, spans, formulas=formulas), "<br>")
    else:
        lines = "\n".join(line.strip() for line in text.strip().splitlines())
        markdown = escape(lines, formulas=formulas).replace("\n", "<br>")
    return markdown.replace("|", "\\|")
