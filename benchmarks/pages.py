"""The pages under test, as the same pixels for every engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL.Image import Image

from lorgnette.documents.pdf import PdfReader
from lorgnette.documents.selection import Selection
from lorgnette.documents.sources import inspect


@dataclass(frozen=True)
class Page:
    name: str
    image: Image
    text_layer: str  # empty for scans and images, which then have no word F1


def load_pages(files: Sequence[Path]) -> list[Page]:
    pages = []
    with PdfReader() as pdfs:
        for path in files:
            source = inspect(path, Selection(), pdfs)
            if source.problem:
                raise SystemExit(f"{path}: {source.problem}")
            for number in source.pages:
                text = pdfs.text(path, number - 1) if source.is_pdf else ""
                pages.append(Page(f"{path.name}:{number}", source.image(number, pdfs), text))
    return pages
