"""Turns a request's sampling parameters and an answer so far into the plan for its next token."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lorgnette.core.grammar import Constraint
from lorgnette.core.hashing import digest
from lorgnette.core.request import TokenIds
from lorgnette.core.sampling import SamplingParams
from lorgnette.engine.sampling.bad_words import BadWordTrie
from lorgnette.engine.sampling.plan import LogitEdits, RowPlan, TokenArray, TokenValues

_FLOAT64_BITS = 53  # of precision
# A repetition penalty is kept within this factor of 1, so that it makes no logit infinite. It then
# still outweighs any difference between logits.
_STRONGEST_PENALTY = 1e20
_NO_TOKENS: TokenArray = np.empty(0, np.intp)
_NO_VALUES = TokenValues(_NO_TOKENS, np.empty(0, np.float32))


class SamplingRules:
    """What follows from a request alone. Its lists can be long, so its choices share one."""

    def __init__(
        self,
        params: SamplingParams,
        prompt_ids: Sequence[int],
        *,
        vocab_size: int,
        eos_ids: Iterable[int],
        bad_words: Sequence[TokenIds] = (),
        tokenizer: Tokenizer | None = None,
        has_grammar: bool = False,
    ) -> None:
        self.params = params
        self.vocab_size = vocab_size
        self.greedy = params.greedy
        self.tokenizer = tokenizer if params.detokenize else None
        self.bad_words = BadWordTrie(bad_words) if bad_words else None
        self.logprob_token_ids = tuple(params.logprob_token_ids or ())

        # A model may name an end token that its head has no row for.
        self.eos_ids = _token_array(token for token in eos_ids if token < vocab_size)
        # These are banned until the answer has min_tokens.
        stop_ids = {*self.eos_ids.tolist(), *(params.stop_token_ids or ())}
        self.stop_ids = _token_array(stop_ids)

        self.allowed: NDArray[np.bool_] | None = None
        if params.allowed_token_ids is not None:
            self.allowed = np.zeros(vocab_size, np.bool_)
            self.allowed[_token_array(params.allowed_token_ids)] = True
            if has_grammar:
                self.allowed[self.eos_ids] = True  # A form that is complete must be able to end.

        self.bias = _NO_VALUES
        if params.logit_bias:
            biases = np.fromiter(params.logit_bias.values(), np.float32)
            self.bias = TokenValues(_token_array(params.logit_bias), biases)

        self.has_repetition_penalty = params.repetition_penalty != 1
        self.repetition_penalty = np.clip(
            params.repetition_penalty, 1 / _STRONGEST_PENALTY, _STRONGEST_PENALTY
        )
        self.distinct_prompt_ids = _NO_TOKENS
        if self.has_repetition_penalty:
            self.distinct_prompt_ids = _token_array(set(prompt_ids))

        has_count_penalties = params.presence_penalty != 0 or params.frequency_penalty != 0
        self.has_penalties = self.has_repetition_penalty or has_count_penalties
        has_lists = bool(bad_words or params.logit_bias or params.allowed_token_ids)
        self.edits_every_row = self.has_penalties or has_lists


class Planner:
    """Plans the tokens of one answer.

    A plan follows from the request, the choice's index and the answer so far. So neither the rest
    of the batch nor any draft can change which token is drawn.
    """

    def __init__(
        self, rules: SamplingRules, *, seed: int, index: int, constraint: Constraint | None = None
    ) -> None:
        self._rules = rules
        self._constraint = constraint
        self._random_stream = f"{seed} {index}".encode()
        # How often each token occurs among the first `_num_counted` of the answer.
        self._counts: Counter[int] = Counter()
        self._num_counted = 0

    def plan(self, answer: list[int], drafts: Sequence[int] = ()) -> RowPlan:
        """Plans the token that follows `answer` and then `drafts`.

        With a grammar there can be no `drafts`, because it knows only the tokens given to `accept`.
        """
        rules = self._rules
        position = len(answer) + len(drafts)
        uniform = 0.0 if rules.greedy else self._uniform(position)
        too_short = position < rules.params.min_tokens
        edits = None
        if rules.edits_every_row or self._constraint or too_short:
            edits = self._edits(answer, drafts, too_short)
        return RowPlan(
            rules.params,
            uniform,
            edits,
            num_logprobs=rules.params.num_logprobs,
            logprob_token_ids=rules.logprob_token_ids,
            tokenizer=rules.tokenizer,
        )

    def accept(self, token: int) -> bool:
        """Moves the grammar past a sampled token. Returns False if the grammar has failed."""
        return self._constraint is None or self._constraint.consume(token)

    def is_dead_end(self, answer: list[int]) -> bool:
        """Returns whether the request's own grammar and bans let no token follow `answer`."""
        edits = self.plan(answer).edits
        if edits is None:
            return False
        if edits.allowed is None:
            return len(np.unique(edits.banned)) == self._rules.vocab_size
        return not _any_left(edits.allowed, edits.banned)

    def _uniform(self, position: int) -> float:
        """Returns a position's random number. It is a hash, so it needs no generator's state."""
        random_64_bits = int.from_bytes(digest(self._random_stream, b"%d" % position)[:8])
        return (random_64_bits >> (64 - _FLOAT64_BITS)) / (1 << _FLOAT64_BITS)

    def _edits(self, answer: list[int], drafts: Sequence[int], too_short: bool) -> LogitEdits:
        rules = self._rules
        allowed = rules.allowed
        banned = rules.stop_ids if too_short else _NO_TOKENS
        if self._constraint:
            allowed = self._constraint.allowed()
            if rules.allowed is not None:
                allowed = allowed & rules.allowed
            if rules.params.ignore_eos and not too_short:
                banned = rules.eos_ids
            # min_tokens and ignore_eos put off the end only for as long as the form can go on.
            if len(banned) and not _any_left(allowed, banned):
                banned = _NO_TOKENS

        if rules.bad_words:
            newest_first = chain(reversed(drafts), reversed(answer))
            banned = np.concatenate([banned, *rules.bad_words.banned_after(newest_first)])

        repetition_penalties = _NO_VALUES
        count_penalties = _NO_VALUES
        if rules.has_penalties:
            params = rules.params
            answer_ids, counts = self._token_counts(answer, drafts)
            penalties = params.frequency_penalty * counts + params.presence_penalty
            count_penalties = TokenValues(answer_ids, -penalties)
            if rules.has_repetition_penalty:
                seen_ids = np.concatenate([rules.distinct_prompt_ids, answer_ids])
                factors = np.full(len(seen_ids), rules.repetition_penalty, np.float32)
                repetition_penalties = TokenValues(seen_ids, factors)
        return LogitEdits(allowed, banned, rules.bias, repetition_penalties, count_penalties)

    def _token_counts(self, answer: list[int], drafts: Sequence[int]) -> TokenValues:
        """Returns how often each token occurs in the answer and the drafts."""
        self._counts.update(answer[self._num_counted :])
        self._num_counted = len(answer)
        counts = self._counts
        if drafts:
            counts = counts + Counter(drafts)
        return TokenValues(_token_array(counts), np.fromiter(counts.values(), np.float32))


def _any_left(allowed: NDArray[np.bool_], banned: TokenArray) -> bool:
    left = allowed.copy()
    left[banned] = False
    return bool(left.any())


def _token_array(token_ids: Iterable[int]) -> TokenArray:
    return np.fromiter(token_ids, np.intp)
