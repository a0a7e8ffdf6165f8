"""Converts between the two forms of styled text: spans, and the styles of each character."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise

from lorgnette.documents.elements import Element, Span, Spans
from lorgnette.documents.markup import styled_text
from lorgnette.documents.markup.styled_text import LINE_BREAK, Style, StyledText, Styles

_CHECKBOX = re.compile(r"\[([ xX])\] ")


def to_styled_text(text: str, spans: Spans) -> StyledText:
    """Where spans overlap, the one that starts first is the outer one, and then the longer."""
    ordered = sorted(spans, key=lambda span: (span.start, -span.end))
    edges = {0, len(text), *(edge for span in spans for edge in (span.start, span.end))}
    content = StyledText()
    open_spans: list[Span] = []
    opened = 0
    for start, end in pairwise(sorted(edges)):
        while opened < len(ordered) and ordered[opened].start <= start:
            open_spans.append(ordered[opened])
            opened += 1
        open_spans = [span for span in open_spans if span.end > start]
        # A tag stands once, so that no link lies within another.
        styles = {span.tag: Style(span.tag, span.value) for span in open_spans}
        content.add(text[start:end], tuple(styles.values()))
    for index, character in enumerate(content.characters):
        if character == "\n":
            content.styles[index] = LINE_BREAK
    return content


def spans_of(content: StyledText) -> Spans:
    """A style goes on across a line break."""
    styles: list[Styles] = []
    for own in content.styles:
        styles.append(styles[-1] if own == LINE_BREAK and styles else own)
    return tuple(span for span in spans_from_styles(styles) if span.tag != "br")


def spans_from_styles(styles: Sequence[Collection[tuple[str, str]]]) -> list[Span]:
    """Takes the tags and values of each character."""
    spans = []
    starts: dict[tuple[str, str], int] = {}  # of the styles that are open
    for index, own in enumerate([*styles, ()]):
        for style in [style for style in starts if style not in own]:
            spans.append(Span(starts.pop(style), index, *style))
        for style in own:
            starts.setdefault(style, index)
    return spans


def sliced(spans: Spans, start: int, end: int) -> Spans:
    """The spans of `text[start:end]`."""
    return tuple(
        span._replace(start=max(span.start, start) - start, end=min(span.end, end) - start)
        for span in spans
        if span.start < end and span.end > start
    )


def shifted(spans: Spans, offset: int) -> Spans:
    return tuple(span._replace(start=span.start + offset, end=span.end + offset) for span in spans)


def without_models_markdown(element: Element) -> list[Element]:
    """Gives the styles of the Markdown that a model wrote as spans, beside the element's own.

    A whole list becomes its items. Anything else stays one element, with the same text and cells.
    """
    if not element.models_markdown:
        return [element]
    plain = replace(element, models_markdown="")
    if element.kind in ("code", "formula"):
        return [plain]
    content = styled_text.read(element.models_markdown)
    if element.kind == "list":
        return _items(plain, content.items) or [plain]
    if element.cells:
        written = {(cell.row, cell.column): styled for cell, styled in content.cells}
        cell_spans = tuple(
            _spans_if_same(written.get((cell.row, cell.column)), cell.text) + spans
            for cell, spans in element.cells_with_spans
        )
        return [replace(plain, cell_spans=cell_spans)]
    return [replace(plain, spans=_spans_if_same(content.whole, element.text) + element.spans)]


def _spans_if_same(content: StyledText | None, text: str) -> Spans:
    """Spans are offsets, so they hold only for a text with its words at the same places."""
    if content is None or content.text.replace("\n", " ") != text.replace("\n", " "):
        return ()
    return spans_of(content)


def _items(whole: Element, items: list[styled_text.Item]) -> list[Element]:
    """The list's text has one item to a line. Its problems go to its last item."""
    elements = []
    start = 0
    for item in items:
        text = item.content.text
        spans = spans_of(item.content)
        if whole.text.startswith(text, start):
            spans += sliced(whole.spans, start, start + len(text))
        element = replace(whole, kind="list_item", text=text, spans=spans, problems=())
        elements.append(_with_tick(replace(element, depth=item.depth, number=item.number)))
        start += len(text) + 1
    if elements:
        elements[-1] = replace(elements[-1], problems=whole.problems)
    return elements


def _with_tick(item: Element) -> Element:
    box = _CHECKBOX.match(item.text)
    if box is None:
        return item
    spans = sliced(item.spans, box.end(), len(item.text))
    return replace(item, text=item.text[box.end() :], spans=spans, checked=box[1] != " ")
