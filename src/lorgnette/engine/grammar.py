"""Builds each request's grammar into a `Constraint`, off the engine's thread."""

import threading
from collections import OrderedDict, deque
from concurrent.futures import Future
from functools import lru_cache, partial
from typing import NamedTuple

from lorgnette.core.grammar import Constraint, GrammarVocabulary
from lorgnette.core.request import AdapterVocabulary
from lorgnette.models.family import Family
from lorgnette.system.panics import panics_as_errors

_CACHE_SIZE = 16  # grammars
_CACHED_VOCABULARIES = 4  # the model's, and those of adapters that bring other tokens


class _ConstraintKey(NamedTuple):
    grammar: str
    vocabulary: AdapterVocabulary | None


class ConstraintBuilder:
    """Builds on a thread of its own, which lives only while it has work."""

    def __init__(self, family: Family) -> None:
        self._vocabulary_of = lru_cache(_CACHED_VOCABULARIES)(partial(_build_vocabulary, family))
        # The least recently used comes first.
        self._cache: OrderedDict[_ConstraintKey, Future[Constraint]] = OrderedDict()
        self._queue: deque[tuple[_ConstraintKey, Future[Constraint]]] = deque()
        self._lock = threading.Lock()
        self._thread_is_running = False

    def prepare(
        self, grammar: str, vocabulary: AdapterVocabulary | None = None
    ) -> Future[Constraint]:
        """Returns at once. Requests share the future's result, so each answer must copy it."""
        key = _ConstraintKey(grammar, vocabulary)
        with self._lock:
            future = self._cache.pop(key, None)
            if future is None or (future.done() and future.exception()):
                future = self._enqueue(key)
            self._cache[key] = future
            if len(self._cache) > _CACHE_SIZE:
                self._cache.popitem(last=False)
            return future

    def _enqueue(self, key: _ConstraintKey) -> Future[Constraint]:
        if not self._thread_is_running:
            threading.Thread(target=self._build_queued, name="lorgnette-grammars").start()
            self._thread_is_running = True
        future: Future[Constraint] = Future()
        self._queue.append((key, future))
        return future

    def _build_queued(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._thread_is_running = False
                    return
                key, future = self._queue.popleft()
            try:
                with panics_as_errors():
                    future.set_result(self._vocabulary_of(key.vocabulary).constraint(key.grammar))
            except Exception as error:
                future.set_exception(RuntimeError(f"The grammar could not be built: {error}"))


def _build_vocabulary(family: Family, vocabulary: AdapterVocabulary | None) -> GrammarVocabulary:
    return GrammarVocabulary(family.vocabulary_spec(vocabulary))
