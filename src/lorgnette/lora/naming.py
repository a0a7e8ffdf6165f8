"""What messages call an adapter."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lorgnette.core.errors import CheckpointError, InputError

# The cache keeps a repository's files in models--OWNER--NAME/snapshots/COMMIT.
_CACHE_PATH = re.compile(r"models--(?P<repository>[^/]+)/snapshots/[^/]+(?P<subfolder>/.*)?")


def display_name(folder: Path) -> str:
    """Returns an adapter's hub id if it is in the hub's cache, or else its folder's name."""
    return cached_hub_id(folder.as_posix()) or folder.resolve().name


def cached_hub_id(path: str) -> str | None:
    """Returns the hub id, with any subfolder, that a path into the hub's cache stands for."""
    match = _CACHE_PATH.search(path)
    if match is None:
        return None
    return match["repository"].replace("--", "/") + (match["subfolder"] or "").rstrip("/")


@contextmanager
def errors_name_the_adapter(folder: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, CheckpointError) as error:
        raise InputError(f"Adapter {display_name(folder)} is refused. {error}") from None
    except OSError as error:
        name = display_name(folder)
        raise InputError(f"Cannot read adapter {name} ({error}). Check its files.") from None
