"""Lets a `Pipeline`, which runs on threads, use the server's engine, which needs the event loop."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import aclosing

from lorgnette.core.device_default import for_device
from lorgnette.core.outputs import RequestOutput
from lorgnette.documents import BATCH_PAGES
from lorgnette.documents.pipeline import PageTask
from lorgnette.inputs.frontend import CheckedRequest
from lorgnette.server.context import RequestContext

# It is given a page's number and the model's answer so far.
OnProgress = Callable[[int, str], Awaitable[None]]

_PROGRESS_SECONDS = 0.4  # between a page's reports, each of which is parsed from its start


class ServerPageEngine:
    """A `PageEngine` for one upload. Create and close it on the event loop."""

    def __init__(self, context: RequestContext, on_progress: OnProgress | None) -> None:
        self.max_model_len = context.service.runtime.max_model_len
        self._max_pages = for_device(BATCH_PAGES, gpu=context.service.runtime.on_gpu)
        self._context = context
        self._on_progress = on_progress
        self._loop = asyncio.get_running_loop()
        self._closed = False
        self._answering: set[asyncio.Task[object]] = set()

    def has_room(self, open_pages: int) -> bool:
        return open_pages < self._max_pages and not self._closed

    def submit(self, task: PageTask, request: CheckedRequest) -> Future[RequestOutput]:
        return asyncio.run_coroutine_threadsafe(self._answer(task.number, request), self._loop)

    def step(self) -> bool:
        return False  # The engine works in its own process.

    def close(self) -> None:
        """Aborts the requests that are running, and any that are submitted later."""
        self._closed = True
        for task in self._answering:
            task.cancel()

    async def _answer(self, number: int, request: CheckedRequest) -> RequestOutput:
        task = asyncio.current_task()
        if self._closed or task is None:
            raise asyncio.CancelledError
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)

        streaming = self._on_progress is not None
        deltas = self._context.generate(request, f"page {number}", streaming=streaming)
        next_report = 0.0
        async with aclosing(deltas):
            output = await anext(deltas)
            while not output.finished:
                if self._on_progress is not None and time.monotonic() > next_report:
                    await self._on_progress(number, output.outputs[0].text)
                    next_report = time.monotonic() + _PROGRESS_SECONDS
                output = output.joined(await anext(deltas))
        return output
