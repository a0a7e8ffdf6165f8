"""Cache keys, and the digests of files."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np


def digest(*fields: bytes | memoryview) -> bytes:
    """Hashes each field with its length, so that no two lists of fields share a key."""
    hasher = hashlib.sha256()
    for field in fields:
        length = memoryview(field).nbytes
        hasher.update(length.to_bytes(8, "little"))
        hasher.update(field)
    return hasher.digest()


def integers(values: Iterable[int]) -> bytes:
    """Packs integers as a field for `digest`, in the same way on every machine."""
    return np.fromiter(values, dtype="<i8").tobytes()


def file_digest(path: Path) -> str:
    """Returns the SHA-256 of a file's content in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
