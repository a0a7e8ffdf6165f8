"""How the kernels divide their work, and which threads do it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import lorgnette.ops._kernels as kernels
import pytest
import torch

from lorgnette.core.batch import BlockTables
from lorgnette.core.prompt import BLOCK_SIZE
from lorgnette.ops.interface import NumberFormat
from op_inputs import PagedSequences, indices, plain_projection

MANY_CORES = 64


def count_tasks(ops, compute):
    """Returns the tasks in each phase of one op, on a machine with many cores."""
    (call,) = ops.capture(compute).calls
    return kernels.count_tasks(call, MANY_CORES)


def busy_share(num_tasks):
    """Returns the share of the cores' time that this many equal tasks would use."""
    rounds = -(-num_tasks // MANY_CORES)
    return num_tasks / (rounds * MANY_CORES)


def count_paged_attention_tasks(ops, sequences, new_tokens, length):
    """The heads are granite-docling's, which has only three KV heads."""
    blocks = length // BLOCK_SIZE
    rows = sequences * new_tokens
    q = torch.empty(rows, 9 * 64)
    kv = torch.empty(rows, 3 * 64)
    tables = BlockTables(
        starts=indices(range(0, rows + 1, new_tokens)),
        lengths=indices([length] * sequences),
        tables=torch.zeros(sequences, blocks, dtype=torch.int32),
    )
    cache = ops.kv_cache(1, kv_heads=3, dim=64)
    return count_tasks(ops, lambda: ops.paged_attention(q, kv, kv, cache, tables, 1.0, 0.0, 0))


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "number_format"),
    [
        pytest.param(1024, 768, 768, NumberFormat.FAST, id="a tower's narrowest"),
        pytest.param(1024, 1536, 576, NumberFormat.CAREFUL, id="a prompt's narrowest"),
        pytest.param(120, 576, 576, NumberFormat.CAREFUL, id="a full decoding step's narrowest"),
    ],
)
def test_a_product_keeps_many_cores_busy(native, rows, inputs, outputs, number_format):
    projection = plain_projection(native, torch.zeros(outputs, inputs), number_format)
    x = torch.empty(rows, inputs)
    quantizing, multiplying = count_tasks(native, lambda: native.linear(x, [projection]))
    assert busy_share(quantizing) >= 0.8
    assert busy_share(multiplying) >= 0.8


@pytest.mark.parametrize("number_format", NumberFormat)
def test_a_towers_attention_keeps_many_cores_busy(native, number_format):
    x = torch.empty(1024, 768)
    *_, storing, attending = count_tasks(
        native, lambda: native.attention(x, x, x, 64, 1.0, number_format=number_format)
    )
    assert busy_share(storing) >= 0.8
    assert busy_share(attending) >= 0.8


def test_a_prompts_attention_keeps_many_cores_busy(native):
    storing, attending = count_paged_attention_tasks(native, 1, new_tokens=1024, length=1024)
    assert busy_share(storing) >= 0.8
    assert busy_share(attending) >= 0.8


@pytest.mark.parametrize(("sequences", "length"), [(1, 8192), (12, 1536)])
def test_decoding_divides_the_keys_among_many_cores(native, sequences, length):
    _, attending, _ = count_paged_attention_tasks(native, sequences, new_tokens=1, length=length)
    assert busy_share(attending) >= 0.8


@pytest.mark.parametrize("window", [0, 70])
def test_dividing_the_keys_changes_no_bit(native, window):
    """One thread never divides them. Three do here, where chunks also straddle their borders."""
    paged = PagedSequences([300, 140], heads=6, kv_heads=2, dim=24, window=window)
    torch.set_num_threads(1)
    undivided = paged.run(native, chunk_size=11)
    torch.set_num_threads(3)
    assert torch.equal(paged.run(native, chunk_size=11), undivided)


def test_threads_that_fall_behind_change_no_bit(native):
    """With more threads than cores, most join a replay late, or lose their core inside a task."""
    layers = [plain_projection(native, torch.randn(96, 96) / 10) for _ in range(20)]
    x = torch.randn(30, 96)

    def compute():
        y = x
        for layer in layers:
            y = native.attention(y, y, native.linear(y, [layer], residual=y), 32, 0.1)
        return y

    torch.set_num_threads(1)
    expected = compute()
    replay = native.capture(compute)
    torch.set_num_threads(os.cpu_count() + 7)
    for _ in range(3):
        assert torch.equal(replay(30), expected)


def test_every_calling_thread_has_torchs_count():
    torch.set_num_threads(3)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(kernels.num_threads).result() == 3


COUNT_THREADS = """
import os, torch
from lorgnette.ops.native import Native

def count_threads():
    return len(os.listdir("/proc/self/task"))

for threads in 1, 4:
    torch.set_num_threads(threads)
    torch.ones(1 << 20).sum()
    torchs_threads = count_threads()
    Native().attention(*torch.ones(3, 500, 64), dim=64, scale=1.0)
    print(count_threads() - torchs_threads, Native().description)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_the_kernels_start_no_threads_beside_torchs():
    output = subprocess.check_output(
        [sys.executable, "-c", COUNT_THREADS],
        env=os.environ | {"OMP_NUM_THREADS": "3"},
        text=True,
    )
    one, four = output.splitlines()
    assert one.startswith("0 ") and one.endswith("1 threads)")
    assert four.startswith("0 ") and four.endswith("4 threads)")
