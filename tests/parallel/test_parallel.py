"""One model in several real processes. tests/families makes this comparison for each family."""

import gc
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import openai
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from adapters import make_adapter
from fake_cuda import FAULT, gpus
from families import granite
from forced import assert_near, logprobs, start
from lorgnette import LLM, LoRARequest, SamplingParams
from lorgnette.core.errors import EngineError
from lorgnette.engine.parallel import collectives
from lorgnette.engine.parallel.processes import FollowerProcesses
from lorgnette.engine.stage import Stage
from serving import DEADLINE, NAME, Server, alive, until
from tiny import picture, save_lm

ENDLESS = SamplingParams(max_tokens=900, ignore_eos=True)


def split(tensor, pipeline):
    return {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline}


def followers(llm):
    return [psutil.Process(worker.pid) for worker in llm._engine._executor.followers.workers]


@pytest.fixture(scope="module")
def mixed(every_form):
    with_image = [(lora, [picture(50, 20, 1)]) for lora in [None, *every_form]]
    return [(None, []), *with_image]


@pytest.fixture(scope="module")
def deepstack(tmp_path_factory):
    """Granite, whose nine layers take features at 0 to 7, and a batch for it."""
    reference = granite.save(tmp_path_factory.mktemp("granite"))
    folder = tmp_path_factory.mktemp("adapter")
    make_adapter(reference.model, folder, target_modules="all-linear")
    lora = LoRARequest("a", 1, folder)
    image = [picture(70, 30, 1)]
    return reference.folder, [(lora, image), (None, image), (lora, [])]


@pytest.mark.parametrize(
    ("tensor", "dtype", "tolerance"),
    [
        (2, "float32", 1e-4),
        pytest.param(4, "float32", 1e-4, marks=pytest.mark.slow),
        (2, "auto", 0.06),
    ],
)
def test_every_kind_of_change_is_sharded(tiny_vlm, mixed, tensor, dtype, tolerance):
    """With four processes, two hold each of the model's two KV heads."""
    sharded = logprobs(start(tiny_vlm, dtype=dtype, **split(tensor, 1)), mixed)
    whole = logprobs(start(tiny_vlm, dtype=dtype), mixed)
    assert_near(sharded, whole, tolerance)


def test_stages_of_the_native_path_change_no_bit(tiny_vlm, mixed):
    staged = logprobs(start(tiny_vlm, **split(1, 2)), mixed)
    whole = logprobs(start(tiny_vlm), mixed)
    assert torch.equal(staged, whole)


@pytest.mark.parametrize(
    ("tensor", "pipeline"), [(2, 2), pytest.param(1, 4, marks=pytest.mark.slow)]
)
def test_four_processes_with_features_for_each_stage(deepstack, tensor, pipeline):
    folder, asked = deepstack
    llm = start(folder, dtype="float32", max_num_batched_tokens=29, **split(tensor, pipeline))
    assert len(alive(followers(llm))) == 3
    assert_near(logprobs(llm, asked), logprobs(start(folder, dtype="float32"), asked), 1e-4)


@pytest.fixture
def followers_have_gpus(tmp_path, monkeypatch):
    if not torch.cuda.is_available():
        (tmp_path / "sitecustomize.py").write_text(
            "import fake_cuda\nkept = fake_cuda.gpus(4)\nkept.__enter__()"
        )
        monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{Path(__file__).parents[1]}")


@pytest.mark.slow_without_gpu
@pytest.mark.parametrize(("tensor", "pipeline"), [(2, 1), (1, 2), (2, 2)])
def test_on_gpus(deepstack, followers_have_gpus, tensor, pipeline):
    folder, asked = deepstack
    expected = logprobs(start(folder, dtype="float32", enforce_eager=True), asked)
    with gpus(tensor * pipeline):
        llm = start(folder, dtype="float32", device="cuda", **split(tensor, pipeline))
        assert_near(logprobs(llm, asked), expected, 1e-4)
        assert llm._engine._executor._stage._captures


