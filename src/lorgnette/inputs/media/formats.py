"""Which decoder reads a file, judged by its content, and what to say of a file that none reads."""

import importlib
from contextlib import suppress
from typing import BinaryIO

from PIL import Image, UnidentifiedImageError

from lorgnette.core.errors import InputError

# Pillow has many more decoders. Some are little tested, and one runs Ghostscript.
FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "AVIF", "GIF", "BMP", "PPM")

_HEAD_BYTES = 1024
_HEIC_BRAND_BYTES = slice(4, 12)
_HEIC_BRANDS = (
    b"ftypheic",
    b"ftypheix",
    b"ftyphevc",
    b"ftypheim",
    b"ftypheis",
    b"ftypmif1",
    b"ftypmsf1",
)
_HTML_REFUSAL = "This is an HTML page, not an image. Check the address that it came from."
_REFUSALS_BY_SIGNATURE = {
    b"%pdf-": (
        "This is a PDF, not an image. Read it with `lorgnette convert`, or render its pages first."
    ),
    b"<html": _HTML_REFUSAL,
    b"<!doctype html": _HTML_REFUSAL,
    b"ftypjp2 ": "JPEG 2000 is not supported. Save it as PNG or TIFF first.",
    b"ftypjxl ": "JPEG XL is not supported. Save it as PNG or TIFF first.",
    b"<svg": "SVG is not supported. Render it to PNG first.",
    b"%!ps": "EPS and PostScript are not supported. Render the file to PNG first.",
}


class UnknownFormatError(InputError):
    """No decoder recognizes the file."""


def read_header(file: BinaryIO) -> Image.Image:
    """Returns the file's image, whose pixels are not yet decoded."""
    head = file.read(_HEAD_BYTES)
    if not head:
        raise InputError("The image is empty: it has 0 bytes.")
    Image.init()
    installed_formats = [name for name in FORMATS if name in Image.OPEN]
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=installed_formats)
    if head[_HEIC_BRAND_BYTES] in _HEIC_BRANDS:
        _register_heic_decoder()
        return Image.open(file, formats=["HEIF"])
    for signature, refusal in _REFUSALS_BY_SIGNATURE.items():
        if signature in head.lower():
            raise InputError(refusal)
    raise UnknownFormatError(
        f"The image is damaged or in an unsupported format. Save it as one of {', '.join(FORMATS)}."
    )


def _register_heic_decoder() -> None:
    try:
        importlib.import_module("pillow_heif").register_heif_opener()
    except ImportError:
        raise InputError(
            "HEIC needs a decoder. Run `pip install pillow-heif`, or save it as JPEG."
        ) from None
