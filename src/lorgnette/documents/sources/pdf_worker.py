"""The process that holds pdfium, and answers the calls of `pdf.py`."""

import ctypes
import io
import logging
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from lorgnette.documents.sources.contents import LARGEST_ATTACHMENT
from lorgnette.documents.sources.pdfium_annotations import flatten_annotations
from lorgnette.documents.sources.pdfium_contents import attachment_names, name_of, read_bookmarks
from lorgnette.documents.sources.pdfium_fields import read_fields
from lorgnette.documents.sources.pdfium_links import read_links
from lorgnette.documents.sources.pdfium_notes import pinned_files, read_notes
from lorgnette.documents.sources.pdfium_omissions import omissions_of_file
from lorgnette.documents.sources.pdfium_scale import choose_scale
from lorgnette.documents.sources.pdfium_text import read_text
from lorgnette.documents.sources.stamp import FileStamp
from lorgnette.system.channel import PAYLOAD
from lorgnette.system.child import Json, Parent, answer_calls

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# pdfium keeps all that it has read of a file, every scan included, until the file is closed. So a
# file is opened anew after this many bytes, or pages, since small objects take far more memory.
_REOPEN_BYTES = 16 << 20
_REOPEN_PAGES = 100
_CAUSES = {
    raw.FPDF_ERR_SECURITY: (
        "the PDF is encrypted in a way that pdfium cannot open. Save an unlocked copy"
    ),
    raw.FPDF_ERR_FORMAT: "the PDF is damaged or cut short. Download or export it again",
}


def main(parent: Parent) -> None:
    # pypdfium2 would advise the user to build it with XFA. The page's own problem says more.
    logging.getLogger("pypdfium2").setLevel(logging.ERROR)
    answer_calls(parent, lambda _: _Renderer().answer)


class _CountingFile(io.BufferedReader):
    bytes_read = 0

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        count = super().readinto(buffer)
        self.bytes_read += count
        return count


class _OpenPdf:
    def __init__(self, file: _CountingFile, password: str) -> None:
        self.file = file
        self.stamp = FileStamp.of(file.fileno())
        self.pages_served = 0
        self.is_altered = False  # whether pdfium's copy differs from the file
        try:
            self.document = pdfium.PdfDocument(file)
        except pdfium.PdfiumError as error:
            # The password comes second, because a PDF that needs none refuses a wrong one.
            if not password or error.err_code != raw.FPDF_ERR_PASSWORD:
                raise
            self.document = pdfium.PdfDocument(file, password=password)
        self.document.init_forms()  # Without this, the values of a filled form are not drawn.

    @property
    def is_fresh(self) -> bool:
        is_small = self.file.bytes_read < _REOPEN_BYTES and self.pages_served < _REOPEN_PAGES
        return is_small and not self.is_altered

    def load_page(self, index: int) -> pdfium.PdfPage:
        page = self.document[index]
        if self.pages_served == 0:
            # Opening the file anew would read its tables again, so they do not count.
            self.file.bytes_read = 0
        self.pages_served += 1
        return page

    def close(self) -> None:
        self.document.close()
        self.file.close()


class _Renderer:
    """Keeps the last file open, since pages are asked for one file after another."""

    def __init__(self) -> None:
        self._pdf: _OpenPdf | None = None
        # pdfium tells of a portfolio only through this handler, while it opens the file.
        self._unsupported_features: set[int] = set()
        handler = pdfium.PdfUnspHandler()
        handler.setup(add_default=False)
        handler.handlers["features"] = self._unsupported_features.add

    def answer(self, request: Json) -> Json:
        try:
            return self._answer(request)
        except Exception as error:
            code = getattr(error, "err_code", None)
            if code == raw.FPDF_ERR_PASSWORD:
                return {"locked": True}
            cause = error.strerror if isinstance(error, OSError) else error
            return {"error": _CAUSES.get(code, f"pdfium cannot read it ({cause})")}

    def _answer(self, request: Json) -> Json:
        pdf = self._open(request["path"], request["password"])
        if request["want"] == "count":
            return {"count": len(pdf.document)}
        if request["want"] == "contents":
            names = attachment_names(pdf.document)
            return {"bookmarks": read_bookmarks(pdf.document), "attachments": names}
        if request["want"] == "pinned_files":
            with closing(pdf.load_page(request["index"])) as page:
                return {"names": list(map(name_of, pinned_files(page)))}
        if request["want"] == "attachment":
            return _attachment(pdf, request["index"], request["position"])
        if request["want"] == "text_layer":
            is_portfolio = raw.FPDF_UNSP_DOC_PORTABLECOLLECTION in self._unsupported_features
            return _text_layer(pdf, request["index"], is_portfolio)
        with closing(pdf.load_page(request["index"])) as page:
            return _render(page, choose_scale(page, request["long_side"]))

    def _open(self, path: str, password: str) -> _OpenPdf:
        file = _CountingFile(io.FileIO(path))
        if self._pdf is not None:
            is_same_file = self._pdf.stamp == FileStamp.of(file.fileno())
            if is_same_file and self._pdf.is_fresh:
                file.close()
                return self._pdf
            self._pdf.close()
            self._pdf = None
        self._unsupported_features.clear()
        self._pdf = _OpenPdf(file, password)
        return self._pdf


def _text_layer(pdf: _OpenPdf, index: int, is_portfolio: bool) -> Json:
    with closing(pdf.load_page(index)) as page:
        fields = read_fields(page, pdf.document.formenv)
        # Flattening removes the annotations that these two read.
        links = read_links(pdf.document, page)
        notes = read_notes(page)
        pdf.is_altered = True  # in case the next call fails half way
        pdf.is_altered = flatten_annotations(pdf.document, page, index)
        layer = read_text(page, links)
    return {
        "words": layer.words,
        "size": layer.graphics.size,
        "text": layer.text,
        "rotation": layer.rotation,
        "fields": fields,
        "notes": notes,
        "problems": [*omissions_of_file(pdf.document, index, is_portfolio), *layer.problems],
        PAYLOAD: layer.graphics.tobytes(),
    }


def _attachment(pdf: _OpenPdf, index: int | None, position: int) -> Json:
    if index is None:
        return _content(pdf.document.get_attachment(position))
    with closing(pdf.load_page(index)) as page:
        return _content(next(islice(pinned_files(page), position, None)))


def _content(attachment: pdfium.PdfAttachment) -> Json:
    size = ctypes.c_ulong()
    if not raw.FPDFAttachment_GetFile(attachment, None, 0, size):
        return {"error": "the PDF only names it, and does not hold it. Ask its author for it"}
    if size.value > LARGEST_ATTACHMENT:
        limit = LARGEST_ATTACHMENT >> 20
        return {"error": f"it has more than {limit} MiB. Save it from a PDF viewer"}
    return {PAYLOAD: bytes(attachment.get_data()) if size.value else b""}


def _render(page: pdfium.PdfPage, scale: float) -> Json:
    bitmap = page.render(scale=scale, rev_byteorder=True, force_bitmap_format=raw.FPDFBitmap_BGR)
    return {
        "width": bitmap.width,
        "height": bitmap.height,
        "stride": bitmap.stride,
        PAYLOAD: bytes(bitmap.buffer),
    }
