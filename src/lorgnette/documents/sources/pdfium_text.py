"""A page's words and form fields, from pdfium's C interface. This runs in `pdf_worker.py`."""

import ctypes
import math
import re
import sys
from collections import Counter
from collections.abc import Callable

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from lorgnette.documents.elements import Box
from lorgnette.documents.sources.text_layer import FormField, LayerWord

# pdfium maps a point of the page to a whole pixel of a device, so we ask for a very fine device.
_DEVICE_PIXELS = 10_000
# A font that does not say which characters it draws gives control characters, private ones and
# U+FFFD. With more than this share of those, the text layer is taken for empty.
_UNKNOWN_CHARACTER = re.compile("[\0\x01\x03-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")
_MOST_UNKNOWN_SHARE = 0.2
_ROTATION_MAJORITY = 0.6  # This share of the characters must agree on which way is up.
_TYPED_FIELDS = (
    raw.FPDF_FORMFIELD_TEXTFIELD,
    raw.FPDF_FORMFIELD_COMBOBOX,
    raw.FPDF_FORMFIELD_LISTBOX,
)
_PASSWORD_FIELD_FLAG = 1 << 13  # Such a field is drawn as asterisks.
_HIDDEN_FLAGS = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW


def read_words(page: pdfium.PdfPage) -> tuple[list[LayerWord], int | None]:
    """Returns the words that lie on the page, and the rotation that makes most of them upright."""
    text_page = page.get_textpage()
    text = _characters(text_page)
    words = []
    characters_by_rotation: Counter[int] = Counter()
    x = ctypes.c_double()
    y = ctypes.c_double()
    for match in re.finditer(r"\S+", text):
        middle = (match.start() + match.end()) // 2
        raw.FPDFText_GetCharOrigin(text_page, middle, x, y)
        across, down = _displayed_at(page, x.value, y.value)
        angle = _angle(text_page, middle)
        if angle is None or not (0 <= across <= 1 and 0 <= down <= 1):
            continue
        # pdfium gives a character beyond U+FFFF as two surrogates, which this joins.
        word = match[0].encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        words.append(LayerWord(word, across, down))
        characters_by_rotation[(angle - page.get_rotation()) % 360] += len(word)

    total = characters_by_rotation.total()
    if len(_UNKNOWN_CHARACTER.findall(text)) > _MOST_UNKNOWN_SHARE * total:
        words = []
    for rotation, characters in characters_by_rotation.items():
        if characters > _ROTATION_MAJORITY * total:
            return words, rotation
    return words, None


def read_fields(page: pdfium.PdfPage, form: pdfium.PdfFormEnv | None) -> list[FormField]:
    """Returns the filled fields of the page's form."""
    if not form:
        return []
    fields = []
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        value = _shown_value(form, annotation)
        if value:
            name = _read_string(raw.FPDFAnnot_GetFormFieldName, form, annotation)
            fields.append(FormField(name, value, _displayed_box(page, annotation)))
        raw.FPDFPage_CloseAnnot(annotation)
    return fields


def _characters(text_page: pdfium.PdfTextPage) -> str:
    """The page's text with one character for each of pdfium's, so that indices agree."""
    codes = (raw.FPDFText_GetUnicode(text_page, index) for index in range(text_page.count_chars()))
    return "".join(chr(code) if code <= sys.maxunicode else "\ufffd" for code in codes)


def _angle(text_page: pdfium.PdfTextPage, index: int) -> int | None:
    """How far a character is turned anticlockwise, rounded to a multiple of 90 degrees."""
    matrix = raw.FS_MATRIX()
    if not raw.FPDFText_GetMatrix(text_page, index, matrix):
        return None
    degrees = math.degrees(math.atan2(matrix.b, matrix.a))
    if raw.FPDFText_GetFontSize(text_page, index) < 0:
        degrees += 180  # A negative size draws the text upside down.
    return round(degrees / 90) * 90


def _displayed_at(page: pdfium.PdfPage, x: float, y: float) -> tuple[float, float]:
    """From the PDF's coordinates to shares of the page as it is displayed, from its top left."""
    across = ctypes.c_int()
    down = ctypes.c_int()
    raw.FPDF_PageToDevice(page, 0, 0, _DEVICE_PIXELS, _DEVICE_PIXELS, 0, x, y, across, down)
    return across.value / _DEVICE_PIXELS, down.value / _DEVICE_PIXELS


def _displayed_box(page: pdfium.PdfPage, annotation: raw.FPDF_ANNOTATION) -> Box:
    rectangle = raw.FS_RECTF()
    raw.FPDFAnnot_GetRect(annotation, rectangle)
    x0, y0 = _displayed_at(page, rectangle.left, rectangle.top)
    x1, y1 = _displayed_at(page, rectangle.right, rectangle.bottom)
    return Box(min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1))


def _shown_value(form: pdfium.PdfFormEnv, annotation: raw.FPDF_ANNOTATION) -> str:
    """The value of a field, or "" for anything but a field whose flags let it be shown."""
    if raw.FPDFAnnot_GetSubtype(annotation) != raw.FPDF_ANNOT_WIDGET:
        return ""
    if raw.FPDFAnnot_GetFlags(annotation) & _HIDDEN_FLAGS:
        return ""
    value = _read_string(raw.FPDFAnnot_GetFormFieldValue, form, annotation)
    if raw.FPDFAnnot_GetFormFieldType(form, annotation) in _TYPED_FIELDS:
        is_password = raw.FPDFAnnot_GetFormFieldFlags(form, annotation) & _PASSWORD_FIELD_FLAG
        return "" if is_password else value
    if value and raw.FPDFAnnot_IsChecked(form, annotation):
        return f"[x] {value}"
    return ""


def _read_string(
    getter: Callable[..., int], form: pdfium.PdfFormEnv, annotation: raw.FPDF_ANNOTATION
) -> str:
    """Each getter first tells the size that it needs, then writes UTF-16 and a two-byte zero."""
    size = getter(form, annotation, None, 0)
    buffer = ctypes.create_string_buffer(max(2, size))
    getter(form, annotation, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), len(buffer))
    return buffer.raw[:-2].decode("utf-16-le", "replace").strip()
