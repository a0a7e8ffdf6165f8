"""Reads a page's `TextLayer`. This runs in `pdf_worker.py`."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import pypdfium2 as pdfium

from lorgnette.documents.sources.glyphs import Glyph
from lorgnette.documents.sources.pdfium_frame import Frame
from lorgnette.documents.sources.pdfium_glyphs import read_glyphs
from lorgnette.documents.sources.pdfium_links import Link
from lorgnette.documents.sources.pdfium_objects import PageObjects
from lorgnette.documents.sources.pdfium_omissions import omissions_of_page
from lorgnette.documents.sources.pdfium_tags import read_heading_levels
from lorgnette.documents.sources.pdfium_visibility import Visibility
from lorgnette.documents.sources.text_layer import UNKNOWN, TextLayer
from lorgnette.documents.sources.word_building import split_words, to_word
from lorgnette.documents.sources.word_styles import style_words

# The layer is drawn at 144 dpi, unless that would give it fewer or more pixels than these.
_PIXELS_PER_POINT = 2
_FEWEST_PIXELS = 500_000
_MOST_PIXELS = 4_000_000
_LONGEST_SIDE = 16_000
_MOST_CHARACTERS = 200_000  # A broadsheet of small print has some 50,000.

_MOST_UNKNOWN_SHARE = 0.2  # With more unknown characters, the text is no use as a draft.
_ROTATION_MAJORITY = 0.6  # This share of the characters must agree on which way is up.


def read_text(page: pdfium.PdfPage, links: Sequence[Link]) -> TextLayer:
    """Gives all but fields and notes. The page cannot be drawn afterwards, until it is reloaded."""
    text_page = page.get_textpage()
    characters = text_page.count_chars()
    if characters > _MOST_CHARACTERS:
        problem = (
            f"has {characters:,} characters, and only a page of up to {_MOST_CHARACTERS:,} is "
            "checked against the PDF's own text. Compare it with the original"
        )
        return TextLayer(problems=[problem])
    frame = _frame(page)
    glyphs = read_glyphs(text_page, frame)
    objects = PageObjects(page)
    problems = omissions_of_page(page, objects, glyphs)
    layer = TextLayer(text=_draft(glyphs), rotation=_rotation(glyphs), problems=problems)
    if not any(glyph.run.is_painted for glyph in glyphs):
        return layer
    visibility = Visibility(page, objects, frame)
    shown = visibility.shown(glyphs)
    if not shown:
        return layer
    glyphs_of_words = split_words(shown)
    words = [to_word(word, order) for order, word in enumerate(glyphs_of_words)]
    # A word's box may leave out an accent or a tail, and a glyph's may be wrong in a Type 3 font.
    boxes = [word.box for word in words] + [glyph.ink for glyph in shown]
    graphics = visibility.graphics(boxes)
    spans = style_words(glyphs_of_words, links, graphics)
    levels = read_heading_levels(page, objects)
    for index, (first_glyph, *_) in enumerate(glyphs_of_words):
        level = levels.get(first_glyph.run.address, 0)
        words[index] = words[index]._replace(spans=spans[index], tagged_level=level)
    return replace(layer, words=words, graphics=graphics)


def _frame(page: pdfium.PdfPage) -> Frame:
    width, height = page.get_size()
    area = width * height
    pixels = min(max(_PIXELS_PER_POINT**2 * area, _FEWEST_PIXELS), _MOST_PIXELS)
    scale = min(math.sqrt(pixels / area), _LONGEST_SIDE / max(width, height))
    return Frame(page, math.ceil(width * scale), math.ceil(height * scale))


def _draft(glyphs: Sequence[Glyph]) -> str:
    if sum(glyph.text == UNKNOWN for glyph in glyphs) > _MOST_UNKNOWN_SHARE * len(glyphs):
        return ""
    parts = []
    for glyph, following in zip(glyphs, [*glyphs[1:], None], strict=False):
        if glyph.follows_space:
            parts.append(" ")
        if following is None or not _is_line_end_hyphen(glyph, following):
            parts.append(glyph.text)
    return "".join(parts).strip()


def _is_line_end_hyphen(glyph: Glyph, following: Glyph) -> bool:
    """pdfium puts no space after a hyphen that breaks a word, though a new line begins."""
    if glyph.text not in "-\xad" or following.follows_space:
        return False
    return glyph.text == "\xad" or abs(following.baseline - glyph.baseline) > glyph.run.size


def _rotation(glyphs: Sequence[Glyph]) -> int | None:
    rotations = Counter(-round(glyph.run.turn / 90) * 90 % 360 for glyph in glyphs)
    for rotation, count in rotations.items():
        if count > _ROTATION_MAJORITY * len(glyphs):
            return rotation
    return None
