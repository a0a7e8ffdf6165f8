"""A lasting fault of the GPU ends the engine. tests/server/test_gpu.py has the server's side."""

from dataclasses import replace

import pytest
import torch

from fake_cuda import FAULT
from forced import FORCED, start
from lorgnette.core.errors import EngineError
from lorgnette.engine.encoder import ImageEncoder
from lorgnette.engine.runner import ModelRunner
from oracle import conversation
from tiny import picture

ONE_TOKEN = replace(FORCED, logprobs=None, max_tokens=1)
LASTING = rf"lasting fault \({FAULT}\)\. Restart"


def test_every_call_then_raises_and_no_request_is_blamed(fake_cuda, tiny_vlm, caplog):
    llm = start(tiny_vlm, device="cuda", enforce_eager=True)
    fake_cuda.has_fault = lambda: True
    image = picture(50, 20)
    with pytest.raises(EngineError, match=LASTING):
        llm.generate(["a", "b"], ONE_TOKEN, use_tqdm=False)
    with pytest.raises(EngineError, match=LASTING):
        llm.chat(conversation("what?", [image]), ONE_TOKEN, use_tqdm=False)
    with pytest.raises(EngineError, match=LASTING):
        llm.encode_images([image])
    assert "Request" not in caplog.text
    assert not llm._engine.busy


def test_a_fault_that_passes_costs_only_its_request(gpu, tiny_lm, monkeypatch):
    llm = start(tiny_lm, device="cuda", enforce_eager=True)
    run = ModelRunner.run

    def run_unless_long(runner, scheduled):
        if any(chunk.end > 1 for chunk in scheduled):
            raise torch.OutOfMemoryError
        return run(runner, scheduled)

    monkeypatch.setattr(ModelRunner, "run", run_unless_long)
    outputs = llm.generate(["ab", "a"], ONE_TOKEN, use_tqdm=False)
    assert [output.outputs[0].finish_reason for output in outputs] == ["error", "length"]


def test_convert_stops_with_the_cause_and_blames_no_page(
    fake_cuda, tiny_vlm, tmp_path, monkeypatch, capsys
):
    from lorgnette.cli.main import main

    advance = ImageEncoder.advance

    def advance_with_fault(*args):
        fake_cuda.has_fault = lambda: True
        return advance(*args)

    monkeypatch.setattr(ImageEncoder, "advance", advance_with_fault)
    pages = [tmp_path / "a.png", tmp_path / "b.png"]
    for seed, page in enumerate(pages):
        picture(200, 200, seed).save(page)
    flags = ["--model", tiny_vlm, "--device", "cuda", "-o", tmp_path / "out"]
    assert main(["convert", *map(str, pages + flags)]) == 2
    errors = capsys.readouterr().err
    assert f"The GPU has a lasting fault ({FAULT})" in errors.splitlines()[-1]
    assert "page 1" not in errors
    assert not list(tmp_path.glob("out/*.md"))
