"""Which tokens a grammar allows next.

This imports no torch, because the grammar compiler's process uses it too and must start quickly.
llguidance is imported only with the first grammar, so `make test-gpu` runs where it is missing.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from llguidance import LLMatcher


class VocabularySpec(NamedTuple):
    """All that a `GrammarVocabulary` is built from, as plain data for another process."""

    tokenizer_json: str
    size: int  # the length of a row of logits
    stop_ids: list[int]


class GrammarVocabulary:
    """A model's tokens as llguidance sees them."""

    def __init__(self, spec: VocabularySpec) -> None:
        from llguidance import LLTokenizer

        # llguidance before 1.7 takes only one end token. `Constraint` handles all of them itself.
        self.tokenizer = LLTokenizer(spec.tokenizer_json, eos_token=spec.stop_ids[0])
        # A head may be padded past the tokenizer or stop short of it, so masks are cut or padded
        # to the head's size.
        self.size = spec.size
        self.stop_ids = [token for token in spec.stop_ids if token < spec.size]
        # llguidance allows a special token only where a grammar names it, which a caller's cannot.
        self.is_known = np.arange(spec.size) < self.tokenizer.vocab_size

    def constraint(self, grammar: str) -> "Constraint":
        """Raises ValueError, with the reason, if no answer could start."""
        from llguidance import LLMatcher, LLParserLimits

        # A verbose error would quote the grammar and the answer so far.
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)
        constraint = Constraint(matcher, self)
        if not constraint.allowed().any():
            raise ValueError(matcher.get_error() or "no text matches it")
        # Each warning tells of some part of the grammar that would not be enforced.
        warnings = matcher.get_grammar_warnings()
        if warnings:
            raise ValueError(warnings[0])
        return constraint


class Constraint:
    """How far one answer has got in its grammar."""

    def __init__(self, matcher: "LLMatcher", vocabulary: GrammarVocabulary) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocabulary)

    def allowed(self) -> NDArray[np.bool_]:
        """Says for each token whether it may come next.

        A stop token may only if the answer is complete. Once the matcher has failed, none may.
        """
        vocabulary = self._vocabulary
        bitmask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        bits = np.unpackbits(bitmask, count=vocabulary.size, bitorder="little")
        allowed = bits.view(np.bool_) & vocabulary.is_known
        allowed[vocabulary.stop_ids] = self._matcher.is_accepting()
        if self._matcher.is_error():
            allowed[:] = False
        return allowed

    def consume(self, token: int) -> bool:
        """Moves past an allowed token. Returns False if the matcher failed."""
        return token in self._vocabulary.stop_ids or self._matcher.consume_token(token)
