"""Gives each repaired element what its words say beyond their characters.

That is the spans of its styles and links, and the typesetting from which `assemble/` tells a
heading's level, an item's depth, and whether a break has cut a paragraph.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from rapidfuzz.distance import Indel

from lorgnette.documents.elements import Box, Element, Span, Spans, Typesetting, bounds, grid_size
from lorgnette.documents.reconcile.lines import Line, is_right_to_left, split_lines
from lorgnette.documents.reconcile.markers import is_marker
from lorgnette.documents.reconcile.skipped import Placed
from lorgnette.documents.reconcile.word_spans import spans_from_words
from lorgnette.documents.sources.text_layer import TextLayer, Word

_EMPHASES = ("strong", "em")
# A model that writes Markdown sets emphasis and scripts itself.
_UNKNOWN_TO_MODELS = ("a", "s")
# An emphasis that so much of a page's text has is only its usual font.
_USUAL_SHARE = 0.8
_FEWEST_USUAL_WORDS = 50
_MAJORITY = 0.7  # of an element's characters, for a style to be that of the whole


def with_typography(page: Sequence[Placed], layer: TextLayer) -> list[Element]:
    """`layer` is the upright one that the page was repaired from."""
    # The repairs may have respelled a word, and its spans are those of the first spelling.
    originals = {word.order: word for word in layer.words}
    usual = _usual_emphases(page)
    elements = []
    for placed in page:
        element = placed.element
        words = [originals[word.order] for word in placed.words]
        if words and element.text + "".join(cell.text for cell in element.cells):
            lines = split_lines(words)
            element = replace(element, typesetting=_typesetting(placed, lines, layer))
            if element.cells:
                element = _with_cell_spans(element, placed, usual)
            elif element.kind != "code":
                element = _with_spans(element, lines, usual)
        elements.append(element)
    return elements


def _usual_emphases(page: Sequence[Placed]) -> set[str]:
    words = [word for placed in page if placed.element.kind != "heading" for word in placed.words]
    if len(words) < _FEWEST_USUAL_WORDS:
        return set()
    return {tag for tag in _EMPHASES if _share_with(tag, words) >= _USUAL_SHARE}


def _share_with(tag: str, words: Sequence[Word]) -> float:
    styled = sum(span.end - span.start for word in words for span in word.spans if span.tag == tag)
    return styled / max(1, sum(len(word.text) for word in words))


def _with_spans(element: Element, lines: list[Line], usual: set[str]) -> Element:
    across = [word for line in lines for word in line]
    if not any(word.spans for word in across):
        return element
    # A block that goes on in another column was not read straight across the page.
    as_drawn = sorted(across, key=lambda word: word.order)
    own_words = element.text.split()
    words = max(
        across, as_drawn, key=lambda words: Indel.similarity([w.text for w in words], own_words)
    )
    ignored = set(usual)
    if element.kind == "heading":
        ignored |= {tag for tag in _EMPHASES if _share_with(tag, words) >= _MAJORITY}
    return replace(element, spans=_spans(element, element.text, words, ignored))


def _with_cell_spans(table: Element, placed: Placed, usual: set[str]) -> Element:
    """A header, or a whole row in bold, is the table's design, and no emphasis of a value."""
    if not any(word.spans for words in placed.cell_words.values() for word in words):
        return table
    rows: dict[int, list[Word]] = defaultdict(list)
    for (row, _), words in placed.cell_words.items():
        rows[row] += words
    emphases_of_rows = {
        row: {tag for tag in _EMPHASES if _share_with(tag, words) == 1}
        for row, words in rows.items()
    }
    cell_spans = []
    for cell in table.cells:
        words = placed.cell_words.get((cell.row, cell.column), [])
        ignored = _EMPHASES if cell.header else usual | emphases_of_rows.get(cell.row, set())
        in_order = [word for line in split_lines(words) for word in line]
        cell_spans.append(_spans(table, cell.text, in_order, ignored))
    return replace(table, cell_spans=tuple(cell_spans)) if any(cell_spans) else table


def _spans(element: Element, text: str, words: Sequence[Word], ignored: Collection[str]) -> Spans:
    def is_wanted(span: Span) -> bool:
        if element.models_markdown:
            return span.tag in _UNKNOWN_TO_MODELS
        if span.tag not in _EMPHASES:
            return True
        return span.tag not in ignored and any(map(str.isalnum, text[span.start : span.end]))

    spans = spans_from_words(text, words, has_formulas=element.may_have_formulas)
    return tuple(filter(is_wanted, spans))


def _typesetting(placed: Placed, lines: list[Line], layer: TextLayer) -> Typesetting:
    """A table's font is that of its first row, which tells a header from a row of values."""
    width, height = layer.graphics.size

    def in_shares(words: Sequence[Word]) -> Box:
        return bounds(word.box for word in words).scaled(1 / width, 1 / height)

    element = placed.element
    words = lines[0] if element.cells else [word for line in lines for word in line]
    sizes: Counter[float] = Counter()
    for word in words:
        sizes[round(word.size, 1)] += len(word.text)
    tagged_level, tagged_words = Counter(word.tagged_level for word in words).most_common(1)[0]

    first, *rest = lines[0]
    has_marker = is_marker(first.text) or not element.text.startswith(first.text)
    has_marker = has_marker and element.kind == "list_item" and bool(rest)
    text_box = in_shares(rest[:1] if has_marker else [first])
    return Typesetting(
        size=sizes.most_common(1)[0][0] / max(width, height),
        is_bold=_share_with("strong", words) >= _MAJORITY,
        is_italic=_share_with("em", words) >= _MAJORITY,
        lines=tuple(map(in_shares, lines)),
        first_word=in_shares([first]),
        marker=first.text if has_marker else "",
        text_start=text_box.right if is_right_to_left(element.text) else text_box.left,
        tagged_level=tagged_level if tagged_words >= _MAJORITY * len(words) else 0,
        columns=tuple((box.left, box.right) for box in map(in_shares, _columns(placed))),
    )


def _columns(table: Placed) -> list[list[Word]]:
    """The words of each column, without those that span several. None are given if one is empty."""
    _, width = grid_size(table.element.cells)
    columns: list[list[Word]] = [[] for _ in range(width)]
    for cell in table.element.cells:
        if cell.columns == 1:
            columns[cell.column] += table.cell_words.get((cell.row, cell.column), [])
    return columns if all(columns) else []
