"""The parent's side of a child process. `child.py` is the other side.

The engine, the ranks of a split model, pdfium and the grammar compiler all run in a `Worker`.
"""

import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from lorgnette.system.channel import Channel, Codec

Json = dict[str, Any]

_STDERR = 2
_START_SECONDS = 120.0  # for a child's imports and set-up, on a machine that may be very busy
_EXIT_SECONDS = 2.0  # between a child's closing its socket and its exit status being known


class WorkerError(Exception):
    """The child process is gone. The text completes a sentence such as "The engine ..."."""


class WorkerTimeoutError(WorkerError):
    """The child process missed a deadline, and was killed."""


class Worker:
    """A child process that runs `main(parent)` of a module.

    It ends when it is closed or dropped, and when this process ends in any way. If this process
    was killed, the child first removes the folder `scratch`.
    """

    def __init__(self, module: str, codec: Codec, scratch: Path | None = None) -> None:
        ours, theirs = socket.socketpair()
        _open_connections.add(ours)
        # multiprocessing would run the user's script again in the child, so this starts a fresh
        # interpreter. -P keeps the files of the working folder from shadowing its modules.
        command = [sys.executable, "-P", "-m", "lorgnette.system.child"]
        command += [module, codec.value, str(theirs.fileno()), str(scratch or "")]
        with theirs:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # What a library prints must not land in a converted document.
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C then reaches only us, and we end the child.
                # OpenMP's default spin holds a core for milliseconds, which we need too.
                env={"GOMP_SPINCOUNT": "10000"} | dict(os.environ),
            )
        self._channel = Channel(ours, codec)
        self.close = close_once(self, partial(_end, self.process, ours))

    @property
    def pid(self) -> int:
        return self.process.pid

    def fileno(self) -> int:
        """The socket's descriptor, on which `select.poll` reports POLLHUP once the child ends."""
        return self._channel.connection.fileno()

    def send(self, message: object, timeout: float = math.inf) -> None:
        with self._explaining_failure():
            self._channel.send(message, time.monotonic() + timeout)

    def receive(self, timeout: float = math.inf) -> Any:
        with self._explaining_failure():
            return self._channel.receive(time.monotonic() + timeout)

    def call(self, request: object, timeout: float) -> Any:
        """Sends a request and returns the reply, both within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        self.send(request, timeout)
        return self.receive(deadline - time.monotonic())

    def kill(self) -> None:
        """Ends the child at once. Other threads that wait for it get a WorkerError."""
        self.process.kill()

    def cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)
        if self.process.returncode == -signal.SIGKILL:
            # Only the engine's and its ranks' causes are shown to users, hence this remedy.
            return (
                "was killed, perhaps for lack of memory. "
                "Restart it with more, or with a smaller model or KV cache."
            )
        if self.process.returncode is None:
            return "closed its connection. See its log, then restart it."
        return f"ended with status {self.process.returncode}. See its log, then restart it."

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            self.kill()
            raise WorkerTimeoutError("did not answer in time.") from None
        except ValueError:
            self.kill()
            raise WorkerError("sent something that is no message, and was ended.") from None
        except (EOFError, OSError):
            cause = self.cause_of_death()
            self.kill()  # It may have closed its socket and kept running.
            raise WorkerError(cause) from None


class RestartingWorker:
    """A `Worker` for native code that a stranger's input can crash or hang.

    It starts at the first call. A failure costs only that call, since the next one starts another
    process. Messages are JSON, and calls from several threads run one at a time. The module's
    `main` must use `child.answer_calls`, which receives what `setup` returns.
    """

    def __init__(self, module: str, setup: Callable[[], Json] = dict) -> None:
        self.worker: Worker | None = None
        self._module = module
        self._setup = setup
        self._lock = threading.Lock()
        self._closed = False

    def call(self, request: Json, timeout: float) -> Json:
        """Raises WorkerError if the child fails. Starting it does not count against `timeout`."""
        with self._lock:
            try:
                reply: Json = self._running_worker().call(request | {"timeout": timeout}, timeout)
            except BaseException:
                # This includes Ctrl-C, after which the unread reply would answer the next call.
                self._discard_worker()
                raise
        return reply

    def close(self) -> None:
        """Ends the child. A call in progress and all later ones raise WorkerError."""
        self._closed = True
        worker = self.worker
        if worker is not None:
            worker.kill()
        with self._lock:
            self._discard_worker()

    def _running_worker(self) -> Worker:
        if self.worker is not None and self.worker.process.poll() is not None:
            self._discard_worker()
        if self.worker is None and not self._closed:
            self.worker = Worker(self._module, Codec.JSON)
            self.worker.call(self._setup(), _START_SECONDS)
        if self.worker is None or self._closed:
            raise WorkerError("has been shut down.")
        return self.worker

    def _discard_worker(self) -> None:
        if self.worker is not None:
            self.worker.close()
            self.worker = None


def close_once(owner: object, close: Callable[[], None]) -> Callable[[], object]:
    """Returns a function that calls `close` once. Dropping `owner`, or exiting, calls it too.

    It does nothing in a fork of this process, because the children belong to the original.
    """
    pid = os.getpid()

    def close_unless_forked() -> None:
        if os.getpid() == pid:
            close()

    return weakref.finalize(owner, close_unless_forked)


def _end(process: subprocess.Popen[bytes], connection: socket.socket) -> None:
    process.kill()
    process.wait()
    connection.close()


_open_connections: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_connections_in_fork() -> None:
    """A child sees its parent's end only once every copy of the parent's socket is closed."""
    for connection in _open_connections:
        connection.close()


os.register_at_fork(after_in_child=_close_connections_in_fork)
