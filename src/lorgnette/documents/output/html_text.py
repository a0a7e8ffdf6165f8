"""Renders the text of one block or cell as HTML, with its styles, links and formulas."""

import re
import string
from collections.abc import Iterator
from html import escape
from itertools import groupby
from urllib.parse import quote

from lorgnette.documents.elements import REVIEW_TAGS, Spans
from lorgnette.documents.latex import DISPLAY_LATEX, INLINE_LATEX
from lorgnette.documents.links import is_safe_target
from lorgnette.documents.markup.spans import to_styled_text
from lorgnette.documents.markup.styled_text import LINE_BREAK, Style, Styles
from lorgnette.documents.output import escaping
from lorgnette.documents.output.mathml import to_mathml
from lorgnette.documents.output.styled_markdown import shared_styles

# From the outermost inwards. A link or a mark is then not cut in two where a style changes.
_TAGS = ("a", *REVIEW_TAGS, "strong", "em", "s", "u", "mark", "sup", "sub", "code")
_LONGEST_QUOTE = 200  # characters of what the model had read
_FORMULA = re.compile(f"(?P<display>{DISPLAY_LATEX})|{INLINE_LATEX}")

# Some HTML, and the styles that stand around it.
Piece = tuple[str, Styles]


def render_inline(text: str, spans: Spans = (), *, formulas: bool = False) -> str:
    """Without `formulas`, each dollar sign is only that."""
    styles = _styles_of_characters(text, spans)
    pieces: list[Piece] = []
    start = 0
    if formulas:
        for formula, mathml in _formulas(text, styles):
            pieces += _text_pieces(text[start : formula.start()], styles[start : formula.start()])
            pieces.append((mathml, _styles_of_whole(styles[formula.start() : formula.end()])))
            start = formula.end()
    pieces += _text_pieces(text[start:], styles[start:])
    return _join(pieces)


def render_preformatted(text: str, spans: Spans) -> str:
    """Within <pre>, a newline breaks the line by itself."""
    return render_inline(text, spans).replace("<br>", "")


def render_formula(latex: str, spans: Spans) -> str:
    """Takes a formula that is a block of its own."""
    mathml = to_mathml(latex, display=True)
    if mathml is None:
        return f"<pre>{render_preformatted(latex, spans)}</pre>"
    styles = _styles_of_whole(_styles_of_characters(latex, spans))
    return f'<div class="formula">{_join([(mathml, styles)])}</div>'


def _styles_of_characters(text: str, spans: Spans) -> list[Styles]:
    """A line break ends every style but a link, which would otherwise become two."""
    shown = tuple(
        span
        for span in spans
        if span.tag in _TAGS and (span.tag != "a" or is_safe_target(span.value))
    )
    ordered: list[Styles] = []
    last: Styles = ()
    for styles, run in groupby(to_styled_text(text, shown).styles):
        if styles == LINE_BREAK:
            last = tuple(style for style in last if style.tag == "a")
        else:
            last = tuple(sorted(styles, key=lambda style: _TAGS.index(style.tag)))
        ordered += [last for _ in run]
    return ordered


def _formulas(text: str, styles: list[Styles]) -> Iterator[tuple[re.Match[str], str]]:
    for formula in _FORMULA.finditer(text):
        source = formula[0]
        is_display = formula["display"] is not None
        # The Markdown escapes what may as well be prose, like $2*3*4$, and this agrees with it.
        is_prose = not is_display and escaping.escape(source) != escaping.inert_latex(source)
        if is_prose or Style("code") in styles[formula.start()]:
            continue
        signs = 2 if source.startswith("$$") else 1
        mathml = to_mathml(source[signs:-signs], display=is_display)
        if mathml is not None:
            yield formula, mathml


def _styles_of_whole(styles: list[Styles]) -> Styles:
    """A drawn formula cannot be cut. It gets the styles of all of it, and the marks of any part."""
    distinct = list(dict.fromkeys(styles))
    kept: dict[str, Style] = {}  # by tag
    for own_styles in distinct:
        for style in own_styles:
            if style.tag in REVIEW_TAGS or all(style in others for others in distinct):
                kept.setdefault(style.tag, style)
    return tuple(kept[tag] for tag in _TAGS if tag in kept)


def _text_pieces(text: str, styles: list[Styles]) -> Iterator[Piece]:
    for own_styles, run in groupby(zip(text, styles, strict=True), key=lambda pair: pair[1]):
        characters = "".join(character for character, _ in run)
        yield re.sub(r"\r\n?|\n", "<br>\n", escape(characters)), own_styles


def _join(pieces: list[Piece]) -> str:
    parts: list[str] = []
    open_styles: Styles = ()
    for html, styles in [*pieces, ("", ())]:
        kept = len(shared_styles(open_styles, styles))
        parts += map(_closing_tag, reversed(open_styles[kept:]))
        parts += map(_opening_tag, styles[kept:])
        parts.append(html)
        open_styles = styles
    return "".join(parts)


def _opening_tag(style: Style) -> str:
    if style.tag == "a":
        # Quoting shows the characters that could make a target look like another.
        target = escape(quote(style.target, safe=string.punctuation, errors="replace"))
        return f'<a href="{target}" target="_blank" rel="noopener noreferrer">'
    if style.tag in REVIEW_TAGS:
        return f'<span class="{style.tag}" tabindex="0" data-note="{escape(_note(style))}">'
    return f"<{style.tag}>"


def _closing_tag(style: Style) -> str:
    return "</span>" if style.tag in REVIEW_TAGS else f"</{style.tag}>"


def _note(mark: Style) -> str:
    """What a person sees on pointing at the mark."""
    if mark.tag == "unsure":
        return "The model was unsure of this number. Compare it with the page."
    if not mark.target:
        return "Added from the PDF's own text. The model had skipped it."
    quoted = mark.target[:_LONGEST_QUOTE]
    if quoted != mark.target:
        quoted += "…"
    return f"Taken from the PDF's own text. The model had read: {quoted}"
