"""What a conversion's workers need of the driver's node: its files, and a memory that outlasts them."""

import subprocess
import tempfile
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from lorgnette.core.errors import InputError
from lorgnette.core.hashing import file_digest
from lorgnette.documents.sources import Source

_PIECE = 16 << 20  # bytes
_KEPT = 2  # a file is needed only while a page is rendered, and pages come nearly in order


class Desk:
    """An actor. Work that began and never ended has lost its worker."""

    def __init__(self) -> None:
        self._begun = Counter[Hashable]()

    def begin(self, work: Hashable) -> None:
        self._begun[work] += 1

    def end(self, work: Hashable) -> None:
        del self._begun[work]

    def deaths(self, works: list[Hashable]) -> list[int]:
        return [self._begun[work] for work in works]

    def read(self, path: Path, offset: int) -> bytes | OSError:
        try:
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(_PIECE)
        except OSError as error:
            return error


class Files:
    """A worker's view of the inputs: its node's own file if that has the same content, or else a copy."""

    def __init__(self, desk: Any) -> None:
        self._desk, self._folder = desk, Path(tempfile.mkdtemp(prefix="lorgnette-"))
        self._recent: dict[str, Path] = {}  # by digest, the latest last
        # Ray ends a worker, and its children, without warning. So an orphan removes the copies when its pipe closes.
        command = ["sh", "-c", 'exec 3<&0; (cat <&3; rm -rf "$0") &', str(self._folder)]
        self._sweeper = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)

    def local(self, source: Source) -> Source:
        path = self._recent.pop(source.digest, None) or (
            source.path if _holds(source) else self._fetch(source)
        )
        self._recent[source.digest] = path
        for digest in list(self._recent)[:-_KEPT]:
            del self._recent[digest]
            (self._folder / digest).unlink(missing_ok=True)
        return replace(source, path=path)

    def _fetch(self, source: Source) -> Path:
        path = self._folder / source.digest
        try:
            with path.open("wb") as file:
                while piece := ray.get(self._desk.read.remote(source.path, file.tell())):
                    if isinstance(piece, OSError):
                        raise InputError(
                            f"cannot be read ({piece.strerror}). Check the path and its permissions"
                        )
                    file.write(piece)
            if not _holds(replace(source, path=path)):
                raise InputError("changed while it was being converted. Convert it again")
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        return path


def _holds(source: Source) -> bool:
    with suppress(OSError):
        return source.path.is_file() and file_digest(source.path) == source.digest
    return False
