"""Waiting, for threads and for coroutines: futures, cancellation, a semaphore, merged streams."""

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from lorgnette.core.errors import InputError

T = TypeVar("T")


def start_thread(function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Calls `function` on a new thread, which does not keep the program from exiting.

    This is for calls that may wait for long. In a pool, a few of them would hold up all others.
    """
    future: Future[T] = Future()

    def run() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class CancellationToken:
    """Lets any thread stop the work that other threads do for one request."""

    def __init__(self) -> None:
        self._cancelled = False
        self._callbacks: list[Callable[[], object]] = []
        self._lock = threading.Lock()

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            for callback in self._callbacks:
                callback()

    def check(self) -> None:
        """Raises InputError once the request is cancelled."""
        if self._cancelled:
            raise InputError("The request was cancelled.")

    @contextmanager
    def on_cancel(self, wake: Callable[[], object]) -> Iterator[None]:
        """Wraps a wait. Cancelling calls `wake`, which must end that wait and must not block."""
        with self._lock:
            self.check()
            self._callbacks.append(wake)
        try:
            yield
        finally:
            with self._lock:
                self._callbacks.remove(wake)
        self.check()


@dataclass(eq=False)
class _Claim:
    amount: int
    wake: Callable[[], object]
    granted: bool = False


class WeightedSemaphore:
    """Lets callers in, first come first served, while the sum of their amounts fits a capacity.

    A caller whose amount exceeds the capacity is let in alone, so that it does not wait for ever.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._held = 0
        self._waiting: dict[_Claim, None] = {}  # an ordered set
        self._lock = threading.Lock()

    @contextmanager
    def hold(self, amount: int, cancellation: CancellationToken) -> Iterator[None]:
        """Blocks this thread until there is room."""
        woken = threading.Event()
        with self._claim(amount, woken.set):
            with cancellation.on_cancel(woken.set):
                woken.wait()
            yield

    @asynccontextmanager
    async def hold_async(self, amount: int = 1) -> AsyncIterator[None]:
        """Suspends this coroutine until there is room."""
        with await self._acquire(amount):
            yield

    async def call_on_thread(self, function: Callable[[], T]) -> T:
        """Waits for room, and then for `function`, which runs on a new thread.

        A thread cannot be stopped. So if the caller is cancelled, the room stays taken until
        `function` returns.
        """
        with await self._acquire(1) as held:
            future = start_thread(function)
            held_by_thread = held.pop_all()
        future.add_done_callback(lambda _: held_by_thread.close())
        return await asyncio.wrap_future(future)

    async def _acquire(self, amount: int) -> ExitStack:
        """Waits until there is room. Closing the result gives the room back."""
        loop = asyncio.get_running_loop()
        woken = asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # The waiter's event loop has closed.
                loop.call_soon_threadsafe(woken.set)

        with ExitStack() as held:
            claim = held.enter_context(self._claim(amount, wake))
            if not claim.granted:
                await woken.wait()
            return held.pop_all()

    @contextmanager
    def _claim(self, amount: int, wake: Callable[[], object]) -> Iterator[_Claim]:
        claim = _Claim(amount, wake)
        try:
            with self._lock:
                self._waiting[claim] = None
                self._grant()
            yield claim
        finally:
            with self._lock:
                if claim.granted:
                    self._held -= amount
                self._waiting.pop(claim, None)
                self._grant()

    def _grant(self) -> None:
        while self._waiting:
            first = next(iter(self._waiting))
            if self._held > 0 and self._held + first.amount > self._capacity:
                return
            del self._waiting[first]
            self._held += first.amount
            first.granted = True
            first.wake()


async def merge(
    streams: Iterable[AsyncGenerator[T, None]], at_once: int
) -> AsyncGenerator[tuple[int, T], None]:
    """Runs `at_once` streams at a time, and yields each item as it comes, with its stream's index.

    All streams are closed when the caller stops reading, or when one of them fails.
    """
    # None says that one pump has run out of streams.
    items: asyncio.Queue[tuple[int, T] | Exception | None] = asyncio.Queue(1)
    unstarted = enumerate(streams)

    async def pump() -> None:
        try:
            for index, stream in unstarted:
                async with aclosing(stream):
                    async for item in stream:
                        await items.put((index, item))
        except Exception as error:
            await items.put(error)
        await items.put(None)

    pumps = [asyncio.create_task(pump()) for _ in range(at_once)]
    running = len(pumps)
    try:
        while running:
            item = await items.get()
            if item is None:
                running -= 1
            elif isinstance(item, Exception):
                raise item
            else:
                yield item
    finally:
        for task in pumps:
            task.cancel()
