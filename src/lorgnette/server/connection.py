"""uvicorn's HTTP connection, with an end for clients that fall silent before their headers or stop reading."""

import asyncio
import sys
from contextlib import suppress
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from lorgnette.core.limits import Limits
from lorgnette.server.guard import too_many_headers
from lorgnette.server.responses import HttpError, encode


class Connection(H11Protocol):
    def __init__(self, limits: Limits, **options: Any) -> None:
        super().__init__(**options)
        self._limits = limits
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._arm("headers")

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in self._timers.values():
            timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._arm("headers")
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._arm("reader")

    def resume_writing(self) -> None:
        super().resume_writing()
        self._timers.pop("reader").cancel()

    def send_400_response(self, msg: str) -> None:
        error = HttpError(
            400,
            "The request is not valid HTTP/1.1. If the URL has https, the server needs a certificate.",
        )
        if getattr(sys.exception(), "error_status_hint", None) == 431:
            error = too_many_headers(self._limits.header_bytes, self._limits.header_fields)
        body = encode(error.body())
        headers = [
            ("content-type", "application/json"),
            ("content-length", str(len(body))),
            ("connection", "close"),
        ]
        with suppress(h11.LocalProtocolError):  # a response has begun
            for event in (
                h11.Response(status_code=error.status, headers=headers),
                h11.Data(body),
                h11.EndOfMessage(),
            ):
                self.transport.write(self.conn.send(event) or b"")
        self.transport.close()

    def _arm(self, waiting_for: str) -> None:
        if timer := self._timers.get(waiting_for):
            timer.cancel()
        if self in self.connections:
            unsent = self.transport.get_write_buffer_size()
            self._timers[waiting_for] = self.loop.call_later(
                self._limits.silence_seconds, self._end, waiting_for, unsent
            )

    def _end(self, waiting_for: str, unsent: int) -> None:
        if waiting_for == "headers" and self.cycle and not self.cycle.response_complete:
            return  # they came
        if 0 < self.transport.get_write_buffer_size() < unsent:
            self._arm(waiting_for)  # slow, but reading
        else:
            self.transport.abort()
