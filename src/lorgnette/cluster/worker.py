"""A conversion's replica. Ray Data makes many calls at once, and one thread reads all their pages in one batch."""

import logging
import os
import pickle
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import ray

from lorgnette.cluster.desk import Files
from lorgnette.cluster.session import settle
from lorgnette.core.errors import CheckpointError, EngineError, InputError
from lorgnette.core.limits import Limits
from lorgnette.core.options import EngineArgs
from lorgnette.documents.batch import Task, transcribe
from lorgnette.documents.fingerprint import fingerprint
from lorgnette.documents.pdf import PdfReader
from lorgnette.documents.reading import failure, page_style
from lorgnette.documents.sources import Source
from lorgnette.documents.transcript import Transcript
from lorgnette.inputs.frontend import Frontend
from lorgnette.runtime import Runtime

log = logging.getLogger(__name__)

_DEATHS = 3  # after which work is given up. A page's last try is alone, so that it takes no other with it.


@dataclass(frozen=True)
class Brief:
    args: EngineArgs  # as the driver has them, which is how they count in the fingerprint
    portable: EngineArgs
    fingerprint: str
    prompt: str
    password: str = field(repr=False)


@dataclass(frozen=True)
class _Order:
    index: int  # among the driver's tasks
    source: Source
    number: int
    deaths: int
    answer: Future[Transcript | EngineError] = field(default_factory=Future)


class Worker:
    def __init__(self, brief: Brief, desk: Any) -> None:
        self._brief, self._desk, self._files = brief, desk, Files(desk)
        self._orders = SimpleQueue[_Order]()
        self._seated: dict[Task, _Order] = {}
        self._held: _Order | None = None  # taken from the queue, and not yet seated
        threading.Thread(target=self._live, daemon=True).start()

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        """One answer for the whole call: of a call that Ray repeats, it drops as many outputs as it had received."""
        pages = [page for row in batch["pages"] for page in pickle.loads(row)]
        deaths = ray.get(self._desk.deaths.remote([index for index, _, _ in pages]))
        orders = [
            _Order(page[0], page[1], page[2], count)
            for page, count in zip(pages, deaths, strict=True)
        ]
        for order in orders:
            self._orders.put(order)
        return {
            "answers": [pickle.dumps([(order.index, order.answer.result()) for order in orders])]
        }

    def _live(self) -> None:
        try:
            runtime = self._load()
        except EngineError:  # one of its processes died, which counts as its own death
            log.exception("The engine failed.")
            os._exit(1)
        except Exception as error:
            problem = EngineError(
                f"A Ray worker on {socket.gethostname()} cannot load the model: {error}"
            )
            while True:
                self._orders.get().answer.set_result(problem)
        try:
            pdfs = PdfReader(
                Limits.of(self._brief.args.limits).render_seconds, self._brief.password
            )
            while True:
                self._held = self._held or self._orders.get()
                for task, transcript in transcribe(
                    runtime, self._feed(runtime), pdfs, self._brief.prompt
                ):
                    self._finish(self._seated.pop(task), transcript)
        except BaseException:
            log.exception("The engine failed.")
            os._exit(1)  # so Ray starts another worker, and repeats the calls

    def _load(self) -> Runtime:
        brief, name = self._brief, ray.get_runtime_context().get_actor_id()  # which a restart keeps
        if ray.get(self._desk.deaths.remote([name]))[0] >= _DEATHS:
            raise InputError(
                f"it died {_DEATHS} times while loading. Give it more memory, or lower --replicas."
            )
        ray.get(self._desk.begin.remote(name))
        runtime = Runtime(Frontend(settle(brief.portable)))
        if fingerprint(runtime.frontend, brief.args, brief.prompt) != brief.fingerprint:
            raise CheckpointError(
                "its model or adapter differs from the driver's. Give every node the same files."
            )
        ray.get(self._desk.end.remote(name))
        return runtime

    def _feed(self, runtime: Runtime) -> Iterator[Task | None]:
        """None while no page is to be seated."""
        while True:
            order = self._held = self._held or (
                None if self._orders.empty() else self._orders.get()
            )
            if order is None or (self._seated and order.deaths == _DEATHS - 1):
                yield None
                continue
            self._held = None
            if order.deaths >= _DEATHS:
                problem = f"its Ray worker died {_DEATHS} times on it. Convert it without --ray to see why"
                order.answer.set_result(
                    Transcript(
                        page_style(runtime.frontend).markup, problems=(problem,), failed=True
                    )
                )
                continue
            ray.get(self._desk.begin.remote(order.index))
            try:
                task = self._files.local(order.source), order.number
            except Exception as error:
                self._finish(order, failure(runtime.frontend, error))
                continue
            self._seated[task] = order
            yield task
            while self._seated and order.deaths == _DEATHS - 1:
                yield None

    def _finish(self, order: _Order, transcript: Transcript) -> None:
        ray.get(self._desk.end.remote(order.index))
        order.answer.set_result(transcript)
