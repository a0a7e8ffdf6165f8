"""Builds each request's grammar into a `Constraint`, off the engine's thread."""

import threading
from collections import OrderedDict, deque
from concurrent.futures import Future
from functools import cached_property

from lorgnette.core.grammar import Constraint, GrammarVocabulary, VocabularySpec
from lorgnette.models.family import Family

_CACHED = 16


class Grammars:
    """Builds constraints on a thread that lives only while it has work, so that the engine never waits for one."""

    def __init__(self, family: "Family") -> None:
        self._family = family
        self._cache: OrderedDict[str, Future[Constraint]] = OrderedDict()
        self._queue: deque[tuple[str, Future[Constraint]]] = deque()
        self._lock = threading.Lock()
        self._working = False

    def prepare(self, grammar: str) -> Future[Constraint]:
        """The result is shared between requests: each answer takes a copy."""
        with self._lock:
            future = self._cache.pop(grammar, None)
            if future is None or (future.done() and future.exception()):
                if not self._working:
                    threading.Thread(target=self._work, name="lorgnette-grammars").start()
                    self._working = True
                future = Future()
                self._queue.append((grammar, future))
            self._cache[grammar] = future
            if len(self._cache) > _CACHED:
                self._cache.popitem(last=False)
            return future

    @cached_property
    def _vocabulary(self) -> GrammarVocabulary:
        return GrammarVocabulary(VocabularySpec.of(self._family))

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._working = False
                    return
                grammar, future = self._queue.popleft()
            try:
                future.set_result(self._vocabulary.constraint(grammar))
            except BaseException as error:  # a panic in Rust is no Exception
                future.set_exception(RuntimeError(f"The grammar could not be built: {error}"))
