"""Loads the pixels and the text layer of a source's pages."""

import math
from collections.abc import Callable
from typing import BinaryIO

from PIL.Image import Image, Resampling

from lorgnette.documents.sources import tiff
from lorgnette.documents.sources.contents import Contents
from lorgnette.documents.sources.layer_cache import LayerCache
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.sources.source import Source
from lorgnette.documents.sources.text_layer import TextLayer
from lorgnette.inputs.media.images import open_image

# This is more than any model looks at, and a dozen such pages stay under a gigabyte.
_MOST_PIXELS = 1 << 24

# Decodes an image file, and returns what the function makes of the picture. The frontend has one
# that applies the limits on pixels and memory.
Decode = Callable[[BinaryIO, Callable[[Image], Image]], Image]


def _decode_with_default_limits(file: BinaryIO, use: Callable[[Image], Image]) -> Image:
    return use(open_image(file))


class PageLoader:
    """Pages count from 1. A page that cannot be loaded raises InputError."""

    def __init__(self, pdfs: PdfReader, decode: Decode = _decode_with_default_limits) -> None:
        self._pdfs = pdfs
        self._decode = decode
        self._layers = LayerCache()

    def image(
        self, source: Source, number: int, long_side: int | None = None, *, unscaled: bool = False
    ) -> Image:
        """`long_side` is the size at which to render a PDF's page.

        An image keeps its own size, but a huge one is scaled down unless it must be `unscaled`.
        """
        with source.unchanged():
            if source.file_type == "pdf":
                return self._pdfs.render(source.path, number - 1, long_side)
            if source.file_type == "tiff":
                file = tiff.open_page(source.path, number - 1)
            else:
                file = source.path.open("rb")
            with file:
                return self._decode(file, _as_it_is if unscaled else _scaled_down)

    def text_layer(self, source: Source, number: int) -> TextLayer:
        if source.file_type != "pdf":
            return TextLayer()
        key = (source.digest, number)
        layer = self._layers.get(key)
        if layer is None:
            with source.unchanged():
                layer = self._pdfs.text_layer(source.path, number - 1)
            self._layers.put(key, layer)
        return layer

    def contents(self, source: Source) -> Contents:
        if source.file_type != "pdf":
            return Contents()
        with source.unchanged():
            return self._pdfs.contents(source.path)


def rotated(image: Image, degrees: int) -> Image:
    """Turns an image clockwise."""
    return image.rotate(-degrees, expand=True) if degrees else image


def _as_it_is(image: Image) -> Image:
    return image


def _scaled_down(image: Image) -> Image:
    scale = math.sqrt(_MOST_PIXELS / (image.width * image.height))
    if scale >= 1:
        return image
    size = (math.ceil(image.width * scale), math.ceil(image.height * scale))
    return image.resize(size, Resampling.LANCZOS)
