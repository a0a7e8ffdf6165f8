"""The sampler for logits on a GPU. It chooses the tokens that `cpu.py` would.

The host plans the rows and queues all of this work while the GPU still runs the model. It waits
only once, for the results.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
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
from lorgnette.ops.transfer import download, upload
from lorgnette.system.panics import panics_as_errors

_NO_TOKEN = -1  # stands for None in a tensor


class GpuSampler:
    """Samples all rows at once. Only the tokens and their logprobs are copied back to the CPU."""

    plans_ahead = True

    def sample(self, logits: Tensor, plan_row: PlanRow) -> SampleRow:
        with panics_as_errors():  # A grammar's mask is computed in Rust.
            plans = [plan_row(index) for index in range(len(logits))]
        sampled = sample_rows(logits, plans)
        return lambda index: sampled[index]


class _OtherTokens(NamedTuple):
    """Which tokens of a row are scored beside its own."""

    num_tokens: int
    named: TokenIds  # If this is empty, they are the likeliest.


class _Scores(NamedTuple):
    """The logprobs of some rows: of each one's token, and of its other scored tokens."""

    logprobs: Tensor
    ranks: Tensor
    other_ids: Tensor
    other_logprobs: Tensor
    other_ranks: Tensor


def sample_rows(logits: Tensor, plans: Sequence[RowPlan]) -> list[SampledToken]:
    tokens = _draw(logits, plans)
    # The rows that want the same logprobs are scored together.
    rows_by_others: dict[_OtherTokens, list[int]] = defaultdict(list)
    for row, plan in enumerate(plans):
        if plan.num_logprobs is not None:
            count = clamp_num_logprobs(plan.num_logprobs, logits.shape[1])
            rows_by_others[_OtherTokens(count, plan.logprob_token_ids)].append(row)
    groups = [
        _score(logits, tokens, plans, rows, others) for others, rows in rows_by_others.items()
    ]

    on_host = iter(download([tokens, *chain.from_iterable(groups)]))
    token_ids: list[int] = next(on_host).tolist()
    for row, plan in enumerate(plans):
        if plan.given_token is not None:
            token_ids[row] = plan.given_token
    logprobs: dict[int, dict[int, Logprob]] = {}
    for rows in rows_by_others.values():
        scores = _Scores(*islice(on_host, len(_Scores._fields)))
        logprobs |= _logprobs_by_row(scores, rows, token_ids, plans)

    return [
        SampledToken(None if token == _NO_TOKEN else token, logprobs.get(row))
        for row, token in enumerate(token_ids)
    ]


def _draw(logits: Tensor, plans: Sequence[RowPlan]) -> Tensor:
    edits = {row: plan.edits for row, plan in enumerate(plans) if plan.edits is not None}
    edited = _apply_edits(logits, edits) if edits else logits
    # max takes a NaN for the greatest value, so this also finds the rows that have one.
    peaks, tokens = edited.max(1)
    is_valid = peaks.isfinite()
    if edits:  # A ban may have overwritten the NaN.
        is_valid = is_valid & logits.amax(1).isfinite()

    random_rows = [
        row for row, plan in enumerate(plans) if plan.given_token is None and not plan.params.greedy
    ]
    if random_rows:
        (rows,) = _upload([np.array(random_rows)], logits.device)
        tokens[rows] = _draw_at_random(edited[rows], [plans[row] for row in random_rows])
    return torch.where(is_valid, tokens, _NO_TOKEN)


def _apply_edits(original: Tensor, edits: Mapping[int, LogitEdits]) -> Tensor:
    """Returns a copy of the logits with each row's edits made."""
    logits = original.clone()
    vocab_size = logits.shape[1]
    masks = {row: edit.allowed for row, edit in edits.items() if edit.allowed is not None}
    if masks:
        arrays = [np.array(list(masks)), np.stack(list(masks.values()))]
        rows, allowed = _upload(arrays, logits.device)
        logits[rows] = torch.where(allowed, logits[rows], -torch.inf)

    def flatten(by_row: list[TokenValues]) -> list[NDArray[Any]]:
        """Returns the indices into `flat`, and the value for each."""
        pairs = zip(edits, by_row, strict=True)
        indices = np.concatenate([row * vocab_size + part.token_ids for row, part in pairs])
        return [indices, np.concatenate([part.values for part in by_row])]

    arrays = [np.concatenate([row * vocab_size + edit.banned for row, edit in edits.items()])]
    arrays += flatten([edit.bias for edit in edits.values()])
    arrays += flatten([edit.repetition_penalties for edit in edits.values()])
    arrays += flatten([edit.count_penalties for edit in edits.values()])
    banned, biased, biases, repeated, factors, counted, penalties = _upload(arrays, logits.device)

    # These edits touch few tokens, so those of all rows are made at once, in a flat view.
    flat = logits.view(-1)
    flat.index_fill_(0, banned, -torch.inf)
    flat.index_add_(0, biased, biases)
    seen = flat[repeated]
    flat[repeated] = torch.where(seen > 0, seen / factors, seen * factors)
    flat.index_add_(0, counted, penalties)
    return logits


