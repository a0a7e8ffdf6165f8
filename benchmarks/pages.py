"""The pages under test, as the same pixels for every engine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL.Image import Image, fromarray

from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.sources.selection import Selection
from lorgnette.documents.sources.source import Source, open_source


@dataclass(frozen=True)
class Page:
    name: str
    image: Image
    text_layer: str  # This is empty for scans and images, which therefore have no word F1.


def open_file(path: Path, pdfs: PdfReader) -> Source:
    """Exits if the file cannot be read, because a figure without its pages would mislead."""
    source = open_source(path, Selection(), pdfs)
    if source.error is not None:
        raise SystemExit(f"{path}: {source.error}")
    return source


def load_pages(files: Sequence[Path]) -> list[Page]:
    pages = []
    with PdfReader() as pdfs:
        loader = PageLoader(pdfs)
        for path in files:
            source = open_file(path, pdfs)
            for number in source.pages:
                image = loader.image(source, number)
                text_layer = loader.text_layer(source, number).text
                pages.append(Page(f"{path.name}:{number}", image, text_layer))
    return pages


def noise(size: tuple[int, int]) -> Image:
    """Returns a page for random weights. It is noise, because equal tiles are encoded only once."""
    width, height = size
    return fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


def save_pngs(images: Iterable[Image], folder: Path) -> list[str]:
    """Returns the files' paths. They are named by number, from 1."""
    files = []
    for number, image in enumerate(images, 1):
        path = folder / f"{number}.png"
        image.save(path, compress_level=1)
        files.append(str(path))
    return files
