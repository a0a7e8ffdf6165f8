"""Which checkpoint of a trainer's output folder is taken."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from lorgnette.checkpoints.run_folder import choose_checkpoint
from lorgnette.core.errors import CheckpointError

FILES = {
    "model": ("config.json", "model.safetensors"),
    "adapter": ("adapter_config.json", "adapter_model.safetensors"),
}
STATE = "trainer_state.json"


@pytest.fixture(params=FILES)
def kind(request):
    return request.param


def save(folder, kind, best=None):
    config, weights = FILES[kind]
    folder.mkdir(exist_ok=True)
    (folder / config).write_text("{}")
    save_file({"weight": torch.ones(8)}, folder / weights)
    (folder / STATE).write_text(json.dumps({"best_model_checkpoint": best}))
    return folder


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-1])


def test_the_latest_is_found_by_number(tmp_path, kind):
    for name in "checkpoint-900", "checkpoint-1000", "checkpoint-2000-old", "tmp-checkpoint-3000":
        save(tmp_path / name, kind)
    folder, notice = choose_checkpoint(tmp_path, kind)
    assert folder == tmp_path / "checkpoint-1000"
    assert notice == f"Using {folder}, the latest whole checkpoint."


@pytest.mark.parametrize("best", ["/elsewhere/run/checkpoint-1/", r"C:\run\checkpoint-1"])
def test_the_best_wins_while_it_is_whole(tmp_path, kind, best):
    first = save(tmp_path / "checkpoint-1", kind)
    latest = save(tmp_path / "checkpoint-2", kind, best)
    folder, notice = choose_checkpoint(tmp_path, kind)
    assert folder == first and "names as the best" in notice

    cut_short(first / FILES[kind][1])
    folder, notice = choose_checkpoint(tmp_path, kind)
    assert folder == latest and "checkpoint-1, has a file that is missing or cut short" in notice

    shutil.rmtree(first)
    folder, notice = choose_checkpoint(tmp_path, kind)
    assert folder == latest and "checkpoint-1, is gone" in notice


@pytest.mark.parametrize("damage", [cut_short, lambda path: path.unlink()])
@pytest.mark.parametrize("which", range(3))
def test_a_half_written_checkpoint_is_passed_over(tmp_path, kind, which, damage):
    first = save(tmp_path / "checkpoint-1", kind)
    damage(save(tmp_path / "checkpoint-2", kind) / (*FILES[kind], STATE)[which])
    folder, notice = choose_checkpoint(tmp_path, kind)
    assert folder == first and "checkpoint-2 has" in notice


def test_a_missing_shard_counts_as_half_written(tmp_path):
    first = save(tmp_path / "checkpoint-1", "model")
    latest = save(tmp_path / "checkpoint-2", "model")
    (latest / "model.safetensors").rename(latest / "model-1.safetensors")
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (latest / "model.safetensors.index.json").write_text(json.dumps(index))
    assert choose_checkpoint(tmp_path, "model").folder == first
    shutil.copy(latest / "model-1.safetensors", latest / "model-2.safetensors")
    assert choose_checkpoint(tmp_path, "model").folder == latest


def test_a_trainer_that_writes_no_state_needs_none(tmp_path, kind):
    for name in "checkpoint-1", "checkpoint-2":
        (save(tmp_path / name, kind) / STATE).unlink()
    assert choose_checkpoint(tmp_path, kind).folder == tmp_path / "checkpoint-2"


def test_the_result_at_the_top_wins_but_a_config_alone_is_none(tmp_path, kind):
    save(tmp_path, kind)
    assert choose_checkpoint(tmp_path, kind) == (tmp_path, None)
    checkpoint = save(tmp_path / "checkpoint-1", kind, "checkpoint-1")
    folder, notice = choose_checkpoint(tmp_path, kind)
    assert folder == tmp_path and "none of its checkpoints" in notice
    (tmp_path / FILES[kind][1]).unlink()
    assert choose_checkpoint(tmp_path, kind).folder == checkpoint


def test_a_run_with_nothing_to_load_says_why(tmp_path):
    checkpoint = save(tmp_path / "checkpoint-1", "adapter")
    with pytest.raises(CheckpointError, match="holds adapters: name their base model"):
        choose_checkpoint(tmp_path, "model")
    (checkpoint / "adapter_model.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"checkpoint-1 has no weights\. Wait until"):
        choose_checkpoint(tmp_path, "adapter")
