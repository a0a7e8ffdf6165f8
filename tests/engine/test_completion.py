import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from lorgnette import SamplingParams
from lorgnette.core.outputs import Logprob
from lorgnette.engine.completion import Completion
from lorgnette.engine.detokenizer import Detokenizer
from lorgnette.engine.sampling.cpu import sample_row
from lorgnette.engine.sampling.planner import Planner, SamplingRules
from lorgnette.engine.stopping import StopRules
from lorgnette.sampling_params import RepetitionDetectionParams

LETTERS = "abc."  # the full stop is the model's end token
EOS_IDS = frozenset([3])
TOKENIZER = Tokenizer(models.BPE({letter: token for token, letter in enumerate(LETTERS)}, []))
TOKENIZER.decoder = decoders.Fuse()


def logits_for(letter):
    logits = torch.zeros(len(LETTERS))
    logits[LETTERS.index(letter)] = 5
    return logits


def run(script, max_tokens=50, **options):
    """Samples greedily from logits that favour each letter of the script, until the answer ends."""
    params = SamplingParams(temperature=0, max_tokens=max_tokens, **options)
    rules = SamplingRules(params, [0], vocab_size=len(LETTERS), eos_ids=EOS_IDS)
    planner = Planner(rules, seed=0, index=0)
    stops = StopRules(params, max_tokens=max_tokens, eos_ids=EOS_IDS)
    detokenizer = None
    if params.detokenize:
        detokenizer = Detokenizer(TOKENIZER, params, [0], frozenset(), stops.strings)
    completion = Completion(0, params, stops, detokenizer)
    for letter in script:
        if completion.finish_reason is None:
            sampled = sample_row(logits_for(letter).numpy(), planner.plan(completion.token_ids))
            completion.append(sampled.token_id, sampled.logprobs)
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
    output = run("bcabc.b", **options).take_delta()
    ending = (output.text, len(output.token_ids), output.finish_reason, output.stop_reason)
    assert ending == expected


def test_an_error_keeps_the_text_and_is_not_replaced_by_a_later_reason():
    completion = run("ab", stop="bc")
    completion.finish("error")
    completion.finish("abort")
    output = completion.take_delta()
    assert (output.text, output.token_ids, output.finish_reason) == ("ab", [0, 1], "error")


def test_each_output_holds_only_what_is_new():
    completion = run("ab", logprobs=0)
    assert completion.take_delta().text == "ab"
    assert not completion.has_delta
    for letter in "c.":
        token = LETTERS.index(letter)
        completion.append(token, {token: Logprob(-1.0)})
    output = completion.take_delta()
    assert (output.text, output.token_ids, output.finish_reason) == ("c", [2, 3], "stop")
    assert len(output.logprobs) == 2
    assert not completion.has_delta


def test_logprobs_come_before_the_bias():
    assert run("a").take_delta().logprobs is None
    output = run("aa", logit_bias={1: 50}, logprobs=1).take_delta()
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
    detection = RepetitionDetectionParams(longest, shortest, count)
    output = run(script, repetition_detection=detection).take_delta()
    ending = (output.text, output.finish_reason, output.stop_reason)
    if loops:
        assert ending == (loops[0], "repetition", "repetition_detected")
    else:
        assert ending == (script, None, None)
