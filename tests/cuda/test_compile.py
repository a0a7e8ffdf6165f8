"""Each Triton kernel, as the ops launch it, compiles for real GPUs.

Compiling needs a process without Triton's interpreter, so the test runs this file as a program.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

SHARED_MEMORY = 99 << 10  # the least of any GPU since Ampere
KV_HEADS = 2


class AttentionShape(NamedTuple):
    head_dim: int
    group_size: int
    cap: float = 0


def compile_instead_of_launching(capability):
    """Makes every launch compile its kernel for that GPU, and print a line of JSON about it."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    target = GPUTarget("cuda", capability, warp_size=32)
    backend = make_backend(target)

    def compile_kernel(kernel, *args, grid, warmup, **kwargs):
        # The kernel is specialized on its arguments just as it would be for a launch.
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, options = bind(*args, **kwargs)
        options, *source = kernel._pack_args(backend, kwargs, bound, specialization, options)
        compiled = triton.compile(ASTSource(kernel, *source), target, vars(options))
        assert f".target sm_{capability}" in compiled.asm["ptx"]
        assert compiled.asm["cubin"].startswith(b"\x7fELF")
        report = {
            "name": kernel.__name__,
            "shared_memory": compiled.metadata.shared,
            "tensor_cores": "mma" in compiled.asm["ptx"],
        }
        print(json.dumps(report))

    JITFunction.run = compile_kernel


def launch_every_kernel(dtype, shapes):
    import torch

    from four_bits import UNEVEN_TABLE, random_weight
    from lorgnette.core.batch import BlockTables
    from lorgnette.ops.cuda.backend import Cuda

    ops = Cuda(torch.device("cpu"), getattr(torch, dtype))
    indices = torch.zeros(40, dtype=torch.int32)
    block_tables = BlockTables(indices[:2], indices[:1], indices[None])
    for head_dim, group_size, cap in shapes:
        kv_width = KV_HEADS * head_dim
        widths = [group_size * kv_width, kv_width, kv_width]
        cache = ops.kv_cache(4, KV_HEADS, head_dim)
        for rows in 1, 40:  # Decoding and prefill use different block sizes.
            q, k, v = torch.zeros(rows, sum(widths)).split(widths, dim=1)
            ops.paged_attention(q, k, v, cache, block_tables, scale=1.0, cap=cap, window=0)

    matrix = ops.matrix([torch.zeros(1000, 576)])
    adapted = ops.projection(matrix, (torch.zeros(8, 576), torch.zeros(1000, 8)))
    ops.linear(torch.zeros(40, 576), [ops.projection(matrix), adapted], slots=indices)

    for table in None, UNEVEN_TABLE:
        matrix = ops.matrix([random_weight(1000, torch.arange(576) // 64, table)])
        ops.linear(torch.zeros(40, 576), [ops.projection(matrix)])


SMALL = AttentionShape(64, 3)
LARGE = AttentionShape(256, 2, cap=50)
UNEVEN = [AttentionShape(80, 4), AttentionShape(128, 7), AttentionShape(24, 1)]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "shapes"),
    [
        ("bfloat16", [SMALL, LARGE]),
        pytest.param("bfloat16", UNEVEN, marks=pytest.mark.slow),
        pytest.param("float16", [SMALL, AttentionShape(128, 4), LARGE], marks=pytest.mark.slow),
        pytest.param("float32", [SMALL, AttentionShape(128, 4), LARGE], marks=pytest.mark.slow),
    ],
)
def test_each_kernel_compiles(tmp_path, capability, dtype, shapes):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    environment["PYTHONPATH"] = str(Path(__file__).parents[1])
    command = [sys.executable, "-P", __file__, json.dumps([capability, dtype, shapes])]
    output = subprocess.check_output(command, env=environment, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    names = {kernel["name"] for kernel in kernels}
    assert names == {"write_kv_cache", "attend", "shrink", "expand", "four_bit_matmul"}
    for kernel in kernels:
        assert kernel["shared_memory"] <= SHARED_MEMORY
        if kernel["name"] != "write_kv_cache":
            assert kernel["tensor_cores"] == (dtype != "float32")


if __name__ == "__main__":
    capability, dtype, shapes = json.loads(sys.argv[1])
    compile_instead_of_launching(capability)
    launch_every_kernel(dtype, shapes)
