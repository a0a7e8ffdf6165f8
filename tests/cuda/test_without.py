"""Asking for a GPU where there is none."""

import os
import subprocess
import sys

import pytest

from lorgnette import LLM


@pytest.mark.parametrize(
    ("prelude", "message"),
    [("sys.modules['triton'] = None", "the extra lorgnette[cuda]"), ("pass", "torch sees no GPU")],
)
def test_the_command_names_what_is_missing(tiny_vlm, pytestconfig, prelude, message):
    program = f"import sys; {prelude}; from lorgnette.cli.main import main; sys.exit(main())"
    page = pytestconfig.rootpath / "examples/page.pdf"
    arguments = ["convert", page, "--model", tiny_vlm, "--device", "cuda"]
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(
        [sys.executable, "-c", program, *arguments], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 2
    assert message in process.stderr
    assert "Traceback" not in process.stderr


def test_the_cpu_needs_neither_triton_nor_ray(tiny_lm):
    program = (
        "import sys\n"
        "sys.modules.update(triton=None, ray=None)\n"
        "import lorgnette\n"
        "lorgnette.LLM(sys.argv[1]).generate('a')\n"
    )
    subprocess.run([sys.executable, "-c", program, tiny_lm], check=True)


def test_options_for_a_gpu_are_not_ignored_on_a_cpu(tiny_lm, caplog):
    half = LLM(tiny_lm, dtype="half", gpu_memory_utilization=0.5)
    assert half._engine.description == LLM(tiny_lm)._engine.description
    assert 'On a CPU, dtype="float16" means "auto"' in caplog.text
    assert "gpu_memory_utilization has no effect on a CPU" in caplog.text
