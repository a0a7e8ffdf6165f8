import os
import signal

import pytest

# Read when torch loads. On a machine that is also doing something else, OpenMP's long spin makes tests crawl.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")
# Most tests hold the CPU paths to promises that only they make. Those of tests/cuda ask for their device by name.
os.environ["LORGNETTE_DEVICE"] = "cpu"

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton loads

import tiny

# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def share_the_cores(request, monkeypatch):
    """Beside another worker, a heavy test's threads mostly wait for each other."""
    threads = torch.get_num_threads()
    heavy = request.node.get_closest_marker("slow") or {"docling", "smolvlm", "smollm"} & set(request.fixturenames)
    if heavy and "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(max(1, threads // 2))
        monkeypatch.setenv("OMP_NUM_THREADS", str(max(1, threads // 2)))
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    return tiny.save_vlm(tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="session")
def tiny_lm(tmp_path_factory):
    return tiny.save_lm(tmp_path_factory.mktemp("lm"))


@pytest.fixture(scope="session")
def docling():
    return "ibm-granite/granite-docling-258M"


@pytest.fixture(scope="session")
def smolvlm():
    return "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="session")
def smollm():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"
