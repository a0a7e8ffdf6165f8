"""How answers and errors are written: JSON, server-sent events, and OpenAI's error object."""

import json
import logging
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from lorgnette.core import checks
from lorgnette.core.errors import EngineError, InputError

log = logging.getLogger(__name__)

Json = dict[str, Any]
_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
}


def encode(content: Any) -> bytes:
    """In ASCII, since some clients end a line at U+2028."""
    return json.dumps(content, separators=(",", ":"), allow_nan=False).encode()


class Reply(JSONResponse):
    def render(self, content: Any) -> bytes:
        return encode(content)


class HttpError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status, self.message, self.param, self.headers = status, message, param, headers

    @classmethod
    def of(cls, error: Exception) -> "HttpError":
        match error:
            case HttpError():
                return error
            case InputError():
                return cls(400, str(error), error.param)
            case EngineError():
                return cls(503, str(error))
            case RequestValidationError():
                return _invalid(error)
            case HTTPException(status_code=400) if isinstance(
                error.__cause__, ValueError | RecursionError
            ):
                return cls(
                    400, "The body is not JSON in UTF-8, or is nested too deeply. Correct it."
                )
            case HTTPException():
                remedy = "See /openapi.json for the routes and their forms."
                return cls(
                    error.status_code,
                    f"{error.detail[:200].rstrip('.')}. {remedy}",
                    headers=error.headers,
                )
        log.error("A request failed.", exc_info=error)
        return cls(500, "The server failed on this request. Its log has the cause.")

    def body(self) -> Json:
        kind = _TYPES.get(
            self.status, "BadRequestError" if self.status < 500 else "InternalServerError"
        )
        return {
            "error": {
                "message": self.message,
                "type": kind,
                "param": self.param,
                "code": self.status,
            }
        }

    def response(self) -> Response:
        return Reply(self.body(), self.status, self.headers)


def _invalid(error: RequestValidationError) -> HttpError:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return HttpError(
            400, f"The body is not JSON: {first['ctx']['error']} at character {first['loc'][-1]}."
        )
    if len(first["loc"]) < 2:
        return HttpError(
            400, "The body must be a JSON object, sent with Content-Type: application/json."
        )
    field = ".".join(map(str, first["loc"][1:]))[:100]
    got = "" if first["type"] == "missing" else f", got {checks.show(first['input'])}"
    return HttpError(400, f"{field}: {first['msg']}{got}.", str(first["loc"][1])[:100])


class Events(Response):
    """A stream that ends with [DONE], or with an error event and nothing after it."""

    def __init__(
        self, events: AsyncGenerator[Json, None], explain: Callable[[Exception], HttpError]
    ) -> None:
        self._events, self._explain = events, explain
        self.background = None
        self.raw_headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx holds the events back
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        last = b"[DONE]"
        try:
            async with aclosing(self._events):
                async for event in self._events:
                    await send(
                        {
                            "type": "http.response.body",
                            "body": b"data: %b\n\n" % encode(event),
                            "more_body": True,
                        }
                    )
        except Exception as error:
            last = encode(self._explain(error).body())
        await send({"type": "http.response.body", "body": b"data: %b\n\n" % last})
