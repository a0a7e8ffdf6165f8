"""Gives tables the cells that the model wrote as paragraphs of their own.

A model that misses a table, or a row or a column of one, often writes each cell as a short text.
Every value is then there, but nothing says which row it belongs to.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from PIL.Image import Image

from lorgnette.documents.elements import Element, bounds
from lorgnette.documents.reconcile.block import Block
from lorgnette.documents.reconcile.matching import Ownership
from lorgnette.documents.reconcile.tables import text_kinds
from lorgnette.documents.reconcile.tables.rebuild import Table, find_tables
from lorgnette.documents.sources.text_layer import Word

_MOST_WORDS = 8
_FEWEST_OF_A_COLUMN = 4
_FEWEST_OF_A_ROW = 3
_FEWEST_OF_A_TABLE = 8
# Two addresses side by side, or some labels and their texts, are better left as they are.
_FEWEST_COLUMNS_OF_VALUES = 2
_FEWEST_VALUES_SHARE = 0.6  # of the rows


def is_fragment(block: Block) -> bool:
    return block.element.kind in ("text", "list_item") and 0 < len(block.words) <= _MOST_WORDS


def stray_cells(table_words: Sequence[Word], blocks: Sequence[Block]) -> list[Word]:
    """The words that lie in the table, or may be a column beside it or a row above or below it."""
    box = bounds(word.box for word in table_words)
    fragments = list(filter(is_fragment, blocks))
    level = [each for each in fragments if box.top < each.words[0].box.centre[1] < box.bottom]
    values = [each for each in fragments if all(text_kinds.is_value(w.text) for w in each.words)]
    strays = [each for each in level if all(box.contains(*w.box.centre) for w in each.words)]
    if len(level) >= _FEWEST_OF_A_COLUMN:
        strays += level
    if len(values) >= _FEWEST_OF_A_ROW:
        strays += values
    return [word for block in dict.fromkeys(strays) for word in block.words]


def gather_tables(
    blocks: Sequence[Block], ownership: Ownership, graphics: Image
) -> Iterator[Block]:
    """Turns the first fragment of each table into that table, and yields it."""
    fragments = [block for block in blocks if is_fragment(block) and block.element.kind == "text"]
    skipped = ownership.free(ownership.words)
    if not fragments or len(fragments) + len(skipped) < _FEWEST_OF_A_TABLE:
        return
    words = [word for block in fragments for word in block.words]
    for table in find_tables(words + skipped, graphics):
        owners = set(map(ownership.owner, table.words))
        first = next((block for block in fragments if block in owners), None)
        if first is None or not _has_columns_of_values(table):
            continue
        ownership.release([word for word in first.words if word not in table.words], first)
        ownership.move(table.words, first)
        first.element = Element("table")
        first.models_box = None
        yield first


def _has_columns_of_values(table: Table) -> bool:
    rows = 1 + max(cell.row for cell in table.cells)
    values = Counter(cell.column for cell in table.cells if text_kinds.is_value(cell.text))
    full = [count for count in values.values() if count >= _FEWEST_VALUES_SHARE * rows]
    return len(full) >= _FEWEST_COLUMNS_OF_VALUES
