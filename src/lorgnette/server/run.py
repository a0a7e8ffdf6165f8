"""The server's life: bind, load, serve, drain."""

import logging
import math
import os
import resource
import signal
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import uvicorn

from lorgnette.core.errors import InputError
from lorgnette.core.options import EngineArgs
from lorgnette.server.settings import Settings
from lorgnette.system.notices import show_notices

if TYPE_CHECKING:
    from lorgnette.server.service import Service

log = logging.getLogger(__name__)

_LAST_WORDS = 1.0  # seconds in which the clients of a dead engine, and a health probe, are told so


def serve(args: EngineArgs, settings: Settings) -> int:
    """Returns the exit status."""
    show_notices()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # while the model loads
    with suppress(ValueError, OSError):  # each waiting client holds a descriptor
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
    check_certificate(settings)
    with bound(settings) as listener:
        from lorgnette.server.service import (
            Service,
        )  # only now, since torch takes seconds to import

        service = Service(args, settings)
        try:
            _Server(service).run([listener])
            failure = None if service.draining else service.client.failure
        finally:
            service.shutdown()
    if failure:
        log.error("%s", failure)
    return 1 if failure else 0


class _Server(uvicorn.Server):
    def __init__(self, service: "Service") -> None:
        from lorgnette.server.app import build_app
        from lorgnette.server.connection import Connection

        settings, limits = service.settings, service.front.limits
        protocol: Any = partial(Connection, limits)
        config = uvicorn.Config(
            build_app(service),
            http=protocol,
            ws="none",
            lifespan="off",
            loop="asyncio",
            backlog=4096,
            root_path=settings.root_path,
            ssl_keyfile=settings.ssl_keyfile,
            ssl_certfile=settings.ssl_certfile,
            log_level=settings.uvicorn_log_level,
            access_log=not settings.disable_uvicorn_access_log,
            h11_max_incomplete_event_size=limits.header_bytes
            + 1024,  # the guard holds the exact line
            timeout_keep_alive=math.ceil(limits.silence_seconds),
            timeout_graceful_shutdown=math.ceil(_LAST_WORDS),
        )
        super().__init__(config)
        self._service, self._deadline = service, math.inf

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        settings, address = self._service.settings, (sockets or [])[0].getsockname()
        if not settings.uds:
            host = f"[{address[0]}]" if ":" in address[0] else address[0]
            address = f"{'https' if settings.ssl_certfile else 'http'}://{host}:{address[1]}"
        local = (
            ""
            if settings.host or settings.uds
            else " That is loopback: for other machines, pass --host 0.0.0.0."
        )
        log.info("Serving %s at %s .%s", self._service.names[0], address, local)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self._service.draining:
            os._exit(128 + sig)  # the children end when their pipes close
        self._service.draining = True

    async def on_tick(self, counter: int) -> bool:
        service, now = self._service, time.monotonic()
        if service.client.failure:
            self._deadline = min(self._deadline, now + _LAST_WORDS)
        elif service.draining:
            if self._deadline == math.inf:
                log.info(
                    "Finishing %d requests. A second signal exits at once.",
                    service.metrics.open["http"],
                )
            self._deadline = min(self._deadline, now + service.front.limits.drain_seconds)
            unsent = any(
                each.transport.get_write_buffer_size() for each in self.server_state.connections
            )
            if now > self._deadline or not (service.metrics.open["http"] or unsent):
                service.shutdown()  # which gives those that remain an error
                return True
        return await super().on_tick(counter) or now > self._deadline


def check_certificate(settings: Settings) -> None:
    if settings.ssl_certfile or settings.ssl_keyfile:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.ssl_certfile or "", settings.ssl_keyfile)
        except OSError as error:
            raise InputError(
                f"Cannot load --ssl-certfile and --ssl-keyfile ({error}). Name two PEM files."
            ) from None


@contextmanager
def bound(settings: Settings) -> Iterator[socket.socket]:
    """Before the model loads, so that a taken port costs no wait. Clients that come meanwhile wait in the backlog."""
    host = settings.host or "127.0.0.1"
    try:
        if settings.uds:
            with socket.socket(socket.AF_UNIX) as probe:  # a killed server leaves its socket behind
                if Path(settings.uds).is_socket() and probe.connect_ex(settings.uds):
                    Path(settings.uds).unlink()
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(settings.uds)
            listener.listen()  # or, while the model loads, another server would take it for one left behind
        else:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, settings.port), family=family)
            listener.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
            )  # which its connections inherit
    except OSError as error:
        place, flag = (
            (settings.uds, "--uds")
            if settings.uds
            else (f"{host}:{settings.port}", "--port or --host")
        )
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise InputError(
            f"Cannot listen at {place} ({cause}). Stop what holds it, or change {flag}."
        ) from None
    try:
        with listener:
            yield listener
    finally:
        if settings.uds:
            Path(settings.uds).unlink(missing_ok=True)
