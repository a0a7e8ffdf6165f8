"""Commits and run folders whose settings are refused, missing or in another place."""

import json
import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

from lorgnette.checkpoints import hub
from lorgnette.checkpoints.run_folder import choose_checkpoint
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import CheckpointError, InputError
from lorgnette.lora.peft import CONFIG, HUB_FILES, SETTINGS_FILES
from lorgnette.models.registry import open_family, pinned_args
from mock_hub import MockHub, status

NAME = "acme/reader"
BARE_ADAPTER = {CONFIG: b"{}", "adapter_model.safetensors": b"a"}
ADAPTER = BARE_ADAPTER | {"processor_config.json": b"{}"}
UNKNOWN = {"config.json": b'{"architectures": ["NewName"]}'}


@pytest.fixture
def mock(tmp_path, monkeypatch):
    with MockHub(tmp_path / "cache", monkeypatch) as mock:
        yield mock


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def files(tiny_lm):
    """A model that reads text, with few files, since each download takes time."""
    names = ("config.json", "tokenizer.json")
    return {name: (tiny_lm / name).read_bytes() for name in names} | {"model.safetensors": b"w"}


def start(name=NAME, **options):
    checkpoint = open_family(EngineArgs(str(name), **options)).checkpoint
    checkpoint.fetch_weights()
    return checkpoint


def locate_adapter(name=NAME):
    return hub.locate(name, HUB_FILES, config=CONFIG)


def without(files, left_out):
    return {name: body for name, body in files.items() if name != left_out}


def cache_as_another_program(names):
    for name in names:
        hf_hub_download(NAME, name)


def warnings(caplog):
    records = [record for record in caplog.records if record.name.startswith("lorgnette")]
    return [record.getMessage() for record in records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda files: without(files, "tokenizer.json"), "has no tokenizer.json"),
        (lambda files: files | UNKNOWN, "architecture NewName"),
        (
            lambda files: files | {"config.json": b'{"architectures": 1}'},
            "architectures must be a list",
        ),
        (lambda files: files | {"generation_config.json": b"{"}, "not valid JSON"),
    ],
)
def test_a_bad_push_does_not_stop_a_cached_model(mock, files, go_offline, caplog, spoil, cause):
    good = mock.push(files)
    start()
    bad = mock.push(spoil(files))
    assert start().folder.name == good
    go_offline()
    assert start().folder.name == good
    online, offline = warnings(caplog)
    assert online == offline
    assert cause in online and bad[:8] in online and f"Using commit {good[:8]}" in online


def test_a_bad_push_hides_neither_a_bad_option_nor_its_own_error(mock, files):
    mock.push(files)
    start()
    bad = mock.push(files | UNKNOWN)
    with pytest.raises(CheckpointError, match="architecture Mine"):
        start(hf_overrides={"architectures": ["Mine"]})
    with pytest.raises(InputError, match="not quantized"):
        start(quantization="awq")
    with pytest.raises(CheckpointError, match="architecture NewName"):
        start(revision=bad)


def test_an_option_that_suits_only_an_earlier_commit_is_refused(mock, files):
    config = json.loads(files["config.json"]) | {"text_config": {"key": 1}}
    mock.push(files)
    start()
    mock.push(files | {"config.json": json.dumps(config).encode()})
    with pytest.raises(CheckpointError, match="hf_overrides names key"):
        start(hf_overrides={"key": 2})


def test_a_bad_push_of_a_tokenizer_does_not_stop_the_model(mock, files, tiny_lm):
    good = mock.push({"tokenizer.json": files["tokenizer.json"]})
    start(tiny_lm, tokenizer=NAME)
    mock.push({"tokenizer.json": b"{}"})
    assert start(tiny_lm, tokenizer=NAME).tokenizer_folder.name == good


@pytest.mark.parametrize("left_out", ["tokenizer.json", "chat_template.jinja"])
def test_a_commit_that_another_program_fetched_in_part_waits_for_the_hub(
    mock, files, caplog, left_out
):
    files["chat_template.jinja"] = b"{{ messages }}"
    first = mock.push(files)
    start()
    second = mock.push(files)
    cache_as_another_program(without(files, left_out))
    mock.fail(status(503))
    assert start().folder.name == first
    assert len(warnings(caplog)) == 1
    mock.fail(None)
    assert start().folder.name == second


