"""A page's form fields, from pdfium's C interface. This runs in `pdf_worker.py`."""

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from lorgnette.documents.sources.pdfium_annotations import displayed_box, shown_annotations
from lorgnette.documents.sources.pdfium_objects import read_string
from lorgnette.documents.sources.text_layer import FormField

_CHOICE_FIELDS = (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)
_TYPED_FIELDS = (raw.FPDF_FORMFIELD_TEXTFIELD, *_CHOICE_FIELDS)
_PASSWORD_FIELD_FLAG = 1 << 13  # Such a field is drawn as asterisks.
_MOST_OPTIONS = 2000  # that are looked at


def read_fields(page: pdfium.PdfPage, form: pdfium.PdfFormEnv | None) -> list[FormField]:
    """Returns the filled fields of the page's form."""
    if not form:
        return []
    fields = []
    for annotation in shown_annotations(page):
        value = _value(form, annotation)
        if value:
            name = read_string(raw.FPDFAnnot_GetFormFieldName, form, annotation)
            shown_value = ", ".join(_chosen_options(form, annotation)) or value
            box = displayed_box(page, annotation)
            label = read_string(raw.FPDFAnnot_GetFormFieldAlternateName, form, annotation)
            fields.append(FormField(name, value, box, shown_value, label.rstrip(": ")))
    return fields


def _value(form: pdfium.PdfFormEnv, annotation: raw.FPDF_ANNOTATION) -> str:
    """The value of a field, or "" for anything but a field."""
    if raw.FPDFAnnot_GetSubtype(annotation) != raw.FPDF_ANNOT_WIDGET:
        return ""
    value = read_string(raw.FPDFAnnot_GetFormFieldValue, form, annotation)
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
        read_string(raw.FPDFAnnot_GetOptionLabel, form, annotation, index)
        for index in range(count)
        if raw.FPDFAnnot_IsOptionSelected(form, annotation, index)
    ]