@pytest.mark.slow_without_gpu
@pytest.mark.parametrize(
    ("kind", "dtype", "summed_as"),
    [
        ("llama", "bfloat16", torch.bfloat16),
        ("gemma2", "bfloat16", torch.bfloat16),
        ("llama", "float16", torch.float32),
    ],
)
def test_gpus_sum_their_shards_in_16_bits_only_if_that_cannot_overflow(
    followers_have_gpus, tmp_path, monkeypatch, kind, dtype, summed_as
):
    folder = save_lm(tmp_path / "model", kind, head_dim=24)
    expected = logprobs(start(folder, dtype="float32"), [(None, [])])
    all_reduce = collectives._all_reduce
    summed = set()

    def record_and_sum(group, tensor):
        if tensor.ndim == 2:  # The ranks also try their connection, with a vector.
            summed.add(tensor.dtype)
        return all_reduce(group, tensor)

    monkeypatch.setattr(collectives, "_all_reduce", record_and_sum)
    with gpus(2):
        llm = start(folder, dtype=dtype, device="cuda", **split(2, 1))
        assert_near(logprobs(llm, [(None, [])]), expected, 0.05)
    assert summed == {summed_as}


@pytest.mark.slow
def test_a_lasting_fault_of_the_first_gpu_ends_the_workers_but_not_the_program(
    followers_have_gpus, tiny_lm, monkeypatch
):
    monkeypatch.delenv("TORCH_NCCL_RETHROW_CUDA_ERRORS", raising=False)
    with gpus(2) as fake_cuda:
        if fake_cuda is None:
            pytest.skip("only the fake GPU can be given a fault")
        llm = start(tiny_lm, device="cuda", **split(2, 1))
        assert os.environ["TORCH_NCCL_RETHROW_CUDA_ERRORS"] == "0"
        processes = followers(llm)
        at_pass(monkeypatch, 1, lambda: setattr(fake_cuda, "has_fault", lambda: True))
        with pytest.raises(EngineError, match=FAULT):
            llm.generate("a", ENDLESS, use_tqdm=False)
    assert not alive(processes)


def test_biases_and_an_mlp_of_odd_width(tmp_path):
    save_lm(tmp_path, attention_bias=True, mlp_bias=True, intermediate_size=201)
    sharded = logprobs(start(tmp_path, dtype="float32", **split(2, 1)), [(None, [])])
    whole = logprobs(start(tmp_path, dtype="float32"), [(None, [])])
    assert_near(sharded, whole, 1e-4)


@pytest.mark.slow
def test_adapters_that_are_evicted_replaced_or_deleted(tiny_vlm, every_form, tmp_path):
    whole = start(tiny_vlm, max_loras=1, max_cpu_loras=1)
    staged = start(tiny_vlm, max_loras=1, max_cpu_loras=1, **split(1, 2))
    for lora in [*every_form, every_form[0]]:
        shutil.copytree(lora.path, tmp_path, dirs_exist_ok=True)
        replaced = LoRARequest("same", 1, tmp_path)
        assert torch.equal(logprobs(staged, [(replaced, [])]), logprobs(whole, [(lora, [])]))
    assert len(staged._engine._executor._adapter_ids) == 1


def test_sizes_that_do_not_fit_are_refused_with_those_that_do(tiny_lm, docling):
    with pytest.raises(
        ValueError, match=r"tensor_parallel_size=2 does not divide.*9 heads.*Choose from 1, 3, 9,"
    ):
        LLM(docling, tensor_parallel_size=2)
    with pytest.raises(ValueError, match=r"pipeline_parallel_size=3 exceeds.*Choose 1 to 2"):
        LLM(tiny_lm, pipeline_parallel_size=3)


