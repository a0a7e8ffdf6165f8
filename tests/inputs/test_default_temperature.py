"""A model that reads pages is greedy, unless someone asks for random draws."""

import json
import pickle
from dataclasses import replace

import pytest

from lorgnette import EngineArgs
from lorgnette.inputs.params import default_params
from lorgnette.models.registry import open_family


@pytest.fixture(scope="module")
def family(tiny_vlm):
    return open_family(EngineArgs(tiny_vlm))


@pytest.fixture
def defaults(family):
    return default_params(family, EngineArgs("model"))


@pytest.mark.parametrize(
    ("config", "overrides", "temperature"),
    [
        ({}, {}, 0),
        ({"repetition_penalty": 1.1}, {}, 0),
        ({"temperature": 0.2}, {}, 0.2),
        ({"do_sample": True, "top_p": 0.9}, {}, 0),
        ({"do_sample": False, "temperature": 0.7, "top_k": 20}, {}, 0),
        ({"do_sample": False}, {"temperature": 0.5}, 0.5),
    ],
)
def test_what_a_generation_config_gives(family, tmp_path, config, overrides, temperature):
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    args = EngineArgs("model", generation_config=tmp_path, override_generation_config=overrides)
    assert default_params(family, args).temperature == temperature


def test_a_text_model_keeps_a_temperature_of_one(tiny_lm):
    args = EngineArgs(tiny_lm)
    assert default_params(open_family(args), args).temperature == 1


@pytest.mark.parametrize(
    ("fields", "temperature"),
    [
        ({"n": 6}, 0),
        ({"top_p": 1, "top_k": -1, "seed": -1, "presence_penalty": 1}, 0),
        ({"top_p": 0.9, "seed": 0}, 0),
        ({"n": 2, "top_p": 0.9}, 1),
        ({"n": 2, "top_k": 5}, 1),
        ({"n": 2, "min_p": 0.1}, 1),
        ({"n": 2, "seed": 0}, 1),
        ({"seed": 0, "temperature": 0}, 0),
    ],
)
def test_what_a_request_gives(defaults, fields, temperature):
    params = replace(defaults, **fields)
    assert pickle.loads(pickle.dumps(params)).clone().temperature == temperature


def test_several_answers_are_refused_only_at_a_temperature_of_zero_that_was_asked_for(defaults):
    with pytest.raises(ValueError, match="n must be 1"):
        replace(defaults, n=2, temperature=0)
