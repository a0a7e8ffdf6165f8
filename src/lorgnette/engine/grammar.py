"""Builds each request's grammar into a `Constraint`, off the engine's thread."""

import threading
from collections import OrderedDict, deque
from concurrent.futures import Future
from functools import cached_property

from lorgnette.core.grammar import Constraint, GrammarVocabulary
from lorgnette.models.family import Family
from lorgnette.system.panics import panics_as_errors

_CACHE_SIZE = 16  # grammars


class ConstraintBuilder:
    """Builds on a thread of its own, which lives only while it has work."""

    def __init__(self, family: Family) -> None:
        self._family = family
        # By the grammar's text, with the least recently used first.
        self._cache: OrderedDict[str, Future[Constraint]] = OrderedDict()
        self._queue: deque[tuple[str, Future[Constraint]]] = deque()
        self._lock = threading.Lock()
        self._thread_is_running = False

    def prepare(self, grammar: str) -> Future[Constraint]:
        """Returns at once. Requests share the future's result, so each answer must copy it."""
        with self._lock:
            future = self._cache.pop(grammar, None)
            if future is None or (future.done() and future.exception()):
                future = self._enqueue(grammar)
            self._cache[grammar] = future
            if len(self._cache) > _CACHE_SIZE:
                self._cache.popitem(last=False)
            return future

    def _enqueue(self, grammar: str) -> Future[Constraint]:
        if not self._thread_is_running:
            threading.Thread(target=self._build_queued, name="lorgnette-grammars").start()
            self._thread_is_running = True
        future: Future[Constraint] = Future()
        self._queue.append((grammar, future))
        return future

    @cached_property
    def _vocabulary(self) -> GrammarVocabulary:
        return GrammarVocabulary(self._family.vocabulary_spec())

    def _build_queued(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._thread_is_running = False
                    return
                grammar, future = self._queue.popleft()
            try:
                with panics_as_errors():
                    future.set_result(self._vocabulary.constraint(grammar))
            except Exception as error:
                future.set_exception(RuntimeError(f"The grammar could not be built: {error}"))