def test_a_fault_in_a_workers_weights_is_named_and_leaves_nothing(tiny_lm, tmp_path):
    shutil.copytree(tiny_lm, tmp_path, dirs_exist_ok=True)
    tensors = load_file(tiny_lm / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    before = set(psutil.Process().children())
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight is missing"):
        LLM(tmp_path, pipeline_parallel_size=2)
    assert set(psutil.Process().children()) <= before


def at_pass(monkeypatch, number, action):
    """Calls `action` just before rank 0 runs its layers for the time of that number."""
    run = Stage.run
    pass_numbers = itertools.count()

    def run_after_action(*args, **kwargs):
        if next(pass_numbers) == number:
            action()
        return run(*args, **kwargs)

    monkeypatch.setattr(Stage, "run", run_after_action)


@pytest.mark.parametrize(
    ("tensor", "pipeline", "victim"), [(2, 1, 0), pytest.param(2, 2, 2, marks=pytest.mark.slow)]
)
def test_a_dead_worker_fails_the_call_and_takes_the_others_with_it(
    tiny_lm, monkeypatch, tensor, pipeline, victim
):
    # The default timeout of ten minutes would outlast the suite, so the death must be noticed.
    llm = LLM(tiny_lm, **split(tensor, pipeline))
    processes = followers(llm)
    scratch = llm._engine._executor.followers.scratch
    at_pass(monkeypatch, 3, processes[victim].kill)
    for _ in range(2):
        with pytest.raises(EngineError, match=f"worker of rank {victim + 1}, which was killed"):
            llm.generate(["a", "b"], ENDLESS, use_tqdm=False)
    assert not any(process.is_running() for process in processes)
    assert not scratch.exists()


def test_a_worker_that_dies_before_the_ranks_meet(tiny_lm, monkeypatch):
    send_all = FollowerProcesses.send_all

    def kill_and_send(processes, message):
        processes.workers[0].kill()
        send_all(processes, message)

    monkeypatch.setattr(FollowerProcesses, "send_all", kill_and_send)
    began = time.monotonic()
    with pytest.raises(EngineError, match="worker of rank 1, which was killed"):
        LLM(tiny_lm, tensor_parallel_size=2)
    assert time.monotonic() - began < DEADLINE  # torch would wait five minutes


@pytest.mark.slow
def test_a_stuck_worker_is_ended(tiny_lm, monkeypatch):
    llm = LLM(tiny_lm, tensor_parallel_size=2, limits={"step_seconds": 3})
    (worker,) = followers(llm)
    at_pass(monkeypatch, 3, worker.suspend)
    with pytest.raises(EngineError, match=r"limits\.step_seconds"):
        llm.generate("a", ENDLESS, use_tqdm=False)
    assert not worker.is_running()


def test_ctrl_c_leaves_the_engine_usable_and_dropping_it_ends_the_workers(tiny_lm, monkeypatch):
    llm = start(tiny_lm, tensor_parallel_size=2)
    expected = logprobs(llm, [(None, [])])
    processes = followers(llm)
    at_pass(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        llm.generate("a", ENDLESS, use_tqdm=False)
    assert torch.equal(logprobs(llm, [(None, [])]), expected)
    del llm
    gc.collect()
    assert not alive(processes)


SCRIPT = """
import os, sys, lorgnette
llm = lorgnette.LLM(sys.argv[1], tensor_parallel_size=2)
if not os.fork():
    sys.exit()
os.wait()
if os.fork():
    print(llm.generate("a")[0].outputs[0].finish_reason, flush=True)
os.read(0, 1)
"""


def test_workers_end_with_a_killed_script_that_has_forked_and_has_no_main_guard(tiny_lm, tmp_path):
    options = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "env": os.environ | {"TMPDIR": str(tmp_path)},
    }
    with subprocess.Popen([sys.executable, "-c", SCRIPT, tiny_lm], **options) as process:
        assert process.stdout.readline() == b"length\n"
        assert list(tmp_path.glob("lorgnette-*"))
        children = psutil.Process(process.pid).children()
        (worker,) = [child for child in children if "-m" in child.cmdline()]
        assert {connection.laddr.ip for connection in worker.net_connections()} == {"127.0.0.1"}
        process.kill()
        until(lambda: not alive([worker]))
    assert not list(tmp_path.glob("lorgnette-*"))


@pytest.mark.slow
def test_a_server_ends_its_streams_and_itself_when_a_worker_dies(tiny_lm):
    with Server(tiny_lm, "-tp", 2) as server:
        children = server.children
        module = "lorgnette.engine.parallel.follower"
        (worker,) = [child for child in children if module in child.cmdline()]
        stream = server.openai.completions.create(
            model=NAME,
            prompt="a",
            max_tokens=1000,
            stream=True,
            extra_body={"ignore_eos": True},
            n=16,
        )
        next(stream)
        worker.kill()
        with pytest.raises(openai.APIError, match="worker of rank 1"):
            list(stream)
        assert server.process.wait(180) != 0
        until(lambda: not alive(children))
