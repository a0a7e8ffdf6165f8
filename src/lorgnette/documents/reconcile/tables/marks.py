"""Keeps the model's text in those cells for which the text layer has no characters."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from lorgnette.documents.elements import Cell
from lorgnette.documents.latex import INLINE_LATEX
from lorgnette.documents.reconcile.tables.grid import Grid
from lorgnette.documents.reconcile.tables.layout import Layout
from lorgnette.documents.reconcile.tokens import digits_of, keeps_numbers
from lorgnette.documents.sources.text_layer import UNKNOWN

_MOST_ORNAMENTS = 2
_MOST_TWINS = 4  # A text that more cells have says little about where a row or a column is.
_UNREADABLE = re.compile(f"[{UNKNOWN}\ue000-\uf8ff]")  # Symbol fonts give private characters.
# Unicode has Greek letters, signs and raised digits, but no fractions, roots or raised words.
_BEYOND_UNICODE = re.compile(
    r"\\(?:[dt]?frac|sqrt|sum|prod|int|binom|hat|bar|tilde|vec|overline)(?![a-z])"
    r"|[_^] ?(?:\{[^}]*)?[A-Za-z]"
)
_UNREAD_MARKS = "has a table with drawn marks that could not be read. Compare it with the original"


def with_models_marks(layout: Layout, grid: Grid) -> list[Cell]:
    cells = list(grid.cells)
    size = layout.lines[-1].size
    drawn = [
        index
        for index, cell in enumerate(cells)
        if _is_unreadable(cell.text)
        or (not cell.text and layout.rules.has_mark(grid.box_of(cell), size))
    ]
    has_latex = _BEYOND_UNICODE.search(layout.hints.text) is not None
    if not drawn and not has_latex:
        return cells

    models_rows, models_columns = _match_rows_and_columns(layout, cells)
    models_cell_at = {(cell.row, cell.column): cell for cell in layout.hints.cells}
    counterparts = [
        models_cell_at.get((models_rows.get(cell.row, -1), models_columns.get(cell.column, -1)))
        for cell in cells
    ]
    for index, counterpart in enumerate(counterparts):
        if counterpart is not None and _needs_latex(cells[index].text, counterpart.text):
            cells[index] = replace(cells[index], text=counterpart.text)

    unplaced = _unplaced_by_row(layout, grid.cells, models_rows)
    drawn_by_row = defaultdict(list)
    for index in drawn:
        drawn_by_row[cells[index].row].append(index)
    unread = []
    for row, indices in drawn_by_row.items():
        # The model often puts a mark in the wrong column, so the ink's places go before its own.
        sources: Sequence[Cell | None] = unplaced[row]
        if len(sources) != len(indices):
            sources = [
                counterparts[i] if counterparts[i] in unplaced[row] else None for i in indices
            ]
        for index, source in zip(indices, sources, strict=True):
            if source is not None and _keeps_digits(cells[index].text, source.text):
                cells[index] = replace(cells[index], text=source.text)
            else:
                unread.append(cells[index])
    # A stray mark in a table that has no others is an ornament.
    are_ornaments = len(unread) == len(drawn) <= _MOST_ORNAMENTS
    if unread and (not are_ornaments or any(cell.text for cell in unread)):
        layout.doubt(_UNREAD_MARKS)
    return cells


def _is_unreadable(text: str) -> bool:
    """A private character before a text is only its bullet."""
    return UNKNOWN in text or _UNREADABLE.fullmatch(text) is not None


def _match_rows_and_columns(
    layout: Layout, cells: list[Cell]
) -> tuple[dict[int, int], dict[int, int]]:
    """The model's row for each row, and its column for each column, by the texts they share."""
    models_cells = defaultdict(list)
    for cell in layout.hints.cells:
        if terms := layout.hints.terms(cell.text):
            models_cells[terms].append(cell)
    row_votes: Counter[tuple[int, int]] = Counter()
    column_votes: Counter[tuple[int, int]] = Counter()
    for cell in cells:
        twins = models_cells.get(layout.hints.terms(cell.text), [])
        if len(twins) <= _MOST_TWINS:
            row_votes.update((cell.row, twin.row) for twin in twins)
            column_votes.update((cell.column, twin.column) for twin in twins)
    last = cells[-1]
    rows = _pair_off(row_votes, last.row + last.rows)
    return rows, _pair_off(column_votes, layout.width)


def _pair_off(votes: Counter[tuple[int, int]], count: int) -> dict[int, int]:
    """One without a vote follows the one before it, if that place of the model's is free."""
    matches: dict[int, int] = {}
    used = set()
    for (ours, models), _ in votes.most_common():
        if ours not in matches and models not in used:
            matches[ours] = models
            used.add(models)
    for ours in range(count):
        models = matches.get(ours - 1, -1) + 1
        if ours not in matches and models not in used:
            matches[ours] = models
            used.add(models)
    return matches


def _unplaced_by_row(
    layout: Layout, cells: list[Cell], models_rows: dict[int, int]
) -> dict[int, list[Cell]]:
    """For each row, the model's cells whose text the layer does not have in that row."""
    row_of = {models: ours for ours, models in models_rows.items()}
    written: dict[int, set[str]] = defaultdict(set)
    for cell in cells:
        if not _is_unreadable(cell.text):
            written[cell.row].update(layout.hints.terms(cell.text) or [cell.text])
    anywhere = set().union(*written.values())
    unplaced = defaultdict(list)
    for cell in layout.hints.cells:
        terms = layout.hints.terms(cell.text)
        is_from_other_rows = len(terms) > 1 and anywhere.issuperset(terms)
        if cell.text and cell.row in row_of and not is_from_other_rows:
            row = row_of[cell.row]
            if not written[row].issuperset(terms or [cell.text]):
                unplaced[row].append(cell)
    return unplaced


def _digits(text: str) -> list[str]:
    return re.findall(r"\d", unicodedata.normalize("NFKC", text))


def _keeps_digits(text: str, models_text: str) -> bool:
    """Digits that the layer can read go before the model's."""
    return not _digits(text) or _digits(text) == _digits(models_text)


def _needs_latex(text: str, models_text: str) -> bool:
    formulas = re.findall(INLINE_LATEX, models_text)
    if not text or not any(_BEYOND_UNICODE.search(formula) for formula in formulas):
        return False
    # The model's cell must be this one, and not a neighbour that it shifted here.
    letters = Counter(filter(str.isascii, filter(str.isalpha, unicodedata.normalize("NFKC", text))))
    if letters - Counter(models_text):
        return False
    # The parts of a fraction, or a subscript and a superscript, may come in another order.
    return keeps_numbers(text, models_text) and digits_of(text) == digits_of(models_text)
