import math

import numpy as np
import pytest

from lorgnette import SamplingParams
from lorgnette.core.errors import InputError
from lorgnette.sampling_params import RepetitionDetectionParams, StructuredOutputsParams

BAD = {
    "n": [0, 1.5, True],
    "temperature": [-0.1, 2.01, math.nan, "1", None],
    "top_p": [0, 1.1],
    "top_k": [-2, 0.5],
    "min_p": [-0.1, 1.1],
    "presence_penalty": [2.1],
    "frequency_penalty": [-2.1],
    "repetition_penalty": [0, math.inf, 10**400],
    "seed": ["1", 2**64],
    "max_tokens": [0],
    "min_tokens": [-1, 17],
    "stop": ["", [1], 5, "\ud800"],
    "stop_token_ids": [3, [-1]],
    "ignore_eos": ["no"],
    "skip_special_tokens": [0],
    "logprobs": [-2, 1.5],
    "prompt_logprobs": ["5"],
    "logprob_token_ids": [3, [-1]],
    "logit_bias": [[1], {"a": 1}, {1: math.nan}, {1: 101}],
    "allowed_token_ids": [[], ["a"]],
    "bad_words": ["word", [" "]],
    "structured_outputs": [{"regex": "a"}],
    "repetition_detection": [{"min_count": 2}],
    "output_kind": ["delta"],
    "extra_args": [{"a": 1}],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_value_is_refused_by_name(name):
    for value in BAD[name]:
        with pytest.raises(InputError, match=name):
            SamplingParams(**{name: value})


def test_the_message_holds_the_value_and_the_limit():
    with pytest.raises(ValueError, match="temperature must be a finite number from 0 to 2, got 3"):
        SamplingParams(temperature=3)


def test_the_ends_of_ranges_pass_and_values_are_normalized():
    SamplingParams(temperature=2, min_tokens=16)
    params = SamplingParams(
        seed=-1, stop="end", logit_bias={"7": 1}, top_k=np.int64(3), top_p=np.float32(0.5)
    )
    assert (params.seed, params.stop, params.logit_bias, params.top_k) == (
        None,
        ["end"],
        {7: 1.0},
        3,
    )


def test_fields_that_contradict_each_other_are_refused():
    with pytest.raises(InputError, match="greedy"):
        SamplingParams(n=2, temperature=1e-6)
    with pytest.raises(InputError, match="logprob_token_ids has 1"):
        SamplingParams(logprobs=2, logprob_token_ids=[7])
    with pytest.raises(InputError, match="detokenize"):
        SamplingParams(stop="a", detokenize=False)
    with pytest.raises(InputError, match="min_count"):
        RepetitionDetectionParams(max_pattern_size=3, min_count=1)
    with pytest.raises(InputError, match="min_pattern_size"):
        RepetitionDetectionParams(3, 4, 2)


def test_a_clone_is_independent_and_checked_again():
    params = SamplingParams(stop=["a"], logit_bias={1: 2})
    clone = params.clone()
    assert clone == params
    params.stop.append("b")
    params.logit_bias[2] = 1
    assert (clone.stop, clone.logit_bias) == (["a"], {1: 2})
    params.top_p = 7
    with pytest.raises(InputError, match="top_p"):
        params.clone()


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ({}, "exactly one.*got none"),
        ({"json_object": False}, "got none"),
        ({"json": {}, "regex": "a"}, "got json and regex"),
        ({"structural_tag": {}}, "structural_tag"),
        ({"json": 5}, "dict or a string"),
        ({"json": {"const": math.nan}}, "not valid JSON"),
        ({"json": {"enum": {1}}}, "not valid JSON"),
        ({"json": {"const": "\ud800"}}, "not valid JSON"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"choice": []}, "empty"),
        ({"choice": "ab"}, "must be a list"),
        ({"json_object": True, "whitespace_pattern": "[ ?]"}, "only spaces"),
        (
            {"json_object": True, "whitespace_pattern": " ", "disable_any_whitespace": True},
            "Leave it out",
        ),
        ({"regex": "a", "whitespace_pattern": " "}, "Leave it out"),
    ],
)
def test_a_bad_form_is_refused(form, words):
    with pytest.raises(InputError, match=words):
        StructuredOutputsParams(**form)


def test_every_other_keyword_of_vllm_is_accepted_or_refused_by_name():
    inert = {"best_of": 1, "watermarking": False, "skip_clone": True, "stream_interval": 4}
    assert SamplingParams(**inert, guided_decoding=None) == SamplingParams()
    with pytest.raises(InputError, match="prompt_logprob_token_ids is not supported"):
        SamplingParams(prompt_logprob_token_ids=np.zeros((2, 2)))
    with pytest.raises(InputError, match=r"Did you mean temperature\?"):
        SamplingParams(temprature=0)


def test_from_optional_takes_none_for_a_default():
    params = SamplingParams.from_optional(n=None, temperature=None, top_k=3, max_tokens=None)
    assert params == SamplingParams(top_k=3, max_tokens=None)


def test_a_clone_has_its_own_schema():
    params = SamplingParams(structured_outputs=StructuredOutputsParams(json={"enum": [1]}))
    clone = params.clone()
    params.structured_outputs.json["enum"].append(2)
    assert clone.structured_outputs.json == {"enum": [1]}
