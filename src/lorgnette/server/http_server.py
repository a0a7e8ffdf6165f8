"""uvicorn's server, with our rules for when it exits."""

import logging
import math
import os
import socket
import time
from functools import partial
from types import FrameType
from typing import Any

import uvicorn

from lorgnette.server.app import build_app
from lorgnette.server.connection import Connection, HttpProtocol, track_requests
from lorgnette.server.listener import describe_address, tls_options
from lorgnette.server.service import Service

log = logging.getLogger(__name__)

# The server outlives its engine by this long, so that its clients and a health probe get an error.
_GRACE_SECONDS = 1
_BACKLOG = 4096
# The HTTP parser allows this much more than limits.header_bytes. The guard applies the exact limit.
_SPARE_HEADER_BYTES = 1024


class HttpServer(uvicorn.Server):
    """Exits soon after the engine fails, or when it has drained after a signal."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._open_connections: set[Connection] = set()
        self._exit_time = math.inf
        settings = service.settings
        limits = service.limits
        # uvicorn asks for a class, but it only calls it.
        protocol: Any = partial(HttpProtocol, limits, self._open_connections)
        config = uvicorn.Config(
            track_requests(build_app(service)),
            http=protocol,
            ws="none",
            lifespan="off",
            loop="asyncio",
            backlog=_BACKLOG,
            root_path=settings.root_path,
            log_level=settings.uvicorn_log_level,
            access_log=not settings.disable_uvicorn_access_log,
            h11_max_incomplete_event_size=limits.header_bytes + _SPARE_HEADER_BYTES,
            timeout_keep_alive=math.ceil(limits.silence_seconds),
            timeout_graceful_shutdown=_GRACE_SECONDS,
            **tls_options(settings),
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        settings = self._service.settings
        hint = ""
        if not settings.host and not settings.uds:
            hint = " That is loopback: for other machines, pass --host 0.0.0.0."
        for listener in sockets or []:
            address = describe_address(listener, settings)
            log.info("Serving %s at %s .%s", self._service.model_name, address, hint)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Handles SIGINT and SIGTERM. The first signal starts a drain, and a second exits."""
        if self._service.draining:
            os._exit(128 + sig)  # The child processes end when their sockets close.
        self._service.draining = True

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls this ten times a second, and exits when it returns True."""
        now = time.monotonic()
        if self._service.client.failure:
            self._exit_time = min(self._exit_time, now + _GRACE_SECONDS)
        elif self._service.draining:
            if self._exit_time == math.inf:
                self._start_drain(now)
            if now > self._exit_time or self._is_drained():
                self._service.shutdown()  # This gives the requests that remain an error.
                return True
        should_exit = await super().on_tick(counter)
        return should_exit or now > self._exit_time

    def _start_drain(self, now: float) -> None:
        open_requests = self._service.open_requests
        log.info("Finishing %d requests. A second signal exits at once.", open_requests)
        self._exit_time = now + self._service.limits.drain_seconds

    def _is_drained(self) -> bool:
        if self._service.open_requests:
            return False
        transports = [connection.transport for connection in self._open_connections]
        return not any(transport.get_write_buffer_size() for transport in transports)
