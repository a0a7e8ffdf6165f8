"""An adapter that cannot be applied whole is refused by name, and harms nothing."""

import copy
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import tiny
from adapters import CONFIG, WEIGHTS, Probe, edit_config, make_adapter, read_tensors, write_tensors
from lorgnette import LLM, LoRARequest, SamplingParams
from mock_hub import MockHub

MODULE = "model.text_model.layers.1.self_attn.q_proj"
KEY = f"base_model.model.{MODULE}"
A = f"{KEY}.lora_A.weight"
B = f"{KEY}.lora_B.weight"


class SoundAdapter(NamedTuple):
    folder: Path
    model: torch.nn.Module  # PEFT's own


@pytest.fixture(scope="module")
def probe(tiny_vlm):
    return Probe(tiny_vlm, [tiny.picture(100, 50)])


@pytest.fixture(scope="module")
def sound(probe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    return SoundAdapter(folder, make_adapter(probe.model, folder, target_modules=["q_proj", "fc1"]))


@pytest.fixture
def folder(sound, tmp_path):
    return shutil.copytree(sound.folder, tmp_path / "copy")


@pytest.fixture
def refusal(probe, sound):
    """Gives the message that refuses some folders, and checks that a sound adapter still works."""

    def message(*folders):
        with pytest.raises(ValueError) as error:
            probe.harness.engine.adapters.load(list(folders))
        probe.check(sound.model, sound.folder)
        return str(error.value).replace(str(folders[0].parent), "")

    return message


def describe(changes):
    words = []
    for key, tensor in changes.items():
        shape = "removed" if tensor is None else list(tensor.shape)
        words.append(f"{key.split('q_proj.')[1]} {shape}")
    return ", ".join(words)


def move_tensors(folder, new_module):
    """Saves the tensors of MODULE under another module's name."""
    tensors = read_tensors(folder)
    write_tensors(folder, {key.replace(MODULE, new_module): tensors[key] for key in tensors})


def spoiled(value):
    tensor = torch.ones(96, 4)
    tensor[50, 2] = value
    return tensor


@pytest.mark.parametrize(
    "changes",
    [
        {A: torch.ones(4, 95)},
        {B: torch.ones(97, 4)},
        {B: torch.ones(96, 5)},
        {A: torch.ones(96, 4), B: torch.ones(4, 96)},
        {B: spoiled(float("nan"))},
        {B: spoiled(float("inf"))},
        {B: torch.ones(96, 4, dtype=torch.int8)},
        {A: None},
        {B: None},
        {A: torch.ones(0), B: torch.ones(0)},
        {A: torch.ones(0, 96), B: torch.ones(96, 0)},
        {A: torch.ones(384), B: torch.ones(384)},
        {f"{KEY}.lora_C.weight": torch.ones(4, 4)},
        {f"{KEY}.lora_B.bias": torch.ones(95)},
        {f"{KEY}.lora_magnitude_vector": torch.ones(95)},
        {f"{KEY}.base_layer.weight": torch.ones(96, 95)},
        {f"{KEY}.base_layer.bias": torch.ones(1)},
        {f"{MODULE}.lora_A.weight": torch.ones(4, 96)},
    ],
    ids=describe,
)
def test_a_bad_tensor_is_named(folder, refusal, changes):
    tensors = read_tensors(folder) | changes
    write_tensors(folder, {key: tensor for key, tensor in tensors.items() if tensor is not None})
    assert MODULE in refusal(folder)


@pytest.mark.parametrize(
    "wrong", [MODULE.replace("q_proj", "q_prj"), MODULE.replace("layers.1", "layers.11")]
)
def test_an_unplaceable_tensor_is_named_with_the_nearest_module(folder, refusal, wrong):
    move_tensors(folder, wrong)
    message = refusal(folder)
    assert wrong in message
    assert MODULE in message


def test_factors_on_a_norm(folder, refusal):
    norm = "model.text_model.norm"
    move_tensors(folder, norm)
    assert norm in refusal(folder)


def test_an_unplaceable_tensor_in_the_tower_file(folder, refusal):
    write_tensors(folder, {"model.vision_model.extra.weight": torch.ones(3)}, "vit.safetensors")
    assert "vision_model.extra" in refusal(folder)


def test_dora_without_its_magnitudes(folder, refusal):
    edit_config(folder, use_dora=True)
    assert "magnitude" in refusal(folder)


def test_excess_rank(probe, sound, tmp_path):
    make_adapter(probe.model, tmp_path, target_modules=["q_proj", "fc1"], rank_pattern={"fc1": 9})
    store = probe.start(dtype="float32", max_lora_rank=8).engine.adapters
    with pytest.raises(ValueError, match="max_lora_rank") as error:
        store.load([tmp_path])
    assert "fc1" in str(error.value)
    store.load([sound.folder])


@pytest.mark.parametrize("name", [WEIGHTS, CONFIG])
@pytest.mark.parametrize("kept", [0, 0.01, 0.9, None])
def test_a_cut_or_missing_file(folder, refusal, name, kept):
    data = (folder / name).read_bytes()
    (folder / name).unlink()
    if kept is not None:
        (folder / name).write_bytes(data[: int(kept * len(data))])
    assert name in refusal(folder)


def test_no_tensors(folder, refusal):
    write_tensors(folder, {})
    assert "holds no tensors" in refusal(folder)


def test_pickled_weights(folder, refusal):
    torch.save(read_tensors(folder), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
    message = refusal(folder)
    assert "adapter_model.bin" in message
    assert "safetensors" in message


def test_resized_vocabulary(probe, tmp_path, refusal):
    model = copy.deepcopy(probe.model)
    vocab_size = model.get_input_embeddings().num_embeddings
    model.resize_token_embeddings(vocab_size + 3, mean_resizing=False)
    make_adapter(
        model, tmp_path, target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"]
    )
    message = refusal(tmp_path)
    assert "embed_tokens" in message or "lm_head" in message
    assert "vocabulary" in message


@pytest.mark.parametrize(
    "indices", [None, [70], [70, 9999], [70, -9999], [70, "a"], {"other": [70, 71]}]
)
def test_token_rows_that_do_not_fit_their_indices(probe, tmp_path, refusal, indices):
    make_adapter(probe.model, tmp_path, target_modules=["q_proj"], trainable_token_indices=[70, 71])
    edit_config(tmp_path, trainable_token_indices=indices)
    assert "trainable_token" in refusal(tmp_path)


@pytest.mark.parametrize("start", ["pissa", "olora", "OLoRA", "pissa_niter_4", "corda"])
def test_a_changed_base_is_refused_with_the_remedy(folder, refusal, start):
    edit_config(folder, init_lora_weights=start)
    message = refusal(folder)
    assert start in message
    assert "path_initial_model_for_weight_conversion" in message


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("init_lora_weights", "astra"),
        ("init_lora_weights", "loftq"),
        ("init_lora_weights", "lora_ga"),
        ("init_lora_weights", "not_yet_invented"),
        ("alora_invocation_tokens", [1, 2]),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("use_qalora", True),
        ("use_bdlora", {"nblocks": 2}),
        ("arrow_config", {"top_k": 2}),
        ("kasa_config", {"beta": 0.1}),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("peft_type", "IA3"),
        ("lora_alpha", "eight"),
        ("lora_alpha", float("nan")),
        ("alpha_pattern", {"q_proj(": 3}),
        ("alpha_pattern", {"q_proj": None}),
        ("alpha_pattern", ["q_proj"]),
    ],
)
def test_a_refused_option_is_named(folder, refusal, option, value):
    edit_config(folder, **{option: value})
    assert option in refusal(folder)


