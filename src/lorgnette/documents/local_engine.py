"""Serves a `Pipeline` with an engine in this process, on the thread that iterates the pipeline."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager

from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.outputs import RequestOutput
from lorgnette.core.request import Request
from lorgnette.documents.pipeline import PageTask, Pipeline, Requests, preparing_threads
from lorgnette.engine.engine import Engine
from lorgnette.inputs.frontend import CheckedRequest, Frontend
from lorgnette.runtime import Runtime

log = logging.getLogger(__name__)


@contextmanager
def local_pipeline(
    frontend: Frontend, read: Callable[[PageTask], Requests], loras: Sequence[LoRARequest] = ()
) -> Iterator[tuple[Pipeline, str]]:
    """Loads the weights. Gives a pipeline over them, and says what it computes on.

    `loras` are loaded too, so that a bad one is refused once, and not for each request.
    """
    began = time.perf_counter()
    engine = Runtime(frontend).engine
    for lora in loras:
        engine.adapters.load(frontend.resolve(lora, has_images=True).folders)
    log.info("Loaded %s in %.1f s.", frontend.args.model, time.perf_counter() - began)
    with closing(Pipeline(frontend, LocalEngine(engine), read)) as pipeline:
        yield pipeline, engine.description


class LocalEngine:
    def __init__(self, engine: Engine) -> None:
        self.max_model_len = engine.max_model_len
        self._engine = engine
        self._lookahead = preparing_threads()
        self._request_ids = itertools.count()
        # The pool's threads append to this, and `step` takes from it.
        self._submitted: deque[tuple[Request, Future[RequestOutput]]] = deque()
        self._running: dict[str, Future[RequestOutput]] = {}

    def has_room(self, open_pages: int) -> bool:
        """Keeps one page for each thread ahead of the engine, whose own limits bound the rest."""
        return open_pages - len(self._running) < self._lookahead

    def submit(self, task: PageTask, request: CheckedRequest) -> Future[RequestOutput]:
        future: Future[RequestOutput] = Future()
        self._submitted.append((request.build(str(next(self._request_ids))), future))
        return future

    def step(self) -> bool:
        if not self._submitted and not self._running:
            return False
        while self._submitted and self._engine.has_room():
            request, future = self._submitted.popleft()
            try:
                self._engine.add(request)
            except Exception as error:
                future.set_exception(error)
            else:
                self._running[request.id] = future
        for output in self._engine.step():
            self._running.pop(output.request_id).set_result(output)
        return True
