"""Models and adapters load from where trainers and the hub keep them, in every entry point."""

import hashlib
import json
import shutil

import pytest
from huggingface_hub import snapshot_download

from lorgnette import LLM, LoRARequest, SamplingParams
from lorgnette.checkpoints import hub
from lorgnette.cli.main import main
from lorgnette.cluster.placement import with_absolute_paths
from lorgnette.core.engine_args import EngineArgs
from lorgnette.documents.fingerprint import fingerprint
from lorgnette.documents.options import ConvertOptions
from lorgnette.inputs.frontend import Frontend
from lorgnette.models.registry import open_family, pinned_args
from mock_hub import MockHub, read_files, status
from serving import Server

NAME = "acme/reader"


@pytest.fixture
def mock(tmp_path, monkeypatch):
    with MockHub(tmp_path / "cache", monkeypatch) as mock:
        yield mock


@pytest.fixture(autouse=True)
def hear_notices(caplog):
    caplog.set_level("INFO", "lorgnette")


@pytest.fixture(scope="module")
def llm(tiny_vlm):
    return LLM(tiny_vlm)


@pytest.fixture(scope="module")
def adapters(every_form, llm):
    """The folders of two adapters whose answers differ from each other's and from the model's."""
    folders = [hub.locate(request.path, ()) for request in every_form[:2]]
    assert len({answer(llm, folder) for folder in (None, *folders)}) == 3
    return folders


def answer(llm, adapter=None):
    request = adapter and LoRARequest("a", 1, adapter)
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=0)
    (output,) = llm.generate("the", params, lora_request=request, use_tqdm=False)
    return output.outputs[0].cumulative_logprob


def save_checkpoint(source, run, step):
    checkpoint = shutil.copytree(source, run / f"checkpoint-{step}")
    (checkpoint / "trainer_state.json").write_text("{}")
    return checkpoint


def job_fingerprint(model, **options):
    args = EngineArgs(str(model), **options)
    return fingerprint(Frontend(args), args, ConvertOptions())


def test_an_adapters_run_folder_follows_the_training(llm, adapters, tmp_path, caplog):
    for step, adapter in zip((900, 1000), adapters, strict=True):
        checkpoint = save_checkpoint(adapter, tmp_path, step)
        assert answer(llm, tmp_path) == answer(llm, tmp_path) == answer(llm, adapter)
        assert caplog.text.count(f"Using {checkpoint}, the latest") == 1


def test_a_models_run_folder(llm, tiny_lm, tiny_vlm, tmp_path, caplog):
    save_checkpoint(tiny_lm, tmp_path, 900)
    checkpoint = save_checkpoint(tiny_vlm, tmp_path, 1000)
    assert answer(LLM(tmp_path)) == answer(llm)
    assert f"Using {checkpoint}, the latest" in caplog.text


def test_adapter_files_beside_a_merged_model_are_left_out(
    llm, tiny_vlm, adapters, tmp_path, caplog
):
    for source in tiny_vlm, adapters[0]:
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    merged = LLM(tmp_path)
    assert "Using the model alone" in caplog.text
    assert Frontend(EngineArgs(str(tmp_path))).default_adapters() == ()
    assert answer(merged, adapters[1]) == answer(llm, adapters[1])
    assert answer(merged, tmp_path) == answer(llm, adapters[0])


@pytest.mark.parametrize("with_config", [False, True])
def test_an_adapter_is_not_taken_for_a_model(mock, tiny_vlm, tmp_path, with_config):
    folder = tmp_path / "adapter"
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "a/base"}))
    (folder / "adapter_model.safetensors").touch()
    if with_config:
        shutil.copy(tiny_vlm / "config.json", folder)
    mock.push(folder)
    for name in folder, NAME:
        with pytest.raises(ValueError, match=r"holds an adapter. Name its base model \(a/base\)"):
            LLM(name)


def test_a_hub_adapter_in_a_subfolder_and_at_a_revision(mock, llm, adapters):
    mock.push(read_files(adapters[0], "invoices/"))
    mock.push(read_files(adapters[1], "invoices/") | read_files(adapters[0]), "v2")
    assert answer(llm, f"{NAME}/invoices") == answer(llm, adapters[0])
    assert answer(llm, f"{NAME}@v2/invoices") == answer(llm, adapters[1])
    assert answer(llm, f"{NAME}@v2") == answer(llm, adapters[0])
    with pytest.raises(ValueError, match=f"Name a folder that has: {NAME}/invoices"):
        answer(llm, NAME)


def test_inspect_finds_them_too(mock, tiny_vlm, adapters, tmp_path, capsys):
    mock.push(read_files(adapters[0], "invoices/"), "v2")
    save_checkpoint(adapters[0], tmp_path / "run", 1)
    reports = set()
    for name in adapters[0], tmp_path / "run", f"{NAME}@v2/invoices":
        assert main(["inspect", str(tiny_vlm), "--lora", str(name)]) == 0
        reports.add(capsys.readouterr().out)
    assert len(reports) == 1


