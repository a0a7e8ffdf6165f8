"""Finding files on a hub, and starting from the cache when the hub fails."""

import json
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir, snapshot_download

from lorgnette.checkpoints import hub, hub_client
from lorgnette.checkpoints.hub_address import HubAddress, parse_address
from lorgnette.core.errors import CheckpointError
from mock_hub import MockHub, hang, hang_up, login_page, status, trickle

NAME = "acme/reader"
INDEX = "model.safetensors.index.json"
ADAPTER_FILES = ("adapter_config.json", "*.safetensors")


@pytest.fixture
def mock(tmp_path, monkeypatch):
    monkeypatch.setattr(hub_client, "RETRY_SECONDS", (0, 0))
    with MockHub(tmp_path / "cache", monkeypatch) as mock:
        yield mock


def shorten_deadline(monkeypatch, name):
    """Only for a deadline that a test expects to pass, since a busy machine may miss it anyway."""
    monkeypatch.setattr(hub_client, name, 0.2)


def model(version):
    return {
        "config.json": json.dumps({"version": version}).encode(),
        "model.safetensors": f"weights {version}".encode(),
    }


def index(*shards):
    return json.dumps({"weight_map": dict(enumerate(shards))}).encode()


def load(name=NAME, **options):
    """Returns the version of a model, whose settings and weights must agree on it."""
    folder, fetch_weights = hub.locate_model(name, **options)
    version = json.loads((folder / "config.json").read_text())["version"]
    assert (fetch_weights() / "model.safetensors").read_text() == f"weights {version}"
    return version


def names(folder):
    return {path.name for path in folder.iterdir()}


def warnings(caplog):
    records = [record for record in caplog.records if record.name.startswith("lorgnette")]
    return [record.getMessage() for record in records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt2", ("gpt2", None, "")),
        ("a/b@v2", ("a/b", "v2", "")),
        ("a/b/runs/one/", ("a/b", None, "runs/one")),
        ("a/b@v2/runs/one", ("a/b", "v2", "runs/one")),
        ("a/b@refs/pr/3/one", ("a/b", "refs/pr/3", "one")),
        ("a/b@team%2Fv2/one", ("a/b", "team/v2", "one")),
        ("a/b/one@team/v2", ("a/b", "team/v2", "one")),
    ],
)
def test_the_forms_of_a_hub_id(name, expected):
    assert parse_address(name) == HubAddress(*expected)
    assert parse_address(str(HubAddress(*expected))) == HubAddress(*expected)


@pytest.mark.parametrize(
    ("name", "revision", "words"),
    [
        ("a b/c", None, "neither a folder nor a hub repository"),
        ("a/b@", None, "neither a folder nor a hub repository"),
        ("a/b/../c", None, "no subfolder's name"),
        ("a/b@..%2F..%2Fc", None, "is not a revision"),
        ("a/b", "/c", "is not a revision"),
        ("a/b@v1", "v2", "names another"),
        ("runs/one/checkpoint-7", None, "is not a folder"),
    ],
)
def test_bad_names_never_reach_the_hub(mock, tmp_path, monkeypatch, name, revision, words):
    (tmp_path / "runs/one").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match=words):
        hub.locate(name, hub.SETTINGS, revision=revision)
    assert mock.requests == []


SHARDS = {"model-1.safetensors": b"1", "model-2.safetensors": b"2"}
SHARDED = {INDEX: index(*SHARDS), **SHARDS}
SHIPPED = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"a"}
COPY = {"consolidated.safetensors": b"c"}


@pytest.mark.parametrize(
    ("needed", "others"),
    [
        (SHARDED, COPY | {"model-of-last-week.safetensors": b"o"}),
        ({"model.safetensors": b"m", INDEX: index(*SHARDS)}, COPY | SHARDS),
        (SHARDED | SHIPPED, {"model-of-last-week.safetensors": b"o"}),
        ({"gptq_model-4bit.safetensors": b"q", "quantize_config.json": b"{}"}, {}),
    ],
)
def test_only_files_that_are_read_are_downloaded(mock, needed, others):
    needed = needed | {"config.json": b"{}"}
    mock.push(needed | others | {"onnx/config.json": b"{}", "pytorch_model.bin": b"p"})
    folder, fetch_weights = hub.locate_model(NAME)
    assert names(folder) == {name for name in needed if name.endswith(".json")}
    assert names(fetch_weights()) == set(needed)


def test_a_push_between_settings_and_weights_does_not_mix_them(mock):
    mock.push(model(1))
    folder, fetch_weights = hub.locate_model(NAME)
    mock.push(model(2))
    assert fetch_weights() == folder
    assert (folder / "model.safetensors").read_text() == "weights 1"


