"""Each kernel, as the ops launch it, compiles for real GPUs. That needs a process without the interpreter."""

import json
import os
import subprocess
import sys

import pytest

SHARED_MEMORY = 99 << 10  # the least of any GPU since Ampere


def compile_all(capability, dtype, dims):
    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    from lorgnette.core.batch import BlockTables
    from lorgnette.ops.cuda.backend import Cuda

    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)

    def build(kernel, *args, grid, warmup, **kwargs):
        """Specialized on the arguments just as a launch would be."""
        bound, kinds, options = create_function_from_signature(
            kernel.signature, kernel.params, backend
        )(*args, **kwargs)
        options, *source = kernel._pack_args(backend, kwargs, bound, kinds, options)
        built = triton.compile(ASTSource(kernel, *source), target, vars(options))
        assert f".target sm_{capability}" in built.asm["ptx"] and built.asm["cubin"].startswith(
            b"\x7fELF"
        )
        print(json.dumps([kernel.__name__, built.metadata.shared, "mma" in built.asm["ptx"]]))

    JITFunction.run = build
    ops, slots = (
        Cuda(torch.device("cpu"), getattr(torch, dtype)),
        torch.zeros(40, dtype=torch.int32),
    )
    for dim, group, cap in dims:
        for rows in 1, 40:
            q, k, v = torch.zeros(rows, (2 * group + 4) * dim).split(
                [2 * group * dim, 2 * dim, 2 * dim], dim=1
            )
            block_tables = BlockTables(slots[:2], slots[:1], slots[None])
            ops.paged_attention(q, k, v, ops.kv_cache(4, 2, dim), block_tables, 1.0, cap, 0)
    matrix = ops.matrix([torch.zeros(1000, 576)])
    adapted = ops.projection(matrix, (torch.zeros(8, 576), torch.zeros(1000, 8)))
    ops.linear(torch.zeros(40, 576), [ops.projection(matrix), adapted], slots)


def cases():
    for capability in 80, 90:
        yield capability, "bfloat16", [(64, 3, 0), (256, 2, 50)]
        yield pytest.param(
            capability, "bfloat16", [(80, 4, 0), (128, 7, 0), (24, 1, 0)], marks=pytest.mark.slow
        )
        for dtype in "float16", "float32":
            yield pytest.param(
                capability, dtype, [(64, 3, 0), (128, 4, 0), (256, 2, 50)], marks=pytest.mark.slow
            )


@pytest.mark.parametrize(("capability", "dtype", "dims"), list(cases()))
def test_each_kernel_compiles(tmp_path, capability, dtype, dims):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-P", __file__, json.dumps([capability, dtype, dims])]
    output = subprocess.run(
        command, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    built = list(map(json.loads, output.splitlines()))
    assert {name for name, *_ in built} == {"store", "attend", "shrink", "expand"}
    assert max(shared for _, shared, _ in built) <= SHARED_MEMORY
    assert all(
        tensor_cores == (dtype != "float32") for name, _, tensor_cores in built if name != "store"
    )


if __name__ == "__main__":
    compile_all(*json.loads(sys.argv[1]))