def test_a_ray_worker_in_another_folder_finds_them_too(
    mock, tiny_vlm, adapters, tmp_path, monkeypatch
):
    mock.push(read_files(adapters[0], "invoices/"), "v2")
    save_checkpoint(tiny_vlm, tmp_path / "model", 1)
    save_checkpoint(adapters[0], tmp_path / "run", 1)
    for name in "run", f"{NAME}@v2/invoices":
        monkeypatch.chdir(tmp_path)
        args = EngineArgs("model", default_mm_loras={"image": name})
        on_the_driver = fingerprint(Frontend(args), args, ConvertOptions())
        portable = with_absolute_paths(args)
        monkeypatch.chdir(mock.cache.anchor)
        assert fingerprint(Frontend(portable), args, ConvertOptions()) == on_the_driver


@pytest.mark.slow
def test_the_server_finds_them_too(mock, tiny_vlm, adapters, tmp_path):
    mock.push(tiny_vlm)
    mock.push(read_files(adapters[1], "invoices/"), "v2")
    run = tmp_path / "run"
    save_checkpoint(adapters[0], run, 1)
    flags = ["--allow-runtime-lora-updating", "--lora-modules", f"first={adapters[0]}"]
    with Server(NAME, *flags, f"second={adapters[1]}", f"run={run}") as server:

        def logprobs(model):
            options = {"prompt": "the", "max_tokens": 3, "temperature": 0, "logprobs": 0}
            completion = server.openai.completions.create(model=model, **options)
            return completion.choices[0].logprobs.token_logprobs

        def load(name, path, **options):
            body = {"lora_name": name, "lora_path": str(path), **options}
            return server.http.post("/v1/load_lora_adapter", json=body).status_code

        save_checkpoint(adapters[1], run, 2)
        assert logprobs("run") == logprobs("first") != logprobs("second")
        assert load("run", run, load_inplace=True) == 200
        assert load("hub", f"{NAME}@v2/invoices") == 200
        assert logprobs("run") == logprobs("hub") == logprobs("second")
        for path in f"{NAME}@v3", f"{NAME}@v2/receipts", f"{NAME}@v2/invoices/..":
            assert load("other", path) == 404


def test_another_process_opens_the_same_files(mock, tiny_lm, tiny_vlm, tmp_path):
    run = tmp_path / "run"
    save_checkpoint(tiny_vlm, run, 1)
    mock.push(read_files(tiny_vlm) | read_files(tiny_vlm, "small/"))
    names = (str(run), NAME, f"{NAME}@main/small")
    opened = [(args, open_family(args).checkpoint) for args in map(EngineArgs, names)]
    save_checkpoint(tiny_lm, run, 2)
    mock.push(tiny_lm)
    mock.requests.clear()
    for args, checkpoint in opened:
        again = open_family(pinned_args(args, checkpoint)).checkpoint
        assert again.folder == again.tokenizer_folder == checkpoint.folder
    assert mock.requests == []


def test_weights_that_are_not_downloaded_stay_in_the_fingerprint(mock, tiny_vlm, tmp_path):
    commit = mock.push(read_files(tiny_vlm) | {"consolidated.safetensors": b"a copy"})
    # This is what the first release downloaded, and a folder's fingerprint has no other input.
    patterns = [*hub.SETTINGS, *hub.WEIGHTS]
    whole = snapshot_download(NAME, allow_patterns=patterns, cache_dir=tmp_path / "earlier")
    expected = job_fingerprint(whole)

    assert job_fingerprint(NAME) == expected
    assert not (mock.snapshot(NAME, commit) / "consolidated.safetensors").exists()
    mock.fail(status(503))
    assert job_fingerprint(NAME) == expected
    assert job_fingerprint(NAME, download_dir=str(tmp_path / "earlier")) == expected


def test_a_hub_adapters_settings_enter_the_fingerprint_only_if_they_differ(
    mock, tiny_vlm, adapters
):
    def with_adapter(files):
        mock.push(read_files(adapters[0]) | files)
        return job_fingerprint(tiny_vlm, default_mm_loras={"image": NAME})

    saved_again = {"tokenizer_config.json": (tiny_vlm / "tokenizer_config.json").read_bytes()}
    plain = with_adapter({})
    assert with_adapter(saved_again) == plain
    template = (tiny_vlm / "chat_template.jinja").read_bytes()
    others = {with_adapter({"chat_template.jinja": word + template}) for word in (b"a", b"b")}
    assert len(others - {plain}) == 2


def test_weights_that_came_by_xet_are_not_hashed_again(mock, tiny_vlm, monkeypatch):
    commit = mock.push(tiny_vlm)
    expected = job_fingerprint(NAME)
    # This is the layout that huggingface_hub gives to such a file.
    blob = (mock.snapshot(NAME, commit) / "model.safetensors").resolve()
    assert blob.name == hashlib.sha256(blob.read_bytes()).hexdigest()
    shared = mock.cache / "blobs" / "ab" / ("ab" * 32)
    shared.parent.mkdir(parents=True)
    blob.rename(shared)
    blob.symlink_to(f"../../blobs/ab/{shared.name}")
    monkeypatch.delattr("lorgnette.documents.fingerprint.file_digest")
    assert job_fingerprint(NAME) == expected
