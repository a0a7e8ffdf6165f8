"""Answers one request through the server's application, and writes its line of the output."""

import asyncio
import json
import uuid
from http import HTTPStatus
from typing import NamedTuple

from starlette.types import ASGIApp, Message

from lorgnette.server.batch.lines import BatchRequest
from lorgnette.server.responses import Json, encode_json


class Result(NamedTuple):
    line_number: int
    content: bytes  # the output's line
    status: int
    error_message: str | None = None
    is_malformed: bool = False


async def answer(app: ASGIApp, request: BatchRequest, api_key: str) -> Result:
    if request.refusal is not None:
        return _failure(request, request.refusal.status, request.refusal.body()["error"])
    status, body = await _post(app, request.url, request.body, api_key)
    if status != HTTPStatus.OK:
        return _failure(request, status, json.loads(body)["error"])
    return Result(request.line_number, _output_line(request, status, body, None), status)


def _failure(request: BatchRequest, status: int, error: Json) -> Result:
    # OpenAI's batch files have a code and a message here, and vLLM's have the whole error object.
    described = {
        "code": error["type"],
        "message": error["message"],
        "line": request.line_number,
        "error": error,
    }
    content = _output_line(request, status, b"null", described)
    return Result(request.line_number, content, status, error["message"], request.is_malformed)


def _output_line(request: BatchRequest, status: int, body: bytes, error: Json | None) -> bytes:
    """The body is JSON on one line already, and may be large, so it is not parsed again."""
    unique = uuid.uuid4().hex.encode()
    response = b'{"status_code":%d,"request_id":"req_%b","body":%b}' % (status, unique, body)
    return b'{"id":"batch_req_%b","custom_id":%b,"response":%b,"error":%b}\n' % (
        unique,
        encode_json(request.custom_id),
        response,
        encode_json(error),
    )


async def _post(app: ASGIApp, path: str, body: bytes, api_key: str) -> tuple[int, bytes]:
    """Calls the application as an HTTP server would. Returns the response's status and body."""
    scope = {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": "1.1",
        "method": "POST",
        "scheme": "http",
        "path": path,
        "raw_path": path.encode(),
        "query_string": b"",
        "headers": [
            (b"content-type", b"application/json"),
            (b"authorization", b"Bearer " + api_key.encode(errors="surrogateescape")),
        ],
    }
    unreceived: list[Message] = [{"type": "http.request", "body": body}]
    sent: list[Message] = []

    async def receive() -> Message:
        if not unreceived:
            await asyncio.Event().wait()  # Only a disconnect could follow, and none ever comes.
        return unreceived.pop()

    async def send(message: Message) -> None:
        sent.append(message)

    await app(scope, receive, send)
    start, *chunks = sent
    return start["status"], b"".join(chunk.get("body", b"") for chunk in chunks)
