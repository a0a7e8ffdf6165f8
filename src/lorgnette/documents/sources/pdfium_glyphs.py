"""A page's glyphs, from pdfium's C interface. This runs in `pdf_worker.py`."""

import ctypes
import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from statistics import median

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from lorgnette.documents.sources.glyphs import Glyph, TextRun
from lorgnette.documents.sources.pdfium_frame import Frame
from lorgnette.documents.sources.pdfium_objects import Handle, address_of, is_painted
from lorgnette.documents.sources.text_layer import UNKNOWN

# A font that does not say which characters it draws gives control characters and private ones.
_UNKNOWN_CHARACTER = re.compile("[\0-\x1f\x7f-\x9f\ud800-\uf8ff\ufff0-\uffff\U000f0000-\U0010ffff]")
_LINE_END_HYPHEN = "\x02"  # pdfium's mark for it
_LINE_BREAKS = "\r\n"
_SPACES = re.compile("[\t \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]")
_BOLD_NAME = re.compile(rb"bold|black|heavy|demi|cmbx|sfbx|-medi", re.IGNORECASE)
_ITALIC_NAME = re.compile(rb"(?i:italic|-\w*ital$|oblique|cm(?:bx)?(?:ti|sl)|sf(?:ti|sl))|It$")
_MATH_NAME = re.compile(rb"math|symbol|cmmi|cmsy|mtmi|[pt]xmi", re.IGNORECASE)
_ITALIC_FLAG = 1 << 6
_LEAST_SLANT = 0.1  # the cosine of the angle between a glyph's axes, if it is slanted by force
# Word draws its check marks from this font, whose characters it names by private codes.
_WINGDINGS = re.compile(rb"wingdings(?![- ]?[23])", re.IGNORECASE)
_WINGDINGS_MARKS = {"\uf0fe": "☑", "\uf0fd": "☒", "\uf0a8": "☐", "\uf06f": "☐"}
_WINGDINGS_MARKS |= {"\uf0fc": "✓", "\uf0fb": "✗"}
_LONGEST_FONT_NAME = 256
_SKEW_DEGREES = 4  # Text within this of a right angle counts as lying on it.
# Letters are some 0.6 of their font's size high. A Type 3 font may state any size.
_USUAL_HEIGHT = 0.6
_LEAST_HEIGHT = 0.2
_MOST_HEIGHT = 1.6
_TOUCHING = 0.12  # of the font's size; a space is twice as wide


def read_glyphs(text_page: pdfium.PdfTextPage, frame: Frame) -> list[Glyph]:
    """Returns all that lie on the page, shown or not, in the order in which the PDF has them."""
    handle = text_page.raw
    runs: dict[int, TextRun] = {}
    fonts: dict[int, int] = {}
    glyphs: list[Glyph] = []
    follows_space = True
    follows_break = False
    line_starts = []  # the places in `glyphs` at which pdfium sees a new line
    x, y, left, right, bottom, top = (ctypes.c_double() for _ in range(6))
    cell = raw.FS_RECTF()
    for index, text in _characters(text_page):
        if _SPACES.match(text):
            follows_space = True
            continue
        if text in _LINE_BREAKS:
            follows_break = True
            continue
        text_object = raw.FPDFText_GetTextObject(handle, index)
        if not text_object:
            continue
        address = address_of(text_object)
        if address not in runs:
            runs[address] = _read_run(text_page, index, frame, fonts)
        if text == _LINE_END_HYPHEN and raw.FPDFText_IsHyphen(handle, index):
            text = "-"
        elif text in _WINGDINGS_MARKS and _WINGDINGS.search(_font_name(text_object)):
            text = _WINGDINGS_MARKS[text]
        elif _UNKNOWN_CHARACTER.match(text):
            text = UNKNOWN
        raw.FPDFText_GetCharOrigin(handle, index, x, y)
        raw.FPDFText_GetCharBox(handle, index, left, right, bottom, top)
        raw.FPDFText_GetLooseCharBox(handle, index, cell)
        ink = frame.box(left.value, top.value, right.value, bottom.value)
        middle_x, middle_y = ink.centre
        if not (0 <= middle_x <= frame.width and 0 <= middle_y <= frame.height):
            follows_space = True
            continue
        if follows_break and not follows_space:
            line_starts.append(len(glyphs))
        origin_x, origin_y = frame.point(x.value, y.value)
        room = frame.box(cell.left, cell.top, cell.right, cell.bottom)
        glyphs.append(Glyph(text, runs[address], origin_x, origin_y, ink, room, follows_space))
        follows_space = False
        follows_break = False
    _correct_sizes(glyphs)
    _mark_vertical_runs(glyphs)
    for glyph in glyphs:
        glyph.measure()
    for index in line_starts:
        glyphs[index].follows_space = not _is_same_word(glyphs[index - 1], glyphs[index])
    return glyphs


