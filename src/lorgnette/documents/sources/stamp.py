"""Tells, without reading a file, whether it is still the same."""

import os
from pathlib import Path
from typing import NamedTuple, Self


class FileStamp(NamedTuple):
    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # This one moves even when a program puts the modification time back.

    @classmethod
    def of(cls, file: Path | int) -> Self:
        """Takes a path, or the descriptor of an open file."""
        status = os.stat(file)  # noqa: PTH116
        return cls(
            status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        )
