"""The comments and the files that are pinned to a page. This runs in `pdf_worker.py`."""

from collections.abc import Iterator

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from lorgnette.documents.sources.pdfium_annotations import displayed_box, shown_annotations
from lorgnette.documents.sources.pdfium_contents import name_of
from lorgnette.documents.sources.pdfium_objects import Handle, read_string
from lorgnette.documents.sources.text_layer import Note

_ICONS = (raw.FPDF_ANNOT_TEXT, raw.FPDF_ANNOT_FILEATTACHMENT)
# A viewer shows the text of these only on request. That of a FreeText is drawn on the page.
_WITH_COMMENT = (
    *_ICONS,
    *(raw.FPDF_ANNOT_HIGHLIGHT, raw.FPDF_ANNOT_UNDERLINE, raw.FPDF_ANNOT_SQUIGGLY),
    *(raw.FPDF_ANNOT_STRIKEOUT, raw.FPDF_ANNOT_CARET, raw.FPDF_ANNOT_STAMP, raw.FPDF_ANNOT_INK),
    *(raw.FPDF_ANNOT_LINE, raw.FPDF_ANNOT_SQUARE, raw.FPDF_ANNOT_CIRCLE),
    *(raw.FPDF_ANNOT_POLYGON, raw.FPDF_ANNOT_POLYLINE),
)
_MOST_NOTES = 2000  # of one page
_LONGEST_NOTE = 100_000  # characters


def read_notes(page: pdfium.PdfPage) -> list[Note]:
    """An icon without text is given too, so that it is not taken for a picture."""
    notes = []
    for annotation in shown_annotations(page):
        subtype = raw.FPDFAnnot_GetSubtype(annotation)
        if subtype not in _WITH_COMMENT:
            continue
        box = displayed_box(page, annotation)
        comment = _comment(annotation)
        attachment = _attachment(annotation)
        if attachment:
            name = name_of(attachment)
            notes.append(Note("attachment", name, box, is_icon=True))
            if comment.endswith(name):  # Programs fill in the file's name as its description.
                continue
        if comment or subtype in _ICONS:
            notes.append(Note("comment", comment, box, is_icon=subtype in _ICONS))
        if len(notes) >= _MOST_NOTES:
            break
    return notes


def pinned_files(page: pdfium.PdfPage) -> Iterator[pdfium.PdfAttachment]:
    """Yields the attachments in the order in which `read_notes` names them."""
    for annotation in shown_annotations(page):
        attachment = _attachment(annotation)
        if attachment:
            yield pdfium.PdfAttachment(attachment, page.pdf)


def _attachment(annotation: Handle) -> Handle | None:
    if raw.FPDFAnnot_GetSubtype(annotation) != raw.FPDF_ANNOT_FILEATTACHMENT:
        return None
    return raw.FPDFAnnot_GetFileAttachment(annotation)


def _comment(annotation: Handle) -> str:
    text = read_string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
    author = read_string(raw.FPDFAnnot_GetStringValue, annotation, b"T")
    if text and author:
        text = f"{author}: {text}"
    if len(text) > _LONGEST_NOTE:
        return f"{text[:_LONGEST_NOTE]} [cut off after {_LONGEST_NOTE:,} characters]"
    return text
