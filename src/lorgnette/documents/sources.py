"""Input files as numbered pages of pixels."""

from dataclasses import dataclass
from pathlib import Path

from PIL.Image import Image

from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.documents.pdf import PdfReader
from lorgnette.documents.selection import Selection
from lorgnette.inputs.images import count_pages, open_image

_IMAGE_STARTS = (b"\xff\xd8", b"\x89PNG", b"II*", b"MM\0", b"GIF8", b"RIFF")  # their metadata may mention a PDF


@dataclass(frozen=True, eq=False)
class Source:
    path: Path
    is_pdf: bool = False
    pages: tuple[int, ...] = ()  # the numbers to convert, from 1
    problem: str | None = None  # why the file, or some of the pages asked for, cannot be converted

    def image(
        self, number: int, pdfs: PdfReader, long_side: int | None = None, max_pixels: int = Limits.image_pixels
    ) -> Image:
        if self.is_pdf:
            return pdfs.render(self.path, number - 1, long_side)
        return open_image(self.path, page=number - 1, max_pixels=max_pixels)


def inspect(path: Path, selection: Selection, pdfs: PdfReader) -> Source:
    """Never raises for a bad file, which must cost only itself."""
    try:
        is_pdf = _is_pdf(path)
        count = pdfs.count(path) if is_pdf else count_pages(path)
    except InputError as error:
        return Source(path, problem=str(error))
    except OSError as error:
        return Source(path, problem=f"cannot be read ({error.strerror}). Check the path and its permissions")
    beyond = selection.beyond(count)
    problem = f"ends at page {count}, so it has no page {beyond}. Change --pages" if beyond else None
    return Source(path, is_pdf, tuple(selection.within(count)), problem)


def _is_pdf(path: Path) -> bool:
    if path.is_dir():
        raise InputError(f"is a folder. Name its files, like {path / '*.pdf'}")
    if path.exists() and not path.is_file():
        raise InputError("is a pipe or a device, which cannot be read twice. Save it to a file first")
    with path.open("rb") as file:
        head = file.read(1024)  # viewers accept other bytes before a PDF's header
    if not head:
        raise InputError("is empty. Download or export it again")
    return b"%PDF-" in head and not head.startswith(_IMAGE_STARTS)
