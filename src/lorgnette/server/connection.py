"""Drops clients that send no headers or stop reading, which uvicorn would keep for ever.

An ASGI application sees neither case, so this needs a protocol class of its own. To work with many
versions of uvicorn, that class reads none of its base's attributes. It extends the methods of
`asyncio.Protocol`, and `track_requests` tells it when a request is being served.
"""

import asyncio
import sys
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from lorgnette.core.limits import Limits
from lorgnette.server.errors import HttpError
from lorgnette.server.guard import headers_too_large
from lorgnette.server.responses import encode_json


class _SilenceTimer:
    """Aborts a connection when it runs out, unless the client has been reading meanwhile."""

    def __init__(self, transport: asyncio.Transport, seconds: float) -> None:
        self._transport = transport
        self._seconds = seconds
        self._handle: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self.stop()
        unsent = self._transport.get_write_buffer_size()
        self._handle = asyncio.get_running_loop().call_later(self._seconds, self._expire, unsent)

    def stop(self) -> None:
        if self._handle is not None:
            self._handle.cancel()

    def _expire(self, unsent_at_start: int) -> None:
        unsent = self._transport.get_write_buffer_size()
        if 0 < unsent < unsent_at_start:
            self.start()  # The client is slow, but it is reading.
        else:
            self._transport.abort()


class Connection:
    """What we know of one client's connection."""

    def __init__(self, transport: asyncio.Transport, silence_seconds: float) -> None:
        self.transport = transport
        self.is_responding = False  # whether a response has begun and not ended
        self.write_timer = _SilenceTimer(transport, silence_seconds)  # runs while writes wait
        self._idle_timer = _SilenceTimer(transport, silence_seconds)  # runs between requests
        # This is a count, because a request may start while the last one is still cleaning up.
        self._open_requests = 0
        self._is_lost = False
        self._idle_timer.start()

    def request_started(self) -> None:
        self._open_requests += 1
        self._idle_timer.stop()

    def request_ended(self) -> None:
        self._open_requests -= 1
        if self._open_requests == 0 and not self._is_lost:
            self._idle_timer.start()

    def lost(self) -> None:
        self._is_lost = True
        self._idle_timer.stop()
        self.write_timer.stop()


# uvicorn starts a request's task when its data is received, so the task inherits this.
# That needs uvicorn 0.45, since the versions before it give the task an empty context.
_current_connection: ContextVar[Connection] = ContextVar("connection")


def track_requests(app: ASGIApp) -> ASGIApp:
    """Wraps an application, so that each connection knows of the requests that it carries."""

    async def tracked_app(scope: Scope, receive: Receive, send: Send) -> None:
        connection = _current_connection.get()

        async def tracked_send(message: Message) -> None:
            is_start = message["type"] == "http.response.start"
            connection.is_responding = is_start or message.get("more_body", False)
            await send(message)

        connection.request_started()
        try:
            await app(scope, receive, tracked_send)
        finally:
            connection.request_ended()

    return tracked_app


class HttpProtocol(H11Protocol):
    """Keeps its `Connection` in `open_connections` while that is open."""

    def __init__(self, limits: Limits, open_connections: set[Connection], **options: Any) -> None:
        super().__init__(**options)
        self._limits = limits
        self._open_connections = open_connections

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._connection = Connection(transport, self._limits.silence_seconds)
        self._open_connections.add(self._connection)
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_connections.discard(self._connection)
        self._connection.lost()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        token = _current_connection.set(self._connection)
        try:
            super().data_received(data)
        finally:
            _current_connection.reset(token)

    def pause_writing(self) -> None:
        self._connection.write_timer.start()
        super().pause_writing()

    def resume_writing(self) -> None:
        self._connection.write_timer.stop()
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        """Answers malformed HTTP with OpenAI's error object.

        This is the one method of uvicorn's own that we replace. If a later version stops calling
        it, such a client gets uvicorn's plain text instead, and no protection is lost.
        """
        # uvicorn calls this while it handles the parser's exception, which suggests a status.
        status = getattr(sys.exception(), "error_status_hint", None)
        if status == HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE:
            error = headers_too_large(self._limits)
        else:
            error = HttpError(
                400,
                "The request is not valid HTTP/1.1. "
                "If the URL has https, the server needs a certificate.",
            )
        if not self._connection.is_responding:
            self._connection.transport.write(_raw_response(error))
        self._connection.transport.close()


def _raw_response(error: HttpError) -> bytes:
    body = encode_json(error.body())
    head = (
        f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
        "content-type: application/json\r\n"
        f"content-length: {len(body)}\r\n"
        "connection: close\r\n"
        "\r\n"
    )
    return head.encode() + body
