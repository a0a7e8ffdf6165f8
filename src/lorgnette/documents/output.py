"""The output folder: which file each source gets, and writing it whole or not at all."""

import hashlib
import io
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from PIL.Image import Image

from lorgnette.core.errors import InputError
from lorgnette.core.hashing import file_digest
from lorgnette.documents.record import Record
from lorgnette.documents.sources import STATE, Source

log = logging.getLogger(__name__)


class Folder:
    def __init__(
        self, root: Path, record: Record, places: Mapping[Path, Path], suffix: str
    ) -> None:
        """`places` has each input's path under the root. Case is ignored in names, as some disks ignore it."""
        self._root, self._record, self._places, self._suffix = root, record, places, suffix
        self._stems = Counter(
            str(place.parent / place.stem).casefold() for place in places.values()
        )
        self._taken = set(map(_identity, places))

    def claim(self, source: Source) -> Path:
        """The file that it had last time; else x.md where that is unambiguous, then x.pdf.md, then x.pdf-2.md."""
        place = self._places[source.path]
        short = [place.stem] if self._stems[str(place.parent / place.stem).casefold()] == 1 else []
        names = chain(short, [place.name], (f"{place.name}-{n}" for n in count(2)))
        fresh = (self._root / place.parent / f"{_shortened(name)}.{self._suffix}" for name in names)
        earlier = (
            self._root / os.fsdecode(path)
            for path in self._record.outputs_of(self._relative(source.path))
        )
        fitting = (path for path in earlier if path.suffix == f".{self._suffix}" and path.exists())
        foreign = None
        for target in chain(fitting, fresh):
            with _explained(target):
                if _identity(target) in self._taken:
                    continue
                if self._is_free(target, source):
                    break
            foreign = foreign or target
        if foreign and not target.exists():
            log.warning(
                "%s is another file's, or was edited, so %s goes to %s.",
                foreign,
                source.path,
                target,
            )
        self._taken.add(_identity(target))
        return target

    @contextmanager
    def writing(
        self, target: Path, source: Source, keep: Callable[[], bool]
    ) -> Iterator[Callable[[bytes], None]]:
        """`target` holds its old content or all of the new, whenever the process or the machine stops."""
        with _explained(target):
            file = (temporary := self._root / STATE / "unfinished" / "text").open("wb", buffering=0)

        def write(content: bytes) -> None:
            with _explained(target):
                while content:
                    content = content[file.write(content) :]

        with file:
            yield write
        if not keep():
            return
        with _explained(target):
            if not self._is_free(
                target, source
            ):  # it was edited, or appeared, while the pages were read
                target = self.claim(source)
            self._record.will_write(*self._row(target, temporary, source))
            if not (target.exists() and file_digest(target) == file_digest(temporary)):
                _settle(temporary, target)

    def save_picture(self, target: Path, number: int, picture: Image) -> str:
        """Its path from `target`. The name comes from its content, so it replaces nothing."""
        picture.save(file := io.BytesIO(), "PNG")
        name = f"{target.stem}_pictures/page-{number}-{hashlib.sha256(file.getvalue()).hexdigest()[:12]}.png"
        with _explained(target.parent / name):
            if not (target.parent / name).exists():
                (temporary := self._root / STATE / "unfinished" / "picture").write_bytes(
                    file.getvalue()
                )
                _settle(temporary, target.parent / name)
        return name

    def _is_free(self, target: Path, source: Source) -> bool:
        if not os.path.lexists(target):
            return True
        try:
            return target.is_file() and self._record.wrote(*self._row(target, target, source))
        except PermissionError:  # someone else's
            return False

    def _row(self, target: Path, content: Path, source: Source) -> tuple[bytes, str, bytes, str]:
        path = os.fsencode(target.relative_to(self._root))
        return path, file_digest(content), self._relative(source.path), source.digest

    def _relative(self, path: Path) -> bytes:
        return os.fsencode(os.path.relpath(os.path.realpath(path), os.path.realpath(self._root)))


def _identity(path: Path) -> str:
    return os.path.realpath(path).casefold()


def _shortened(name: str) -> str:
    """Leaves room for a suffix in a file system's 255 bytes."""
    while len(os.fsencode(name)) > 230:
        name = name[: len(name) // 2] + name[len(name) // 2 + 1 :]
    return name


def _settle(temporary: Path, target: Path) -> None:
    _sync(temporary)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary.replace(target)
    with suppress(OSError):  # some file systems cannot sync a folder
        _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _explained(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {target} ({error.strerror}). Make room, or choose another -o."
        ) from None
