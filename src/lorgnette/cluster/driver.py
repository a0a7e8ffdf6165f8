"""What a conversion's Ray workers need from the node that runs the command."""

import os
import tempfile
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import ray

from lorgnette.core.errors import InputError
from lorgnette.documents.sources.source import CHANGED, Source, unreadable

# Ray's handle to the `DriverActor`. Its methods are made at run time, so it has no useful type.
DriverHandle = Any

_CHUNK_BYTES = 16 << 20


class DriverActor:
    """Serves the input files, and remembers what each worker was doing when it died.

    A worker reports when it begins a piece of work and when it ends it. So if work has begun twice
    and never ended, two workers have died on it.
    """

    def __init__(self) -> None:
        self._begun: Counter[Hashable] = Counter()

    def begin(self, work: Hashable) -> None:
        self._begun[work] += 1

    def end(self, work: Hashable) -> None:
        del self._begun[work]

    def deaths(self, works: list[Hashable]) -> list[int]:
        return [self._begun[work] for work in works]

    def read_chunk(self, path: Path, offset: int) -> bytes | OSError:
        """Returns an error rather than raising it, because Ray would wrap it in one of its own."""
        try:
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(_CHUNK_BYTES)
        except OSError as error:
            return error


@dataclass(frozen=True)
class LocalInput:
    """An input as a worker can read it. A copy exists only as long as this object does."""

    source: Source
    copy: IO[bytes] | None = None


def local_input(source: Source, driver: DriverHandle) -> LocalInput:
    """Uses this node's own file if it has the driver's content, and otherwise fetches a copy."""
    if not source.has_changed():
        return LocalInput(source)
    # Ray ends a worker without warning. A file without a name is removed even then, and other
    # processes can still open it through /proc.
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    while chunk := ray.get(driver.read_chunk.remote(source.path, copy.tell())):
        if isinstance(chunk, OSError):
            raise unreadable(chunk)
        copy.write(chunk)
    copy.flush()
    fetched = replace(source, path=Path(f"/proc/{os.getpid()}/fd/{copy.fileno()}"))
    if fetched.has_changed():
        raise InputError(CHANGED)
    return LocalInput(fetched, copy)
