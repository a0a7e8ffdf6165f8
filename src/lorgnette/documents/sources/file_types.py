"""What a file is, judged by its content."""

import codecs
import zipfile
from pathlib import Path

_HEAD_BYTES = 1024  # Viewers accept this many other bytes before a PDF's header.

_PDF_HEADER = b"%PDF-"
_IMAGE_STARTS = (b"\xff\xd8", b"\x89PNG", b"II*", b"MM\0", b"GIF8")
_IMAGE_BRANDS = (b"WEBP", b"avif", b"heic", b"mif1")  # at bytes 8 to 12
_EXPORT = "Export it as a PDF"
# These formats are all ZIP archives, which a file inside tells apart.
_ZIP_MEMBERS = {
    "word/document.xml": "a Word document",
    "xl/workbook.xml": "an Excel workbook",
    "ppt/presentation.xml": "a PowerPoint presentation",
    "content.xml": "an OpenDocument file",
    "META-INF/container.xml": "an EPUB book",
}
_OTHER_STARTS = {
    b"\xd0\xcf\x11\xe0": "an older or encrypted Microsoft Office file",
    b"{\\rtf": "an RTF document",
}


def read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def is_image(head: bytes) -> bool:
    """Knows the common formats. Only a decoder can say that a file is no image at all."""
    return head.startswith(_IMAGE_STARTS) or head[8:12] in _IMAGE_BRANDS


def is_pdf(head: bytes) -> bool:
    # An image's metadata may mention the PDF that it was made from.
    return _PDF_HEADER in head and not is_image(head)


def starts_like_a_document(head: bytes) -> bool:
    """Stricter than `is_pdf`, since any text about PDFs may hold their header."""
    return head.startswith(_PDF_HEADER) or is_image(head)


def describe(path: Path, head: bytes) -> str | None:
    """Says what a file is that is neither a PDF nor an image, and what to do. None if unknown."""
    for start, name in _OTHER_STARTS.items():
        if head.startswith(start):
            return f"is {name}, not a PDF or an image. {_EXPORT}"
    if head.startswith(b"PK\x03\x04"):
        return _describe_zip(path)
    if is_text(head):
        return "is a text file, not a PDF or an image. It needs no conversion"
    return None


def _describe_zip(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            members = set(archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        members = set()
    for member, name in _ZIP_MEMBERS.items():
        if member in members:
            return f"is {name}, not a PDF or an image. {_EXPORT}"
    return "is a ZIP archive, not a PDF or an image. Unpack it, and convert the files inside"


def is_text(head: bytes) -> bool:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return True
    # In UTF-8 and in the older 8-bit encodings, text has no control characters but whitespace.
    return all(byte >= 0x20 or byte in b"\t\n\f\r" for byte in head)
