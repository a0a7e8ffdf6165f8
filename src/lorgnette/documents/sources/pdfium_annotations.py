"""A page's annotations, and how their text becomes the page's own. This runs in `pdf_worker.py`."""

from collections.abc import Iterator
from contextlib import closing

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from lorgnette.documents.elements import Box
from lorgnette.documents.sources.pdfium_frame import Frame

_WITH_TEXT = (
    raw.FPDF_ANNOT_FREETEXT,
    raw.FPDF_ANNOT_WIDGET,
    raw.FPDF_ANNOT_STAMP,
    raw.FPDF_ANNOT_WATERMARK,
)
_HIDDEN_FLAGS = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW


def shown_annotations(page: pdfium.PdfPage) -> Iterator[raw.FPDF_ANNOTATION]:
    """Yields those whose flags let them be shown. Each is valid until the next is asked for."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        try:
            if not raw.FPDFAnnot_GetFlags(annotation) & _HIDDEN_FLAGS:
                yield annotation
        finally:
            raw.FPDFPage_CloseAnnot(annotation)


def displayed_box(page: pdfium.PdfPage, annotation: raw.FPDF_ANNOTATION) -> Box:
    """In shares of the page."""
    rectangle = raw.FS_RECTF()
    raw.FPDFAnnot_GetRect(annotation, rectangle)
    shares = Frame(page, width=1, height=1)
    return shares.box(rectangle.left, rectangle.top, rectangle.right, rectangle.bottom)


def flatten_annotations(document: pdfium.PdfDocument, page: pdfium.PdfPage, index: int) -> bool:
    """Adds the annotations to the objects of `page`, if any of them may draw text.

    Returns whether it did. That changes pdfium's copy of the document, which must be opened anew.
    """
    has_text = False
    has_text_in_a_layer = False
    unseen = []
    for number in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, number)
        if raw.FPDFAnnot_GetFlags(annotation) & _HIDDEN_FLAGS:
            unseen.append(number)
        elif raw.FPDFAnnot_GetSubtype(annotation) in _WITH_TEXT:
            has_text = True
            has_text_in_a_layer |= bool(raw.FPDFAnnot_HasKey(annotation, b"OC"))
        raw.FPDFPage_CloseAnnot(annotation)
    # pdfium does not tell whether a layer is switched on, and flattening would show it either way.
    # Such a page's notes therefore stay ink, which only the model reads.
    if not has_text or has_text_in_a_layer:
        return False
    # Drawing makes pdfium give an appearance to each annotation that has none.
    page.render(scale=1 / max(page.get_size()))
    for number in unseen:  # Flattening respects this flag alone.
        annotation = raw.FPDFPage_GetAnnot(page, number)
        raw.FPDFAnnot_SetFlags(annotation, raw.FPDF_ANNOT_FLAG_HIDDEN)
        raw.FPDFPage_CloseAnnot(annotation)

    # Flattening forgets the size and the fonts that a page inherits from the page tree. So the size
    # is stated first, and only the form object that holds the annotations is taken from the result.
    shown_area = page.get_bbox()
    page.set_mediabox(*shown_area)
    page.set_cropbox(*shown_area)
    if raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) != raw.FLATTEN_SUCCESS:
        return True
    with closing(document[index]) as flattened:
        last = raw.FPDFPage_GetObject(flattened, raw.FPDFPage_CountObjects(flattened) - 1)
        is_form = raw.FPDFPageObj_GetType(last) == raw.FPDF_PAGEOBJ_FORM
        if is_form and raw.FPDFPage_RemoveObject(flattened, last):
            raw.FPDFPage_InsertObject(page, last)
    return True