def _draw_at_random(logits: Tensor, plans: Sequence[RowPlan]) -> Tensor:
    """Returns a token for each row.

    A random number must pick the same token as on the CPU, so the weights are added up in the same
    order: the heaviest first in a row with top-p, and by token id in any other row.
    """
    device = logits.device
    vocab_size = logits.shape[1]
    params = [plan.params for plan in plans]
    top_ks = [_effective_top_k(p, vocab_size) for p in params]
    settings: list[NDArray[Any]] = [
        np.array([p.temperature for p in params], np.float32),
        np.array([p.min_p for p in params], np.float32),
        np.array([p.top_p for p in params], np.float64),
        np.array([plan.uniform for plan in plans], np.float64),
        np.array(top_ks, np.int64),
    ]
    # They become columns, so that each applies to its whole row.
    columns = _upload([values[:, None] for values in settings], device)
    temperature, min_p, top_p, uniform, top_k = columns

    weights = ((logits - logits.amax(1, keepdim=True)) / temperature).exp_()
    weights.masked_fill_(weights < min_p, 0)

    token_order = None
    if min(top_ks) < vocab_size or any(p.top_p < 1 for p in params):
        sorted_logits, sorted_ids = logits.sort(dim=1, descending=True, stable=True)
        kth_largest = sorted_logits.gather(1, top_k - 1)
        weights.masked_fill_(logits < kth_largest, 0)
        token_order = torch.where(top_p < 1, sorted_ids, torch.arange(vocab_size, device=device))
        weights = weights.gather(1, token_order)

    # A search in a row with a NaN may end past the row, so both results are clamped.
    cumulative = weights.cumsum(1, dtype=torch.float64)
    last_kept = torch.searchsorted(cumulative, top_p * cumulative[:, -1:])
    kept_weight = cumulative.gather(1, last_kept.clamp_(max=vocab_size - 1))
    chosen = torch.searchsorted(cumulative, uniform * kept_weight, right=True)
    chosen.clamp_(max=vocab_size - 1)
    if token_order is not None:
        chosen = token_order.gather(1, chosen)
    return chosen[:, 0]


def _effective_top_k(params: SamplingParams, vocab_size: int) -> int:
    if params.top_k <= 0:
        return vocab_size
    return min(params.top_k, vocab_size)


def _score(
    all_logits: Tensor,
    drawn: Tensor,
    plans: Sequence[RowPlan],
    rows: list[int],
    others: _OtherTokens,
) -> _Scores:
    """Scores the token of each of some rows, and then that row's other tokens.

    Among equal logits, the lower id ranks first.
    """
    device = all_logits.device
    given_ids = [plans[row].given_token for row in rows]
    given_array = np.array([_NO_TOKEN if token is None else token for token in given_ids])
    indices, given = _upload([np.array(rows), given_array], device)
    # A row that drew nothing is scored at token 0, and that score is never read.
    tokens = torch.where(given == _NO_TOKEN, drawn[indices], given).clamp_(min=0)[:, None]

    logits = all_logits[indices]
    log_sum_exp = logits.logsumexp(1, keepdim=True)
    token_logits = logits.gather(1, tokens)
    has_lower_id = torch.arange(logits.shape[1], device=device) < tokens
    ranks_ahead = (logits > token_logits) | ((logits == token_logits) & has_lower_id)

    token_logprobs = (token_logits - log_sum_exp)[:, 0]

    other_ids = tokens[:, :0]
    other_ranks = tokens[:, :0]
    if others.num_tokens:
        other_ids, other_ranks = _ranked_others(logits, others)
    other_logprobs = logits.gather(1, other_ids) - log_sum_exp
    return _Scores(token_logprobs, ranks_ahead.sum(1) + 1, other_ids, other_logprobs, other_ranks)


def _ranked_others(logits: Tensor, others: _OtherTokens) -> tuple[Tensor, Tensor]:
    """Returns the ids and the ranks of each row's other tokens."""
    sorted_ids = logits.sort(dim=1, descending=True, stable=True).indices
    if not others.named:
        ranks = torch.arange(1, others.num_tokens + 1, device=logits.device)
        return sorted_ids[:, : others.num_tokens], ranks.repeat(len(logits), 1)
    (ids,) = _upload([np.tile(others.named, (len(logits), 1))], logits.device)
    places = sorted_ids.argsort(dim=1)  # where each token stands in the sorted row
    return ids, places.gather(1, ids) + 1


def _logprobs_by_row(
    scores: _Scores, rows: list[int], token_ids: list[int], plans: Sequence[RowPlan]
) -> dict[int, dict[int, Logprob]]:
    by_row = {}
    columns = [tensor.tolist() for tensor in scores]
    for row, logprob, rank, *others in zip(rows, *columns, strict=True):
        token = token_ids[row]
        if token == _NO_TOKEN:
            continue
        tokenizer = plans[row].tokenizer
        by_row[row] = {token: make_logprob(token, logprob, rank, tokenizer)}
        for other_id, other_logprob, other_rank in zip(*others, strict=True):
            by_row[row][other_id] = make_logprob(other_id, other_logprob, other_rank, tokenizer)
    return by_row


def _upload(arrays: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    return upload([torch.from_numpy(array) for array in arrays], device)
