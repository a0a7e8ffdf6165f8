"""Puts each word of a table into the cell where it is drawn.

The steps are: words into phrases and lines, gaps into columns, lines into a header and rows, and
then spans. Each weighs the words' alignment, the page's rules and the model's cells together. The
model's grid is only evidence, because it drops rows and columns and shifts cells.
"""

from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

from PIL import Image

from lorgnette.documents.elements import Box, Cell, bounds
from lorgnette.documents.reconcile.lines import spell, split_lines
from lorgnette.documents.reconcile.tables.columns import MOST_COLUMNS, find_columns
from lorgnette.documents.reconcile.tables.detection import find_candidates, is_clear_table
from lorgnette.documents.reconcile.tables.enclosures import find_enclosures
from lorgnette.documents.reconcile.tables.grid import CellWords, build_grid
from lorgnette.documents.reconcile.tables.growth import find_continuation
from lorgnette.documents.reconcile.tables.hints import Hints
from lorgnette.documents.reconcile.tables.layout import Layout
from lorgnette.documents.reconcile.tables.margins import count_note_lines, count_title_lines
from lorgnette.documents.reconcile.tables.marks import with_models_marks
from lorgnette.documents.reconcile.tables.phrases import Line, build_lines
from lorgnette.documents.reconcile.tables.rules import Rules
from lorgnette.documents.reconcile.tables.tokens import Frame, Token
from lorgnette.documents.sources.text_layer import Word

_FEWEST_WORDS = 4
_MOST_WORDS = 30_000
_MOST_PLACES = 100_000  # lines times columns
_MOST_GROWTH_STEPS = 5
_RULES_MARGIN = 3.0  # of the font's size, around the words
_TOO_LARGE = "has a table that is too large to divide into cells, so each of its lines is one"


class Table(NamedTuple):
    cells: tuple[Cell, ...]  # by row and column; they tile the grid
    words: list[Word]  # those that it took, without those above and below
    problems: tuple[str, ...]
    above: list[Word]  # a title that the box took in
    below: list[Word]  # notes that it took in
    cell_words: CellWords
    has_models_text: bool = False  # for a drawn mark, an unknown glyph or a formula


def rebuild_table(
    models_cells: Sequence[Cell],
    words: Sequence[Word],
    spare_words: Sequence[Word],
    graphics: Image.Image,
) -> Table:
    """Places all the `words`, at least one, and those `spare_words` that continue the table."""
    if len(words) > _MOST_WORDS:
        return _line_by_line(words, (_TOO_LARGE,))
    frame = Frame(words, graphics)
    tokens = frame.tokens(words)
    spare = frame.tokens(spare_words[:_MOST_WORDS])
    rules = _find_rules(frame, tokens, spare)
    hints = Hints(models_cells)
    lines = build_lines(tokens, rules, hints)
    if not lines:  # It has only dots and dashes.
        return _line_by_line(words, ())
    layout = _lay_out(lines, rules, hints)
    if _is_too_large(layout):
        return _line_by_line(words, (_TOO_LARGE,))

    for _ in range(_MOST_GROWTH_STEPS if spare else 0):
        taken = {token.word for token in find_continuation(layout, spare)}
        if not taken:
            break
        tokens += [token for token in spare if token.word in taken]
        spare = [token for token in spare if token.word not in taken]
        layout = _lay_out(build_lines(tokens, rules, hints) or lines, rules, hints)
    if _is_too_large(layout):
        return _line_by_line([token.word for token in tokens], (_TOO_LARGE,))

    layout, above, below = _without_margins(layout)
    grid = build_grid(layout)
    cells = with_models_marks(layout, grid)
    outside = {*above, *below}
    placed = [token.word for token in tokens if token.word not in outside]
    problems = tuple(layout.problems)
    return Table(tuple(cells), placed, problems, above, below, grid.cell_words, cells != grid.cells)


def find_tables(words: Sequence[Word], graphics: Image.Image) -> list[Table]:
    """Gives the clear tables among words that the model did not read. Titles are not taken."""
    if not _FEWEST_WORDS <= len(words) <= _MOST_WORDS:
        return []
    frame = Frame(words, graphics)
    tokens = frame.tokens(words)
    size = median(token.size for token in tokens)
    rules = Rules(frame.graphics, Box(0, 0, *frame.graphics.size), size)
    hints = Hints([])
    tables = []
    for box in find_enclosures(rules, size):
        inside = [token for token in tokens if box.contains(*token.box.centre)]
        table = _clear_table(build_lines(inside, rules, hints), inside, rules, hints)
        if table is not None:
            tables.append(table)
            taken = set(table.words)
            tokens = [token for token in tokens if token.word not in taken]
    for lines in find_candidates(build_lines(tokens, rules, hints)):
        tables += filter(None, [_clear_table(lines, tokens, rules, hints)])
    return tables


def _clear_table(
    lines: Sequence[Line], tokens: list[Token], rules: Rules, hints: Hints
) -> Table | None:
    if not lines:
        return None
    layout = _lay_out(lines, rules, hints)
    if _is_too_large(layout):
        return None
    layout, _, _ = _without_margins(layout)
    grid = build_grid(layout)
    if not is_clear_table(layout, grid):
        return None
    # These bounds also hold the leaders and the typed rules, which no line has.
    box = bounds(token.box for line in layout.lines for token in line.tokens)
    placed = [token.word for token in tokens if box.contains(*token.box.centre)]
    cells = with_models_marks(layout, grid)
    return Table(tuple(cells), placed, tuple(layout.problems), [], [], grid.cell_words)


def _find_rules(frame: Frame, tokens: list[Token], spare: list[Token]) -> Rules:
    size = median(token.size for token in tokens)
    area = bounds(token.box for token in tokens + spare).grown(_RULES_MARGIN * size)
    return Rules(frame.graphics, area, size)


def _lay_out(lines: Sequence[Line], rules: Rules, hints: Hints) -> Layout:
    return Layout(lines, find_columns(lines, rules, hints), rules, hints)


def _is_too_large(layout: Layout) -> bool:
    return layout.width >= MOST_COLUMNS or layout.width * len(layout.lines) > _MOST_PLACES


def _without_margins(layout: Layout) -> tuple[Layout, list[Word], list[Word]]:
    """Also gives the words of the title, and those of the notes."""
    lines = layout.lines
    start = count_title_lines(layout)
    stop = max(start + 1, len(lines) - count_note_lines(layout))
    if stop - start < len(lines):
        layout = _lay_out(lines[start:stop], layout.rules, layout.hints)
    return layout, _words_of(lines[:start]), _words_of(lines[stop:])


def _words_of(lines: Iterable[Line]) -> list[Word]:
    return list(dict.fromkeys(token.word for line in lines for token in line.tokens))


def _line_by_line(words: Sequence[Word], problems: tuple[str, ...]) -> Table:
    lines = {(row, 0): line for row, line in enumerate(split_lines(words))}
    cells = tuple(Cell(spell([line]), *place) for place, line in lines.items())
    return Table(cells, list(words), problems, [], [], lines)
