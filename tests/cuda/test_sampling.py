"""Sampling on the device chooses what the CPU's sampler would."""

import random

import pytest
import torch

from lorgnette import SamplingParams
from lorgnette.engine.sampling.cpu import compute_logprobs, sample_row
from lorgnette.engine.sampling.gpu import sample_rows
from lorgnette.engine.sampling.plan import RowPlan
from lorgnette.engine.sampling.planner import Planner, SamplingRules
from tiny import make_tokenizer

TOKENIZER = make_tokenizer().backend_tokenizer
SIZE = 264
CHOICES = {
    "temperature": [0, 0.3, 1, 2],
    "top_k": [0, 1, 7, 1000],
    "top_p": [1, 0.9, 0.2],
    "min_p": [0, 0.1],
    "repetition_penalty": [1, 1, 1.8],
    "presence_penalty": [0, 0, 1.5],
    "frequency_penalty": [0, 0, -0.7],
    "min_tokens": [0, 9],
    "logit_bias": [None, {3: 4.0, 70: -100.0, 5: 9.0}],
    "allowed_token_ids": [None, None, [1, 3, 5, 70, 71, 200]],
    "bad_words": [None, ["&", "$%"]],
}


def sample_on_gpu(logits, plans):
    return sample_rows(logits.to(torch.device("cuda", 0)), plans)


def planner_for(params, seed=0):
    bad_words = [tuple(TOKENIZER.encode(word).ids) for word in params.bad_words]
    rules = SamplingRules(params, [2, 4], vocab_size=SIZE, eos_ids=[1], bad_words=bad_words)
    return Planner(rules, seed=seed, index=0)


def ranks_and_texts(logprobs):
    return [(token, entry.rank, entry.decoded_token) for token, entry in logprobs.items()]


@pytest.mark.parametrize(
    "varied", [["temperature"], ["temperature", "top_k", "top_p", "min_p"], list(CHOICES)]
)
def test_a_batch_of_mixed_settings(gpu, varied):
    rng = random.Random(0)
    logits = (torch.randn(128, SIZE) * 8).round() / 4  # with many ties
    logits[:, :8] += 4
    plans = []
    expected = []
    for seed, row in enumerate(logits):
        params = SamplingParams(**{name: rng.choice(CHOICES[name]) for name in varied})
        answer = [rng.randrange(8) for _ in range(rng.randrange(12))]
        # For the GPU, the answer's last tokens are still drafts.
        cut = rng.randrange(12)
        plans.append(planner_for(params, seed).plan(answer[:cut], drafts=answer[cut:]))
        expected.append(sample_row(row.numpy(), planner_for(params, seed).plan(answer)).token_id)
    assert [sampled.token_id for sampled in sample_on_gpu(logits, plans)] == expected
    assert expected != logits.argmax(1).tolist()


def test_logprobs_are_the_models_own(gpu):
    logits = (torch.randn(6, SIZE) * 4).round()
    counts = [None, 0, 3, 3, -1, 1000]
    edits = planner_for(SamplingParams(logit_bias={9: 100})).plan([]).edits
    plan = RowPlan(SamplingParams(), 0.5, edits, tokenizer=TOKENIZER)
    plans = [plan._replace(num_logprobs=count) for count in counts]
    plans[3] = plans[3]._replace(given_token=17)
    results = sample_on_gpu(logits, plans)
    assert [sampled.token_id for sampled in results] == [9, 9, 9, 17, 9, 9]
    assert results[0].logprobs is None
    for row, count, sampled in zip(logits[1:], counts[1:], results[1:], strict=True):
        expected = compute_logprobs(row.numpy(), sampled.token_id, count, TOKENIZER)
        assert ranks_and_texts(sampled.logprobs) == ranks_and_texts(expected)
        for token, entry in sampled.logprobs.items():
            assert entry.logprob == pytest.approx(expected[token].logprob, abs=1e-5)


def test_named_tokens_are_scored_in_place_of_the_likeliest(gpu):
    logits = (torch.randn(3, SIZE) * 4).round()
    named = [(200, 3), (200, 3), (5, 6)]
    plans = [planner_for(SamplingParams(logprob_token_ids=ids)).plan([]) for ids in named]
    for row, ids, sampled in zip(logits, named, sample_on_gpu(logits, plans), strict=True):
        assert sampled.logprobs.keys() == {sampled.token_id, *ids}
        everything = compute_logprobs(row.numpy(), sampled.token_id, -1, None)
        for token, entry in sampled.logprobs.items():
            assert entry.rank == everything[token].rank
            assert entry.logprob == pytest.approx(everything[token].logprob, abs=1e-5)


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"top_p": 0.5}, {"allowed_token_ids": [7]}]
)
def test_a_broken_row_draws_nothing_and_harms_no_other(gpu, options):
    logits = torch.zeros(4, SIZE)
    logits[:, 7] = 50
    logits[0, 100] = torch.nan
    logits[1, 100] = torch.inf
    logits[2] = -torch.inf
    plan = planner_for(SamplingParams(**options)).plan([])
    results = sample_on_gpu(logits, [plan] * 4)
    assert [sampled.token_id for sampled in results] == [None, None, None, 7]
