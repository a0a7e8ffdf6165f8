"""The sampler for logits on a GPU. It chooses the tokens that `cpu.py` would."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from lorgnette.core.outputs import Logprob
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


def sample_rows(logits: Tensor, plans: Sequence[RowPlan]) -> list[SampledToken]:
    results = []
    # The rows that want the same number of logprobs are scored together.
    tokens_to_score: dict[int, dict[int, int]] = defaultdict(dict)
    for row, (plan, drawn) in enumerate(zip(plans, _draw(logits, plans), strict=True)):
        token = drawn if plan.given_token is None else plan.given_token
        if token == _NO_TOKEN:
            results.append(SampledToken(None))
            continue
        results.append(SampledToken(token))
        if plan.num_logprobs is not None:
            count = clamp_num_logprobs(plan.num_logprobs, logits.shape[1])
            tokens_to_score[count][row] = token

    for count, tokens_by_row in tokens_to_score.items():
        for row, logprobs in _compute_logprobs(logits, plans, tokens_by_row, count).items():
            results[row] = SampledToken(tokens_by_row[row], logprobs)
    return results


def _draw(logits: Tensor, plans: Sequence[RowPlan]) -> list[int]:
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
        rows = _upload(random_rows, logits.device)
        tokens[rows] = _draw_at_random(edited[rows], [plans[row] for row in random_rows])
    token_ids: list[int] = torch.where(is_valid, tokens, _NO_TOKEN).tolist()
    return token_ids


def _apply_edits(original: Tensor, edits: Mapping[int, LogitEdits]) -> Tensor:
    """Returns a copy of the logits with each row's edits made."""
    logits = original.clone()
    device = logits.device
    masks = {row: edit.allowed for row, edit in edits.items() if edit.allowed is not None}
    if masks:
        rows = _upload(list(masks), device)
        allowed = _upload(np.stack(list(masks.values())), device)
        logits[rows] = torch.where(allowed, logits[rows], -torch.inf)

    # The other edits touch few tokens, so those of all rows are made at once, in a flat view.
    flat = logits.view(-1)
    vocab_size = logits.shape[1]

    def flatten(by_row: list[TokenValues]) -> tuple[Tensor, Tensor]:
        """Returns the indices into `flat`, and the value for each."""
        pairs = zip(edits, by_row, strict=True)
        indices = np.concatenate([row * vocab_size + part.token_ids for row, part in pairs])
        values = np.concatenate([part.values for part in by_row])
        return _upload(indices, device), _upload(values, device)

    banned = np.concatenate([row * vocab_size + edit.banned for row, edit in edits.items()])
    flat[_upload(banned, device)] = -torch.inf

    indices, biases = flatten([edit.bias for edit in edits.values()])
    flat.index_add_(0, indices, biases)

    indices, factors = flatten([edit.repetition_penalties for edit in edits.values()])
    seen = flat[indices]
    flat[indices] = torch.where(seen > 0, seen / factors, seen * factors)

    indices, penalties = flatten([edit.count_penalties for edit in edits.values()])
    flat.index_add_(0, indices, penalties)
    return logits


def _draw_at_random(logits: Tensor, plans: Sequence[RowPlan]) -> Tensor:
    """Returns a token for each row.

    A random number must pick the same token as on the CPU, so the weights are added up in the same
    order: the heaviest first in a row with top-p, and by token id in any other row.
    """
    device = logits.device
    vocab_size = logits.shape[1]
    params = [plan.params for plan in plans]
    # These settings are columns, so that each applies to its whole row.
    settings = _upload([[p.temperature, p.min_p] for p in params], device, torch.float32)
    temperature, min_p = settings.split(1, dim=1)
    top_p = _upload([[p.top_p] for p in params], device, torch.float64)
    uniform = _upload([[plan.uniform] for plan in plans], device, torch.float64)

    weights = ((logits - logits.amax(1, keepdim=True)) / temperature).exp_()
    weights.masked_fill_(weights < min_p, 0)

    token_order = None
    top_ks = [_effective_top_k(p, vocab_size) for p in params]
    if min(top_ks) < vocab_size or any(p.top_p < 1 for p in params):
        sorted_logits, sorted_ids = logits.sort(dim=1, descending=True, stable=True)
        kth_largest = sorted_logits.gather(1, _upload([[k - 1] for k in top_ks], device))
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


def _compute_logprobs(
    all_logits: Tensor, plans: Sequence[RowPlan], tokens_by_row: Mapping[int, int], count: int
) -> dict[int, dict[int, Logprob]]:
    """Scores the token of each of some rows, and then that row's `count` likeliest tokens.

    Among equal logits, the lower id ranks first.
    """
    device = all_logits.device
    logits = all_logits[_upload(list(tokens_by_row), device)]
    tokens = _upload(list(tokens_by_row.values()), device)[:, None]
    log_sum_exp = logits.logsumexp(1, keepdim=True)
    token_logits = logits.gather(1, tokens)
    has_lower_id = torch.arange(logits.shape[1], device=device) < tokens
    ranks_ahead = (logits > token_logits) | ((logits == token_logits) & has_lower_id)
    token_logprobs = (token_logits - log_sum_exp)[:, 0].tolist()
    token_ranks = (ranks_ahead.sum(1) + 1).tolist()

    top_ids: list[list[int]] = []
    top_logprobs: list[list[float]] = []
    if count:
        sorted_logits, sorted_ids = logits.sort(dim=1, descending=True, stable=True)
        top_ids = sorted_ids[:, :count].tolist()
        top_logprobs = (sorted_logits[:, :count] - log_sum_exp).tolist()

    by_row = {}
    for index, (row, token) in enumerate(tokens_by_row.items()):
        tokenizer = plans[row].tokenizer
        own = make_logprob(token, token_logprobs[index], token_ranks[index], tokenizer)
        by_row[row] = {token: own}
        for place in range(count):
            token_id = top_ids[index][place]
            logprob = top_logprobs[index][place]
            by_row[row][token_id] = make_logprob(token_id, logprob, place + 1, tokenizer)
    return by_row


def _upload(values: object, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    return torch.as_tensor(values, dtype=dtype).to(device)
