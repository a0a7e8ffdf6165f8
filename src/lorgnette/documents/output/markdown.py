"""Renders elements as Markdown that shows their text unchanged."""

import os
import re
from collections.abc import Sequence
from urllib.parse import quote

from lorgnette.documents.elements import Element
from lorgnette.documents.latex import DISPLAY_LATEX, INLINE_LATEX
from lorgnette.documents.markup.dialect import CODE_SPAN
from lorgnette.documents.markup.styled_text import is_html_table
from lorgnette.documents.output.escaping import escape, escape_heading_end, inert_latex, paragraph
from lorgnette.documents.output.text import (
    description_label,
    item_label,
    item_marker,
    join_elements,
)

PICTURE_MARK = "<!-- image -->"
# A viewer counts on from a list's first number, so another number must start another list.
_LIST_BREAK = "<!-- -->"
_FORMULA_OUTSIDE_CODE = re.compile(rf"{CODE_SPAN}|\\.|(?P<formula>{DISPLAY_LATEX}|{INLINE_LATEX})")
_LIKE_A_CHECKBOX = re.compile(r"^(?=\[[ xX]\])")
_SCRIPT_OR_COMMAND = re.compile(r"[_^]\{|\\[A-Za-z]{2}")
_LANGUAGE = re.compile(r"[\w+#. -]*")


def join_markdown(elements: Sequence[Element], notes: Sequence[Sequence[str]] = ()) -> str:
    """`notes` has the lines that follow each element."""
    return join_elements(elements, render_markdown, notes, _LIST_BREAK)


def render_markdown(element: Element) -> str:
    if element.kind == "picture":
        return _picture(element)
    markdown = _markdown(element)
    if element.is_description and markdown:
        return f"*{description_label(element)}*\n\n{markdown}"
    return markdown


def comment(text: str) -> str:
    """An HTML comment, which the text cannot close early."""
    return "<!-- " + re.sub("(--!?)>", r"\1 >", text) + " -->"


def _markdown(element: Element) -> str:
    if element.models_markdown:
        return _models_markdown(element)
    formulas = _has_formulas(element)
    if element.cells:
        outside = paragraph(element.text_outside_cells, formulas=formulas)
        return f"{outside}\n\n{_pipe_table(element)}".lstrip("\n")
    match element.kind:
        case "heading":
            line = escape_heading_end(escape(_one_line(element.text), formulas=formulas))
            return f"{'#' * element.level} {line}"
        case "list_item":
            return _list_item(element)
        case "list":
            items = (paragraph(line, formulas=formulas) for line in element.text.splitlines())
            return "\n".join(f"- {item}" for item in items if item)
        case "formula":
            return _formula(element.text)
        case "code":
            return _code_block(element.text, element.language)
    return paragraph(element.text, formulas=formulas)


def _has_formulas(element: Element) -> bool:
    """Only a model writes LaTeX. In the PDF's own text a dollar sign is a dollar sign."""
    return element.origin != "pdf" and element.kind != "form_field"


def _models_markdown(element: Element) -> str:
    def inert(match: re.Match[str]) -> str:
        return inert_latex(match[0]) if match["formula"] else match[0]

    if element.kind == "code" or is_html_table(element.models_markdown):
        return element.models_markdown
    if element.kind == "formula":
        return inert_latex(element.models_markdown)
    return _FORMULA_OUTSIDE_CODE.sub(inert, element.models_markdown)


def _picture(picture: Element) -> str:
    markdown = PICTURE_MARK
    if picture.saved_path:
        markdown = f"![]({quote(os.fsencode(picture.saved_path))})"
    if picture.is_description and picture.text:
        markdown += f"\n\n*{description_label(picture)}* {escape(_one_line(picture.text))}"
    return markdown


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _list_item(item: Element) -> str:
    label = item_label(item)
    line = paragraph(_one_line(label + item.text), formulas=_has_formulas(item))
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


def _pipe_table(table: Element) -> str:
    """Markdown has no spans, so a cell is repeated down its rows, and a header across too."""
    width = max(cell.column + cell.columns for cell in table.cells)
    height = max(cell.row + cell.rows for cell in table.cells)
    grid = [[""] * width for _ in range(height)]
    for cell in table.cells:
        text = _cell_text(cell.text, _has_formulas(table))
        columns = cell.columns if cell.header else 1
        for row in grid[cell.row : cell.row + cell.rows]:
            row[cell.column : cell.column + columns] = [text] * columns
    grid.insert(1, ["---"] * width)
    return "\n".join(f"| {' | '.join(row)} |" for row in grid)


def _cell_text(text: str, formulas: bool) -> str:
    # A table's origin is that of all its cells, though one may have kept the model's LaTeX.
    formulas = formulas or _SCRIPT_OR_COMMAND.search(text) is not None
    lines = "\n".join(line.strip() for line in text.strip().splitlines())
    return escape(lines, formulas=formulas).replace("|", "\\|").replace("\n", "<br>")
