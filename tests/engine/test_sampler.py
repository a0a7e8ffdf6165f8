import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.generation import logits_process as reference

from lorgnette import SamplingParams
from lorgnette.engine.sampling.cpu import candidates, compute_logprobs, sample_row
from lorgnette.engine.sampling.planner import Planner, SamplingRules

WORDS = Tokenizer(models.WordLevel({word: token for token, word in enumerate("abcde")}))
WORDS.pre_tokenizer = pre_tokenizers.Whitespace()


def planner_for(prompt=(), seed=0, index=0, **options):
    bad_words = [tuple(WORDS.encode(word).ids) for word in options.get("bad_words", ())]
    params = SamplingParams(**options)
    rules = SamplingRules(params, prompt, vocab_size=5, eos_ids=[0], bad_words=bad_words)
    return Planner(rules, seed=seed, index=index)


def write(planner, logits, count):
    """Samples `count` tokens, each from the same logits."""
    row = np.array(logits, np.float32)
    row.flags.writeable = False
    answer = []
    for _ in range(count):
        answer.append(sample_row(row, planner.plan(answer)).token_id)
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
    answer = write(planner_for(), [np.log(0.6), -np.inf, np.log(0.3), np.log(0.1), -np.inf], 4000)
    np.testing.assert_allclose(
        np.bincount(answer, minlength=5) / 4000, [0.6, 0, 0.3, 0.1, 0], atol=0.025
    )
    assert set(answer) == {0, 2, 3}


def test_a_draw_depends_on_seed_index_and_position_alone():
    flat = np.zeros(1000, np.float32)
    answer = write(planner_for(seed=1), flat, 20)
    assert sample_row(flat, planner_for(seed=1).plan([0] * 19)).token_id == answer[19]
    other_seed = write(planner_for(seed=2), flat, 20)
    other_index = write(planner_for(seed=1, index=1), flat, 20)
    assert len({tuple(answer), tuple(other_seed), tuple(other_index)}) == 3


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 0, 0, 0]),
        ({"min_tokens": 2}, [1, 1, 0, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0]),
        ({"repetition_penalty": 3, "prompt": [1]}, [0, 2, 0, 0]),
        ({"repetition_penalty": 3, "prompt": [3], "allowed_token_ids": [3, 4]}, [4, 3, 3, 3]),
        ({"repetition_penalty": 1e-45, "prompt": [2]}, [2, 2, 2, 2]),
        ({"repetition_penalty": 9e37, "allowed_token_ids": [4]}, [4, 4, 4, 4]),
        ({"logit_bias": {2: 2.5}}, [2, 2, 2, 2]),
        ({"bad_words": ["a"]}, [1, 1, 1, 1]),
        ({"bad_words": ["a a a"]}, [0, 0, 1, 0]),
    ],
)
def test_bans_and_penalties(options, expected):
    assert write(planner_for(temperature=0, **options), [4, 3, 2, -1, -2], 4) == expected


TOKENS = st.integers(0, 2)


@settings(deadline=None, derandomize=True, max_examples=300)
@given(
    words=st.lists(st.lists(TOKENS, min_size=1, max_size=5).map(tuple), min_size=1, max_size=8),
    answer=st.lists(TOKENS, max_size=6),
    drafts=st.lists(TOKENS, max_size=3),
)
def test_a_token_is_banned_exactly_if_it_would_complete_a_bad_word(words, answer, drafts):
    rules = SamplingRules(SamplingParams(), [], vocab_size=3, eos_ids=[], bad_words=words)
    banned = Planner(rules, seed=0, index=0).plan(answer, drafts).edits.banned
    for token in range(3):
        written = (*answer, *drafts, token)
        assert (token in banned) == any(written[-len(word) :] == word for word in words)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    ("logits", "options"),
    [
        ([1, np.inf, 2, 0, 0], {}),
        ([1, np.nan, 2, 0, 0], {"allowed_token_ids": [0]}),
        ([1, 2, 3, 0, 0], {"allowed_token_ids": [1], "bad_words": ["b"]}),
    ],
)
def test_broken_or_wholly_banned_logits_give_no_token(temperature, logits, options):
    assert write(planner_for(temperature=temperature, **options), logits, 1) == [None]


def test_logprobs_hold_the_token_and_the_likeliest():
    logits = torch.tensor([100.0, 103, 101, 103, 99])
    row = logits.numpy()
    logprobs = compute_logprobs(row, 0, 2, WORDS)
    described = [(token, entry.rank, entry.decoded_token) for token, entry in logprobs.items()]
    assert described == [(0, 4, "a"), (1, 1, "b"), (3, 2, "d")]
    expected = logits.log_softmax(0)[[0, 1, 3]].tolist()
    assert [entry.logprob for entry in logprobs.values()] == pytest.approx(expected)
    assert [entry.rank for entry in compute_logprobs(row, 3, 0, WORDS).values()] == [2]
    assert len(compute_logprobs(row, 0, -1, WORDS)) == 5
    assert len(compute_logprobs(row, 0, 20, WORDS)) == 5