def test_a_cached_model_follows_its_branch_in_the_cache_that_others_use(mock, caplog):
    caplog.set_level("INFO", "lorgnette")
    mock.push(model(1))
    assert load() == 1
    commit = mock.push(model(2))
    assert load() == 2
    assert f"Updated {NAME} to commit {commit[:8]}" in caplog.text
    assert snapshot_download(NAME, local_files_only=True) == str(mock.snapshot(NAME, commit))
    assert scan_cache_dir(mock.cache).warnings == []

    mock.requests.clear()
    assert load() == 2
    assert load(revision=commit) == 2
    assert mock.requests == [f"/api/models/{NAME}"]
    assert warnings(caplog) == []


@pytest.mark.parametrize(
    ("fault", "where", "cause"),
    [
        (status(401), "", "401"),
        (status(403, X_Error_Code="GatedRepo"), "", "403"),
        (status(404, X_Error_Code="RepoNotFound"), "", "404"),
        (status(404, X_Error_Code="RevisionNotFound"), "", "404"),
        (status(429, Retry_After="50"), "", "429"),
        (status(503), "", "503"),
        (status(403), "/tree/", "403"),
        (status(403), "config.json", "403"),
        (status(404), "model.safetensors", "404"),
        (hang_up, "", "disconnected"),
        (login_page, "", "Expecting value"),
        (hang, "", "did not answer"),
        (trickle, "", "did not answer"),
        (hang, "/tree/", "did not answer"),
    ],
)
def test_a_cached_model_starts_whatever_the_hub_does(
    mock, monkeypatch, caplog, fault, where, cause
):
    first = mock.push(model(1))
    load()
    mock.push(model(2))
    mock.fail(fault, where)
    with monkeypatch.context() as patch:
        if fault in (hang, trickle):
            shorten_deadline(patch, "ANSWER_SECONDS_IF_CACHED")
        assert load() == 1
    (warning,) = warnings(caplog)
    assert cause in warning and first[:8] in warning
    assert snapshot_download(NAME, local_files_only=True) == str(mock.snapshot(NAME, first))

    mock.fail(None)
    assert load() == 2


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "method"), [(hang, "HEAD"), (hang, "GET"), (trickle, "GET")])
def test_stalled_weights_hold_up_neither_the_start_nor_the_exit(mock, fault, method):
    mock.push(model(1))
    load()
    commit = mock.push(model(2))
    mock.fail(fault, f"{method} /{NAME}/resolve/{commit}/model.safetensors")
    script = f"""
from lorgnette.checkpoints import hub, hub_client
hub_client.STALL_SECONDS = 1
print((hub.locate_model("{NAME}").fetch_weights() / "model.safetensors").read_text())
"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "weights 1\n")
    assert "sent less than 10 MB" in result.stderr


def test_a_slow_download_is_waited_for_if_nothing_is_cached(mock, monkeypatch):
    def slowly(handler):
        mock.closed.wait(0.05)
        mock.answer_well(handler)

    monkeypatch.setattr(hub_client, "STALL_SECONDS", 0.01)
    mock.push(model(1))
    mock.fail(slowly, "model.safetensors")
    assert load() == 1


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": b"{}"},
        {"config.json": b"{}", INDEX: index(*SHARDS), "model-1.safetensors": b"1"},
        {"config.json": b"{}", INDEX: b"{", **SHARDS},
        {"README.md": b"Moved", "model.safetensors": b"m"},
    ],
)
def test_a_commit_that_is_half_pushed_is_not_taken(mock, caplog, files):
    mock.push(model(1))
    load()
    mock.push(files)
    assert load() == 1
    assert len(warnings(caplog)) == 1


def test_a_ref_that_another_program_moved_does_not_hide_the_model(mock, monkeypatch, caplog):
    mock.push(model(1))
    load()
    mock.push(model(2))
    snapshot_download(NAME, allow_patterns="config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load() == 1
    assert "only a part of a later commit" in caplog.text


def test_a_model_that_another_program_cached_starts_without_the_files_that_it_left(mock):
    commit = mock.push(model(1) | {"train_results.json": b"{}"})
    for name in model(1):
        hf_hub_download(NAME, name, revision=commit)
    mock.fail(status(403), "/resolve/")
    assert [load(revision=commit), load(revision=commit)] == [1, 1]


def test_a_cache_that_cannot_take_notes_still_serves(mock):
    commit = mock.push(model(1))
    load()
    notes = mock.snapshot(NAME, commit).parents[1] / ".lorgnette"
    shutil.rmtree(notes)
    notes.touch()  # Unlike a folder's permissions, this stops root too.
    assert load() == 1


def test_random_weights_download_none(mock):
    mock.push(model(1))
    load()
    mock.push(model(2))
    assert names(hub.locate_model(NAME, needs_weights=False).folder) == {"config.json"}
    mock.fail(status(503))
    assert load() == 1


def test_a_revision_is_never_swapped_for_another(mock):
    mock.push(model(1))
    mock.push(model(2), "team/v2")
    uncached = mock.push(model(3), "v3")
    assert [load(), load(revision="team/v2")] == [1, 2]
    with pytest.raises(CheckpointError, match="has no revision 'v4'"):
        load(revision="v4")
    mock.fail(status(403))
    assert [load(), load(f"{NAME}@team%2Fv2")] == [1, 2]
    for revision in "v3", uncached:
        with pytest.raises(CheckpointError, match=f"{NAME}@{revision} .* the hub answered 403"):
            load(revision=revision)


def test_a_download_that_was_cut_short_is_not_taken_for_whole(mock, monkeypatch):
    mock.fail(status(403), "vit.safetensors")
    monkeypatch.setattr(hub_client, "_DOWNLOAD_THREADS", 1)
    commit = mock.push(SHIPPED | {"vit.safetensors": b"v"})
    with pytest.raises(CheckpointError, match="403"):
        hub.locate(NAME, ADAPTER_FILES, revision=commit)
    assert names(mock.snapshot(NAME, commit)) == set(SHIPPED)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="not in the cache, or not whole"):
        hub.locate(NAME, ADAPTER_FILES, revision=commit)


def test_subfolders_that_were_cached_at_different_commits_all_start(mock):
    files = {f"{task}/{name}": body for task in "ab" for name, body in SHIPPED.items()}
    mock.push(files)
    first = hub.locate(f"{NAME}/a", ADAPTER_FILES)
    mock.push(files)
    second = hub.locate(f"{NAME}/b", ADAPTER_FILES)
    assert names(first.parent) == {"a"} and names(first) == set(SHIPPED)
    mock.fail(status(503))
    assert [hub.locate(f"{NAME}/{task}", ADAPTER_FILES) for task in "ab"] == [first, second]


def test_a_wrong_folder_is_told_the_right_ones(mock):
    mock.push({f"checkpoint-{step}/adapter_config.json": b"{}" for step in (1000, 500)})
    for name in NAME, f"{NAME}/checkpoint-50":
        with pytest.raises(CheckpointError, match=f"{NAME}/checkpoint-500, {NAME}/checkpoint-1000"):
            hub.locate(name, ADAPTER_FILES, config="adapter_config.json")


INVALID = "Invalid credentials in Authorization header"


@pytest.mark.parametrize(
    ("fault", "where", "words", "requests"),
    [
        (status(401, X_Error_Code="RepoNotFound"), "", "spelling; a private one needs", 1),
        (status(401, X_Error_Message=INVALID), "", f"401.*{INVALID}.*valid token", 1),
        (status(401, X_Error_Code="GatedRepo"), "/resolve/", "is gated", 1),
        (status(403, X_Error_Message="No access"), "", "403.*No access.*Give your token", 1),
        (status(403, X_Error_Message="No access"), "/resolve/", "403.*No access", 1),
        (status(404), "", "404.*HF_ENDPOINT", 1),
        (status(429), "", "429.*Try again later", 3),
        (status(429, Retry_After="300"), "", "429.*Try again in 300 s", 1),
        (status(429, RateLimit='"api";r=0;t=200'), "", "429.*Try again in 200 s", 1),
        (status(503), "", "503.*Try again later", 3),
        (status(502), f"GET /{NAME}/resolve/", "502.*Try again later", None),
    ],
)
def test_without_a_cached_copy_the_cause_is_named(mock, fault, where, words, requests):
    mock.push(model(1))
    mock.fail(fault, where)
    with pytest.raises(CheckpointError, match=words):
        load()
    if requests is not None:
        assert sum(NAME in path and where in path for path in mock.requests) == requests


def test_without_a_cached_copy_a_silent_hub_is_given_up_too(mock, monkeypatch):
    shorten_deadline(monkeypatch, "ANSWER_SECONDS")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0)
    mock.fail(trickle)
    with pytest.raises(CheckpointError, match=r"did not answer.*Check the connection"):
        load()


@pytest.mark.parametrize("where", [f"/api/models/{NAME}", f"GET /{NAME}/resolve/"])
def test_a_passing_fault_is_tried_again(mock, where):
    def once(handler):
        mock.fail(None)
        status(503)(handler)

    mock.push(model(1))
    mock.fail(once, where)
    assert load() == 1
