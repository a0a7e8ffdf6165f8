"""Which device an engine takes, and what it says when a GPU will not do."""

import logging
import sys

import pytest
import torch

from fake_cuda import FAULT
from forced import assert_near, logprobs, start
from lorgnette import LLM
from lorgnette.core.errors import InputError
from lorgnette.ops.cuda.backend import Cuda
from lorgnette.ops.cuda.card import has_code_for

MEBIBYTE = 1 << 20


@pytest.fixture(autouse=True)
def auto_device(monkeypatch):
    monkeypatch.delenv("LORGNETTE_DEVICE")


def raising(error_class, message=""):
    def fail(*_, **__):
        raise error_class(message)

    return fail


def too_old(cuda, monkeypatch):
    cuda.capability = (7, 0)
    return "no code for the Fake GPU, which is sm_70"


def without_triton(cuda, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "lorgnette.ops.cuda.dot")
    return "CUDA needs Triton"


def without_a_c_compiler(cuda, monkeypatch):
    monkeypatch.setattr(cuda, "_launch_kernel", raising(RuntimeError, "Failed to find C compiler."))
    return "Failed to find C compiler). Check the GPU with nvidia-smi, and install a C compiler"


def too_small_for_the_weights(cuda, monkeypatch):
    monkeypatch.setattr(Cuda, "matrix", raising(torch.OutOfMemoryError))
    return "does not fit on the GPU"


def too_small_for_a_request(cuda, monkeypatch):
    cuda.memory = 100 * MEBIBYTE
    return "room for the keys and values of 0 tokens"


def failing_in_the_first_step(cuda, monkeypatch):
    cuda.has_fault = lambda: "rotate_and_store" in cuda.launches
    return f"first step failed on the GPU ({FAULT})"


def unable_to_capture(cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", raising(RuntimeError, "operation not permitted"))
    return "first step failed on the GPU (operation not permitted)"


@pytest.mark.parametrize(
    "spoil",
    [
        too_old,
        without_triton,
        without_a_c_compiler,
        too_small_for_the_weights,
        too_small_for_a_request,
        failing_in_the_first_step,
        unable_to_capture,
    ],
)
def test_auto_takes_the_cpu_and_says_why_where_cuda_is_refused(
    fake_cuda, tiny_lm, monkeypatch, caplog, spoil
):
    cause = spoil(fake_cuda, monkeypatch)
    llm = LLM(tiny_lm)
    assert "native CPU path" in llm._engine.description
    assert llm._engine.scheduler.config.max_num_seqs == 64
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert warning.startswith("Using the CPU instead of the GPU.")
    assert cause in warning
    assert not fake_cuda.storages, "the GPU's memory is still held"

    fake_cuda.launches.clear()
    with pytest.raises(InputError) as refusal:
        LLM(tiny_lm, device="cuda")
    assert cause in str(refusal.value)
    assert str(refusal.value).endswith('Or choose device="cpu".')


def test_float32_falls_back_to_the_exact_path(fake_cuda, tiny_lm):
    fake_cuda.capability = (6, 1)
    fallen_back = logprobs(start(tiny_lm, dtype="float32"), [(None, [])])
    on_cpu = logprobs(start(tiny_lm, dtype="float32", device="cpu"), [(None, [])])
    assert_near(fallen_back, on_cpu, 1e-9)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"dtype": "float16"}, 'leave out dtype="float16"'),
        ({"dtype": "bfloat16"}, 'leave out dtype="bfloat16"'),
        ({"tensor_parallel_size": 2}, "leave out tensor_parallel_size"),
        ({"pipeline_parallel_size": 2}, "leave out tensor_parallel_size and pipeline"),
    ],
)
def test_auto_refuses_rather_than_drop_an_option_for_gpus(fake_cuda, tiny_lm, options, remedy):
    fake_cuda.count = 2
    fake_cuda.capability = (7, 0)
    with pytest.raises(InputError, match=rf'sm_70.*Or choose device="cpu", and {remedy}'):
        LLM(tiny_lm, **options)


def test_a_gpu_that_works_is_chosen(gpu, tiny_lm):
    engine = start(tiny_lm)._engine
    assert "CUDA" in engine.description
    assert "interpreter" not in engine.description
    assert len(engine._executor._captures) == 1, "no step ran at the start"
    assert not any(engine.metrics().values())
    assert "CUDA" not in start(tiny_lm, device="cpu", dtype="float32")._engine.description


@pytest.mark.parametrize(
    ("cuda_version", "visible", "cause"),
    [("13.0", None, "a driver for CUDA 13.0"), (None, None, "without CUDA"), ("13.0", "", None)],
)
def test_a_gpu_that_torch_cannot_see_is_named(
    tiny_lm, monkeypatch, caplog, tmp_path, cuda_version, visible, cause
):
    caplog.set_level(logging.INFO, "lorgnette")
    monkeypatch.setattr("lorgnette.ops.choice._NVIDIA_DRIVER", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    LLM(tiny_lm, dtype="float32")
    notices = [message for message in caplog.messages if "NVIDIA driver" in message]
    assert [cause in notice for notice in notices] == ([True] if cause else [])


@pytest.mark.parametrize(
    ("capability", "architectures", "expected"),
    [
        ((7, 0), ["sm_75", "sm_80", "compute_120"], False),
        ((8, 9), ["sm_75", "sm_86", "sm_90"], True),
        ((8, 0), ["sm_75", "sm_86", "sm_90"], False),
        ((9, 0), ["sm_90a"], True),
        ((12, 0), ["sm_90", "sm_100"], False),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((10, 3), ["sm_100"], True),
        ((9, 0), [], True),
    ],
)
def test_which_builds_of_torch_have_code_for_a_gpu(capability, architectures, expected):
    assert has_code_for(capability, architectures) == expected


def test_an_older_gpu_never_falls_back_to_float16(fake_cuda, tiny_lm):
    fake_cuda.capability = (7, 5)
    assert "float32" in start(tiny_lm, device="cuda", enforce_eager=True)._engine.description
    with pytest.raises(ValueError, match="no bfloat16"):
        start(tiny_lm, device="cuda", dtype="bfloat16")
