"""What every request passes before its route: the key, the limits, and a watch on its client."""

import asyncio
import base64
import hashlib
import hmac
import uuid
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lorgnette.server.responses import HttpError
from lorgnette.server.service import Service

_RETRY = {"Retry-After": "1"}


class Guard:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service
        self._limits, self._settings, self._open = (
            service.front.limits,
            service.settings,
            service.metrics.open,
        )
        self._keys = [
            _hashed(key.encode(errors="surrogateescape")) for key in service.settings.api_key
        ]
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, body, counted = Headers(scope=scope), bytearray(), False
        started = ended = False

        async def reply(message: Message) -> None:
            nonlocal started, ended
            if (
                message["type"] == "http.response.start"
                and self._settings.enable_request_id_headers
            ):
                name = headers.get("x-request-id") or uuid.uuid4().hex
                message["headers"] = [
                    *message["headers"],
                    (b"x-request-id", name.encode("latin-1")),
                ]
            started, ended = (
                True,
                message["type"] == "http.response.body" and not message.get("more_body"),
            )
            await send(message)

        size = 0
        try:
            self._admit(scope, headers)
            if counted := scope["method"] == "POST":
                self._open["http"] += 1
            more = True
            while more:
                message = await self._next_part(receive)
                if message["type"] == "http.disconnect":
                    return None
                part, more = message.get("body", b""), message.get("more_body", False)
                if counted:  # other methods have no use for a body
                    self._check_size(size + len(part), len(part))
                    size, self._held_bytes = size + len(part), self._held_bytes + len(part)
                    body += part
            await self._check_values(headers, body)
            parts = asyncio.Queue[Message]()
            parts.put_nowait({"type": "http.request", "body": bytes(body)})
            body.clear()
            work = asyncio.ensure_future(self._app(scope, parts.get, reply))
            leaving = asyncio.ensure_future(receive())  # which a finished response also ends
            try:
                await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                leaving.cancel()
                if not ended:
                    work.cancel()
            with suppress(asyncio.CancelledError):
                await work
        except Exception as error:
            refusal = self._service.explain(error)
            if not started:
                await refusal.response()(scope, receive, reply)
        finally:
            self._open["http"] -= counted
            self._held_bytes -= size

    def _admit(self, scope: Scope, headers: Headers) -> None:
        limits, fields = self._limits, scope["headers"]
        size = (
            len(scope["raw_path"])
            + len(scope["query_string"])
            + sum(len(k) + len(v) + 4 for k, v in fields)
        )
        if size > limits.header_bytes or len(fields) > limits.header_fields:
            raise too_many_headers(limits.header_bytes, limits.header_fields)
        # By the path itself: a URL built from the Host header is the client's to shape.
        if self._keys and scope["path"].removeprefix(scope.get("root_path", "")) != "/health":
            self._check_key(
                headers.get("authorization", ""), "text/html" in headers.get("accept", "")
            )
        if self._service.draining:
            raise HttpError(503, "The server is shutting down. Try again later.", headers=_RETRY)
        if scope["method"] != "POST":
            return
        self._check_origin(headers)
        self._check_size(length := int(headers.get("content-length", 0)), length)
        if self._open["http"] >= self._service.args.max_num_seqs + limits.waiting_requests:
            cause = (
                f"{limits.waiting_requests} requests are waiting, which is limits.waiting_requests."
            )
            raise HttpError(429, f"{cause} Try again later.", headers=_RETRY)

    def _check_key(self, authorization: str, browser: bool) -> None:
        scheme, _, given = authorization.encode("latin-1").partition(b" ")
        if scheme.lower() == b"basic":  # how a browser sends it, as the password
            with suppress(ValueError):
                scheme, given = b"bearer", base64.b64decode(given).partition(b":")[2]
        hashed = _hashed(given.strip())
        if (
            not sum(hmac.compare_digest(hashed, key) for key in self._keys)
            or scheme.lower() != b"bearer"
        ):
            challenge = {"WWW-Authenticate": 'Basic realm="lorgnette"' if browser else "Bearer"}
            raise HttpError(
                401,
                "The API key is missing or wrong. Send Authorization: Bearer KEY.",
                None,
                challenge,
            )

    def _check_origin(self, headers: Headers) -> None:
        """Any web page may post a form to any address, loopback included, without asking first."""
        origin, allowed = headers.get("origin"), self._settings.allowed_origins
        if (
            origin is None
            or origin in allowed
            or "*" in allowed
            or headers.get("sec-fetch-site") == "same-origin"
        ):
            return
        with suppress(ValueError):
            if urlsplit(origin).netloc == headers.get("host"):
                return
        raise HttpError(
            403, "Another site's page sent this request. Name that site in --allowed-origins."
        )

    def _check_size(self, total: int, more: int) -> None:
        limits = self._limits
        if total > limits.body_bytes:
            raise HttpError(
                413,
                f"The body is over limits.body_bytes, which is {limits.body_bytes:,}. Send less.",
            )
        others = self._held_bytes - (total - more)
        if others and others + total > limits.waiting_bytes:
            cause = (
                f"Waiting requests fill limits.waiting_bytes, which is {limits.waiting_bytes:,}."
            )
            raise HttpError(429, f"{cause} Try again later.", headers=_RETRY)

    async def _check_values(self, headers: Headers, body: bytearray) -> None:
        count, most = 0, self._limits.json_values
        if len(body) > most and not headers.get("content-type", "").startswith("multipart/"):
            for start in range(0, len(body), step := 1 << 22):
                count += sum(body.count(mark, start, start + step) for mark in (b",", b"[", b"{"))
                await asyncio.sleep(0)
        if count > most:
            raise HttpError(
                413, f"The body has {count:,} values; limits.json_values is {most:,}. Send fewer."
            )

    async def _next_part(self, receive: Receive) -> Message:
        try:
            async with asyncio.timeout(seconds := self._limits.silence_seconds):
                return await receive()
        except TimeoutError:
            cause = f"The body stopped for {seconds:g} s, which is limits.silence_seconds. Send it again."
            raise HttpError(408, cause, headers={"Connection": "close"}) from None


def too_many_headers(size: int, fields: int) -> HttpError:
    limits = f"limits.header_bytes ({size:,}) or limits.header_fields ({fields})"
    return HttpError(
        431, f"The headers exceed {limits}. Send fewer.", headers={"Connection": "close"}
    )


def _hashed(key: bytes) -> bytes:
    """So that the comparison does not give away a key's length."""
    return hashlib.sha256(key).digest()
