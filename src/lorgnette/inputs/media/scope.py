"""What one request holds while its inputs are read."""

import shutil
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from lorgnette.system.concurrency import CancellationToken


@dataclass(frozen=True)
class OwnFile:
    """An image that lorgnette wrote into a scope. The rules for a caller's paths do not apply."""

    path: Path


class RequestScope(CancellationToken):
    """A folder for a request's downloads, which wait there until their tiles are cut.

    Closing it, from any thread, cancels the work that uses it and removes the folder.
    """

    def __init__(self, parent: Path | None = None) -> None:
        super().__init__()
        self.downloaded_bytes = 0
        self._parent = parent
        self._folder: str | None = None
        self._folder_lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.cancel()
        with self._folder_lock:
            folder = self._folder
            self._folder = None
        if folder:
            # Large files are slow to remove, and the caller may be an event loop.
            options = {"ignore_errors": True}
            threading.Thread(
                target=shutil.rmtree, args=[folder], kwargs=options, daemon=False
            ).start()

    def new_file(self) -> IO[bytes]:
        with self._folder_lock:
            self.check()
            if self._folder is None:
                self._folder = tempfile.mkdtemp(prefix="lorgnette-", dir=self._parent)
            return tempfile.NamedTemporaryFile(dir=self._folder, delete=False)
