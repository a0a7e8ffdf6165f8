"""Says what a PDF holds that a page's picture does not show. This runs in `pdf_worker.py`."""

import ctypes
from collections.abc import Sequence

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from lorgnette.documents.sources.contents import ATTACHED_PDFS, PORTFOLIO
from lorgnette.documents.sources.glyphs import Glyph
from lorgnette.documents.sources.pdfium_contents import attachment_names
from lorgnette.documents.sources.pdfium_objects import Handle, PageObjects, is_painted, pixel_size

_DYNAMIC_FORM = (
    "stands in for a dynamic XFA form, whose content is left out. "
    "Print the form to a PDF from Adobe Reader, and convert that"
)
_MISSING_FONT = (
    "some text is left out, because its font is neither in the PDF nor on this machine. "
    "Install a font for its script, such as Noto CJK, or export the PDF with its fonts"
)
_DAMAGED_IMAGE = (
    "an image on it is damaged or cut short, so what that shows may be left out. "
    "Download, scan or export the file again"
)

_MOST_IMAGES = 64  # of which the largest are checked
_FEWEST_IMAGE_PIXELS = 10_000  # A smaller image is an ornament.
_LONGEST_FILTER_NAME = 32
_JPEG_SCAN_START = b"\xff\xda"
_JPEG_END = b"\xff\xd9"
_IDEOGRAPH_ONE = 0x4E00  # Chinese, Japanese and Korean fonts all have it, and a whole em wide.


def omissions_of_file(document: pdfium.PdfDocument, index: int, is_portfolio: bool) -> list[str]:
    """Those to report on the page with this index."""
    if is_portfolio:
        return [PORTFOLIO]
    if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
        return [_DYNAMIC_FORM]
    if index == 0 and _has_attached_pdf(document):
        return [ATTACHED_PDFS]
    return []


def omissions_of_page(
    page: pdfium.PdfPage, objects: PageObjects, glyphs: Sequence[Glyph]
) -> list[str]:
    problems = []
    if _lacks_font(objects, glyphs):
        problems.append(_MISSING_FONT)
    images = [image for image in objects.images if _pixels(image) >= _FEWEST_IMAGE_PIXELS]
    images.sort(key=_pixels, reverse=True)
    if any(_is_damaged(image, page) for image in images[:_MOST_IMAGES]):
        problems.append(_DAMAGED_IMAGE)
    return problems


def _has_attached_pdf(document: pdfium.PdfDocument) -> bool:
    """Other attachments are mostly for programs, such as the XML twin of an electronic invoice."""
    return any(name.lower().endswith(".pdf") for name in attachment_names(document))


def _lacks_font(objects: PageObjects, glyphs: Sequence[Glyph]) -> bool:
    """Text that cannot be drawn cannot be told from hidden text, so it gives no words."""
    for glyph in glyphs:
        run = glyph.run
        if run.is_substituted and run.is_painted and glyph.text.isalnum() and not glyph.has_outline:
            return True
    # pdfium lists no character for an object that is one glyph without an outline. Most of those
    # are spaces, but some programs write each Chinese, Japanese or Korean character that way.
    unlisted = objects.texts.keys() - {glyph.run.address for glyph in glyphs}
    return any(_is_undrawn_ideograph(objects.texts[address]) for address in unlisted)


def _is_undrawn_ideograph(text_object: Handle) -> bool:
    font = raw.FPDFTextObj_GetFont(text_object)
    if raw.FPDFFont_GetIsEmbedded(font) or not is_painted(text_object):
        return False
    width = ctypes.c_float()
    raw.FPDFFont_GetGlyphWidth(font, _IDEOGRAPH_ONE, 1, width)
    if width.value != 1 or raw.FPDFFont_GetGlyphPath(font, _IDEOGRAPH_ONE, 1):
        return False
    left, bottom, right, top = (ctypes.c_float() for _ in range(4))
    raw.FPDFPageObj_GetBounds(text_object, left, bottom, right, top)
    return left.value == right.value and bottom.value == top.value


def _pixels(image: Handle) -> int:
    width, height = pixel_size(image)
    return width * height


def _is_damaged(image: Handle, page: pdfium.PdfPage) -> bool:
    # This starts the image's decoder, and gives no depth if that refuses the data.
    metadata = raw.FPDF_IMAGEOBJ_METADATA()
    raw.FPDFImageObj_GetImageMetadata(image, page, metadata)
    if metadata.bits_per_pixel == 0:
        return True
    # Of a JPEG that is cut short, pdfium draws the first rows and fills the rest with grey.
    name = ctypes.create_string_buffer(_LONGEST_FILTER_NAME)
    last_filter = raw.FPDFImageObj_GetImageFilterCount(image) - 1
    raw.FPDFImageObj_GetImageFilter(image, last_filter, name, len(name))
    if name.value != b"DCTDecode":
        return False
    buffer = ctypes.create_string_buffer(raw.FPDFImageObj_GetImageDataDecoded(image, None, 0))
    raw.FPDFImageObj_GetImageDataDecoded(image, buffer, len(buffer))
    jpeg = buffer.raw
    return jpeg.find(_JPEG_END, jpeg.rfind(_JPEG_SCAN_START)) < 0