def test_a_hash_needs_the_hub_only_for_what_another_program_left_out(mock, files, caplog):
    mock.push(files)
    cache_as_another_program(files)
    mock.requests.clear()
    mock.fail(status(503))
    open_family(pinned_args(EngineArgs(NAME), start()))
    assert mock.requests == [f"/api/models/{NAME}"]
    assert len(warnings(caplog)) == 1

    mock.fail(None)
    commit = mock.push(files)
    cache_as_another_program(without(files, "tokenizer.json"))
    assert (start(revision=commit).folder / "tokenizer.json").is_file()


def test_an_adapter_that_peft_cached_may_lack_its_settings(mock, caplog):
    commit = mock.push(ADAPTER)
    cache_as_another_program(BARE_ADAPTER)
    mock.fail(status(503))
    locate_adapter()
    assert "may lack" in warnings(caplog)[-1]

    caplog.clear()
    mock.fail(None)
    for _ in range(2):
        assert (locate_adapter(f"{NAME}@{commit}") / "processor_config.json").is_file()
    assert warnings(caplog) == []


@pytest.mark.skipif(not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="no listings")
def test_an_adapters_missing_settings_are_named_if_they_are_listed(mock, go_offline, caplog):
    mock.push(ADAPTER | {"adapter_model.bin": b"p"})
    mock.push(BARE_ADAPTER, "bare")
    for revision in "main", "bare":
        snapshot_download(NAME, revision=revision, allow_patterns=list(BARE_ADAPTER))
    go_offline()
    locate_adapter()
    locate_adapter(f"{NAME}@bare")
    (warning,) = warnings(caplog)
    assert f"{NAME} lacks processor_config.json." in warning


def test_the_tokenizers_revision_wins_over_the_one_in_the_models_name(mock, files, tiny_lm):
    commits = [mock.push(files, branch) for branch in ("v2", "v3")]
    checkpoint = start(f"{NAME}@v2", tokenizer_revision="v3")
    assert [checkpoint.folder.name, checkpoint.tokenizer_folder.name] == commits
    for tokenizer in f"{NAME}@v2", str(tiny_lm):
        with pytest.raises(CheckpointError, match="tokenizer_revision='v3'"):
            start(tokenizer=tokenizer, tokenizer_revision="v3")


def test_an_adapter_is_warned_once_of_settings_at_the_top_of_its_run(tmp_path, caplog):
    checkpoint = tmp_path / "checkpoint-1"
    checkpoint.mkdir()
    for name in CONFIG, "adapter_model.bin", "tokenizer.json":
        (checkpoint / name).write_text("{}")
    for name in *SETTINGS_FILES, "all_results.json":
        (tmp_path / name).touch()
    for folder in tmp_path, tmp_path, checkpoint:
        assert choose_checkpoint(folder, "adapter").folder == checkpoint
    (warning,) = warnings(caplog)
    unread = sorted(set(SETTINGS_FILES) - {"tokenizer.json"})
    assert f": {', '.join(unread)}." in warning and "copy them into checkpoint-1" in warning


def test_a_model_is_told_of_settings_at_the_top_of_its_run(tiny_lm, tmp_path, caplog):
    checkpoint = shutil.copytree(tiny_lm, tmp_path / "checkpoint-1")
    (tmp_path / "chat_template.json").touch()
    start(tmp_path)
    (warning,) = warnings(caplog)
    assert "chat_template.json" in warning

    shutil.move(checkpoint / "tokenizer.json", tmp_path)
    with pytest.raises(CheckpointError, match=r"one level up.*tokenizer\.json.*into checkpoint-1"):
        start(tmp_path)


@pytest.mark.parametrize("kind", ["model", "adapter"])
def test_a_folder_of_runs_is_told_their_names(tmp_path, kind):
    runs = [tmp_path / f"v{number}-20250101-120000" for number in (9, 10)]
    for run in runs:
        (run / "checkpoint-10").mkdir(parents=True)
    (tmp_path / "logs").mkdir()
    with pytest.raises(CheckpointError) as error:
        choose_checkpoint(tmp_path, kind)
    assert str(error.value).endswith(f"Name one of the runs in it: {runs[0]}, {runs[1]}.")
