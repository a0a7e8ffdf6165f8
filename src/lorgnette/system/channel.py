"""A child process and the line to it.

Messages are pickled. The channel is a socket pair that no other process can reach, and it carries only objects that
we built, never a client's bytes.
"""

import os
import pickle
import queue
import shutil
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any


class Channel:
    """One thread may send while another receives."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._file = connection.makefile("rb")

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.connection.sendall(len(data).to_bytes(8, "little") + data)

    def receive(self) -> Any:
        return pickle.loads(self._read(int.from_bytes(self._read(8), "little")))

    def close(self) -> None:
        self._file.close()
        self.connection.close()

    def _read(self, count: int) -> bytes:
        if len(data := self._file.read(count)) < count:
            raise EOFError
        return data


_to_children: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _let_go() -> None:
    """A fork of the caller's must not keep our children alive."""
    for connection in _to_children:
        if (descriptor := connection.detach()) >= 0:
            os.close(descriptor)


os.register_at_fork(after_in_child=_let_go)


def closer(owner: object, close: Callable[[], None]) -> Callable[[], object]:
    """Closes once: when called, when `owner` is dropped, or at exit. Never in a fork, whose children they are not."""
    pid = os.getpid()
    return weakref.finalize(owner, lambda: close() if os.getpid() == pid else None)


def spawn(module: str, scratch: Path) -> tuple[subprocess.Popen[bytes], Channel]:
    """Runs a module that calls `attach`. Whichever process outlives the other removes `scratch`."""
    ours, theirs = socket.socketpair()
    _to_children.add(ours)
    with theirs:
        # Not multiprocessing, which would run the user's script again. A session of its own leaves Ctrl-C to us.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno()), scratch],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
            # OpenMP's default spin holds a core for milliseconds, which this process needs too.
            env={"GOMP_SPINCOUNT": "10000"} | dict(os.environ),
        )
    return process, Channel(ours)


def attach() -> tuple[Channel, "queue.SimpleQueue[Any]"]:
    """In the child: the channel, and all that arrives on it. The process ends when the channel does, whatever it is
    doing, so it should attach before its slow imports."""
    channel, inbox = Channel(socket.socket(fileno=int(sys.argv[1]))), queue.SimpleQueue[Any]()

    def listen() -> None:
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    inbox.put(channel.receive())
        finally:
            shutil.rmtree(sys.argv[2], ignore_errors=True)  # the parent may have been killed
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    return channel, inbox


def cause_of_death(process: subprocess.Popen[bytes]) -> str:
    with suppress(subprocess.TimeoutExpired):
        process.wait(2)
    if process.returncode == -9:
        return "was killed, perhaps for lack of memory. Restart it with more, or with a smaller model or KV cache."
    return f"ended with status {process.returncode}. See its log, then restart it."
