"""The text and image objects of a page, from pdfium's C interface. This runs in `pdf_worker.py`."""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as raw

Handle = Any  # a ctypes pointer to something of pdfium's


def address_of(handle: Handle) -> int:
    return ctypes.addressof(handle.contents)


class PageObjects:
    """It includes those inside form objects, and is valid while the page is open."""

    def __init__(self, page: pdfium.PdfPage) -> None:
        self.texts: dict[int, Handle] = {}  # by their addresses
        self.images: list[Handle] = []
        count = raw.FPDFPage_CountObjects(page)
        unseen = [raw.FPDFPage_GetObject(page, index) for index in range(count)]
        while unseen:  # pdfium has already limited how deeply form objects nest.
            handle = unseen.pop()
            match raw.FPDFPageObj_GetType(handle):
                case raw.FPDF_PAGEOBJ_TEXT:
                    self.texts[address_of(handle)] = handle
                case raw.FPDF_PAGEOBJ_IMAGE:
                    self.images.append(handle)
                case raw.FPDF_PAGEOBJ_FORM:
                    unseen += _children(handle)


def is_painted(text_object: Handle) -> bool:
    """False for the mode that draws nothing, in which OCR programs write."""
    return bool(raw.FPDFTextObj_GetTextRenderMode(text_object) != raw.FPDF_TEXTRENDERMODE_INVISIBLE)


def pixel_size(image_object: Handle) -> tuple[int, int]:
    width = ctypes.c_uint()
    height = ctypes.c_uint()
    raw.FPDFImageObj_GetImagePixelSize(image_object, width, height)
    return width.value, height.value


def read_string(getter: Callable[..., int], *arguments: object) -> str:
    """Each getter first tells the size that it needs, then writes UTF-16 and a two-byte zero."""
    size = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(max(2, size))
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), len(buffer))
    return buffer.raw[:-2].decode("utf-16-le", "replace").strip()


def _children(form_object: Handle) -> Iterator[Handle]:
    for index in range(raw.FPDFFormObj_CountObjects(form_object)):
        yield raw.FPDFFormObj_GetObject(form_object, index)
