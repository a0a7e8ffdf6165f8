"""Gives each word the styles of its glyphs. Only the PDF's process has glyphs."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
from PIL.Image import Image

from lorgnette.documents.elements import Span, Spans
from lorgnette.documents.sources.glyphs import Glyph
from lorgnette.documents.sources.pdfium_links import Link
from lorgnette.documents.sources.strikes import find_struck
from lorgnette.documents.sources.word_building import spell_glyphs

_Style = tuple[str, str]  # a span's tag and value


def style_words(
    words: Sequence[list[Glyph]], links: Sequence[Link], graphics: Image
) -> list[Spans]:
    """Takes the glyphs of each word, and gives the spans of its text."""
    glyphs = [glyph for word in words for glyph in word]
    struck = find_struck(glyphs, graphics)
    targets = _link_targets(glyphs, links, graphics.size)

    def styles_of(glyph: Glyph) -> Iterator[_Style]:
        if id(glyph) in targets:
            yield "a", targets[id(glyph)]
        if id(glyph) in struck:
            yield "s", ""
        if glyph.run.is_bold:
            yield "strong", ""
        if glyph.run.is_italic:
            yield "em", ""
        if glyph.script:
            yield glyph.script, ""

    return [_spans(word, [tuple(styles_of(glyph)) for glyph in word]) for word in words]


def _link_targets(
    glyphs: list[Glyph], links: Sequence[Link], size: tuple[int, int]
) -> dict[int, str]:
    """By the ids of the glyphs whose middle a link covers."""
    if not links:
        return {}
    xs, ys = np.array([glyph.cell.centre for glyph in glyphs]).T
    targets = {}
    for link in links:
        box = link.box.scaled(*size)
        is_inside = (box.left <= xs) & (xs <= box.right) & (box.top <= ys) & (ys <= box.bottom)
        for index in np.flatnonzero(is_inside):
            targets[id(glyphs[index])] = link.target
    return targets


def _spans(word: list[Glyph], styles: list[tuple[_Style, ...]]) -> Spans:
    spans = []
    start = 0
    for own_styles, pairs in groupby(zip(word, styles, strict=True), lambda pair: pair[1]):
        end = start + len(spell_glyphs([glyph for glyph, _ in pairs]))
        spans += [Span(start, end, *style) for style in own_styles]
        start = end
    return tuple(spans)
