"""What a request holds while it is read: a folder for its downloads, and its share of the memory for images."""

import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Self

from lorgnette.core.errors import InputError


class RequestScope:
    """Keeps downloads until their tiles are cut. Closing it, from any thread, stops the work that uses it."""

    def __init__(self, parent: Path | None = None) -> None:
        self._parent = parent
        self._folder: str | None = None
        self._closed = False
        self._wakers: list[Callable[[], object]] = []
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed, folder, self._folder = True, self._folder, None
            for wake in self._wakers:
                wake()
        if folder:  # large files are slow to remove, and an event loop may be calling
            threading.Thread(target=shutil.rmtree, args=(folder, True), daemon=False).start()

    def check(self) -> None:
        if self._closed:
            raise InputError("The request was cancelled.")

    def new_file(self) -> IO[bytes]:
        with self._lock:
            self.check()
            self._folder = self._folder or tempfile.mkdtemp(prefix="lorgnette-", dir=self._parent)
            return tempfile.NamedTemporaryFile(dir=self._folder, delete=False)

    @contextmanager
    def waking(self, wake: Callable[[], object]) -> Iterator[None]:
        """Closing calls `wake`, which must end the wait within and must not block."""
        with self._lock:
            self.check()
            self._wakers.append(wake)
        try:
            yield
        finally:
            with self._lock:
                self._wakers.remove(wake)
        self.check()


class Budget:
    """Lets threads in, in order, while what they hold is within a capacity. One alone may exceed it."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._held = capacity, 0
        self._line: deque[tuple[threading.Event, int]] = deque()
        self._lock = threading.Lock()

    @contextmanager
    def hold(self, amount: int, scope: RequestScope) -> Iterator[None]:
        place = (turn := threading.Event(), amount)
        try:
            with self._lock:
                self._line.append(place)
                self._admit()
            with scope.waking(turn.set):
                turn.wait()
            yield
        finally:
            with self._lock:
                if place in self._line:
                    self._line.remove(place)
                else:
                    self._held -= amount
                self._admit()

    def _admit(self) -> None:
        while self._line and (not self._held or self._held + self._line[0][1] <= self._capacity):
            turn, amount = self._line.popleft()
            self._held += amount
            turn.set()
