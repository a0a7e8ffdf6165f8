"""Runs many lines at once, and writes their results in the order of the input."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator

from lorgnette.server.batch.lines import BatchRequest
from lorgnette.server.batch.results import Result

# Results wait for a slow line before them. This many may wait for each request in flight, so that
# one long answer does not leave the engine's batch empty.
_WAITING_PER_INFLIGHT = 16


class Dispatcher:
    """Holds at most `max_bytes` of open requests and waiting results, or else one request."""

    def __init__(
        self,
        answer: Callable[[BatchRequest], Awaitable[Result]],
        write: Callable[[Result], None],
        *,
        max_inflight: int,
        max_bytes: int,
    ) -> None:
        self._answer = answer
        self._write = write
        self._max_inflight = max_inflight
        self._max_bytes = max_bytes
        self._unwritten: deque[asyncio.Task[Result]] = deque()  # in the order of the input
        self._inflight: set[asyncio.Task[Result]] = set()
        self._held_bytes = 0

    async def run(self, requests: Iterator[BatchRequest]) -> None:
        """If it is cancelled or fails, it still writes every result that it has."""
        try:
            for request in requests:
                while not self._has_room(len(request.body)):
                    await self._collect()
                self._start(request)
                await asyncio.sleep(0)  # The request begins while further lines are parsed.
            while self._inflight:
                await self._collect()
        finally:
            await self._stop()

    def _has_room(self, size: int) -> bool:
        if not self._unwritten:
            return True
        return (
            len(self._inflight) < self._max_inflight
            and len(self._unwritten) < self._max_inflight * _WAITING_PER_INFLIGHT
            and self._held_bytes + size <= self._max_bytes
        )

    def _start(self, request: BatchRequest) -> None:
        self._held_bytes += len(request.body)
        task = asyncio.create_task(self._result_of(request))
        self._unwritten.append(task)
        self._inflight.add(task)

    async def _result_of(self, request: BatchRequest) -> Result:
        result = await self._answer(request)
        self._held_bytes += len(result.content) - len(request.body)
        return result

    async def _collect(self) -> None:
        """Waits for a request to end, and writes the results whose turn has come."""
        done, self._inflight = await asyncio.wait(
            self._inflight, return_when=asyncio.FIRST_COMPLETED
        )
        for task in done:
            task.result()  # This raises the error of a dead engine, which ends the batch.
        while self._unwritten and self._unwritten[0] not in self._inflight:
            result = self._unwritten.popleft().result()
            self._held_bytes -= len(result.content)
            self._write(result)

    async def _stop(self) -> None:
        for task in self._inflight:
            task.cancel()
        for outcome in await asyncio.gather(*self._unwritten, return_exceptions=True):
            if isinstance(outcome, Result):
                self._write(outcome)
