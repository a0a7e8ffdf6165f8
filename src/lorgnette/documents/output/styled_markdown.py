"""Writes styled text as Markdown, or as the HTML that stands in a cell of an HTML table."""

import html
import re
from collections.abc import Iterable, Iterator
from itertools import groupby, takewhile
from urllib.parse import quote

from lorgnette.documents.elements import REVIEW_TAGS, Span, Spans
from lorgnette.documents.links import is_safe_target
from lorgnette.documents.markup import styled_text
from lorgnette.documents.markup.spans import to_styled_text
from lorgnette.documents.markup.styled_text import LINE_BREAK, Style, StyledCell, StyledText, Styles
from lorgnette.documents.output.escaping import escaper, inert_latex, split_at_formulas

FORMULA = Style("math")  # LaTeX that is written as it is
_MARKS = {"strong": "**", "em": "*", "s": "~~"}
_KEPT_IN_TARGET = "%/:?#@!&'*+,;=~"


def styles_of(spans: Spans) -> Spans:
    """Those spans that are written as styles and links."""
    return tuple(
        span
        for span in spans
        if span.tag not in REVIEW_TAGS and (span.tag != "a" or is_safe_target(span.value))
    )


def with_styles(text: str, spans: Spans, *, formulas: bool) -> StyledText:
    """Each line of the result is stripped, and has single spaces between its words."""
    marks = list(styles_of(spans))
    start = 0
    for index, piece in enumerate(split_at_formulas(text) if formulas else [text]):
        end = start + len(piece)
        if index % 2:
            # Markup within a formula would become part of it.
            marks = [_outside(span, start, end) for span in marks]
            marks.append(Span(start, end, FORMULA.tag))
        start = end
    return to_styled_text(text, tuple(marks)).on_one_line()


def _outside(span: Span, start: int, end: int) -> Span:
    """Grows the span until neither of its ends lies within this stretch."""
    return span._replace(
        start=start if start < span.start < end else span.start,
        end=end if start < span.end < end else span.end,
    )


def checked_markdown(content: StyledText, line_break: str) -> str:
    """Takes Markdown's own marks if they read back as this text, and otherwise HTML's tags."""
    markdown = to_markdown(content, "<br>")
    read_back = styled_text.read(f"x {markdown}").whole  # The first word keeps it a paragraph.
    with_tags = _visible(read_back)[1:] != _visible(content)
    return to_markdown(content, line_break, with_tags=with_tags)


def _visible(content: StyledText) -> list[tuple[str, set[str]]]:
    return [
        (character, {style.tag for style in styles if style != FORMULA})
        for character, styles in zip(content.characters, content.styles, strict=True)
        if not character.isspace()
    ]


def to_markdown(content: StyledText, line_break: str, *, with_tags: bool = False) -> str:
    """Markdown's own marks do not work beside some punctuation. `with_tags` uses HTML's."""
    has_formulas = any(FORMULA in styles for styles in content.styles)
    escape = escaper(content.text, has_formulas=has_formulas)
    parts: list[str] = []
    for closed, opened, text, styles in _runs(content):
        parts += filter(None, (_markdown_ends(style, with_tags)[1] for style in closed))
        opening = "".join(_markdown_ends(style, with_tags)[0] for style in opened)
        if opening.startswith("[") and parts and parts[-1].endswith("!"):
            parts[-1] = parts[-1][:-1] + "\\!"  # Or the link would become a picture.
        parts.append(opening)
        if styles == LINE_BREAK:
            parts.append(line_break)
        elif Style("code") in styles:
            parts.append(_code_span(text))
        elif FORMULA in styles:
            parts.append(inert_latex(text))
        elif any(style.tag == "a" for style in styles):
            parts.append(re.sub(r"\\.|([\[\]])", _escape_bracket, escape(text)))
        else:
            parts.append(escape(text))
    return "".join(parts)


def html_row(cells: Iterable[StyledCell]) -> str:
    return "  <tr>" + "".join(map(_html_cell, cells)) + "</tr>"


def _html_cell(styled: StyledCell) -> str:
    cell, content = styled
    tag = "th" if cell.header else "td"
    spans = {"rowspan": cell.rows, "colspan": cell.columns}
    attributes = "".join(f' {name}="{span}"' for name, span in spans.items() if span > 1)
    return f"<{tag}{attributes}>{_to_html(content)}</{tag}>"


def _to_html(content: StyledText) -> str:
    parts = []
    for closed, opened, text, styles in _runs(content):
        parts += [f"</{style.tag}>" for style in closed if style != FORMULA]
        parts += [_start_tag(style) for style in opened if style != FORMULA]
        parts.append("<br>" if styles == LINE_BREAK else html.escape(text, quote=False))
    return "".join(parts)


def shared_styles(first: Styles, second: Styles) -> Styles:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return tuple(style for style, _ in pairs)


def _runs(content: StyledText) -> Iterator[tuple[Styles, Styles, str, Styles]]:
    """Yields each run's text and styles, after the styles that close and open before it."""
    open_styles: Styles = ()
    pairs = zip(content.characters, content.styles, strict=True)
    for styles, run in groupby(pairs, key=lambda pair: pair[1]):
        wanted = () if styles == LINE_BREAK else styles
        kept = len(shared_styles(open_styles, wanted))
        text = "".join(character for character, _ in run)
        yield open_styles[kept:][::-1], wanted[kept:], text, styles
        open_styles = wanted
    yield open_styles[::-1], (), "", ()


def _markdown_ends(style: Style, with_tags: bool) -> tuple[str, str]:
    if style == FORMULA or style.tag == "code":
        return "", ""
    if style.tag == "a":
        return "[", f"]({_target(style)})"
    if style.tag in _MARKS and not with_tags:
        return _MARKS[style.tag], _MARKS[style.tag]
    return f"<{style.tag}>", f"</{style.tag}>"


def _start_tag(style: Style) -> str:
    return f'<a href="{_target(style)}">' if style.tag == "a" else f"<{style.tag}>"


def _target(link: Style) -> str:
    """An ampersand stays, but for one that a viewer would take for the start of an entity."""
    return re.sub(r"&(?=#?\w+;)", "&amp;", quote(link.target, safe=_KEPT_IN_TARGET))


def _escape_bracket(match: re.Match[str]) -> str:
    return "\\" + match[1] if match[1] else match[0]


def _code_span(code: str) -> str:
    longest_run = max(map(len, re.findall("`+", code)), default=0)
    ticks = "`" * (longest_run + 1)
    padding = " " if longest_run else ""
    return f"{ticks}{padding}{code}{padding}{ticks}"
