"""A page's form fields, from pdfium's C interface. This runs in `pdf_worker.py`."""

import ctypes
from collections.abc import Callable

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from lorgnette.documents.elements import Box
from lorgnette.documents.sources.pdfium_frame import Frame
from lorgnette.documents.sources.text_layer import FormField

_CHOICE_FIELDS = (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)
_TYPED_FIELDS = (raw.FPDF_FORMFIELD_TEXTFIELD, *_CHOICE_FIELDS)
_PASSWORD_FIELD_FLAG = 1 << 13  # Such a field is drawn as asterisks.
_HIDDEN_FLAGS = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_MOST_OPTIONS = 2000  # that are looked at


def read_fields(page: pdfium.PdfPage, form: pdfium.PdfFormEnv | None) -> list[FormField]:
    """Returns the filled fields of the page's form."""
    if not form:
        return []
    fields = []
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        value = _value(form, annotation)
        if value:
            name = _read_string(raw.FPDFAnnot_GetFormFieldName, form, annotation)
            shown_value = ", ".join(_chosen_options(form, annotation)) or value
            box = _displayed_box(page, annotation)
            label = _read_string(raw.FPDFAnnot_GetFormFieldAlternateName, form, annotation)
            fields.append(FormField(name, value, box, shown_value, label.rstrip(": ")))
        raw.FPDFPage_CloseAnnot(annotation)
    return fields


def _displayed_box(page: pdfium.PdfPage, annotation: raw.FPDF_ANNOTATION) -> Box:
    rectangle = raw.FS_RECTF()
    raw.FPDFAnnot_GetRect(annotation, rectangle)
    shares = Frame(page, width=1, height=1)
    return shares.box(rectangle.left, rectangle.top, rectangle.right, rectangle.bottom)


def _value(form: pdfium.PdfFormEnv, annotation: raw.FPDF_ANNOTATION) -> str:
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


def _chosen_options(form: pdfium.PdfFormEnv, annotation: raw.FPDF_ANNOTATION) -> list[str]:
    """The labels of what is chosen in a list or a combo box, whose value may be a code."""
    if raw.FPDFAnnot_GetFormFieldType(form, annotation) not in _CHOICE_FIELDS:
        return []
    count = min(raw.FPDFAnnot_GetOptionCount(form, annotation), _MOST_OPTIONS)
    return [
        _read_string(raw.FPDFAnnot_GetOptionLabel, form, annotation, index)
        for index in range(count)
        if raw.FPDFAnnot_IsOptionSelected(form, annotation, index)
    ]


def _read_string(getter: Callable[..., int], *arguments: object) -> str:
    """Each getter first tells the size that it needs, then writes UTF-16 and a two-byte zero."""
    size = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(max(2, size))
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), len(buffer))
    return buffer.raw[:-2].decode("utf-16-le", "replace").strip()
