"""Reads the bytes of request bodies, within the limits on one body and on all of them together."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import Message, Receive

from lorgnette.core.limits import Limits
from lorgnette.server.errors import RETRY_SOON, HttpError

# Each JSON value but the outermost follows one of these. Those inside strings count too.
VALUE_MARKS = (b",", b"[", b"{")
_COUNTED_BYTES = 1 << 22  # Other requests get a turn after each such stretch.
# Multipart forms are parsed on the event loop, in Python, and at worst byte by byte. So a route is
# handed its body in chunks of this size, and other requests get a turn between them.
_CHUNK_BYTES = 1 << 16


@dataclass
class BodyBudget:
    """The bytes that the bodies of all open requests take."""

    on_refusal: Callable[[], object]
    held_bytes: int = 0


class BodyBuffer:
    """One request's body. It counts against the budget until `release` is called."""

    def __init__(self, limits: Limits, budget: BodyBudget) -> None:
        self._limits = limits
        self._budget = budget
        self._unread = bytearray()
        self._size = 0
        self._handed_over = False

    def check_size(self, size: int) -> None:
        """Refuses a body that has this size, or that declares it."""
        body_bytes = self._limits.body_bytes
        if size > body_bytes:
            raise HttpError(
                413, f"The body is over limits.body_bytes, which is {body_bytes:,}. Send less."
            )
        waiting_bytes = self._limits.waiting_bytes
        held_by_others = self._budget.held_bytes - self._size
        # A body that is alone always passes, because trying again later could not help it.
        if held_by_others and held_by_others + size > waiting_bytes:
            self._budget.on_refusal()
            raise HttpError(
                429,
                f"Waiting requests fill limits.waiting_bytes, which is {waiting_bytes:,}. "
                "Try again later.",
                headers=RETRY_SOON,
            )

    async def fill(self, receive: Receive, *, discard: bool) -> bool:
        """Reads the whole body from the client. Returns False if the client left first."""
        while True:
            message = await self._next_message(receive)
            if message["type"] == "http.disconnect":
                return False
            if not discard:
                self._append(message.get("body", b""))
            if not message.get("more_body", False):
                return True

    async def check_json_values(self, headers: Headers) -> None:
        limit = self._limits.json_values
        if self._size <= limit or headers.get("content-type", "").startswith("multipart/"):
            return
        count = 0
        for start in range(0, self._size, _COUNTED_BYTES):
            for mark in VALUE_MARKS:
                count += self._unread.count(mark, start, start + _COUNTED_BYTES)
            await asyncio.sleep(0)
        if count > limit:
            raise HttpError(
                413, f"The body has {count:,} values; limits.json_values is {limit:,}. Send fewer."
            )

    async def receive(self) -> Message:
        """The route's ASGI `receive`."""
        if self._handed_over:
            # Only a disconnect could follow, and then the guard cancels the route.
            await asyncio.Event().wait()
        chunk = bytes(self._unread[:_CHUNK_BYTES])
        del self._unread[:_CHUNK_BYTES]
        self._handed_over = not self._unread
        if self._unread:
            await asyncio.sleep(0)
        return {"type": "http.request", "body": chunk, "more_body": not self._handed_over}

    def release(self) -> None:
        self._budget.held_bytes -= self._size
        self._size = 0

    def _append(self, chunk: bytes) -> None:
        self.check_size(self._size + len(chunk))
        self._size += len(chunk)
        self._budget.held_bytes += len(chunk)
        self._unread += chunk

    async def _next_message(self, receive: Receive) -> Message:
        seconds = self._limits.silence_seconds
        try:
            async with asyncio.timeout(seconds):
                return await receive()
        except TimeoutError:
            raise HttpError(
                408,
                f"The body stopped for {seconds:g} s, which is limits.silence_seconds. "
                "Send it again.",
                headers={"Connection": "close"},
            ) from None
