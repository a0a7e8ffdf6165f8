"""Cache keys."""

import hashlib
from collections.abc import Iterable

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
