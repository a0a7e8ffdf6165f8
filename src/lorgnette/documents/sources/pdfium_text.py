"""Reads a page's `TextLayer`. This runs in `pdf_worker.py`."""

import math
from collections import Counter
from collections.abc import Sequence

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from lorgnette.documents.sources.glyphs import Glyph
from lorgnette.documents.sources.pdfium_frame import Frame
from lorgnette.documents.sources.pdfium_glyphs import read_glyphs
from lorgnette.documents.sources.pdfium_visibility import Visibility
from lorgnette.documents.sources.text_layer import UNKNOWN, TextLayer
from lorgnette.documents.sources.word_building import build_words

# The layer is drawn at 144 dpi, unless that would give it fewer or more pixels than these.
_PIXELS_PER_POINT = 2
_FEWEST_PIXELS = 500_000
_MOST_PIXELS = 4_000_000
_LONGEST_SIDE = 16_000
_MOST_CHARACTERS = 200_000  # A broadsheet of small print has some 50,000.

_MOST_UNKNOWN_SHARE = 0.2  # With more unknown characters, the text is no use as a draft.
_ROTATION_MAJORITY = 0.6  # This share of the characters must agree on which way is up.
_ANNOTATIONS_WITH_TEXT = (raw.FPDF_ANNOT_FREETEXT, raw.FPDF_ANNOT_WIDGET, raw.FPDF_ANNOT_STAMP)


def flatten_annotations(page: pdfium.PdfPage) -> bool:
    """Makes the notes and form values that are drawn on a page part of its content.

    Returns whether it did. The page must then be loaded anew, and the document opened anew after
    use, because this changes pdfium's copy of it.
    """
    has_text = False
    unseen = []
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        has_text |= raw.FPDFAnnot_GetSubtype(annotation) in _ANNOTATIONS_WITH_TEXT
        # Flattening skips hidden annotations, but neither these nor those of a layer that is off.
        is_print_only = raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_NOVIEW
        if is_print_only or raw.FPDFAnnot_HasKey(annotation, b"OC"):
            unseen.append(index)
        raw.FPDFPage_CloseAnnot(annotation)
    if not has_text:
        return False
    # Drawing makes pdfium give an appearance to each annotation that has none.
    page.render(scale=1 / max(page.get_size()))
    for index in unseen:
        annotation = raw.FPDFPage_GetAnnot(page, index)
        raw.FPDFAnnot_SetFlags(annotation, raw.FPDF_ANNOT_FLAG_HIDDEN)
        raw.FPDFPage_CloseAnnot(annotation)
    raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)
    return True


def read_text(page: pdfium.PdfPage) -> TextLayer:
    """Gives all but the fields. The page cannot be drawn afterwards, until it is loaded anew."""
    text_page = page.get_textpage()
    characters = text_page.count_chars()
    if characters == 0:
        return TextLayer()
    if characters > _MOST_CHARACTERS:
        problem = (
            f"has {characters:,} characters, and only a page of up to {_MOST_CHARACTERS:,} is "
            "checked against the PDF's own text. Compare it with the original"
        )
        return TextLayer(problems=[problem])
    frame = _frame(page)
    glyphs = read_glyphs(text_page, frame)
    layer = TextLayer(text=_draft(glyphs), rotation=_rotation(glyphs))
    if not any(glyph.run.is_painted for glyph in glyphs):
        return layer
    visibility = Visibility(page, frame)
    shown = visibility.shown(glyphs)
    if not shown:
        return layer
    words = build_words(shown)
    # A word's box may leave out an accent or a tail, and a glyph's may be wrong in a Type 3 font.
    boxes = [word.box for word in words] + [glyph.ink for glyph in shown]
    return TextLayer(words, visibility.graphics(boxes), layer.text, layer.rotation)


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
    return glyph.text == "\xad" or abs(following.extent()[2] - glyph.extent()[2]) > glyph.run.size


def _rotation(glyphs: Sequence[Glyph]) -> int | None:
    rotations = Counter(-round(glyph.run.turn / 90) * 90 % 360 for glyph in glyphs)
    for rotation, count in rotations.items():
        if count > _ROTATION_MAJORITY * len(glyphs):
            return rotation
    return None
