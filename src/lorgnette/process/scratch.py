"""A private folder in TMPDIR that outlasts the cleaners of old temporary files."""

import fcntl
import os
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path


class ScratchFolder:
    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="lorgnette-"))
        self._descriptor: int | None = _open_and_lock(self.path)
        self._lock = threading.Lock()

    def ensure(self) -> Path:
        """Returns the path, after making the folder again if a cleaner has removed it."""
        with self._lock:
            if self._descriptor is not None and not _is_at(self.path, self._descriptor):
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                descriptor = _open_and_lock(self.path)
                os.close(self._descriptor)
                self._descriptor = descriptor
        return self.path

    def remove(self) -> None:
        """Removes the folder for good."""
        with self._lock:
            descriptor = self._descriptor
            self._descriptor = None
        if descriptor is not None:
            shutil.rmtree(self.path, ignore_errors=True)
            os.close(descriptor)


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.lstat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _open_and_lock(path: Path) -> int:
    # While the folder was gone, another user could have put a link or a folder under its name.
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    if os.fstat(descriptor).st_uid != _owner_of_new_files(path.parent):
        os.close(descriptor)
        raise PermissionError(f"Another user has taken {path}. Restart with a private TMPDIR.")
    # systemd-tmpfiles leaves a locked folder alone. Not every file system has locks.
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return descriptor


def _owner_of_new_files(folder: Path) -> int:
    """On a network file system or a mounted Windows drive, this may not be our own user."""
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.fstat(file.fileno()).st_uid
