"""The listening socket and its certificate, both tried before the model loads."""

import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lorgnette.core.errors import InputError
from lorgnette.server.settings import TLS_RULES, Settings

_DEFAULT_HOST = "127.0.0.1"


def check_certificate(settings: Settings) -> None:
    if not settings.ssl_certfile and not settings.ssl_keyfile:
        return
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.ssl_certfile or "", settings.ssl_keyfile)
    except OSError as error:
        raise InputError(
            f"Cannot load --ssl-certfile and --ssl-keyfile ({error}). Name two PEM files."
        ) from None
    try:
        if settings.ssl_ca_certs:
            context.load_verify_locations(settings.ssl_ca_certs)
    except OSError as error:
        raise InputError(f"Cannot load --ssl-ca-certs ({error}). Name a PEM file.") from None
    try:
        if settings.ssl_ciphers:
            context.set_ciphers(settings.ssl_ciphers)
    except ssl.SSLError:
        raise InputError("--ssl-ciphers selects no cipher. See `openssl ciphers`.") from None


def tls_options(settings: Settings) -> dict[str, Any]:
    """Returns the keywords for uvicorn. Those that were not given keep its defaults."""
    names = ("ssl_keyfile", "ssl_certfile", *TLS_RULES)
    return {name: getattr(settings, name) for name in names if getattr(settings, name)}


@contextmanager
def listening(settings: Settings) -> Iterator[socket.socket]:
    """Clients that connect while the model loads wait in the socket's backlog."""
    if settings.uds:
        listener = _listen_at_path(settings.uds)
    else:
        listener = _listen_at_port(settings.host or _DEFAULT_HOST, settings.port)
    try:
        with listener:
            yield listener
    finally:
        if settings.uds:
            Path(settings.uds).unlink(missing_ok=True)


def describe_address(listener: socket.socket, settings: Settings) -> str:
    """Returns a URL, or the path of a Unix socket."""
    if settings.uds:
        return str(listener.getsockname())
    host, port, *_ = listener.getsockname()
    if ":" in host:
        host = f"[{host}]"
    scheme = "https" if settings.ssl_certfile else "http"
    return f"{scheme}://{host}:{port}"


def _listen_at_port(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
        # The connections inherit this, so that a stream's small events are sent at once.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except OSError as error:
        raise _cannot_listen(f"{host}:{port}", "--port or --host", error) from None
    return listener


def _listen_at_path(path: str) -> socket.socket:
    try:
        if _is_stale_socket(path):
            Path(path).unlink()
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(path)
        # This cannot wait for the model, or another server would take the socket for a stale one.
        listener.listen()
    except OSError as error:
        raise _cannot_listen(path, "--uds", error) from None
    return listener


def _is_stale_socket(path: str) -> bool:
    """A server that was killed leaves its socket's file behind, with nobody listening."""
    if not Path(path).is_socket():
        return False
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(path) != 0


def _cannot_listen(address: str, flags: str, error: OSError) -> InputError:
    cause = str(error)
    # A failed lookup of a host has a negative number, which `strerror` does not know.
    if error.errno and error.errno > 0:
        cause = os.strerror(error.errno)
    return InputError(
        f"Cannot listen at {address} ({cause}). Stop what holds it, or change {flags}."
    )
