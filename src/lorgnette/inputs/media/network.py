"""Connections for httpcore that reach only checked addresses, and that end in time.

Every wait here ends at the download's deadline, or sooner if its request is cancelled. Failures are
raised as the `OSError`s that they are, and httpcore passes those on.
"""

import socket
import ssl
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

import httpcore

from lorgnette.system.concurrency import CancellationToken, start_thread


class Deadline:
    """The time by which a download must be complete.

    A timeout for each read would not do, since a server could then trickle bytes for ever.
    """

    def __init__(self, seconds: float, cancellation: CancellationToken) -> None:
        self.cancellation = cancellation
        self._end = time.monotonic() + seconds

    @property
    def has_passed(self) -> bool:
        return time.monotonic() >= self._end

    def seconds_left(self) -> float:
        """Raises TimeoutError if none are left, and InputError if the request is cancelled."""
        self.cancellation.check()
        seconds = self._end - time.monotonic()
        if seconds <= 0:
            raise TimeoutError
        return seconds


def look_up(host: str, deadline: Deadline) -> list[str]:
    """Returns a host's addresses, of which there is at least one."""
    # The system's resolver has no timeout and cannot be interrupted, so it runs on a thread.
    resolving = start_thread(_resolve, host)
    done = threading.Event()
    resolving.add_done_callback(lambda _: done.set())
    with deadline.cancellation.on_cancel(done.set):
        done.wait(deadline.seconds_left())
    addresses = resolving.result(timeout=0)
    if not addresses:
        raise OSError("its host has no address")
    return addresses


class PinnedBackend(httpcore.NetworkBackend):
    """Connects to the addresses that were checked, since another look-up could give others.

    With None, no check was needed, and it looks up the host that httpcore names.
    """

    def __init__(self, checked_addresses: Sequence[str] | None, deadline: Deadline) -> None:
        self._checked_addresses = checked_addresses
        self._deadline = deadline

    def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[httpcore.SOCKET_OPTION] | None = None,
    ) -> httpcore.NetworkStream:
        addresses = self._checked_addresses
        if addresses is None:
            addresses = look_up(_without_brackets(host), self._deadline)
        for index, address in enumerate(addresses[:-1]):
            # A dead address must leave time for the others, so each gets an equal share.
            with suppress(OSError):
                return self._open(address, port, time_share=1 / (len(addresses) - index))
        return self._open(addresses[-1], port, time_share=1)

    def _open(self, address: str, port: int, time_share: float) -> httpcore.NetworkStream:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        stream = _SocketStream(socket.socket(family), self._deadline)
        try:
            stream.connect(address, port, time_share)
        except BaseException:
            stream.close()
            raise
        return stream


class _SocketStream(httpcore.NetworkStream):
    """A socket whose every operation has the time until the deadline, in place of `timeout`."""

    def __init__(self, sock: socket.socket, deadline: Deadline) -> None:
        self._socket = sock
        self._deadline = deadline
        # Another thread interrupts a wait through this duplicate. It cannot use the socket itself,
        # because TLS replaces that object and keeps state in it.
        self._duplicate = sock.dup()

    def connect(self, address: str, port: int, time_share: float) -> None:
        with self._waiting(time_share):
            _connect(self._socket, address, port)

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        with self._waiting():
            return self._socket.recv(max_bytes)

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if buffer:
            with self._waiting():
                self._socket.sendall(buffer)

    def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.NetworkStream:
        """Verifies the URL's host name against the system's certificates.

        This does not use `ssl_context`. httpcore changes the context that it holds for each
        connection, so threads cannot share that one, and a new one is slow to load.
        """
        host = _without_brackets(server_hostname or "")
        try:
            with self._waiting():
                self._socket = _tls_context().wrap_socket(self._socket, server_hostname=host)
        except BaseException:
            self.close()  # httpcore does not close a stream whose handshake failed.
            raise
        return self

    def close(self) -> None:
        self._socket.close()
        self._duplicate.close()

    @contextmanager
    def _waiting(self, time_share: float = 1) -> Iterator[None]:
        self._socket.settimeout(self._deadline.seconds_left() * time_share)
        # A socket that was shut down looks like the end of a body, but `on_cancel` then raises.
        with self._deadline.cancellation.on_cancel(self._shut_down):
            yield

    def _shut_down(self) -> None:
        with suppress(OSError):
            self._duplicate.shutdown(socket.SHUT_RDWR)


def _without_brackets(host: str) -> str:
    """A URL writes an IPv6 address in brackets, which neither the resolver nor TLS takes."""
    return host.strip("[]")


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def _resolve(host: str) -> list[str]:
    answers = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(socket_address[0]) for *_, socket_address in answers]


def _connect(sock: socket.socket, address: str, port: int) -> None:
    """Tests replace this and `_resolve`, so that no connection of theirs leaves the machine."""
    sock.connect((address, port))
