"""Corrects which words make one table, where the model joined two tables or cut one in two."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median

from PIL.Image import Image

from lorgnette.documents.elements import Box, bounds
from lorgnette.documents.reconcile.block import Block
from lorgnette.documents.reconcile.fragments import is_fragment
from lorgnette.documents.reconcile.lines import spell, split_lines
from lorgnette.documents.reconcile.matching import Ownership
from lorgnette.documents.reconcile.tables import text_kinds
from lorgnette.documents.reconcile.tables.enclosures import find_enclosures
from lorgnette.documents.reconcile.tables.rules import Rules
from lorgnette.documents.sources.text_layer import Word

# A table with less of an enclosure's words only juts into it. With more, the enclosure may be a
# form or a page's border, in which the model rightly saw several tables.
_LEAST_OWN_SHARE = 0.35
_LEAST_SHARE_FOR_ALL = 0.6  # With this much, it gets what the model skipped or scattered there.
_WIDEST_ROW_SPACE = 1.5  # of the font's size
_WIDEST_HEADER_SPACE = 3.0  # likewise
_WIDEST_COLUMN_GAP = 6.0  # likewise
_LEAST_SHARED_WIDTH = 0.85
_LEAST_LEVEL_SHARE = 0.7  # of a table's lines; the others may be its header
_JOINING_REACH = 3  # A table is compared with this many that the model wrote after it.


class TableRegions:
    def __init__(self, graphics: Image, ownership: Ownership) -> None:
        self._graphics = graphics
        self._ownership = ownership
        self._enclosure_of: dict[Word, Box] = {}

    def regroup(self, blocks: Sequence[Block]) -> None:
        """Moves words between the tables. The other methods are for use after this."""
        tables = [block for block in blocks if block.element.kind == "table" and block.words]
        if not tables:
            return
        size = max(1, median(word.size for table in tables for word in table.words))
        rules = Rules(self._graphics, Box(0, 0, *self._graphics.size), size)
        # The largest comes last and takes all, so a table within a cell stays in that cell.
        for box in sorted(find_enclosures(rules, size), key=lambda box: box.area):
            self._enclosure_of |= dict.fromkeys(self._ownership.within(box), box)
        words_within = defaultdict(list)
        for word, box in self._enclosure_of.items():
            words_within[box].append(word)
        for words in words_within.values():
            self._give_to_main_table(words, tables)
        for index, first in enumerate(tables):
            for second in tables[index + 1 : index + _JOINING_REACH + 1]:
                if not first.words or not second.words:
                    continue
                if self._continues(first, second) or _has_further_columns(first, second):
                    self._join(first, second)

    def parts(self, words: Sequence[Word]) -> list[list[Word]]:
        """Divides a table's words by their enclosures. Others go with the nearest of those."""
        parts: dict[Box, list[Word]] = defaultdict(list)
        loose = []
        for word in words:
            if word in self._enclosure_of:
                parts[self._enclosure_of[word]].append(word)
            else:
                loose.append(word)
        if len(parts) < 2 or 2 * len(loose) > len(words):
            return [list(words)]
        for word in loose:
            parts[min(parts, key=lambda box: _distance(box, word))].append(word)
        return [parts[box] for box in sorted(parts, key=lambda box: (box.top, box.left))]

    def within_reach(self, words: Sequence[Word], spare: Sequence[Word]) -> list[Word]:
        """A table does not grow into another enclosure than its own."""
        own = {None, *map(self._enclosure_of.get, words)}
        if len(own) == 1:
            return list(spare)
        return [word for word in spare if self._enclosure_of.get(word) in own]

    def _give_to_main_table(self, words: list[Word], tables: list[Block]) -> None:
        owners = Counter(map(self._ownership.owner, words))
        tables = [table for table in tables if owners[table]]
        if not tables:
            return
        main = max(tables, key=owners.__getitem__)
        if len(tables) == 1 and owners[main] >= _LEAST_SHARE_FOR_ALL * len(words):
            self._take_loose(words, main)
        for table in tables:
            is_mostly_elsewhere = 2 * owners[table] < len(table.words)
            juts_in = is_mostly_elsewhere and owners[table] < _LEAST_OWN_SHARE * len(words)
            if table is not main and juts_in:
                strays = [word for word in words if self._ownership.owner(word) is table]
                self._ownership.move(strays, main)

    def _continues(self, upper: Block, lower: Block) -> bool:
        """Whether the lower one has only further rows, as when a page was read in halves."""
        above = bounds(word.box for word in upper.words)
        below = bounds(word.box for word in lower.words)
        shared_width = min(above.right, below.right) - max(above.left, below.left)
        if shared_width < _LEAST_SHARED_WIDTH * max(above.width, below.width):
            return False
        if below.top < above.centre[1]:
            return False
        upper_lines = split_lines(upper.words)
        last_line = upper_lines[-1]
        first_line = split_lines(lower.words)[0]
        if self._enclosure_of.get(last_line[0]) != self._enclosure_of.get(first_line[0]):
            return False
        # The model may have skipped some rows at the cut.
        between = self._ownership.within(Box(above.left, above.bottom, above.right, below.top))
        if not all(map(self._is_loose, between)):
            return False
        lines = [last_line, *split_lines(between), first_line]
        if any(text_kinds.starts_caption(spell([line])) for line in lines[1:]):
            return False
        is_only_a_header = not any(map(_is_row_of_values, upper_lines))
        widest = _WIDEST_HEADER_SPACE if is_only_a_header else _WIDEST_ROW_SPACE
        for line, following in pairwise(lines):
            if following[0].box.top - line[0].box.bottom > widest * line[0].size:
                return False
        return _is_row_of_values(first_line)

    def _join(self, upper: Block, lower: Block) -> None:
        rows = max((cell.row + cell.rows for cell in upper.element.cells), default=0)
        cells = [replace(cell, row=cell.row + rows, header=False) for cell in lower.element.cells]
        upper.element = replace(upper.element, cells=(*upper.element.cells, *cells))
        self._ownership.move(list(lower.words), upper)
        self._take_loose(self._ownership.within(bounds(word.box for word in upper.words)), upper)

    def _take_loose(self, words: list[Word], table: Block) -> None:
        self._ownership.move(list(filter(self._is_loose, words)), table)

    def _is_loose(self, word: Word) -> bool:
        owner = self._ownership.owner(word)
        return owner is None or is_fragment(owner)


def _has_further_columns(left: Block, right: Block) -> bool:
    """Whether the right one has values for the left one's rows, and no labels of its own."""
    box = bounds(word.box for word in left.words)
    start = min(word.box.left for word in right.words)
    size = right.words[0].size
    if not box.centre[0] < start < box.right + _WIDEST_COLUMN_GAP * size:
        return False
    left_lines = split_lines(left.words)
    right_lines = split_lines(right.words)
    heights = [line[0].box.bottom for line in left_lines]
    rows = [
        line
        for line in right_lines
        if all(text_kinds.is_value(word.text) for word in line)
        if any(abs(line[0].box.bottom - height) < size / 4 for height in heights)
    ]
    has_same_header = spell(left_lines[:1]) == spell(right_lines[:1])
    return not has_same_header and len(rows) >= _LEAST_LEVEL_SHARE * len(right_lines)


def _is_row_of_values(line: list[Word]) -> bool:
    """A line of years is more often a header."""
    values = [word for word in line if text_kinds.is_value(word.text)]
    return 2 * sum(not text_kinds.is_year(word.text) for word in values) >= len(line)


def _distance(box: Box, word: Word) -> float:
    x, y = word.box.centre
    return max(box.left - x, x - box.right, box.top - y, y - box.bottom)
