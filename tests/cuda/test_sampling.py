"""Sampling on the device chooses what the CPU's sampler would."""

import random

import pytest
import torch

from lorgnette import SamplingParams
from lorgnette.engine.device_sampler import draw_rows
from lorgnette.engine.sampler import Draw, Sampler, logprobs_of
from tiny import make_tokenizer

TOKENIZER, SIZE = make_tokenizer().backend_tokenizer, 264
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


def on_device(logits):
    return logits.to(torch.device("cuda", 0))


@pytest.mark.parametrize(
    "varied", [["temperature"], ["temperature", "top_k", "top_p", "min_p"], list(CHOICES)]
)
def test_a_batch_of_mixed_settings(gpu, varied):
    chance, logits = random.Random(0), (torch.randn(128, SIZE) * 8).round() / 4  # with many ties
    logits[:, :8] += 4
    draws, expected = [], []
    for seed, row in enumerate(logits):
        params = SamplingParams(**{name: chance.choice(CHOICES[name]) for name in varied})
        answer, cut = (
            [chance.randrange(8) for _ in range(chance.randrange(12))],
            chance.randrange(12),
        )
        ours, theirs = (
            Sampler(
                params,
                [2, 4],
                seed=seed,
                index=0,
                stop_ids=[1],
                bad_words=[tuple(TOKENIZER.encode(word).ids) for word in params.bad_words],
            )
            for _ in "12"
        )
        draws.append(ours.plan(SIZE, answer[:cut], answer[cut:]))
        expected.append(theirs.sample(row.numpy(), answer))
    assert [each.token for each in draw_rows(on_device(logits), draws)] == expected
    assert expected != logits.argmax(1).tolist()


def test_logprobs_are_the_models_own(gpu):
    logits, tops = (torch.randn(6, SIZE) * 4).round(), [None, 0, 3, 3, -1, 1000]
    sampler = Sampler(SamplingParams(logit_bias={9: 100}), [], seed=0, index=0, stop_ids=[])
    edits = sampler.plan(SIZE, []).edits
    draws = [
        Draw(SamplingParams(), 0.5, edits, 17 if i == 3 else None, top, TOKENIZER)
        for i, top in enumerate(tops)
    ]
    drawn = draw_rows(on_device(logits), draws)
    assert [each.token for each in drawn] == [9, 9, 9, 17, 9, 9] and not drawn[0].logprobs
    for row, top, each in list(zip(logits, tops, drawn, strict=True))[1:]:
        found, expected = each.logprobs, logprobs_of(row, each.token, top, TOKENIZER)
        assert [(k, v.rank, v.decoded_token) for k, v in found.items()] == [
            (k, v.rank, v.decoded_token) for k, v in expected.items()
        ]
        assert [v.logprob for v in found.values()] == pytest.approx(
            [v.logprob for v in expected.values()], abs=1e-5
        )


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"top_p": 0.5}, {"allowed_token_ids": [7]}]
)
def test_a_broken_row_draws_nothing_and_harms_no_other(gpu, options):
    logits = torch.zeros(4, SIZE)
    logits[:, 7], logits[0, 100], logits[1, 100], logits[2] = 50, torch.nan, torch.inf, -torch.inf
    sampler = Sampler(SamplingParams(**options), [], seed=0, index=0, stop_ids=[])
    assert [each.token for each in draw_rows(on_device(logits), [sampler.plan(SIZE, [])] * 4)] == [
        None,
        None,
        None,
        7,
    ]
