"""Opens one page of a TIFF without walking through the pages before it.

A TIFF's header points to the first page's directory, and each directory points to the next. Pillow
follows that chain from the start for every page that it opens, so a long fax would take quadratic
time. Here the chain is followed once, and Pillow is shown a file that has only the wanted page.
"""

import io
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal, NamedTuple

from lorgnette.core.errors import InputError
from lorgnette.documents.sources.stamp import FileStamp

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class _Layout(NamedTuple):
    """How one variant of TIFF writes its numbers."""

    byte_order: Literal["little", "big"]
    pointer_bytes: int  # The header's pointer also starts at this offset.
    count_bytes: int  # of the number of entries that starts a directory
    entry_bytes: int


_LAYOUTS = {
    b"II*\0": _Layout("little", 4, 2, 12),
    b"MM\0*": _Layout("big", 4, 2, 12),
    b"II+\0": _Layout("little", 8, 8, 20),  # BigTIFF
    b"MM\0+": _Layout("big", 8, 8, 20),
    # Some programs write the version number in the wrong byte order, and Pillow reads those too.
    b"II\0*": _Layout("little", 4, 2, 12),
    b"MM*\0": _Layout("big", 4, 2, 12),
}


_SUBFILE_TYPE_TAG = 254
_SHORT = 3  # the type of an entry of two bytes; the tag's proper type has four
_REDUCED_OR_MASK = 0b101  # Such an image is a thumbnail or the transparency of another.


class _Directory(NamedTuple):
    offset: int
    next_pointer_offset: int


def is_tiff(head: bytes) -> bool:
    return head[:4] in _LAYOUTS


def count_pages(path: Path) -> int:
    _, directories = _index(path, FileStamp.of(path))
    return len(directories)


def open_page(path: Path, index: int) -> BinaryIO:
    """Returns a TIFF of one page. Pages count from 0."""
    layout, directories = _index(path, FileStamp.of(path))
    directory = directories[index]
    first_pointer = directory.offset.to_bytes(layout.pointer_bytes, layout.byte_order)
    no_next_page = bytes(layout.pointer_bytes)
    patches = {layout.pointer_bytes: first_pointer, directory.next_pointer_offset: no_next_page}
    return io.BufferedReader(_PatchedFile(path, patches))


@lru_cache(maxsize=16)
def _index(path: Path, stamp: FileStamp) -> tuple[_Layout, list[_Directory]]:
    """`stamp` is part of the cache's key, so that a changed file is indexed again."""
    damaged = InputError("The image is truncated or damaged. Save it again.")
    with path.open("rb") as file:
        layout = _LAYOUTS.get(file.read(4))
        if layout is None:
            raise damaged

        def read_number(offset: int, size: int) -> int:
            if offset + size > stamp.size:
                raise damaged
            file.seek(offset)
            return int.from_bytes(file.read(size), layout.byte_order)

        def is_page(offset: int) -> bool:
            entry = offset + layout.count_bytes  # Tags are sorted, and this one is the lowest.
            if read_number(entry, 2) != _SUBFILE_TYPE_TAG:
                return True
            size = 2 if read_number(entry + 2, 2) == _SHORT else 4
            return not read_number(entry + 4 + layout.pointer_bytes, size) & _REDUCED_OR_MASK

        directories: dict[int, _Directory] = {}
        offset = read_number(layout.pointer_bytes, layout.pointer_bytes)
        while offset != 0 and offset not in directories:  # A damaged chain may loop.
            entries = read_number(offset, layout.count_bytes)
            pointer_offset = offset + layout.count_bytes + entries * layout.entry_bytes
            directories[offset] = _Directory(offset, pointer_offset)
            if pointer_offset == stamp.size:
                break  # Some programs leave out the last, empty pointer.
            offset = read_number(pointer_offset, layout.pointer_bytes)
        pages = [directory for directory in directories.values() if is_page(directory.offset)]
    if not directories:
        raise damaged
    return layout, pages or list(directories.values())


class _PatchedFile(io.FileIO):
    """A file that reads as if some of its bytes were replaced."""

    def __init__(self, path: Path, patches: dict[int, bytes]) -> None:
        super().__init__(path)
        self._patches = patches

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        start = self.tell()
        count = super().readinto(buffer) or 0
        view = memoryview(buffer)
        for patch_offset, patch in self._patches.items():
            for offset, byte in enumerate(patch, patch_offset):
                if start <= offset < start + count:
                    view[offset - start] = byte
        return count