def test_an_unknown_option_is_named_and_changes_nothing(probe, sound, folder, caplog):
    edit_config(folder, new_group_size=16, new_switch=False, init_lora_weights="Gaussian")
    probe.check(sound.model, folder)
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "'new_group_size'" in warning
    assert "new_switch" not in warning


@pytest.mark.parametrize("use_dora", [False, True])
def test_factors_on_top_of_dora(probe, tmp_path, refusal, use_dora):
    make_adapter(probe.model, tmp_path / "first", 1, target_modules=[MODULE], use_dora=True)
    make_adapter(probe.model, tmp_path / "second", 2, target_modules=[MODULE], use_dora=use_dora)
    message = refusal(tmp_path / "first", tmp_path / "second")
    assert MODULE in message
    assert "DoRA" in message


def test_the_llm_answers_as_before_after_a_refusal(tiny_vlm, probe, sound, folder):
    llm = LLM(tiny_vlm, dtype="float32")

    def answer(request):
        params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
        (output,) = llm.chat(probe.messages, params, use_tqdm=False, lora_request=request)
        return output.outputs[0].token_ids

    good = LoRARequest("good", 1, str(sound.folder))
    before = answer(None), answer(good)
    assert before[0] != before[1]
    write_tensors(folder, read_tensors(folder) | {B: spoiled(float("nan"))})
    with pytest.raises(ValueError, match=MODULE):
        answer(LoRARequest("bad", 2, str(folder)))
    assert (answer(None), answer(good)) == before


@pytest.fixture
def hub_repository(folder, tmp_path_factory, monkeypatch):
    """Serves `folder` as the repository of any hub id. Returns where its files are downloaded."""
    with MockHub(tmp_path_factory.mktemp("cache"), monkeypatch) as mock:
        yield mock.snapshot("someone/adapter", mock.push(folder))


@pytest.mark.parametrize("name", ["mm_projector.safetensors", "connector.safetensors"])
def test_stray_weights_on_the_hub_are_refused_as_on_disk(tiny_vlm, folder, hub_repository, name):
    (folder / name).touch()
    (folder / "model.safetensors").touch()
    with pytest.raises(ValueError, match=f"The weights in {name} would be left out"):
        LLM(tiny_vlm).generate("Hello", lora_request=LoRARequest("a", 1, "someone/adapter"))
    assert not (hub_repository / "model.safetensors").exists()


def test_a_fault_of_ours_in_loading_is_logged_and_not_blamed_on_the_adapter(
    tiny_vlm, folder, monkeypatch, caplog
):
    def run_out_of_memory(*_):
        raise MemoryError

    monkeypatch.setattr("lorgnette.lora.store.build_adapter", run_out_of_memory)
    with pytest.raises(RuntimeError, match="failed with MemoryError"):
        LLM(tiny_vlm).generate("Hello", lora_request=LoRARequest("a", 1, folder))
    assert "run_out_of_memory" in caplog.text
