"""Which tokens a grammar allows next. Imports no torch, because the process that tries grammars uses it too."""

import threading
from collections import OrderedDict, deque
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

if TYPE_CHECKING:
    from lorgnette.models.family import Family

_CACHED = 16
_PARSER_LIMITS = LLParserLimits(
    verbose_errors=False
)  # a verbose error holds the grammar and the answer


class Vocabulary:
    """A model's tokens as llguidance sees them. `size` is the length of a row of logits."""

    def __init__(self, tokenizer: str, size: int, stop_ids: Sequence[int]) -> None:
        # A head may be padded past the tokenizer or stop short of it, so masks are cut or padded to fit.
        self.tokenizer = LLTokenizer(tokenizer, eos_token=list(stop_ids))
        self.size, self.stop_ids = size, [token for token in stop_ids if token < size]
        # Special tokens may be left out of the text, which would then no longer be what the grammar matched.
        self.text = np.zeros(size, np.bool_)
        known = range(min(size, self.tokenizer.vocab_size))
        self.text[: len(known)] = [not self.tokenizer.is_special_token(token) for token in known]

    @staticmethod
    def describe(family: "Family") -> tuple[str, int, list[int]]:
        """The constructor's arguments, which can be sent to another process."""
        return (
            family.checkpoint.tokenizer.to_str(),
            family.decoder.vocab_size,
            sorted(family.stop_ids),
        )

    def constraint(self, grammar: str) -> "Constraint":
        """Raises ValueError with the reason if no answer could start."""
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=_PARSER_LIMITS)
        constraint = Constraint(matcher, self)
        if not constraint.allowed().any():
            raise ValueError(matcher.get_error() or "no text matches it")
        if (
            warnings := matcher.get_grammar_warnings()
        ):  # each tells of something that would not be enforced
            raise ValueError(warnings[0])
        return constraint


class Constraint:
    """One answer's place in a grammar."""

    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocabulary)

    def allowed(self) -> NDArray[np.bool_]:
        """A flag for each token. A stop token has it only if the answer is complete; after a failure, none has."""
        matcher, vocabulary = self._matcher, self._vocabulary
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        allowed = (
            np.unpackbits(bits, count=vocabulary.size, bitorder="little").view(np.bool_)
            & vocabulary.text
        )
        allowed[vocabulary.stop_ids] = matcher.is_accepting()
        return np.zeros_like(allowed) if matcher.is_error() else allowed

    def consume(self, token: int) -> bool:
        """Moves past an allowed token. False means that the matcher failed."""
        return token in self._vocabulary.stop_ids or self._matcher.consume_token(token)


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
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(*Vocabulary.describe(self._family))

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
