import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from lorgnette import LLM, SamplingParams
from lorgnette.cli.main import main

NAME = "model.vision_model.encoder.layers.1.mlp.fc1.bias"


@pytest.fixture
def folder(tiny_vlm, tmp_path):
    return shutil.copytree(tiny_vlm, tmp_path / "model")


def answer(model, **options):
    llm = LLM(model, **options)
    (output,) = llm.generate("the", SamplingParams(temperature=0), use_tqdm=False)
    return output.outputs[0].token_ids


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(NAME), f"{NAME} is missing"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lm_head.weight is missing"),
        (
            lambda tensors: tensors.update({"model.extra.weight": torch.ones(1)}),
            "no place for tensor model.extra",
        ),
        (
            lambda tensors: tensors.update({NAME: torch.ones(3)}),
            rf"{NAME} has shape \[3\].*\[150\]",
        ),
        (lambda tensors: tensors.update({NAME: tensors[NAME].to(torch.int8)}), f"{NAME} is I8"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(folder, change, message, capsys):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        LLM(folder)
    assert main(["inspect", str(folder)]) == 2
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"architectures": ["WhisperModel"]}, "architecture WhisperModel.*Idefics3"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with quant_method .hqq"),
        ({"text_config": {"model_type": "mamba"}}, "Decoder type 'mamba'"),
        ({"text_config": {"rope_parameters": {"rope_type": "yarn"}}}, "yarn"),
        (
            {"text_config": {"rope_parameters": {"rope_type": "llama3"}}},
            "lacks 'original_max_position_embeddings'",
        ),
        (
            {"max_position_embeddings": 9},
            "max_position_embeddings, which this model keeps in text_config",
        ),
        ({"scale_factor": 2}, "image_seq_len is 4, but the tower needs 16"),
        ({"vision_config": {"hidden_act": "relu"}}, "Activation 'relu'"),
    ],
)
def test_an_unknown_architecture_is_refused_by_name(tiny_vlm, overrides, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny_vlm, hf_overrides=overrides)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("model.safetensors", "model.safetensors is missing, cut or damaged"),
        ("config.json", "config.json is not valid JSON"),
        ("tokenizer.json", "Cannot read tokenizer.json"),
    ],
)
def test_a_cut_file_is_named(folder, file, message):
    os.truncate(folder / file, (folder / file).stat().st_size - 20)
    with pytest.raises(ValueError, match=message):
        LLM(folder)


def test_pickled_weights_are_never_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="save_pretrained"):
        LLM(folder)


def test_overrides_win_over_other_spellings_and_files(tiny_lm):
    plain = answer(tiny_lm)
    assert answer(tiny_lm, hf_overrides={"rope_theta": 2.0}) != plain
    assert answer(tiny_lm, hf_overrides={"eos_token_id": plain[0]}) == plain[:1]


def test_a_script_is_told_its_path_whatever_its_default_dtype(tiny_vlm):
    script = f"""
import torch, lorgnette, PIL.Image
torch.set_default_dtype(torch.float64)
prompt = dict(prompt="<image>", multi_modal_data=dict(image=PIL.Image.new("RGB", (9, 9))))
for dtype in "auto", "float32":
    llm = lorgnette.LLM({str(tiny_vlm)!r}, dtype=dtype)
    print(llm.generate(prompt)[0].outputs[0].finish_reason)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.split() == ["length", "length"]
    assert "native CPU path" in result.stderr and "exact float32 path" in result.stderr


def test_shards(tiny_vlm, folder):
    (folder / "model.safetensors").unlink()
    model = AutoModelForImageTextToText.from_pretrained(tiny_vlm)
    model.save_pretrained(folder, max_shard_size="300KB")
    shards = sorted(folder.glob("model-*.safetensors"))
    assert len(shards) > 2
    assert answer(folder) == answer(tiny_vlm)
    shards[1].unlink()
    with pytest.raises(ValueError, match=shards[1].name):
        LLM(folder)


def test_paths_that_are_not_models(tiny_vlm, tmp_path):
    for model, options, message in [
        (tmp_path / "nowhere", {}, "is not a folder"),
        (tmp_path, {}, "has no config.json"),
        (tiny_vlm, {"revision": "v2"}, "applies to hub ids"),
    ]:
        with pytest.raises(ValueError, match=message):
            LLM(model, **options)


def test_a_cached_revision_loads_offline(tiny_lm, tiny_vlm, tmp_path):
    repository = tmp_path / "models--acme--reader"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, source in ("main", "a" * 40, tiny_lm), ("v2", "b" * 40, tiny_vlm):
        shutil.copytree(source, repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    script = """
from lorgnette import LLM, SamplingParams
for revision in None, "v2":
    llm = LLM("acme/reader", revision=revision)
    (output,) = llm.generate("the", SamplingParams(temperature=0), use_tqdm=False)
    print(output.outputs[0].token_ids)
LLM("acme/other")
"""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    printed = [json.loads(line) for line in result.stdout.splitlines()]
    assert printed == [answer(tiny_lm), answer(tiny_vlm)]
    assert "acme/other is not in the cache" in result.stderr
