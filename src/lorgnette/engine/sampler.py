"""From a row of logits to a token. In numpy, whose calls cost less than torch's and start no threads."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from lorgnette.core.hashing import digest
from lorgnette.core.outputs import Logprob
from lorgnette.core.sampling import SamplingParams
from lorgnette.engine.grammar import Constraint

Row = NDArray[np.float32]


class Sampler:
    """Chooses the tokens of one answer. Its state follows from them alone, so nothing else can sway a draw."""

    def __init__(
        self,
        params: SamplingParams,
        prompt_ids: Sequence[int],
        *,
        seed: int,
        index: int,
        stop_ids: Iterable[int],
        tokenizer: Tokenizer,
        constraint: Constraint | None = None,
    ) -> None:
        self._params = params
        self._constraint = constraint
        self._stream = f"{seed} {index}".encode()
        self._stop_ids = _ids(stop_ids)
        self._allowed = None if params.allowed_token_ids is None else _ids(params.allowed_token_ids)
        bias = params.logit_bias or {}
        self._bias = _ids(bias), np.array(list(bias.values()), np.float32)
        # A word is spelled in other tokens after a space.
        spellings = (space + word.lstrip() for word in params.bad_words or () for space in ("", " "))
        self._bad_words = [ids for word in spellings if (ids := tokenizer.encode(word, add_special_tokens=False).ids)]
        self._prompt_ids = _ids(set(prompt_ids) if params.repetition_penalty != 1 else ())
        self._counts: Counter[int] = Counter()
        self._tallied = 0
        self._penalized = params.repetition_penalty != 1 or bool(params.presence_penalty or params.frequency_penalty)
        self._plain = not (self._penalized or bias or self._bad_words or constraint) and self._allowed is None

    def sample(self, logits: Row, answer: list[int]) -> int | None:
        """The token to follow `answer`, or None if the logits are broken, all are banned or the grammar fails."""
        token = self._choose(logits, answer)
        if self._constraint and token is not None and not self._constraint.consume(token):
            return None
        return token

    def _choose(self, logits: Row, answer: list[int]) -> int | None:
        params = self._params
        best = int(logits.argmax())  # a NaN counts as the greatest, so this pass also finds one
        if np.isfinite(logits[best]) and not (self._plain and len(answer) >= params.min_tokens):
            logits = self._adjusted(logits, answer)
            best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            return None
        if params.greedy:
            return best
        tokens, weights = candidates(logits, params)
        bounds = weights.cumsum(dtype=np.float64)
        uniform = (int.from_bytes(digest(self._stream, b"%d" % len(answer))[:8]) >> 11) / 2**53
        return int(tokens[bounds.searchsorted(uniform * bounds[-1], side="right")])

    def _adjusted(self, original: Row, answer: list[int]) -> Row:
        if self._allowed is None:
            logits = original.copy()
        else:
            logits = np.full_like(original, -np.inf)
            logits[self._allowed] = original[self._allowed]
        if self._constraint:
            np.putmask(logits, ~self._constraint.allowed(), -np.inf)
        for *start, last in self._bad_words:
            if not start or answer[-len(start) :] == start:
                logits[last] = -np.inf
        if len(answer) < self._params.min_tokens:
            logits[self._stop_ids[self._stop_ids < len(logits)]] = -np.inf
        logits[self._bias[0]] += self._bias[1]
        if self._penalized:
            self._penalize(logits, answer)
        return logits

    def _penalize(self, logits: Row, answer: list[int]) -> None:
        params = self._params
        self._counts.update(answer[self._tallied :])
        self._tallied = len(answer)
        written = _ids(self._counts)
        if (penalty := params.repetition_penalty) != 1:
            seen = np.concatenate([self._prompt_ids, written])
            values = logits[seen]
            logits[seen] = np.where(values > 0, values / penalty, values * penalty)
        counts = np.fromiter(self._counts.values(), np.float32)
        logits[written] -= params.frequency_penalty * counts + params.presence_penalty


def candidates(logits: Row, params: SamplingParams) -> tuple[NDArray[np.intp], Row]:
    """The tokens left after temperature, min-p, top-k and top-p, in that order, and their unnormalized odds."""
    if 0 < params.top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -params.top_k)[-params.top_k])
        logits = logits[tokens]
    else:
        tokens = np.arange(len(logits))
    weights = np.exp((logits - logits.max()) / np.float32(params.temperature))
    if params.min_p:  # the likeliest token weighs 1 and survives top-k, so the two filters commute
        kept = np.flatnonzero(weights >= params.min_p)
        tokens, weights = tokens[kept], weights[kept]
    if params.top_p < 1:
        total = float(weights.sum(dtype=np.float64))
        # Tokens under this floor together weigh less than what top-p drops, so only the others need sorting.
        kept = np.flatnonzero(weights >= (1 - params.top_p) * total / len(weights))
        kept = kept[np.argsort(-weights[kept], kind="stable")]
        kept = kept[: weights[kept].cumsum(dtype=np.float64).searchsorted(params.top_p * total) + 1]
        tokens, weights = tokens[kept], weights[kept]
    return tokens, weights


def logprobs_of(logits: Tensor, token: int, top: int, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    """The standing of `token`, then of the `top` likeliest tokens (-1 for all). Without a tokenizer, no text."""
    row: Row = logits.numpy()
    peak = row.max()
    normalizer = float(peak) + float(np.log(np.exp(row - peak).sum(dtype=np.float64)))
    top = len(row) if top < 0 else min(top, len(row))
    ranks = {token: int(np.count_nonzero(row > row[token]) + np.count_nonzero(row[:token] == row[token])) + 1}
    if top:
        best = np.flatnonzero(row >= np.partition(row, -top)[-top])
        best = best[np.argsort(-row[best], kind="stable")[:top]]
        ranks |= {int(each): rank for rank, each in enumerate(best, 1)}
    return {
        each: Logprob(
            float(row[each]) - normalizer,
            rank,
            None if tokenizer is None else tokenizer.decode([each], skip_special_tokens=False),
        )
        for each, rank in ranks.items()
    }


def _ids(tokens: Iterable[int]) -> NDArray[np.intp]:
    return np.fromiter(tokens, np.intp)
