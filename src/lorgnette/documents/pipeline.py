"""Reads many pages at once, on any engine.

Rendering a page, cutting its tiles and checking its answer run on a small pool of threads, so the
engine never waits for them. The command and Ray give the pipeline an engine in their own process
(`local_engine.py`), and the server gives it the one that all its requests share.
"""

import logging
import queue
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

from lorgnette.core.errors import EngineError, InputError
from lorgnette.core.outputs import CompletionOutput, RequestOutput
from lorgnette.documents.sources.source import Source
from lorgnette.documents.transcript import Transcript
from lorgnette.inputs.raw_request import RawRequest
from lorgnette.system.cores import usable_cores
from lorgnette.system.panics import panics_as_errors

if TYPE_CHECKING:  # These import torch, which a job whose inputs are all missing need not wait for.
    from lorgnette.inputs.frontend import CheckedRequest, Frontend
    from lorgnette.models.family import PageStyle

log = logging.getLogger(__name__)

# On a CPU, preparing takes about a twentieth of a page's time. So one thread serves four cores with
# room to spare, and more than a few would only hold more pages in memory.
_CORES_PER_THREAD = 4
_MOST_THREADS = 4


class PageTask(NamedTuple):
    source: Source
    number: int


class PageResult(NamedTuple):
    task: PageTask
    transcript: Transcript


PageResults = Generator[PageResult, None, None]
# All the work on one task. It yields each request, and is sent the answer. As a generator, it runs
# even its first lines only once the pool advances it.
Requests = Generator[RawRequest, CompletionOutput, Transcript]


class PageEngine(Protocol):
    """What the pipeline needs of an engine."""

    max_model_len: int

    def has_room(self, open_pages: int) -> bool:
        """Whether to start another page, beside those that are started and not yet finished."""

    def submit(self, task: PageTask, request: "CheckedRequest") -> Future[RequestOutput]:
        """Starts a request. This is called on the pool's threads."""

    def step(self) -> bool:
        """Does a little work on the calling thread. Returns False if there was none to do."""


def preparing_threads() -> int:
    return min(_MOST_THREADS, max(1, usable_cores() // _CORES_PER_THREAD))


def failed_transcript(frontend: "Frontend", error: Exception) -> Transcript:
    """Whatever goes wrong with a page costs only that page."""
    cause = str(error)
    if not isinstance(error, InputError):
        log.error("A page failed.", exc_info=error)
        cause = f"failed with {type(error).__name__}. The log has more"
    # The model's own style is taken, since it may be the adapter's files that are at fault.
    markup = cast("PageStyle", frontend.family.page).markup
    return Transcript(markup, problems=(cause,), failed=True)


@dataclass(frozen=True)
class _OpenPage:
    task: PageTask
    requests: Requests


class _Submitted:
    """Wakes `transcribe` when the pool has given the engine a request, so that it steps again."""


class Pipeline:
    def __init__(
        self, frontend: "Frontend", engine: PageEngine, read: Callable[[PageTask], Requests]
    ) -> None:
        self._frontend = frontend
        self._engine = engine
        self._read = read
        self._pool = ThreadPoolExecutor(preparing_threads(), thread_name_prefix="lorgnette-pages")
        # What the pool tells `transcribe`.
        self._events: queue.SimpleQueue[PageResult | EngineError | _Submitted] = queue.SimpleQueue()

    def transcribe(self, tasks: Iterable[PageTask | None]) -> PageResults:
        """Yields each page once, as it finishes. Raises EngineError if the engine is lost.

        `tasks` may yield None when it has no task for now, as a Ray worker's queue does. It is then
        asked again later, unless no page is open either, which ends the iteration.
        """
        unstarted = iter(tasks)
        open_pages = 0
        while True:
            while self._engine.has_room(open_pages):
                task = next(unstarted, None)
                if task is None:
                    break
                self._on_pool(_OpenPage(task, self._read(task)), last_output=None)
                open_pages += 1
            if open_pages == 0:
                return
            # While the engine has work, only look for an event. Otherwise sleep until one comes.
            is_working = self._engine.step()
            try:
                event = self._events.get(block=not is_working)
            except queue.Empty:
                continue
            if isinstance(event, _Submitted):
                continue
            if isinstance(event, EngineError):
                raise event
            open_pages -= 1
            yield event

    def close(self) -> None:
        """Drops the open pages. It may be called from any thread, and does not wait."""
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._events.put(EngineError("The conversion was stopped."))

    def _on_pool(self, page: _OpenPage, last_output: Future[RequestOutput] | None) -> None:
        """Has the pool advance a page. One that has asked nothing yet has no `last_output`."""
        if last_output is not None and last_output.cancelled():
            return
        with suppress(RuntimeError):  # The pipeline has been closed.
            self._pool.submit(self._advance, page, last_output)

    def _advance(self, page: _OpenPage, last_output: Future[RequestOutput] | None) -> None:
        """Takes a page from its start or its last answer to its next request, or to its end."""
        try:
            with panics_as_errors():
                if last_output is None:
                    raw = next(page.requests)
                else:
                    raw = page.requests.send(last_output.result().outputs[0])
                (request,) = self._frontend.prepare([raw], self._engine.max_model_len)
                next_output = self._engine.submit(page.task, request)
        except StopIteration as end:
            self._events.put(PageResult(page.task, end.value))
        except EngineError as error:
            self._events.put(error)
        except Exception as error:
            self._events.put(PageResult(page.task, failed_transcript(self._frontend, error)))
        else:
            next_output.add_done_callback(partial(self._on_pool, page))
            self._events.put(_Submitted())
