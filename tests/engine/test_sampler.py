import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.generation import logits_process as reference

from lorgnette import SamplingParams
from lorgnette.engine.sampler import Sampler, candidates, logprobs_of

WORDS = Tokenizer(models.WordLevel({word: token for token, word in enumerate("abcde")}))
WORDS.pre_tokenizer = pre_tokenizers.Whitespace()


def sampler(prompt=(), seed=0, index=0, **options):
    bad_words = [tuple(WORDS.encode(word).ids) for word in options.get("bad_words", ())]
    return Sampler(
        SamplingParams(**options), prompt, seed=seed, index=index, stop_ids=[0], bad_words=bad_words
    )


def write(sampler, logits, count):
    row = np.array(logits, np.float32)
    row.flags.writeable = False
    answer = []
    for _ in range(count):
        answer.append(sampler.sample(row, answer))
    return answer


@pytest.mark.parametrize("seed", range(30))
def test_filters_leave_the_distribution_that_transformers_leaves(seed):
    rng = np.random.default_rng(seed)
    logits = (rng.normal(size=3000) * rng.choice([0.1, 2, 6])).astype(np.float32)
    params = SamplingParams(
        temperature=rng.uniform(0.2, 2),
        top_k=rng.choice([0, 1, 40, 5000]),
        top_p=rng.choice([1, 0.95, 0.5, 1e-4]),
        min_p=rng.choice([0, 0.05]),
    )
    scores = torch.tensor(logits, dtype=torch.float64)[None] / params.temperature
    scores = reference.MinPLogitsWarper(params.min_p)(None, scores)
    scores = reference.TopKLogitsWarper(params.top_k or 3000)(None, scores)
    scores = reference.TopPLogitsWarper(params.top_p)(None, scores)
    tokens, weights = candidates(logits, params)
    odds = np.zeros(3000)
    odds[tokens] = weights / weights.sum()
    np.testing.assert_allclose(odds, scores.softmax(-1)[0], rtol=1e-3, atol=1e-30)


def test_draws_follow_the_distribution():
    answer = write(sampler(), [np.log(0.6), -np.inf, np.log(0.3), np.log(0.1), -np.inf], 4000)
    np.testing.assert_allclose(
        np.bincount(answer, minlength=5) / 4000, [0.6, 0, 0.3, 0.1, 0], atol=0.025
    )
    assert set(answer) == {0, 2, 3}


def test_a_draw_depends_on_seed_index_and_position_alone():
    flat = np.zeros(1000, np.float32)
    answer = write(sampler(seed=1), flat, 20)
    assert sampler(seed=1).sample(flat, [0] * 19) == answer[19]
    others = [write(sampler(seed=seed, index=index), flat, 20) for seed, index in [(2, 0), (1, 1)]]
    assert len({tuple(each) for each in [answer, *others]}) == 3


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 0, 0, 0]),
        ({"min_tokens": 2}, [1, 1, 0, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0]),
        ({"repetition_penalty": 3, "prompt": [1]}, [0, 2, 0, 0]),
        ({"repetition_penalty": 3, "prompt": [3], "allowed_token_ids": [3, 4]}, [4, 3, 3, 3]),
        ({"logit_bias": {2: 2.5}}, [2, 2, 2, 2]),
        ({"bad_words": ["a"]}, [1, 1, 1, 1]),
        ({"bad_words": ["a a a"]}, [0, 0, 1, 0]),
    ],
)
def test_bans_and_penalties(options, expected):
    assert write(sampler(temperature=0, **options), [4, 3, 2, -1, -2], 4) == expected


@pytest.mark.parametrize("temperature", [0, 1])
def test_broken_logits_give_no_token(temperature):
    assert write(sampler(temperature=temperature), [1, np.inf, 2], 1) == [None]
    assert write(sampler(temperature=temperature, allowed_token_ids=[0]), [1, np.nan, 2], 1) == [
        None
    ]
    assert write(
        sampler(temperature=temperature, allowed_token_ids=[1], bad_words=["b"]), [1, 2, 3], 1
    ) == [None]


def test_logprobs_hold_the_token_and_the_likeliest():
    logits = torch.tensor([100.0, 103, 101, 103, 99])
    found = logprobs_of(logits, 0, 2, WORDS)
    assert [(token, each.rank, each.decoded_token) for token, each in found.items()] == [
        (0, 4, "a"),
        (1, 1, "b"),
        (3, 2, "d"),
    ]
    assert [each.logprob for each in found.values()] == pytest.approx(
        logits.log_softmax(0)[[0, 1, 3]].tolist()
    )
    assert [each.rank for each in logprobs_of(logits, 3, 0, WORDS).values()] == [2]
    assert len(logprobs_of(logits, 0, -1, WORDS)) == len(logprobs_of(logits, 0, 20, WORDS)) == 5
