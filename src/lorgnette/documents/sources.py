"""Input files as numbered pages of pixels."""

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PIL.Image import Image, Resampling

from lorgnette.core.errors import InputError
from lorgnette.core.hashing import file_digest
from lorgnette.documents.pdf import PdfReader
from lorgnette.documents.selection import Selection
from lorgnette.documents.witness import Layer
from lorgnette.inputs.media.images import count_pages, open_image

STATE = ".lorgnette"  # the folder of a job's record
_IMAGE_STARTS = (
    b"\xff\xd8",
    b"\x89PNG",
    b"II*",
    b"MM\0",
    b"GIF8",
)  # their metadata may mention a PDF
_SUFFIXES = re.compile(
    r"\.(pdf|png|jpe?g|jfif|jp2|jxl|tiff?|webp|avif|hei[cf]|gif|bmp|p[bgpn]m)", re.IGNORECASE
)
_OUR_PICTURE = re.compile(r"_pictures/page-\d+-[0-9a-f]{12}\.png$")
_MOST_PIXELS = (
    1 << 24
)  # more than any model looks at, while a dozen pages in flight stay under a gigabyte

Decode = Callable[[Path, int, Callable[[Image], Image]], Image]


@dataclass(frozen=True, eq=False)
class Source:
    path: Path
    is_pdf: bool = False
    pages: Sequence[int] = ()  # the numbers to convert, from 1
    problem: str | None = None  # why the file, or some of the pages asked for, cannot be converted
    digest: str = ""  # of its content

    def image(
        self,
        number: int,
        pdfs: PdfReader,
        long_side: int | None = None,
        decode: Decode | None = None,
    ) -> Image:
        if self.is_pdf:
            return pdfs.render(self.path, number - 1, long_side)
        return (
            decode(self.path, number - 1, _bounded)
            if decode
            else _bounded(open_image(self.path, number - 1))
        )

    def layer(self, number: int, pdfs: PdfReader) -> Layer:
        return pdfs.layer(self.path, number - 1) if self.is_pdf else Layer()


def _bounded(image: Image) -> Image:
    if (scale := math.sqrt(_MOST_PIXELS / (image.width * image.height))) >= 1:
        return image
    return image.resize(
        (math.ceil(image.width * scale), math.ceil(image.height * scale)), Resampling.LANCZOS
    )


def upright(image: Image, turn: int) -> Image:
    return image.rotate(-turn, expand=True) if turn else image


def inspect(path: Path, selection: Selection, pdfs: PdfReader) -> Source:
    """Never raises for a bad file, which must cost only itself."""
    try:
        if not (head := _head(path)):
            raise InputError("is empty. Download or export it again")
        is_pdf = b"%PDF-" in head and not _is_image(head)
        if not is_pdf and not _is_image(head) and path.suffix.lower() == ".pdf":
            raise InputError(
                "is not a PDF, despite its name. Open it to see what it is, and export it as one"
            )
        count = pdfs.count(path) if is_pdf else count_pages(path)
        digest = file_digest(path)
    except InputError as error:
        return Source(path, problem=str(error))
    except OSError as error:
        return Source(
            path, problem=f"cannot be read ({error.strerror}). Check the path and its permissions"
        )
    beyond = selection.beyond(count)
    problem = (
        f"ends at page {count}, so it has no page {beyond}. Change --pages" if beyond else None
    )
    return Source(path, is_pdf, tuple(selection.within(count)), problem, digest)


def _head(path: Path) -> bytes:
    if path.is_dir():
        next(path.iterdir(), None)  # which raises if that is why it was not searched
        raise InputError("is a folder without PDFs or images. Check the path")
    if path.exists() and not path.is_file():
        raise InputError(
            "is a pipe or a device, which cannot be read twice. Save it to a file first"
        )
    with path.open("rb") as file:
        return file.read(1024)  # viewers accept other bytes before a PDF's header


def _is_image(head: bytes) -> bool:
    return head.startswith(_IMAGE_STARTS) or head[8:12] in (b"WEBP", b"avif", b"heic", b"mif1")


def find(inputs: Sequence[Path]) -> tuple[dict[Path, Path], list[Path]]:
    """The files to convert, each with its place under the output folder; and the others that folders hold."""
    found: dict[Path, Path] = {}
    skipped: list[Path] = []
    for given in inputs:
        paths: list[Path] = []
        for path in _walk(given, set()) if given.is_dir() else ():
            (paths if _is_document(path) else skipped).append(path)
        own = Path(given.resolve().name) if len(inputs) > 1 else Path()  # keeps two folders apart
        found |= {path: own / path.relative_to(given) for path in paths} or {
            given: Path(given.name)
        }
    return found, skipped


def _walk(folder: Path, seen: set[str]) -> Iterator[Path]:
    """Follows links, each folder once. One that cannot be listed is yielded itself, to be reported."""
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    try:
        paths = sorted(folder.iterdir(), key=_natural)
    except OSError:
        yield folder
        return
    for path in paths:
        if path.name != STATE and not _OUR_PICTURE.search(str(path)):
            yield from _walk(path, seen) if os.path.isdir(path) else [path]  # noqa: PTH112 (it never raises)


def _natural(path: Path) -> tuple[str, str]:
    """So that page 2 comes before page 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), path.name.casefold()), path.name


def _is_document(path: Path) -> bool:
    if path.name.startswith("._"):  # macOS keeps another file's attributes in it
        return False
    with suppress(OSError):
        if not _SUFFIXES.fullmatch(path.suffix):
            return path.is_dir() or (
                path.is_file() and ((head := _head(path)).startswith(b"%PDF-") or _is_image(head))
            )
    return True
