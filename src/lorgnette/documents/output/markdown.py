"""Renders elements as Markdown that shows their text unchanged. All its escaping is here."""

import os
import re
from collections.abc import Sequence
from urllib.parse import quote

from lorgnette.documents.elements import Cell, Element
from lorgnette.documents.latex import INLINE_LATEX
from lorgnette.documents.output.text import checkbox

PICTURE_MARK = "<!-- image -->"

# A character is escaped only where Markdown would take it for markup, so that a search still finds
# R&D and snake_case. A formula is matched whole and left alone, so that $x_1$ still renders.
_INLINE_MARKUP = re.compile(
    INLINE_LATEX
    + r"""
    | (?P<markup>
        < (?=[A-Za-z/!?])                   # the start of an HTML tag
        | & (?=\#?\w+;)                     # the start of an HTML entity
        | (?<![^\W_]) _ | _ (?![^\W_])      # an underscore at either end of a word
        | (?<=\S) \* | \* (?=\S)            # an asterisk that touches a word
        | `                                 # the start of code
        | \] (?=[(:])                       # the middle of a link
        | \\ (?=[^\w\s])                    # a backslash that would escape what follows
        | ~ (?=~)                           # the start of struck-out text
    )
    """,
    re.VERBOSE,
)
# The start of a line, up to the character that would begin a list, a quote or a heading.
_BEFORE_BLOCK_MARKUP = re.compile(r"^(\d+(?=[.)] )|(?=>|[-+*] |#+ |[-=]+$))", re.MULTILINE)


def render_markdown(element: Element) -> str:
    if element.models_markdown:
        return element.models_markdown
    match element.kind:
        case "heading":
            return f"{'#' * element.level} {_escape(_one_line(element.text))}"
        case "list_item":
            return _list_item(element)
        case "table":
            return _pipe_table(element.cells)
        case "picture" if element.picture_path:
            return f"![]({quote(os.fsencode(element.picture_path))})"
        case "picture":
            return PICTURE_MARK
        case "formula":
            return f"$${element.text}$$"
        case "code":
            return _code_block(element.text, element.language)
    return _paragraph(element.text)


def comment(text: str) -> str:
    """An HTML comment, which the text cannot close early."""
    return "<!-- " + re.sub("(--!?)>", r"\1 >", text) + " -->"


def _escape(text: str) -> str:
    def escape_markup(match: re.Match[str]) -> str:
        return "\\" + match["markup"] if match["markup"] else match[0]

    return _INLINE_MARKUP.sub(escape_markup, text)


def _paragraph(text: str) -> str:
    return _BEFORE_BLOCK_MARKUP.sub(r"\1\\", _escape(text))


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _list_item(item: Element) -> str:
    line = _one_line(item.text)
    if item.checked is not None:
        return f"- {checkbox(item.checked)} {_escape(line)}".strip()
    return f"{item.number or '-'} {_paragraph(line)}"


def _code_block(code: str, language: str) -> str:
    longest_run = max(map(len, re.findall("`+", code)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{code}\n{fence}"


def _pipe_table(cells: Sequence[Cell]) -> str:
    """Markdown has no spans, so a cell is repeated down its rows, and a header across too."""
    width = max(cell.column + cell.columns for cell in cells)
    height = max(cell.row + cell.rows for cell in cells)
    grid = [[""] * width for _ in range(height)]
    for cell in cells:
        text = _escape(cell.text).replace("|", "\\|")
        columns = cell.columns if cell.header else 1
        for row in grid[cell.row : cell.row + cell.rows]:
            row[cell.column : cell.column + columns] = [text] * columns
    grid.insert(1, ["---"] * width)
    return "\n".join(f"| {' | '.join(row)} |" for row in grid)
