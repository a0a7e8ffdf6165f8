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

    _end = b"data: [DONE]\n\n"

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
        last_event = self._end
        try:
            async with aclosing(self._events):
                async for event in self._events:
                    await send(_body_message(self._encode(event), more_body=True))
        except Exception as error:
            last_event = self._encode(self._error_event(error))
        await send(_body_message(last_event, more_body=False))

    def _encode(self, event: Json) -> bytes:
        return b"data: %b\n\n" % encode_json(event)


class NamedEventStreamResponse(EventStreamResponse):
    """The stream of /v1/responses. Each event is named by its type, and no [DONE] follows."""

    _end = b""

    def _encode(self, event: Json) -> bytes:
        return b"event: %b\n%b" % (event["type"].encode(), super()._encode(event))


def _body_message(body: bytes, *, more_body: bool) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": more_body}
