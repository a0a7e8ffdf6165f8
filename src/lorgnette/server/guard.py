"""The middleware that every request passes before its route.

It checks the key, the host and the limits, reads the body, cancels the route if the client leaves,
and turns any exception into an error response.
"""

import asyncio
import uuid
from contextlib import suppress
from functools import partial

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lorgnette.core.limits import Limits
from lorgnette.server.access import ApiKeys, check_origin
from lorgnette.server.bodies import BodyBudget, BodyBuffer
from lorgnette.server.errors import RETRY_SOON, HttpError
from lorgnette.server.hosts import HostNames
from lorgnette.server.service import Service

_HEADER_PUNCTUATION_BYTES = len(": \r\n")


class _Sender:
    """An ASGI `send` that notes how far the response has come, and adds the request's id to it."""

    def __init__(self, send: Send, request_id: str | None) -> None:
        self.started = False
        self.finished = False
        self._send = send
        self._request_id = request_id

    async def __call__(self, message: Message) -> None:
        self.started = True
        if message["type"] == "http.response.start" and self._request_id:
            header = (b"x-request-id", self._request_id.encode("latin-1"))
            message["headers"] = [*message["headers"], header]
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self.finished = True
        await self._send(message)


class Guard:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._limits = service.limits
        self._keys = ApiKeys(service.settings.api_key)
        self._hosts = HostNames(service.settings)
        self._budget = BodyBudget(partial(service.metrics.count_rejection, "waiting_bytes"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        request_id = None
        if self._service.settings.enable_request_id_headers:
            request_id = headers.get("x-request-id") or uuid.uuid4().hex
        sender = _Sender(send, request_id)
        try:
            self._admit(scope, headers)
            # A probe may post to /ping, and must get its answer even when the queue is full.
            if scope["method"] == "POST" and _route_path(scope) != "/ping":
                await self._handle_post(scope, headers, receive, sender)
            else:
                await self._handle_bodiless(scope, receive, sender)
        except Exception as error:
            response = self._service.client_error(error).response()
            if not sender.started:
                await response(scope, receive, sender)

    def _admit(self, scope: Scope, headers: Headers) -> None:
        """The checks that apply to every method."""
        too_large = _header_bytes(scope) > self._limits.header_bytes
        if too_large or len(headers) > self._limits.header_fields:
            raise headers_too_large(self._limits)
        self._hosts.check(scope, headers)
        if _route_path(scope) != "/health":
            self._keys.check(headers)
        if self._service.draining:
            raise HttpError(
                503, "The server is shutting down. Try again later.", headers=RETRY_SOON
            )

    async def _handle_post(
        self, scope: Scope, headers: Headers, receive: Receive, sender: _Sender
    ) -> None:
        check_origin(headers, self._service.settings.allowed_origins)
        body = BodyBuffer(self._limits, self._budget)
        body.check_size(int(headers.get("content-length", 0)))
        self._check_queue()
        self._service.open_requests += 1
        try:
            if await body.fill(receive, discard=False):
                await body.check_json_values(headers)
                await self._run_route(scope, body, receive, sender)
        finally:
            self._service.open_requests -= 1
            body.release()

    async def _handle_bodiless(self, scope: Scope, receive: Receive, sender: _Sender) -> None:
        """Such a request holds nothing, so it is answered even when the queue is full."""
        body = BodyBuffer(self._limits, self._budget)
        if await body.fill(receive, discard=True):
            await self._run_route(scope, body, receive, sender)

    def _check_queue(self) -> None:
        limit = self._limits.waiting_requests
        if self._service.open_requests >= self._service.args.max_num_seqs + limit:
            self._service.metrics.count_rejection("max_num_queued_reqs")
            raise HttpError(
                429,
                f"{limit} requests are waiting, which is limits.waiting_requests. Try again later.",
                headers=RETRY_SOON,
            )

    async def _run_route(
        self, scope: Scope, body: BodyBuffer, receive: Receive, sender: _Sender
    ) -> None:
        route = asyncio.ensure_future(self._app(scope, body.receive, sender))
        # After the body, the only message left is a disconnect. The HTTP server also sends one
        # when the response has finished, and then the route must be left to clean up.
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            if not sender.finished:
                route.cancel()
        with suppress(asyncio.CancelledError):
            await route


def _route_path(scope: Scope) -> str:
    """This reads the path itself. A URL is built from the Host header, which a client controls."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def _header_bytes(scope: Scope) -> int:
    """The URL counts too."""
    size = len(scope["raw_path"]) + len(scope["query_string"])
    for name, value in scope["headers"]:
        size += len(name) + len(value) + _HEADER_PUNCTUATION_BYTES
    return size


def headers_too_large(limits: Limits) -> HttpError:
    return HttpError(
        431,
        f"The headers exceed limits.header_bytes ({limits.header_bytes:,}) "
        f"or limits.header_fields ({limits.header_fields}). Send fewer.",
        headers={"Connection": "close"},
    )
