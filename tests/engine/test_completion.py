import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from lorgnette import SamplingParams
from lorgnette.engine.completion import Completion
from lorgnette.sampling_params import RepetitionDetectionParams

LETTERS = "abc."  # the full stop is the model's end token
TOKENIZER = Tokenizer(models.BPE({letter: token for token, letter in enumerate(LETTERS)}, []))
TOKENIZER.decoder = decoders.Fuse()


def logits_for(letter):
    return torch.tensor([5.0 * (each == letter) for each in LETTERS])


def run(script, max_tokens=50, **options):
    """Feeds logits that favour each letter of the script in turn."""
    params = SamplingParams(temperature=0, max_tokens=max_tokens, **options)
    ends, markup = frozenset([3]), frozenset()
    completion = Completion(
        params,
        0,
        [0],
        seed=0,
        max_tokens=max_tokens,
        tokenizer=TOKENIZER,
        stop_ids=ends,
        markup_ids=markup,
    )
    for letter in script:
        if completion.finish_reason is None:
            completion.advance(logits_for(letter))
    return completion


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("bcabc", 6, "stop", None)),
        ({"max_tokens": 6}, ("bcabc", 6, "stop", None)),
        ({"max_tokens": 2}, ("bc", 2, "length", None)),
        ({"max_tokens": 2, "stop": "ca"}, ("bc", 2, "length", None)),
        ({"max_tokens": 3, "stop": "ca"}, ("b", 3, "stop", "ca")),
        ({"stop": "bc", "min_tokens": 2}, ("bca", 5, "stop", "bc")),
        ({"stop_token_ids": [0]}, ("bc", 3, "stop", 0)),
        ({"stop_token_ids": [0], "include_stop_str_in_output": True}, ("bca", 3, "stop", 0)),
        ({"ignore_eos": True}, ("bcabc.b", 7, None, None)),
        ({"min_tokens": 6}, ("bcabcab", 7, None, None)),
        ({"detokenize": False}, ("", 6, "stop", None)),
    ],
)
def test_endings(options, expected):
    output = run("bcabc.b", **options).output()
    assert (
        output.text,
        len(output.token_ids),
        output.finish_reason,
        output.stop_reason,
    ) == expected


def test_nan_is_an_error_that_keeps_the_text():
    completion = run("ab", stop="bc")
    assert completion.advance(torch.tensor([0, torch.nan, 9, 0])) is None
    completion.finish("abort")
    output = completion.output()
    assert (output.text, output.token_ids, output.finish_reason) == ("ab", [0, 1], "error")


def test_each_output_holds_only_what_is_new():
    completion = run("ab", logprobs=0)
    assert completion.output().text == "ab"
    assert not completion.has_news
    for letter in "c.":
        completion.advance(logits_for(letter))
    output = completion.output()
    assert (output.text, output.token_ids, len(output.logprobs), output.finish_reason) == (
        "c",
        [2, 3],
        2,
        "stop",
    )
    assert not completion.has_news


def test_logprobs_come_before_the_bias():
    assert run("a").output().logprobs is None
    output = run("aa", logit_bias={1: 50}, logprobs=1).output()
    assert output.text == "bb"
    assert [list(step) for step in output.logprobs] == [[1, 0], [1, 0]]
    assert output.cumulative_logprob == pytest.approx(2 * logits_for("a").log_softmax(0)[1].item())


@settings(deadline=None, derandomize=True)
@given(
    st.text("ab", min_size=8, max_size=30), st.integers(0, 3), st.integers(3, 5), st.integers(2, 4)
)
def test_a_loop_ends_the_answer_as_soon_as_it_is_complete(script, shortest, longest, count):
    sizes = range(max(shortest, 1), longest + 1)
    starts = [script[:end] for end in range(1, len(script) + 1)]
    loops = [text for text in starts if any(text.endswith(text[-size:] * count) for size in sizes)]
    output = run(
        script, repetition_detection=RepetitionDetectionParams(longest, shortest, count)
    ).output()
    expected = (loops[0], "repetition", "repetition_detected") if loops else (script, None, None)
    assert (output.text, output.finish_reason, output.stop_reason) == expected
