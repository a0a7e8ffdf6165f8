"""Configs and templates as an editor or another tool may have saved them."""

import codecs
import json
import shutil

import pytest
import torch

from lorgnette import EngineArgs
from lorgnette.core.errors import CheckpointError, InputError
from lorgnette.inputs.templates import read_template
from lorgnette.layers.rope import rope_frequencies
from lorgnette.models.registry import open_family


@pytest.fixture
def model(tiny_vlm, tmp_path):
    return shutil.copytree(tiny_vlm, tmp_path / "model")


def opened(model, **overrides):
    return open_family(EngineArgs(model, hf_overrides=overrides))


def test_a_byte_order_mark_changes_nothing(model):
    template = model / "chat_template.jinja"
    template.write_text("{{ messages }}")
    plain = opened(model)
    expected = (plain.checkpoint.config, plain.checkpoint.tokenizer.to_str(), "{{ messages }}")
    for path in [template, *model.glob("*.json")]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    marked = opened(model).checkpoint
    assert (marked.config, marked.tokenizer.to_str(), marked.chat_template) == expected
    assert read_template(template) == "{{ messages }}"


def test_a_template_in_another_encoding_is_named(model):
    template = model / "chat_template.jinja"
    template.write_text("{{ messages }}", encoding="utf-16")
    with pytest.raises(InputError, match=r"\.jinja', which is not UTF-8"):
        read_template(template)
    with pytest.raises(CheckpointError, match=r"chat_template\.jinja is not UTF-8"):
        _ = opened(model).chat_template


def test_a_whole_float_is_an_integer(model):
    layers = opened(model).decoder.num_layers
    found = opened(model, text_config={"num_hidden_layers": float(layers)}).decoder.num_layers
    assert (found, type(found)) == (layers, int)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"text_config": {"head_dim": "16"}}, 'text_config.head_dim must be an integer.*got "16"'),
        ({"text_config": {"num_attention_heads": 0}}, "num_attention_heads must be a positive"),
        ({"text_config": {"hidden_size": None}}, "lacks 'hidden_size'"),
        ({"vision_config": {"patch_size": 2.5}}, "vision_config.patch_size must be"),
        ({"vision_config": "siglip"}, "vision_config must be an object"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope_scaling.*keeps in text_config"),
        (
            {"text_config": {"rope_theta": 5, "rope_parameters": {"rope_theta": 7}}},
            "has rope_scaling and rope_theta in its place",
        ),
    ],
)
def test_a_value_that_cannot_be_used_is_named(model, overrides, words):
    with pytest.raises(CheckpointError, match=words):
        opened(model, **overrides)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("processor_config.json", {"image_processor": {"rescale_factor": "1"}}),
        ("generation_config.json", {"eos_token_id": "1"}),
    ],
)
def test_the_file_of_a_bad_value_is_named(model, file, content):
    (model / file).write_text(json.dumps(content))
    with pytest.raises(CheckpointError, match=f"In {file} of .* must be.*got .1."):
        _ = opened(model).stop_ids


def test_scaling_in_the_older_form_keeps_the_newer_forms_theta():
    config = {"rope_parameters": {"rope_theta": 100.0}, "rope_scaling": {"rope_type": "dynamic"}}
    assert torch.allclose(rope_frequencies(config, 4), torch.tensor([1, 0.1]))
