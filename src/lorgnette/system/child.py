"""The program that every `Worker` runs. It watches the parent, then calls a module's `main`."""

import importlib
import os
import queue
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from lorgnette.system.channel import Channel, Codec

Json = dict[str, Any]

_GRACE_SECONDS = 1.0  # so that a parent that is alive is the one to report a missed deadline


class Parent:
    """The child's view of its parent. When the parent ends, so does this process."""

    def __init__(self, channel: Channel, scratch: str) -> None:
        self._channel = channel
        self._scratch = scratch
        self._frames: queue.SimpleQueue[bytearray] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def receive(self, timeout: float | None = None) -> Any:
        """Returns the next message, or raises queue.Empty after `timeout` seconds."""
        # Unpickling may import torch, which would keep the listening thread busy for seconds.
        return self._channel.codec.decode(self._frames.get(timeout=timeout))

    def send(self, message: object) -> None:
        try:
            self._channel.send(message)
        except ConnectionError:
            self.wait_for_end()

    def wait_for_end(self) -> NoReturn:
        """Stays alive until the parent ends this process, so that it can read the last message."""
        while True:
            signal.pause()

    def _listen(self) -> None:
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    self._frames.put(self._channel.receive_frame())
        finally:
            if self._scratch:
                shutil.rmtree(self._scratch, ignore_errors=True)
            os._exit(0)  # This ends the main thread too, even in the middle of native code.


def answer_calls(parent: Parent, start: Callable[[Json], Callable[[Json], Json]]) -> NoReturn:
    """Serves a `RestartingWorker`. `start` takes its set-up, and returns what answers a call."""
    # Native code that hangs while it holds the GIL would stop the listening thread, and so
    # outlive a killed parent. An alarm without a handler ends the process without the GIL.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    answer = start(parent.receive())
    parent.send({})
    while True:
        request = parent.receive()
        signal.setitimer(signal.ITIMER_REAL, request["timeout"] + _GRACE_SECONDS)
        reply = answer(request)
        signal.setitimer(signal.ITIMER_REAL, 0)
        parent.send(reply)


def _main() -> None:
    module, codec, descriptor, scratch = sys.argv[1:]
    connection = socket.socket(fileno=int(descriptor))
    # The watch on the parent starts first, because the module may take seconds to import.
    parent = Parent(Channel(connection, Codec(codec)), scratch)
    importlib.import_module(module).main(parent)


if __name__ == "__main__":
    _main()
