"""The logic of `make test-gpu`, on the fake GPU."""

import copy
import os
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from benchmarks import dummy_models, gpu
from fake_cuda import gpus

SMALL = ["--size", "56", "28", "--tokens", "2"]
# What a machine with only torch's usual companions lacks.
ABSENT = ["lorgnette.ops._kernels", "llguidance", "pypdfium2", "rapidfuzz", "fastapi", "pydantic"]


@pytest.fixture
def tiny_shape(monkeypatch):
    config = copy.deepcopy(dummy_models.CONFIGS[gpu.MODEL])
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config["vision_config"] |= sizes | {"num_attention_heads": 2}
    config["text_config"] |= sizes | {"num_attention_heads": 2, "num_key_value_heads": 1}
    config["text_config"] |= {"vocab_size": 300, "max_position_embeddings": 64}
    monkeypatch.setitem(dummy_models.CONFIGS, gpu.MODEL, config)


def python(program):
    return [sys.executable, "-c", program]


@pytest.mark.slow_without_gpu
def test_it_runs_the_tests_and_then_reports_pages_a_second(tiny_shape, monkeypatch, capfd):
    monkeypatch.setattr(gpu, "pytest_command", lambda paths: python(f"print('ran', {paths})"))
    with gpus():
        assert gpu.main([*SMALL, "--pages", "5"]) == 0
    lines = capfd.readouterr().out.splitlines()
    assert lines[:2] == ["ran ['tests/cuda']", "The CUDA tests passed."]
    rounds = [line.split(" | ")[:2] for line in lines if line.startswith("| ")][1:]
    assert rounds == [["| 1", "2"], ["| 4", "2"], ["| 5", "2"]]
    assert "times the 5.71 that its authors published for an H100" in lines[-1]


def test_failed_tests_fail_the_command_but_the_benchmark_still_runs(monkeypatch, capfd):
    monkeypatch.setattr(gpu, "pytest_command", lambda _: python("exit(1)"))
    monkeypatch.setattr(gpu, "run_benchmark", lambda *_: print("timed"))
    with gpus():
        assert gpu.main([]) == 1
        assert gpu.main(["--tests"]) == 0
    expected = "The CUDA tests failed.\ntimed\nThe CUDA tests were left out.\ntimed\n"
    assert capfd.readouterr().out == expected


def test_tests_that_hang_are_ended_with_their_workers(tmp_path, monkeypatch):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    wait = subprocess.Popen.wait
    with ExitStack() as stack:
        readers = []

        def time_out_once_the_worker_runs(process, timeout=None):
            if timeout is None:
                return wait(process)
            readers.append(stack.enter_context(pipe.open()))
            raise subprocess.TimeoutExpired(process.args, timeout)

        monkeypatch.setattr(subprocess.Popen, "wait", time_out_once_the_worker_runs)
        command = ["sh", "-c", f"(sleep 60; echo survived) > {pipe} & wait"]
        assert gpu.run_tests(command, seconds=330) == "were stopped after 330 s"
        assert readers[0].read() == ""


@pytest.mark.parametrize(
    ("seconds_a_page", "expected"), [(0.2, [1, 4, 16, 64, 256]), (5, [1, 4, 16])]
)
def test_a_slow_gpu_gets_fewer_rounds(monkeypatch, seconds_a_page, expected):
    clock = SimpleNamespace(now=0)

    def time_round(llm, pages, size, tokens):
        clock.now += pages * seconds_a_page
        return gpu.Round(pages, 1, pages * seconds_a_page)

    monkeypatch.setattr(gpu, "time_round", time_round)
    monkeypatch.setattr(gpu, "monotonic", lambda: clock.now)
    rounds = list(gpu.time_rounds(None, gpu.parse_args([]), deadline=240))
    assert [each.pages for each in rounds] == expected
    assert clock.now <= 240


def test_it_refuses_a_machine_on_which_the_kernels_would_not_meet_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="torch sees no GPU"):
        gpu.main([])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("lorgnette.ops.cuda.dot.INTERPRETED", True)
    with pytest.raises(SystemExit, match="TRITON_INTERPRET"):
        gpu.main([])
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(SystemExit, match="cannot import peft"):
        gpu.main([])


@pytest.mark.slow
def test_its_tests_never_pass_in_the_interpreter(monkeypatch, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu.run_tests(gpu.pytest_command(["tests/cuda/test_transfer.py"]), 180) == "failed"
    assert "--require-gpu" in capfd.readouterr().err


@pytest.mark.slow
def test_it_needs_neither_the_extension_nor_the_packages_for_pdfs_and_serving(request):
    tests = [
        f"{request.path}::test_it_runs_the_tests_and_then_reports_pages_a_second",
        "tests/cuda",
        *(f"--ignore={path}" for path in gpu._TESTS_WITHOUT_A_GPU),
    ]
    program = (
        f"import sys, pytest; sys.modules.update(dict.fromkeys({ABSENT}))\n"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    selection = ["-m", "", "-k", "reports_pages or test_a_gpu_that_works or with_drafts"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = subprocess.check_output(
        [*python(program), *tests, *selection], cwd=gpu.ROOT, env=environment, text=True
    )
    assert "3 passed" in output
