"""Writes files so that each appears whole or not at all, whenever the machine stops."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lorgnette.core.errors import InputError


def move_into_place(temporary: Path, target: Path) -> None:
    """`temporary` is a file, or a folder of files, on the same disk as `target`."""
    if temporary.is_dir():
        for file in temporary.iterdir():
            _sync(file)
    else:
        _sync(temporary)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary.replace(target)
    with suppress(OSError):  # Some file systems cannot sync a folder.
        _sync(target.parent)


def write_whole(target: Path, content: bytes) -> None:
    """Until the new content is all on disk, any earlier file stays as it is."""
    temporary = target.with_name(f".{target.name}.part")
    try:
        temporary.write_bytes(content)
        move_into_place(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def write_errors(target: Path, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {target} ({error.strerror}). {remedy}") from None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
