"""Text as Markdown that shows it unchanged."""

import re
from collections.abc import Sequence

from lorgnette.documents.page import Cell

# Inline LaTeX, which is left alone, or else a character that Markdown would take for markup where it stands.
_SPECIAL = re.compile(
    r"\$(?![\d.,]+ )[^$\n<]+\$(?!\d)"
    r"|(<(?=[A-Za-z/!?])|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])|(?<=\S)\*|\*(?=\S)|`|\](?=[(:])|\\(?=[^\w\s])|~(?=~))"
)
_BLOCK_START = re.compile(
    r"^(\d+(?=[.)] )|(?=>|[-+*] |#+ |[-=]+$))", re.MULTILINE
)  # of a list, quote or heading


def escape(text: str) -> str:
    """Sparingly, so that $x_1$ still renders, and R&D and snake_case can be searched for."""
    return _SPECIAL.sub(lambda match: f"\\{match[1]}" if match[1] else match[0], text)


def paragraph(text: str) -> str:
    return _BLOCK_START.sub(r"\1\\", escape(text))


def code_block(text: str, language: str) -> str:
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{fence}{'' if language == 'unknown' else language}\n{text}\n{fence}"


def pipe_table(cells: Sequence[Cell]) -> str:
    """Markdown has no spans. A heading is repeated over its columns, and any cell down its rows."""
    width = max(cell.column + cell.columns for cell in cells)
    grid = [[""] * width for _ in range(max(cell.row + cell.rows for cell in cells))]
    for cell in cells:
        for row in grid[cell.row : cell.row + cell.rows]:
            for column in range(cell.column, cell.column + (cell.columns if cell.header else 1)):
                row[column] = escape(cell.text).replace("|", "\\|")
    return "\n".join(f"| {' | '.join(row)} |" for row in (grid[0], ["---"] * width, *grid[1:]))
