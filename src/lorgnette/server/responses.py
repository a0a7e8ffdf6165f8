"""The two forms of a response: JSON, and server-sent events."""

import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

Json = dict[str, Any]


def encode_json(content: object) -> bytes:
    """Writes only ASCII, because some clients end a line at U+2028."""
    return json.dumps(content, separators=(",", ":"), allow_nan=False).encode()


class JsonResponse(JSONResponse):
    def render(self, content: object) -> bytes:
        return encode_json(content)


class EventStreamResponse(Response):
    """A stream that ends with [DONE], or with an error event and nothing after it."""

    def __init__(
        self, events: AsyncGenerator[Json, None], error_event: Callable[[Exception], Json]
    ) -> None:
        self._events = events
        self._error_event = error_event
        self.background = None
        self.raw_headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # Without this, nginx holds the events back.
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        last_data = b"[DONE]"
        try:
            async with aclosing(self._events):
                async for event in self._events:
                    await send(_event_message(encode_json(event), more_body=True))
        except Exception as error:
            last_data = encode_json(self._error_event(error))
        await send(_event_message(last_data, more_body=False))


def _event_message(data: bytes, *, more_body: bool) -> Message:
    return {"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": more_body}
