"""The pages under test, as the same pixels for every engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL.Image import Image

from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.sources.selection import Selection
from lorgnette.documents.sources.source import open_source


@dataclass(frozen=True)
class Page:
    name: str
    image: Image
    text_layer: str  # empty for scans and images, which then have no word F1


def load_pages(files: Sequence[Path]) -> list[Page]:
    pages = []
    with PdfReader() as pdfs:
        for path in files:
            source = open_source(path, Selection(), pdfs)
            if source.error:
                raise SystemExit(f"{path}: {source.error}")
            for number in source.pages:
                text = PageLoader(pdfs).text_layer(source, number).text
                pages.append(
                    Page(f"{path.name}:{number}", PageLoader(pdfs).image(source, number), text)
                )
    return pages
