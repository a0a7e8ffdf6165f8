"""Cache keys, and the digests of files."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np


def digest(*fields: bytes | memoryview) -> bytes:
    """Hashes each field with its length, so that no two lists of fields share a key."""
    state = hashlib.sha256()
    for field in fields:
        state.update(memoryview(field).nbytes.to_bytes(8, "little"))
        state.update(field)
    return state.digest()


def integers(values: Iterable[int]) -> bytes:
    return np.fromiter(values, dtype="<i8").tobytes()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
