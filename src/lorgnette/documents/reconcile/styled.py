"""Gives an element other text or cells, and keeps the styles of the Markdown that its model wrote.

The new Markdown is read back. If it does not say the new text, a plainer form is taken.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from rapidfuzz.distance import Levenshtein

from lorgnette.documents.elements import Cell, Element
from lorgnette.documents.latex import INLINE_LATEX
from lorgnette.documents.markup import styled_text
from lorgnette.documents.markup.styled_text import LINE_BREAK, Item, StyledCell, StyledText, Styles
from lorgnette.documents.output.escaping import (
    HARD_BREAK,
    escape_heading_end,
    escape_line_starts,
    paragraph,
)
from lorgnette.documents.output.layout import Indenter, rows_of
from lorgnette.documents.output.styled_markdown import (
    FORMULA,
    html_row,
    shared_styles,
    to_markdown,
)

# A formula, a run of spaces, a word or any other character. In Japanese and Chinese, which have no
# spaces, each character counts as a word.
_TOKEN = re.compile(rf"{INLINE_LATEX}|\s+|[^\W\u3040-\u30ff\u3400-\u9fff]+|.", re.DOTALL)
_MOST_TOKENS = 20_000  # Aligning is quadratic, so a longer block loses its styles.
_WHOLE_WORD_STYLES = ("strong", "em", "s", "u")
_BULLET = re.compile("[-*+·•●▪◦]")
_NUMBER = re.compile(r"[0-9]{1,9}[.)]")


def with_text(element: Element, text: str) -> Element:
    """A list's text has one item to a line.

    A line may start with its item's number or bullet. That then replaces the model's, and is left
    out of the element's text.
    """
    if text == element.text:
        return element
    plain = replace(element, text=text, models_markdown="")
    if not element.models_markdown or element.kind in ("code", "formula"):
        return plain
    if element.cells:
        return replace(plain, cells=(), text_outside_cells="")
    old = styled_text.read(element.models_markdown)
    if element.kind == "list":
        return _with_items(plain, old.items)
    content = _restyled(old.whole, "\n".join(line.strip() for line in text.strip().splitlines()))
    for with_tags in (False, True):
        markdown = _block(element, content, with_tags)
        if styled_text.read(markdown).whole.text.split() == text.split():
            return replace(plain, models_markdown=markdown)
    return plain


def with_cells(element: Element, cells: Iterable[Cell]) -> Element:
    """A table stays in pipes or in HTML. It goes from pipes to HTML if it gains a span."""
    cells = tuple(cells)
    if cells == element.cells:
        return element
    plain = replace(element, cells=cells, models_markdown="")
    if element.text_outside_cells:
        words = [element.text_outside_cells, *(cell.text for cell in cells)]
        plain = replace(plain, text=" ".join(filter(None, words)))
    if not element.models_markdown or element.text_outside_cells or not cells:
        return plain
    rows = _restyled_rows(styled_text.read(element.models_markdown).cells, cells)
    for markdown in _tables(element.models_markdown, rows):
        written = (styled.cell for styled in styled_text.read(markdown).cells)
        if _words_by_place(written) == _words_by_place(cells):
            return replace(plain, models_markdown=markdown)
    return plain


def _restyled(old: StyledText, text: str) -> StyledText:
    """Gives each word of the text the styles of the old word that it is, or that it replaces."""
    old_tokens = _TOKEN.findall(old.text)
    tokens = _TOKEN.findall(text)
    starts = [0, *accumulate(map(len, old_tokens))]
    known: dict[int, list[Styles]] = {}  # the styles of a token's characters, by its index
    for index, old_index in _partners(tokens, old_tokens).items():
        token = tokens[index]
        styles = old.styles[starts[old_index] : starts[old_index + 1]]
        if token.isspace():
            if LINE_BREAK in styles or "\n" in old_tokens[old_index]:
                known[index] = [LINE_BREAK] * len(token)
        elif token != old_tokens[old_index]:
            known[index] = styles[:1] * len(token)
        elif len(token) > 1 and token.startswith("$") and len(set(styles)) == 1:
            known[index] = [(*styles[0], FORMULA)] * len(token)
        else:
            known[index] = styles

    content = StyledText()
    for token, styles in zip(tokens, _with_gaps_styled(tokens, known), strict=True):
        if token.isspace():
            content.add(" ", LINE_BREAK if "\n" in token else styles[0])
        else:
            content.characters += token
            content.styles += styles
    return content


def _partners(tokens: list[str], old_tokens: list[str]) -> dict[int, int]:
    """For each token that is kept or replaced, the index of the old one."""
    if max(len(tokens), len(old_tokens)) > _MOST_TOKENS:
        return {}
    keys = [token.strip() for token in tokens]
    old_keys = [token.strip() for token in old_tokens]
    partners = {}
    for step in Levenshtein.opcodes(keys, old_keys):
        indices = range(step.src_start, step.src_end)
        old_indices = range(step.dest_start, step.dest_end)
        for index, old_index in zip(indices, old_indices, strict=False):
            if bool(keys[index]) == bool(old_keys[old_index]):  # A word is not a space's partner.
                partners[index] = old_index
    return partners


def _with_gaps_styled(tokens: list[str], known: dict[int, list[Styles]]) -> list[list[Styles]]:
    """A space or a new word gets the styles that the words on both sides of it share."""
    words = [index for index in known if not tokens[index].isspace()]
    styles = dict(known)
    for before, after in zip([-1, *words], [*words, len(tokens)], strict=True):
        left = known[before][-1] if before in known else ()
        right = known[after][0] if after in known else ()
        shared = tuple(style for style in shared_styles(left, right) if style != FORMULA)
        # What is joined to a word takes its style, or a mark would split a number like 1,234.50.
        gap = range(before + 1, after)
        for neighbour, indices in ((left, gap), (right, reversed(gap))):
            joined = tuple(style for style in neighbour if style.tag in _WHOLE_WORD_STYLES)
            for index in indices:
                if tokens[index].isspace() or len(joined) <= len(shared):
                    break
                styles.setdefault(index, [joined] * len(tokens[index]))
        for index in gap:
            styles.setdefault(index, [shared] * len(tokens[index]))
    return [styles[index] for index in range(len(tokens))]


def _block(element: Element, content: StyledText, with_tags: bool) -> str:
    if element.kind == "heading":
        line = escape_heading_end(to_markdown(content, " ", with_tags=with_tags))
        return f"{'#' * element.level} {line}"
    markdown = _lines(content, HARD_BREAK, with_tags)
    if element.models_markdown.lstrip().startswith(">"):
        return "\n".join(f"> {line}" for line in markdown.split("\n"))
    return markdown


def _lines(content: StyledText, line_break: str, with_tags: bool) -> str:
    return escape_line_starts(to_markdown(content, line_break, with_tags=with_tags))


def _with_items(plain: Element, old_items: list[Item]) -> Element:
    lines = [" ".join(line.split()) for line in plain.text.splitlines() if line.strip()]
    items: list[Item] = []
    for line, old in zip(lines, _old_items_of(lines, old_items), strict=True):
        if old is None:
            items.append(Item(_restyled(StyledText(), line), items[-1].depth if items else 0, ""))
        else:
            items.append(_restyled_item(old, line))
    texts = [item.content.text for item in items]
    if texts != lines:
        plain = replace(plain, text="\n".join(texts))
    for with_tags in (False, True):
        markdown = _list(items, [_lines(item.content, "<br>", with_tags) for item in items])
        if [item.content.text for item in styled_text.read(markdown).items] == texts:
            return replace(plain, models_markdown=markdown)
    markdown = _list(items, [paragraph(text, formulas=False) for text in texts])
    return replace(plain, models_markdown=markdown)


def _old_items_of(lines: list[str], old_items: list[Item]) -> list[Item | None]:
    """For each line, the old item with which it shares most words. An item serves only once."""
    if len(lines) == len(old_items):
        return list(old_items)
    words = [(word, row) for row, line in enumerate(lines) for word in line.split()]
    old_words = [
        (word, row) for row, item in enumerate(old_items) for word in item.content.text.split()
    ]
    partners = _partners([word for word, _ in words], [word for word, _ in old_words])
    votes = Counter((words[new][1], old_words[old][1]) for new, old in partners.items())
    found: list[Item | None] = [None] * len(lines)
    taken = set()
    for (row, old_row), _ in votes.most_common():
        if found[row] is None and old_row not in taken:
            found[row] = old_items[old_row]
            taken.add(old_row)
    return found


def _restyled_item(old: Item, line: str) -> Item:
    marker, _, rest = line.partition(" ")
    is_number = _NUMBER.fullmatch(marker) is not None
    pattern = _NUMBER if is_number else _BULLET
    old_first_word = old.content.text.partition(" ")[0]
    if rest and pattern.fullmatch(marker) and not pattern.fullmatch(old_first_word):
        return Item(_restyled(old.content, rest), old.depth, marker if is_number else "")
    return old._replace(content=_restyled(old.content, line))


def _list(items: Sequence[Item], texts: Sequence[str]) -> str:
    indenter = Indenter()
    lines: list[str] = []
    for item, text in zip(items, texts, strict=True):
        marker = item.number or "-"
        last_depth = indenter.depth
        indentation = indenter.add(item.depth, marker)
        # Only a list that starts at 1 may follow its parent's text directly.
        if lines and indenter.depth > last_depth and item.number[:-1] not in ("", "1"):
            lines.append("")
        lines.append(f"{indentation}{marker} {text}")
    return "\n".join(lines)


def _restyled_rows(old_cells: list[StyledCell], cells: Sequence[Cell]) -> list[list[StyledCell]]:
    """A cell takes the styles of the old one in its place, unless its text has moved there."""
    by_place = {(cell.row, cell.column): content for cell, content in old_cells}
    by_text = {cell.text: content for cell, content in reversed(old_cells)}
    is_same_grid = by_place.keys() == {(cell.row, cell.column) for cell in cells}

    def restyled(cell: Cell) -> StyledCell:
        old = by_place.get((cell.row, cell.column), StyledText())
        if old.text != cell.text:
            old = by_text.get(cell.text, old if is_same_grid else StyledText())
        return StyledCell(cell, _restyled(old, cell.text.strip()))

    return [list(map(restyled, row)) for row in rows_of(cells)]


def _tables(old_markdown: str, rows: list[list[StyledCell]]) -> Iterator[str]:
    """Yields the forms that the table can take, the closest to the model's first."""
    has_spans = any(cell.rows > 1 or cell.columns > 1 for row in rows for cell, _ in row)
    if not styled_text.is_html_table(old_markdown) and not has_spans:
        old_rule = old_markdown.split("\n")[1]
        for with_tags in (False, True):
            yield _pipe_table(rows, old_rule, with_tags)
    yield "\n".join(["<table>", *map(html_row, rows), "</table>"])


def _pipe_table(rows: list[list[StyledCell]], old_rule: str, with_tags: bool) -> str:
    width = max(map(len, rows))
    lines = []
    for row in rows:
        texts = [to_markdown(content, "<br>", with_tags=with_tags) for _, content in row]
        texts += [""] * (width - len(row))
        lines.append("| " + " | ".join(text.replace("|", "\\|") for text in texts) + " |")
    # The old rule says how each column is aligned.
    is_same_width = len(re.findall("-+", old_rule)) == width
    lines.insert(1, old_rule if is_same_width else "|" + " --- |" * width)
    return "\n".join(lines)


def _words_by_place(cells: Iterable[Cell]) -> dict[tuple[int, int], list[str]]:
    return {(cell.row, cell.column): cell.text.split() for cell in cells if cell.text.strip()}
