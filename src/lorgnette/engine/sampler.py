"""From a row of logits to a token. In numpy, whose calls cost less than torch's and start no threads."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from lorgnette.core.grammar import Constraint
from lorgnette.core.hashing import digest
from lorgnette.core.outputs import Logprob
from lorgnette.core.request import TokenIds
from lorgnette.core.sampling import SamplingParams

Row = NDArray[np.float32]
Sparse = tuple[NDArray[np.intp], Row]  # tokens, and a value for each


@dataclass(frozen=True)
class Edits:
    """What is done to a row of logits before a draw, in this order."""

    allowed: NDArray[np.bool_] | None
    banned: NDArray[np.intp]
    bias: Sparse  # added
    repeated: Sparse  # the factor by which a token's logit is made worse
    counted: Sparse  # added


@dataclass(frozen=True)
class Draw:
    """All that is wanted of a row of logits, so that a GPU can serve many at once."""

    params: SamplingParams
    uniform: float = 0.0
    edits: Edits | None = None
    given: int | None = None  # a prompt's token, which is scored in place of a drawn one
    top: int | None = None  # likeliest tokens to report beside it; None asks for no logprobs
    tokenizer: Tokenizer | None = None  # to name them


@dataclass(frozen=True)
class Drawn:
    token: int | None  # None if the logits are broken or all are banned
    logprobs: dict[int, Logprob] = field(default_factory=dict)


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
        bad_words: Sequence[TokenIds] = (),
        constraint: Constraint | None = None,
    ) -> None:
        self._params = params
        self._constraint = constraint
        self._stream = f"{seed} {index}".encode()
        self._stop_ids = list(stop_ids)
        self._allowed = None if params.allowed_token_ids is None else _ids(params.allowed_token_ids)
        self._listed: NDArray[np.bool_] | None = None  # those as a mask, once a row's size is known
        bias = params.logit_bias or {}
        self._bias = _ids(bias), np.array(list(bias.values()), np.float32)
        self._bad_words = bad_words
        self._prompt_ids = _ids(set(prompt_ids) if params.repetition_penalty != 1 else ())
        self._counts: Counter[int] = Counter()
        self._tallied = 0
        self._penalized = params.repetition_penalty != 1 or bool(
            params.presence_penalty or params.frequency_penalty
        )
        self._plain = (
            not (self._penalized or bias or self._bad_words or constraint) and self._allowed is None
        )

    def sample(self, logits: Row, answer: list[int]) -> int | None:
        """The token to follow `answer`, or None if the logits are broken, all are banned or the grammar fails."""
        return self.accept(self._choose(logits, answer))

    def plan(self, size: int, answer: list[int], drafts: Sequence[int] = ()) -> Draw:
        """The draw that follows `answer` and then some drafts, which a grammar's answer cannot have."""
        return Draw(
            self._params,
            self._uniform(len(answer) + len(drafts)),
            self._edits(size, answer, drafts),
        )

    def accept(self, token: int | None) -> int | None:
        return (
            None
            if self._constraint and token is not None and not self._constraint.consume(token)
            else token
        )

    def _choose(self, logits: Row, answer: list[int]) -> int | None:
        best = int(logits.argmax())  # a NaN counts as the greatest, so this pass also finds one
        if np.isfinite(logits[best]) and (edits := self._edits(len(logits), answer)):
            logits = _edited(logits, edits)
            best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            return None
        if self._params.greedy:
            return best
        tokens, weights = candidates(logits, self._params)
        bounds = weights.cumsum(dtype=np.float64)
        return int(
            tokens[bounds.searchsorted(self._uniform(len(answer)) * bounds[-1], side="right")]
        )

    def _uniform(self, position: int) -> float:
        return (int.from_bytes(digest(self._stream, b"%d" % position)[:8]) >> 11) / 2**53

    def _edits(self, size: int, answer: list[int], drafts: Sequence[int] = ()) -> Edits | None:
        params = self._params
        early = len(answer) + len(drafts) < params.min_tokens
        if self._plain and not early:
            return None
        allowed = self._constraint.allowed() if self._constraint else None
        if self._allowed is not None:
            if self._listed is None:
                self._listed = np.isin(np.arange(size), self._allowed)
            allowed = self._listed if allowed is None else self._listed & allowed
        written = [*answer, *drafts] if drafts else answer
        banned = [
            last for *start, last in self._bad_words if not start or written[-len(start) :] == start
        ]
        banned += [token for token in self._stop_ids if token < size] if early else []

        if self._penalized:
            self._counts.update(answer[self._tallied :])
            self._tallied = len(answer)
        counts = self._counts + Counter(drafts) if drafts and self._penalized else self._counts
        counted, times = _ids(counts), np.fromiter(counts.values(), np.float32)
        seen = (
            np.concatenate([self._prompt_ids, counted])
            if params.repetition_penalty != 1
            else self._prompt_ids
        )
        return Edits(
            allowed,
            _ids(banned),
            self._bias,
            (seen, np.full(len(seen), params.repetition_penalty, np.float32)),
            (counted, -(params.frequency_penalty * times + params.presence_penalty)),
        )


def _edited(original: Row, edits: Edits) -> Row:
    logits = original.copy()
    if edits.allowed is not None:
        np.putmask(logits, ~edits.allowed, -np.inf)
    logits[edits.banned] = -np.inf
    logits[edits.bias[0]] += edits.bias[1]
    seen, penalty = edits.repeated
    logits[seen] = np.where((values := logits[seen]) > 0, values / penalty, values * penalty)
    logits[edits.counted[0]] += edits.counted[1]
    return logits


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


def logprobs_of(
    logits: Tensor | Drawn, token: int, top: int, tokenizer: Tokenizer | None
) -> dict[int, Logprob]:
    """The standing of `token`, then of the `top` likeliest tokens (-1 for all). Without a tokenizer, no text."""
    if isinstance(logits, Drawn):
        return logits.logprobs
    row: Row = logits.numpy()
    peak = row.max()
    normalizer = float(peak) + float(np.log(np.exp(row - peak).sum(dtype=np.float64)))
    top = len(row) if top < 0 else min(top, len(row))
    ranks = {
        token: int(np.count_nonzero(row > row[token]) + np.count_nonzero(row[:token] == row[token]))
        + 1
    }
    if top:
        best = np.flatnonzero(row >= np.partition(row, -top)[-top])
        best = best[np.argsort(-row[best], kind="stable")[:top]]
        ranks |= {int(each): rank for rank, each in enumerate(best, 1)}
    return described(
        {each: (float(row[each]) - normalizer, rank) for each, rank in ranks.items()}, tokenizer
    )


def described(
    standings: dict[int, tuple[float, int]], tokenizer: Tokenizer | None
) -> dict[int, Logprob]:
    return {
        token: Logprob(
            *standing,
            None if tokenizer is None else tokenizer.decode([token], skip_special_tokens=False),
        )
        for token, standing in standings.items()
    }


def _ids(tokens: Iterable[int]) -> NDArray[np.intp]:
    return np.fromiter(tokens, np.intp)
