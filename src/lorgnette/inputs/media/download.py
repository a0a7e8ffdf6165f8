"""Downloads that reach only checked addresses, and end at their deadline or with their request."""

import http.client
import socket
import ssl
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, urljoin, urlsplit, urlunsplit

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.inputs.media.hosts import Hosts, host_name
from lorgnette.inputs.media.scope import RequestScope
from lorgnette.system.concurrency import start_thread

_REDIRECTS = (301, 302, 303, 307, 308)
_tls = cache(ssl.create_default_context)


class Downloader:
    """Downloads for one request, one at a time, into its scope."""

    def __init__(self, hosts: Hosts, limits: Limits, scope: RequestScope) -> None:
        self._hosts, self._limits, self._scope = hosts, limits, scope
        self._bytes_left = limits.download_bytes
        self._deadline = 0.0

    def download(self, url: str) -> Path:
        self._deadline = time.monotonic() + self._limits.download_seconds
        shown = checks.show(url.partition("?")[0])  # a signed URL's query is a secret
        try:
            return self._follow(url)
        except (OSError, http.client.HTTPException) as error:
            self._scope.check()
            if time.monotonic() >= self._deadline:
                raise InputError(
                    f"Downloading {shown} took over {self._limits.download_seconds:g} s (limits.download_seconds). "
                    "Fetch it first and pass the image."
                ) from None
            raise InputError(f"Cannot download {shown}: {_cause(error)}. Check the URL.") from None

    def _follow(self, url: str) -> Path:
        for _ in range(self._limits.redirects + 1):
            with ExitStack() as stack:
                response = stack.enter_context(self._open(url, stack))
                if response.status == 200:
                    return self._save(response)
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    raise OSError(f"the server answered {response.status}")
                url = urljoin(url, response.headers["Location"])
        raise OSError(f"it redirects more than {self._limits.redirects} times (limits.redirects)")

    def _open(self, url: str, stack: ExitStack) -> http.client.HTTPResponse:
        parts = urlsplit(url)
        host = host_name(parts.hostname or "")
        # Parsers disagree on where a user name ends, which is how allow-lists get bypassed.
        if parts.scheme not in ("http", "https") or not host or "@" in parts.netloc:
            raise InputError(
                "An image's URL, and each redirect, must be http(s), with a host and no user name."
            )
        netloc = (f"[{host}]" if ":" in host else host) + (
            "" if parts.port is None else f":{parts.port}"
        )
        url = quote(
            urlunsplit((parts.scheme, netloc, parts.path, parts.query, "")),
            safe="%/:=&?~+!$,;'@()*[]",
        )
        checked: list[str] = []
        if not self._hosts.trusts(host):
            self._hosts.check(host, checked := self._look_up(host))

        def dial(peer: tuple[str, int], *_: object) -> socket.socket:
            # A second look-up could give another answer than the one that was checked.
            return self._dial(checked or self._look_up(peer[0]), peer[1], stack)

        # Without the stock handlers for errors and redirects, each hop comes back here to be checked.
        opener = urllib.request.OpenerDirector()
        opener.add_handler(_Handler(dial))
        if not checked and not self._hosts.remote:
            opener.add_handler(urllib.request.ProxyHandler())
        request = urllib.request.Request(url, headers={"User-Agent": "lorgnette"})
        response: http.client.HTTPResponse = opener.open(request)
        return response

    def _look_up(self, host: str) -> list[str]:
        """In a thread, since the system's resolver has no timeout and cannot be interrupted."""
        found = start_thread(_resolve, host)
        done = threading.Event()
        found.add_done_callback(lambda _: done.set())
        with self._scope.on_cancel(done.set):
            done.wait(self._seconds_left())
        if not (addresses := found.result(0)):
            raise OSError("its host has no address")
        return addresses

    def _dial(self, addresses: list[str], port: int, stack: ExitStack) -> socket.socket:
        for index, address in enumerate(addresses[:-1]):
            with suppress(OSError), ExitStack() as attempt:
                connected = self._socket(address, port, len(addresses) - index, attempt)
                stack.push(attempt.pop_all())
                return connected
        return self._socket(addresses[-1], port, 1, stack)

    def _socket(self, address: str, port: int, shares: int, stack: ExitStack) -> socket.socket:
        """Shut at the deadline, since a timeout for each read would let a trickle last for ever."""
        sock = stack.enter_context(
            socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        )
        twin = stack.enter_context(sock.dup())  # TLS takes the first one's descriptor away

        def shut() -> None:
            with suppress(OSError):
                twin.shutdown(socket.SHUT_RDWR)

        stack.enter_context(self._scope.on_cancel(shut))
        timer = threading.Timer(self._seconds_left(), shut)
        timer.daemon = True
        timer.start()
        stack.callback(timer.join)
        stack.callback(timer.cancel)
        sock.settimeout(
            self._seconds_left() / shares
        )  # a dead address must leave time for the next
        _connect(sock, address, port)
        sock.settimeout(self._seconds_left())
        return sock

    def _save(self, response: http.client.HTTPResponse) -> Path:
        self._check_room(response.length or 0)
        with self._scope.new_file() as file:
            while chunk := response.read1(1 << 16):
                self._seconds_left()
                self._check_room(len(chunk))
                self._bytes_left -= len(chunk)
                file.write(chunk)
        self._seconds_left()  # a socket that was shut looks like the end of a body
        if response.length:
            raise OSError("the connection ended before the image did")
        return Path(file.name)

    def _check_room(self, size: int) -> None:
        if size > self._bytes_left:
            most = self._limits.download_bytes
            raise InputError(
                f"One request may download {most:,} bytes (limits.download_bytes). Pass smaller images."
            )

    def _seconds_left(self) -> float:
        self._scope.check()
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return seconds


class _Handler(urllib.request.AbstractHTTPHandler):
    """HTTP and HTTPS over the sockets that `dial` gives. TLS still verifies the URL's host name."""

    def __init__(self, dial: Callable[..., socket.socket]) -> None:
        super().__init__()
        self._dial = dial

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        def connection(host: str, **_: Any) -> Any:
            secure = request.type == "https"
            made = (
                http.client.HTTPSConnection(host, context=_tls())
                if secure
                else http.client.HTTPConnection(host)
            )
            vars(made)["_create_connection"] = self._dial
            return made

        return self.do_open(connection, request)

    https_open = http_open
    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_


def _resolve(host: str) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


def _connect(sock: socket.socket, address: str, port: int) -> None:
    sock.connect((address, port))


def _cause(error: object) -> str:
    """Repeats neither a path of ours nor what the peer sent."""
    if isinstance(error, urllib.error.URLError):
        error = error.reason
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message[:60]})"
    if isinstance(error, http.client.HTTPException):
        return "the answer is cut short or is not HTTP"
    return str(getattr(error, "strerror", None) or error)[:80]
