"""Asking for a GPU where there is none."""

import os
import subprocess
import sys

import pytest

from lorgnette import LLM


@pytest.mark.parametrize(
    ("prelude", "words"),
    [("sys.modules['triton'] = None", "the extra lorgnette[cuda]"), ("pass", "torch sees no GPU")],
)
def test_the_command_names_what_is_missing(tiny_vlm, pytestconfig, prelude, words):
    program = f"import sys; {prelude}; from lorgnette.cli.main import main; sys.exit(main())"
    arguments = [
        "convert",
        pytestconfig.rootpath / "examples/page.pdf",
        "--model",
        tiny_vlm,
        "--device",
        "cuda",
    ]
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr


def test_the_cpu_needs_neither_triton_nor_ray(tiny_lm):
    program = "import sys; sys.modules.update(triton=None, ray=None); import lorgnette as l; l.LLM(sys.argv[1]).generate('a')"
    subprocess.run([sys.executable, "-c", program, tiny_lm], check=True)


def test_options_for_a_gpu_are_not_ignored_on_a_cpu(tiny_lm, caplog):
    with pytest.raises(ValueError, match='"bfloat16" needs a GPU'):
        LLM(tiny_lm, dtype="bfloat16")
    LLM(tiny_lm, gpu_memory_utilization=0.5)
    assert "gpu_memory_utilization has no effect on a CPU" in caplog.text
