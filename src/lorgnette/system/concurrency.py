"""Ways for a coroutine to wait that leave the event loop free."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from concurrent.futures import Future
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """A thread for each call: in a pool, a few slow downloads would hold up everyone else."""
    future = Future[T]()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


class Gate:
    """Lets coroutines in, in order, while what they hold is under a capacity. One alone may exceed it."""

    def __init__(self, capacity: float) -> None:
        self._capacity, self._held = capacity, 0
        self._line: deque[tuple[asyncio.Future[None], int]] = deque()

    @asynccontextmanager
    async def hold(self, amount: int = 1) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        self._line.append((turn, amount))
        self._admit()
        try:
            await turn
            yield
        finally:
            if turn.done() and not turn.cancelled():
                self._held -= amount
            turn.cancel()
            self._admit()

    def _admit(self) -> None:
        while self._line and (self._line[0][0].cancelled() or self._fits(self._line[0][1])):
            turn, amount = self._line.popleft()
            if not turn.cancelled():
                self._held += amount
                turn.set_result(None)

    def _fits(self, amount: int) -> bool:
        return not self._held or self._held + amount <= self._capacity


async def merge(
    streams: Iterable[AsyncGenerator[T, None]], at_once: int
) -> AsyncGenerator[tuple[int, T], None]:
    """The items of all streams as they come, with each stream's index. Leaving, or one's failure, closes them all."""
    items: asyncio.Queue[tuple[int, T] | Exception | None] = asyncio.Queue(1)
    pending = enumerate(streams)

    async def pump() -> None:
        try:
            for index, stream in pending:
                async with aclosing(stream):
                    async for item in stream:
                        await items.put((index, item))
        except Exception as error:
            await items.put(error)
        await items.put(None)

    pumps = [asyncio.create_task(pump()) for _ in range(at_once)]
    try:
        for _ in pumps:
            while (item := await items.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in pumps:
            task.cancel()
