"""An adapter for another model gets a warning, and one for a copy of the same model gets none."""

import json
import shutil

import pytest

import tiny
from adapters import edit_config, edit_json, make_adapter
from lorgnette import LLM, LoRARequest
from lorgnette.checkpoints.checkpoint import Checkpoint
from lorgnette.cli.main import main
from lorgnette.lora.base_model import other_base
from oracle import Oracle

SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DOCLING = "ibm-granite/granite-docling-258M"
CACHED = "/home/a/.cache/huggingface/hub/models--{}/snapshots/0123abcd"


@pytest.fixture
def is_other(tmp_path):
    """Judges by the names alone, since the hub's cache is empty and the config tells nothing."""
    (tmp_path / "config.json").write_text("{}")

    def judge(base, served):
        checkpoint = Checkpoint(served, tmp_path, tmp_path, lambda: tmp_path)
        config = {"base_model_name_or_path": base}
        return other_base(config, checkpoint, str(tmp_path)) is not None

    return judge


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (SMOL, SMOL.lower()),
        (SMOL, "unsloth/SmolVLM-256M-Instruct-unsloth-bnb-4bit"),
        (SMOL, "someone/HuggingFaceTB_SmolVLM-256M-Instruct-8-bit"),
        (SMOL, "RedHatAI/SmolVLM-256M-Instruct-quantized.w4a16"),
        (SMOL, "RedHatAI/SmolVLM-256M-Instruct-FP8-dynamic"),
        ("OpenGVLab/InternVL2_5-1B", "OpenGVLab/InternVL2_5-1B-AWQ"),
        ("OpenGVLab/InternVL3-1B", "OpenGVLab/InternVL3-1B-hf"),
        ("AIDC-AI/Ovis1.6-Gemma2-9B", "AIDC-AI/Ovis1.6-Gemma2-9B-GPTQ-Int4"),
        ("meta-llama/Meta-Llama-3.1-8B", "unsloth/Llama-3.1-8B"),
        ("Qwen/Qwen2.5-0.5B", "/root/.cache/modelscope/hub/Qwen/Qwen2___5-0___5B"),
        (SMOL, CACHED.format(SMOL.replace("/", "--"))),
        (SMOL, "/data/SmolVLM-256M-Instruct/"),
        (SMOL, "D:\\models\\my-smolvlm_256m-copy"),
        (SMOL, "/model"),
        (SMOL, "models/base"),
    ],
)
def test_copies_of_one_model_raise_no_alarm(is_other, first, second):
    assert not is_other(first, second)
    assert not is_other(second, first)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (SMOL, DOCLING),
        (SMOL, "HuggingFaceTB/SmolVLM-256M-Base"),
        (SMOL, "unsloth/SmolVLM-500M-Instruct-bnb-4bit"),
        (SMOL, "ds4sd/SmolDocling-256M-preview"),
        ("OpenGVLab/InternVL2-1B", "OpenGVLab/InternVL2_5-1B"),
        ("Qwen/Qwen2.5-1.5B", "Qwen/Qwen2.5-15B"),
        (DOCLING, CACHED.format(SMOL.replace("/", "--"))),
        (DOCLING, "/data/SmolVLM-256M-Instruct"),
        (SMOL, "/data/SmolDocling-256M-preview"),
    ],
)
def test_other_models_are_told_apart(is_other, first, second):
    assert is_other(first, second)
    assert is_other(second, first)


@pytest.mark.parametrize("base", [None, "", 7, ["a"], "a\0b", "a/" * 4000, "/", "x/awq"])
def test_a_name_that_tells_nothing_raises_no_alarm(is_other, base):
    assert not is_other(base, "/model")


@pytest.fixture
def adapter(tiny_vlm, tmp_path):
    make_adapter(Oracle(tiny_vlm).model, tmp_path / "tuned", target_modules=["q_proj"])
    return tmp_path / "tuned"


def test_a_folder_is_judged_by_its_config(tiny_vlm, adapter, tmp_path, capsys):
    base = tmp_path / "base"
    base.mkdir()
    shutil.copy(tiny_vlm / "config.json", base)
    edit_config(adapter, base_model_name_or_path=str(base))
    assert main(["inspect", str(tiny_vlm), "--lora", str(adapter)]) == 0
    assert "The adapter can be served." in capsys.readouterr().out

    decoder = json.loads((base / "config.json").read_text())["text_config"]
    edit_json(base / "config.json", text_config=decoder | {"vocab_size": 7})
    assert main(["inspect", str(tiny_vlm), "--lora", str(adapter)]) == 0
    printed = capsys.readouterr().out
    assert f"trained on {base}, but the model is {tiny_vlm}" in printed
    assert "can be served" not in printed


def test_the_log_has_both_names_and_convert_names_its_option(tiny_vlm, adapter, tmp_path, caplog):
    model = shutil.copytree(tiny_vlm, tmp_path / "Tiny-1M")
    edit_config(adapter, base_model_name_or_path="someone/Other-2B")
    lora = LoRARequest("tuned", 1, adapter)
    outputs = LLM(model).generate(["a", "b"], lora_request=lora, use_tqdm=False)
    assert all(output.outputs[0].token_ids for output in outputs)
    assert caplog.text.count(f"trained on someone/Other-2B, but the model is {model}") == 1

    tiny.picture(40, 40).save(tmp_path / "page.png")
    main(["convert", str(tmp_path / "page.png"), "--model", str(model), "--lora", str(adapter)])
    assert "pass --model someone/Other-2B" in caplog.text
