"""`sampler.py` for logits on a GPU: all rows at once, with only the tokens and their logprobs coming back."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lorgnette.core.sampling import SamplingParams
from lorgnette.engine.sampler import Draw, Drawn, Edits, Sparse, described


def draw_rows(logits: Tensor, draws: Sequence[Draw]) -> list[Drawn]:
    edited = _edited(logits, {row: draw.edits for row, draw in enumerate(draws) if draw.edits})
    peaks, tokens = edited.max(1)  # a NaN counts as the greatest
    sound = peaks.isfinite() if edited is logits else peaks.isfinite() & logits.amax(1).isfinite()
    if random := [
        row for row, draw in enumerate(draws) if draw.given is None and not draw.params.greedy
    ]:
        rows = _beside(logits, random)
        uniform = _beside(logits, [draws[row].uniform for row in random], torch.float64)
        tokens[rows] = _sampled(edited[rows], [draws[row].params for row in random], uniform)
    found = torch.where(sound, tokens, -1).tolist()
    chosen = [
        token if draw.given is None else draw.given
        for token, draw in zip(found, draws, strict=True)
    ]
    results = [Drawn(None if token < 0 else token) for token in chosen]

    by_count = defaultdict(list)
    for row, draw in enumerate(draws):
        if draw.top is not None and chosen[row] >= 0:
            by_count[logits.shape[1] if draw.top < 0 else min(draw.top, logits.shape[1])].append(
                row
            )
    for top, scored in by_count.items():
        standings = _standings(
            logits[_beside(logits, scored)], [chosen[row] for row in scored], top
        )
        for row, standing in zip(scored, standings, strict=True):
            results[row] = replace(results[row], logprobs=described(standing, draws[row].tokenizer))
    return results


def _beside(logits: Tensor, values: object, dtype: torch.dtype | None = None) -> Tensor:
    return torch.as_tensor(values, dtype=dtype).to(logits.device)


def _edited(logits: Tensor, edits: dict[int, Edits]) -> Tensor:
    if not edits:
        return logits
    logits, size = logits.clone(), logits.shape[1]
    if masks := {row: each.allowed for row, each in edits.items() if each.allowed is not None}:
        rows = _beside(logits, list(masks))
        logits[rows] = torch.where(
            _beside(logits, np.stack(list(masks.values()))), logits[rows], -torch.inf
        )

    def joined(field: Callable[[Edits], Sparse]) -> tuple[Tensor, Tensor]:
        ids = np.concatenate([field(each)[0] + row * size for row, each in edits.items()])
        return _beside(logits, ids), _beside(
            logits, np.concatenate([field(each)[1] for each in edits.values()])
        )

    flat = logits.view(-1)
    flat[
        _beside(logits, np.concatenate([each.banned + row * size for row, each in edits.items()]))
    ] = -torch.inf
    flat.index_add_(0, *joined(lambda each: each.bias))
    seen, penalty = joined(lambda each: each.repeated)
    flat[seen] = torch.where((values := flat[seen]) > 0, values / penalty, values * penalty)
    flat.index_add_(0, *joined(lambda each: each.counted))
    return logits


def _sampled(logits: Tensor, params: list[SamplingParams], uniform: Tensor) -> Tensor:
    """As `candidates` does, a row with top-p lays out its odds by size, and any other by token."""
    size, order = logits.shape[1], None
    temperature, min_p = _beside(
        logits, [[p.temperature, p.min_p] for p in params], torch.float32
    ).split(1, dim=1)
    weights = ((logits - logits.amax(1, keepdim=True)) / temperature).exp_()
    weights.masked_fill_(weights < min_p, 0)
    top_p = _beside(logits, [[p.top_p] for p in params], torch.float64)
    if any(p.top_p < 1 or 0 < p.top_k < size for p in params):
        ranked, order = logits.sort(dim=1, descending=True, stable=True)
        last = _beside(logits, [[p.top_k - 1 if 0 < p.top_k < size else size - 1] for p in params])
        weights.masked_fill_(logits < ranked.gather(1, last), 0)
        order = torch.where(top_p < 1, order, torch.arange(size, device=logits.device))
        weights = weights.gather(1, order)
    bounds = weights.cumsum(1, dtype=torch.float64)
    total = bounds.gather(
        1, torch.searchsorted(bounds, top_p * bounds[:, -1:]).clamp_(max=size - 1)
    )
    places = torch.searchsorted(bounds, uniform[:, None] * total, right=True).clamp_(
        max=size - 1
    )  # NaN has no place
    return (places if order is None else order.gather(1, places))[:, 0]


def _standings(
    logits: Tensor, tokens: list[int], top: int
) -> Iterator[dict[int, tuple[float, int]]]:
    """The logprob and rank of each row's token, then of its `top` likeliest. Of equals, the lower id ranks first."""
    ids, normalizer = _beside(logits, tokens)[:, None], logits.logsumexp(1, keepdim=True)
    own = logits.gather(1, ids)
    ahead = (logits > own) | (
        (logits == own) & (torch.arange(logits.shape[1], device=logits.device) < ids)
    )
    best, likeliest = (
        (each[:, :top] for each in logits.sort(dim=1, descending=True, stable=True))
        if top
        else (own, ids)
    )
    columns = (
        (own - normalizer)[:, 0],
        ahead.sum(1) + 1,
        (best - normalizer)[:, :top],
        likeliest[:, :top],
    )
    for token, logprob, rank, values, others in zip(
        tokens, *(each.tolist() for each in columns), strict=True
    ):
        places = enumerate(zip(others, values, strict=True), 1)
        yield {token: (logprob, rank)} | {other: (value, place) for place, (other, value) in places}
