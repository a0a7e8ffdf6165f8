"""The sampler for logits in the CPU's memory.

It uses numpy, whose calls cost less than torch's and start no threads.
"""

from math import isfinite

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from lorgnette.core.outputs import Logprob
from lorgnette.core.request import TokenIds
from lorgnette.core.sampling import SamplingParams
from lorgnette.engine.sampling.plan import (
    LogitEdits,
    PlanRow,
    RowPlan,
    SampledToken,
    SampleRow,
    TokenValues,
    clamp_num_logprobs,
    make_logprob,
)

Row = NDArray[np.float32]


class CpuSampler:
    """Samples a row only when its result is asked for.

    So a rejected draft's row costs nothing, and an answer with a grammar can have drafts too.
    """

    plans_ahead = False

    def sample(self, logits: Tensor, plan_row: PlanRow) -> SampleRow:
        rows = logits.numpy()
        return lambda index: sample_row(rows[index], plan_row(index))


def sample_row(logits: Row, plan: RowPlan) -> SampledToken:
    token = plan.given_token
    if token is None:
        token = _draw(logits, plan)
    if token is None or plan.num_logprobs is None:
        return SampledToken(token)
    logprobs = compute_logprobs(
        logits, token, plan.num_logprobs, plan.tokenizer, plan.logprob_token_ids
    )
    return SampledToken(token, logprobs)


def _draw(logits: Row, plan: RowPlan) -> int | None:
    # argmax takes a NaN for the greatest value, so this also finds out whether the row has one.
    best = int(logits.argmax())
    if not isfinite(logits[best]):
        return None
    if plan.edits is not None:
        logits = _apply_edits(logits, plan.edits)
        best = int(logits.argmax())
        if not isfinite(logits[best]):
            return None
    if plan.params.greedy:
        return best
    token_ids, weights = candidates(logits, plan.params)
    cumulative = weights.cumsum(dtype=np.float64)
    index = cumulative.searchsorted(plan.uniform * cumulative[-1], side="right")
    return int(token_ids[index])


def _apply_edits(original: Row, edits: LogitEdits) -> Row:
    logits = original.copy()
    if edits.allowed is not None:
        np.putmask(logits, ~edits.allowed, -np.inf)
    logits[edits.banned] = -np.inf
    logits[edits.bias.token_ids] += edits.bias.values
    seen_ids, factors = edits.repetition_penalties
    seen = logits[seen_ids]
    logits[seen_ids] = np.where(seen > 0, seen / factors, seen * factors)
    logits[edits.count_penalties.token_ids] += edits.count_penalties.values
    return logits


def candidates(logits: Row, params: SamplingParams) -> TokenValues:
    """Returns the tokens that may be drawn, with weights in proportion to their probabilities.

    The result is that of applying temperature, min-p, top-k and top-p in this order, as vLLM does.
    Top-k can run first, because the likeliest token, which min-p compares with, always survives it.
    """
    if 0 < params.top_k < len(logits):
        token_ids = np.flatnonzero(logits >= _kth_largest(logits, params.top_k))
        logits = logits[token_ids]
    else:
        token_ids = np.arange(len(logits))
    # The likeliest token weighs 1.
    weights = np.exp((logits - logits.max()) / np.float32(params.temperature))
    if params.min_p:
        kept = np.flatnonzero(weights >= params.min_p)
        token_ids = token_ids[kept]
        weights = weights[kept]
    if params.top_p < 1:
        kept = _top_p_indices(weights, params.top_p)
        token_ids = token_ids[kept]
        weights = weights[kept]
    return TokenValues(token_ids, weights)


def _top_p_indices(weights: Row, top_p: float) -> NDArray[np.intp]:
    """Returns the fewest indices whose weights reach `top_p` of the total, the heaviest first."""
    total = float(weights.sum(dtype=np.float64))
    # All weights under this floor together are less than what top-p drops, so they need no sorting.
    floor = (1 - top_p) * total / len(weights)
    indices = np.flatnonzero(weights >= floor)
    indices = indices[np.argsort(-weights[indices], kind="stable")]
    last = weights[indices].cumsum(dtype=np.float64).searchsorted(top_p * total)
    return indices[: last + 1]


def compute_logprobs(
    logits: Row,
    token: int,
    num_logprobs: int,
    tokenizer: Tokenizer | None,
    logprob_token_ids: TokenIds = (),
) -> dict[int, Logprob]:
    """Scores `token`, and then `logprob_token_ids` or else the likeliest tokens."""
    peak = logits.max()
    log_sum_exp = float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
    ranks = {token_id: _rank(logits, token_id) for token_id in (token, *logprob_token_ids)}

    count = clamp_num_logprobs(num_logprobs, len(logits))
    if count and not logprob_token_ids:
        top_ids = np.flatnonzero(logits >= _kth_largest(logits, count))
        top_ids = top_ids[np.argsort(-logits[top_ids], kind="stable")[:count]]
        for rank, token_id in enumerate(top_ids.tolist(), 1):
            ranks[token_id] = rank

    logprobs = {}
    for token_id, rank in ranks.items():
        logprob = float(logits[token_id]) - log_sum_exp
        logprobs[token_id] = make_logprob(token_id, logprob, rank, tokenizer)
    return logprobs


def _rank(logits: Row, token: int) -> int:
    """The likeliest token has rank 1. Among equal logits, the lower id ranks first."""
    num_greater = np.count_nonzero(logits > logits[token])
    num_equal_before = np.count_nonzero(logits[:token] == logits[token])
    return int(num_greater + num_equal_before) + 1


def _kth_largest(logits: Row, k: int) -> np.float32:
    value: np.float32 = np.partition(logits, -k)[-k]
    return value
