"""`lorgnette inspect` lists a model's modules and judges an adapter, without loading the model."""

import pytest

from adapters import make_adapter, model_tensors_read
from lorgnette.cli.main import main
from oracle import Oracle

Q_PROJ = "model.text_model.layers.0.self_attn.q_proj"
FC1 = "model.vision_model.encoder.layers.0.mlp.fc1"


@pytest.fixture(scope="module")
def model(tiny_vlm):
    return Oracle(tiny_vlm).model


def inspect(checkpoint, adapter):
    return main(["inspect", str(checkpoint), "--lora", str(adapter)])


def test_the_modules_are_listed_by_part(tiny_vlm, capsys):
    assert main(["inspect", str(tiny_vlm)]) == 0
    assert "Connector\n  model.connector.modality_projection.proj\n" in capsys.readouterr().out


def test_an_adapter_is_described(tiny_vlm, model, tmp_path, capsys):
    make_adapter(model, tmp_path, target_modules="all-linear", use_dora=True)
    assert inspect(tiny_vlm, tmp_path) == 0
    out = capsys.readouterr().out
    assert "Tower: 12 modules, 0.06 MB" in out
    assert "model.text_model.layers.N.mlp.up_proj: rank 4, DoRA (x2)" in out


def test_an_adapter_for_another_model_is_refused(tiny_lm, model, tmp_path, capsys):
    make_adapter(model, tmp_path, target_modules=["modality_projection.proj"])
    assert inspect(tiny_lm, tmp_path) == 1
    assert "no place for tensor base_model.model.model.connector" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        # Serving these three would read the base model's weights or biases, but judging does not.
        ({"target_modules": "all-linear", "use_dora": True}, []),
        ({"target_modules": [FC1], "lora_bias": True}, []),
        ({"target_modules": [FC1], "trainable_token_indices": [70, 72]}, []),
        # A saved copy counts as a change only if it differs from the base model's tensor.
        ({"target_modules": [FC1], "modules_to_save": [Q_PROJ]}, [f"{Q_PROJ}.weight"]),
        ({"target_modules": [FC1], "bias": "lora_only"}, [f"{FC1}.bias"]),
    ],
    ids=["dora", "lora bias", "token rows", "saved weight", "saved bias"],
)
def test_only_the_tensors_that_an_adapter_holds_a_copy_of_are_read(
    tiny_vlm, model, tmp_path, config, expected
):
    make_adapter(model, tmp_path, **config)
    with model_tensors_read() as names:
        assert inspect(tiny_vlm, tmp_path) == 0
    assert names == expected