def _is_same_word(previous: Glyph, glyph: Glyph) -> bool:
    """pdfium may see a new line where small letters are only raised, as in "1st"."""
    smaller, larger = sorted((previous.run.size, glyph.run.size))
    is_beside = abs(glyph.start - previous.end) < _TOUCHING * larger
    return smaller < larger and is_beside and abs(glyph.baseline - previous.baseline) < larger / 2


def _characters(text_page: pdfium.PdfTextPage) -> Iterator[tuple[int, str]]:
    """Yields each character with its index. pdfium may give one beyond U+FFFF as two halves."""
    handle = text_page.raw
    codes = [raw.FPDFText_GetUnicode(handle, index) for index in range(text_page.count_chars())]
    text = "".join(chr(code) if code <= sys.maxunicode else UNKNOWN for code in codes)
    for match in re.finditer("[\ud800-\udbff][\udc00-\udfff]|.", text, re.DOTALL):
        character = match[0]
        if len(character) == 2:
            character = character.encode("utf-16", "surrogatepass").decode("utf-16")
        yield match.start(), character


def _read_run(
    text_page: pdfium.PdfTextPage, index: int, frame: Frame, fonts: dict[int, int]
) -> TextRun:
    """`fonts` numbers the fonts that have been seen, by their addresses."""
    text_object = raw.FPDFText_GetTextObject(text_page, index)
    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(text_page, index, matrix)
    font_size = raw.FPDFText_GetFontSize(text_page, index)  # A negative one turns the text over.
    along_x, along_y = frame.vector(matrix.a * font_size, matrix.b * font_size)
    up_x, up_y = frame.vector(matrix.c * font_size, matrix.d * font_size)
    # This is the height at right angles to the baseline, which a slant does not change.
    size = abs(along_x * up_y - along_y * up_x) / (math.hypot(along_x, along_y) or 1)
    turn = round(math.degrees(math.atan2(along_y, along_x)))
    right_angle = round(turn / 90) * 90
    if abs(turn - right_angle) <= _SKEW_DEGREES:
        turn = right_angle

    font = raw.FPDFTextObj_GetFont(text_object)
    name = _font_name(text_object)
    lengths = math.hypot(along_x, along_y) * math.hypot(up_x, up_y)
    is_slanted = abs(along_x * up_x + along_y * up_y) > _LEAST_SLANT * lengths
    return TextRun(
        address=address_of(text_object),
        font=fonts.setdefault(address_of(font), len(fonts)),
        size=size,
        turn=turn % 360,
        is_bold=_BOLD_NAME.search(name) is not None,
        is_painted=is_painted(text_object),
        # pdfium does not count a Type 3 font as embedded. Such a font has no base name.
        is_substituted=bool(name) and not raw.FPDFFont_GetIsEmbedded(font),
        is_italic=_is_italic(font, name, is_slanted),
    )


def _font_name(text_object: Handle) -> bytes:
    name = ctypes.create_string_buffer(_LONGEST_FONT_NAME)
    raw.FPDFFont_GetBaseFontName(raw.FPDFTextObj_GetFont(text_object), name, len(name))
    return name.value


def _is_italic(font: Handle, name: bytes, is_slanted: bool) -> bool:
    """The letters of a formula are slanted too, but that is no emphasis."""
    if _MATH_NAME.search(name):
        return False
    has_flag = bool(max(0, raw.FPDFFont_GetFlags(font)) & _ITALIC_FLAG)  # It is -1 if unknown.
    return is_slanted or has_flag or _ITALIC_NAME.search(name) is not None


def _correct_sizes(glyphs: list[Glyph]) -> None:
    """Takes a font's size from its letters, where the size that it states cannot be right."""
    heights_by_font = defaultdict(list)
    for glyph in glyphs:
        height = glyph.ink.width if glyph.run.turn % 180 else glyph.ink.height
        if glyph.text.isalnum() and glyph.run.size and glyph.has_outline:
            heights_by_font[glyph.run.font].append(height / glyph.run.size)
    usual_heights = {font: median(heights) for font, heights in heights_by_font.items()}
    for run in {glyph.run.address: glyph.run for glyph in glyphs}.values():
        height = usual_heights.get(run.font, _USUAL_HEIGHT)
        if not _LEAST_HEIGHT <= height <= _MOST_HEIGHT:
            run.size *= height / _USUAL_HEIGHT


def _mark_vertical_runs(glyphs: list[Glyph]) -> None:
    """One text object has one baseline, unless its font is made for vertical writing."""
    for glyph, following in pairwise(glyphs):
        run = glyph.run
        if run is following.run and run.turn == 0 and following.y - glyph.y > run.size / 2:
            run.is_vertical = abs(following.x - glyph.x) < run.size / 2
