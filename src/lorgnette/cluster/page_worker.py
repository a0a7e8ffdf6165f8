"""One replica of a conversion, as a Ray Data actor.

Ray Data calls it from many threads at once. One thread of its own reads the pages of all those
calls through a `Pipeline`, so that they share a batch.
"""

import logging
import os
import pickle
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn

import ray

from lorgnette.cluster.driver import DriverHandle, LocalInput, local_input
from lorgnette.cluster.session import apply_reservation
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import CheckpointError, EngineError, InputError
from lorgnette.documents.fingerprint import fingerprint
from lorgnette.documents.local_engine import LocalEngine
from lorgnette.documents.options import ConvertOptions
from lorgnette.documents.page_reader import PageReader
from lorgnette.documents.pipeline import PageTask, Pipeline, failed_transcript, preparing_threads
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.transcript import Transcript
from lorgnette.inputs.frontend import Frontend
from lorgnette.runtime import Runtime

log = logging.getLogger(__name__)

# Work is given up once this many workers have died on it. On its last try a page is read alone, so
# that it takes no other page with it.
_MOST_DEATHS = 3


@dataclass(frozen=True)
class WorkerConfig:
    args: EngineArgs  # as the user gave them, which is how they count in the fingerprint
    portable_args: EngineArgs  # with absolute paths
    options: ConvertOptions
    fingerprint: str


class NumberedTask(NamedTuple):
    position: int  # among the driver's tasks
    task: PageTask


class NumberedResult(NamedTuple):
    position: int
    outcome: Transcript | EngineError  # An error ends the whole conversion.


@dataclass(frozen=True)
class _QueuedPage:
    position: int
    task: PageTask
    deaths: int
    outcome: Future[Transcript | EngineError] = field(default_factory=Future)

    @property
    def is_last_try(self) -> bool:
        return self.deaths == _MOST_DEATHS - 1


class _StartedPage(NamedTuple):
    page: _QueuedPage
    input: LocalInput  # This keeps a fetched copy alive.


class PageWorker:
    def __init__(self, config: WorkerConfig, driver: DriverHandle) -> None:
        self._config = config
        self._driver = driver
        self._queue: SimpleQueue[_QueuedPage] = SimpleQueue()
        self._next: _QueuedPage | None = None  # taken from the queue, but not yet started
        self._open: dict[PageTask, _StartedPage] = {}
        self._latest_input: LocalInput | None = None
        threading.Thread(target=self._run, daemon=True).start()

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Takes rows of pickled `NumberedTask` lists, and gives one of `NumberedResult`.

        It gives only one row, because when Ray repeats a call after a death, it drops as many
        outputs as it had already received.
        """
        tasks: list[NumberedTask] = [task for row in batch["tasks"] for task in pickle.loads(row)]
        deaths = ray.get(self._driver.deaths.remote([task.position for task in tasks]))
        pages = [_QueuedPage(*task, count) for task, count in zip(tasks, deaths, strict=True)]
        for page in pages:
            self._queue.put(page)
        results = [NumberedResult(page.position, page.outcome.result()) for page in pages]
        return {"results": [pickle.dumps(results)]}

    def _run(self) -> NoReturn:
        try:
            self._read_pages(self._load_or_refuse())
        except BaseException:
            log.exception("The engine failed.")
            os._exit(1)  # Ray then starts another worker, and repeats the calls.

    def _load_or_refuse(self) -> Runtime:
        """If the model cannot be loaded, this answers every page with the cause, for ever."""
        try:
            return self._load()
        except EngineError:
            raise  # One of the engine's processes died, which counts as this worker's death.
        except Exception as error:
            host = socket.gethostname()
            refusal = EngineError(f"A Ray worker on {host} cannot load the model: {error}")
        while True:
            self._queue.get().outcome.set_result(refusal)

    def _load(self) -> Runtime:
        config = self._config
        actor_id = ray.get_runtime_context().get_actor_id()  # A restarted worker keeps it.
        (deaths,) = ray.get(self._driver.deaths.remote([actor_id]))
        if deaths >= _MOST_DEATHS:
            raise InputError(
                f"it died {_MOST_DEATHS} times while loading. "
                "Give it more memory, or lower --replicas."
            )
        ray.get(self._driver.begin.remote(actor_id))
        frontend = Frontend(apply_reservation(config.portable_args))
        if fingerprint(frontend, config.args, config.options) != config.fingerprint:
            raise CheckpointError(
                "its model or adapter differs from the driver's. Give every node the same files."
            )
        runtime = Runtime(frontend)
        ray.get(self._driver.end.remote(actor_id))
        return runtime

    def _read_pages(self, runtime: Runtime) -> NoReturn:
        frontend = runtime.frontend
        options = self._config.options
        pdfs = PdfReader(frontend.limits.render_seconds, options.password, preparing_threads())
        loader = PageLoader(pdfs, frontend.reader.decode_page)
        reader = PageReader(frontend, loader, options.prompt)
        pipeline = Pipeline(frontend, LocalEngine(runtime.engine), reader)
        while True:
            if self._next is None:
                self._next = self._queue.get()  # There is nothing to do until a page comes.
            for task, transcript in pipeline.transcribe(self._tasks(frontend)):
                self._finish(self._open.pop(task).page, transcript)

    def _tasks(self, frontend: Frontend) -> Iterator[PageTask | None]:
        """Yields None whenever no page can be started."""
        while True:
            if self._next is None and not self._queue.empty():
                self._next = self._queue.get()
            page = self._next
            if page is None or not self._may_start(page):
                yield None
                continue
            self._next = None
            if page.deaths >= _MOST_DEATHS:
                # The driver keeps this page's count, in case Ray repeats the call once more.
                error = InputError(
                    f"its Ray worker died {_MOST_DEATHS} times on it. "
                    "Convert it without --ray to see why"
                )
                page.outcome.set_result(failed_transcript(frontend, error))
                continue
            ray.get(self._driver.begin.remote(page.position))
            try:
                task = self._open_page(page)
            except Exception as error:
                self._finish(page, failed_transcript(frontend, error))
            else:
                yield task

    def _may_start(self, page: _QueuedPage) -> bool:
        if not self._open:
            return True
        others = [open_page.page for open_page in self._open.values()]
        return not any(each.is_last_try for each in [page, *others])

    def _open_page(self, page: _QueuedPage) -> PageTask:
        source, number = page.task
        # Pages come nearly in order, so an input is most often one that is in use already.
        in_use = [self._latest_input, *(open_page.input for open_page in self._open.values())]
        matching = [held for held in in_use if held and held.source.digest == source.digest]
        self._latest_input = matching[0] if matching else local_input(source, self._driver)
        task = PageTask(self._latest_input.source, number)
        self._open[task] = _StartedPage(page, self._latest_input)
        return task

    def _finish(self, page: _QueuedPage, transcript: Transcript) -> None:
        ray.get(self._driver.end.remote(page.position))
        page.outcome.set_result(transcript)
