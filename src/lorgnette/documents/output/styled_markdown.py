"""Writes styled text as Markdown, or as the HTML that stands in a cell of an HTML table."""

import html
import re
from collections.abc import Iterator
from itertools import groupby, takewhile
from urllib.parse import quote

from lorgnette.documents.markup.styled_text import LINE_BREAK, Style, StyledText, Styles
from lorgnette.documents.output.escaping import escape

FORMULA = Style("math")  # LaTeX that is written as it is
_MARKS = {"strong": "**", "em": "*", "s": "~~"}
_KEPT_IN_TARGET = "%/:?#@!&'*+,;=~"


def to_markdown(content: StyledText, line_break: str, *, with_tags: bool = False) -> str:
    """Markdown's own marks do not work beside some punctuation. `with_tags` uses HTML's."""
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
            parts.append(text)
        elif any(style.tag == "a" for style in styles):
            parts.append(re.sub(r"\\.|([\[\]])", _escape_bracket, escape(text)))
        else:
            parts.append(escape(text))
    return "".join(parts)


def to_html(content: StyledText) -> str:
    parts = []
    for closed, opened, text, styles in _runs(content):
        parts += [f"</{style.tag}>" for style in closed if style != FORMULA]
        parts += [f"<{style.tag}>" for style in opened if style != FORMULA]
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
        return "[", f"]({quote(style.target, safe=_KEPT_IN_TARGET)})"
    if style.tag in _MARKS and not with_tags:
        return _MARKS[style.tag], _MARKS[style.tag]
    return f"<{style.tag}>", f"</{style.tag}>"


def _escape_bracket(match: re.Match[str]) -> str:
    return "\\" + match[1] if match[1] else match[0]


def _code_span(code: str) -> str:
    longest_run = max(map(len, re.findall("`+", code)), default=0)
    ticks = "`" * (longest_run + 1)
    padding = " " if longest_run else ""
    return f"{ticks}{padding}{code}{padding}{ticks}"
