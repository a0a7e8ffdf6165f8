"""The CUDA ops against their torch twins."""

from itertools import accumulate

import pytest
import torch

from lorgnette.core.batch import BlockTables
from lorgnette.ops.choice import choose_ops
from lorgnette.ops.reference import Reference

ROUNDING = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}


@pytest.fixture(
    params=["float32", "bfloat16", pytest.param("float16", marks=pytest.mark.slow_without_gpu)]
)
def dtype(request):
    return request.param


def check(compute, dtype):
    ops = choose_ops("cuda", dtype)
    result, expected = compute(ops), compute(Reference())
    assert (result.dtype, result.device) == (torch.float32, ops.device)
    assert ((result.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max() < ROUNDING[dtype]


def indices(values, ops):
    return torch.as_tensor(values, dtype=torch.int32).to(ops.device)


def attend(chunks, heads, kv_heads, dim, cap=0.0, window=0, spare=0, blocks=12):
    """Each of `chunks` is a pass's rows for each sequence. The cache starts as NaN, as a failure may leave it."""
    passes = [torch.randn(sum(counts) + spare, (heads + 2 * kv_heads) * dim) for counts in chunks]
    tables = torch.randperm(len(chunks[0]) * blocks).view(-1, blocks)

    def compute(ops):
        cache, lengths, results = (
            ops.kv_cache(tables.numel(), kv_heads, dim).fill_(torch.nan),
            0,
            [],
        )
        for counts, rows in zip(chunks, passes, strict=True):
            lengths = lengths + torch.tensor(counts)
            block_tables = BlockTables(
                *(indices(each, ops) for each in ([0, *accumulate(counts)], lengths, tables))
            )
            q, k, v = rows.to(ops.device).split(
                [heads * dim, kv_heads * dim, kv_heads * dim], dim=1
            )
            results.append(
                ops.paged_attention(q, k, v, cache, block_tables, 1.5 * dim**-0.5, cap, window)[
                    : sum(counts)
                ]
            )
        return torch.cat(results)

    return compute


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "cap", "window"),
    [(9, 3, 64, 0, 0), (2, 2, 72, 0, 0), (4, 1, 80, 0, 70), (2, 1, 96, 3, 0), (7, 1, 128, 0, 1), (2, 1, 256, 2, 17),
     (20, 1, 8, 0, 0)],
)  # fmt: skip
def test_paged_attention(gpu, dtype, heads, kv_heads, dim, cap, window):
    check(attend([(1, 0, 75), (17, 3, 9), (1, 1, 1)], heads, kv_heads, dim, cap, window), dtype)


def test_rows_and_sequences_to_spare_are_left_alone(gpu):
    check(
        attend([(20, 2, 0, 0, 0), (1, 3, 0, 0, 0), (1, 1, 0, 0, 0)], 4, 2, 24, spare=4), "float32"
    )


@pytest.mark.parametrize("window", [0, 100])
def test_sequences_that_may_be_long_are_split_between_programs(gpu, window):
    check(attend([(200, 1), (1, 3)], 2, 1, 16, window=window, spare=1, blocks=200), "float32")


def test_more_sequences_than_one_search_covers(gpu):
    check(attend([(0,) * 126 + (2, 1, 3, 18)], 2, 1, 16), "float32")


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 16, 32), (41, 200, 150), (70, 129, 258)]
)
def test_each_row_takes_its_own_norm_matrix_term_scale_and_bias(
    gpu, dtype, rows, inputs, outputs, centred
):
    x, residual, slots = (
        torch.randn(rows, inputs) * 3 + 1,
        torch.randn(rows, outputs // 2),
        torch.randperm(90) % 6,
    )
    weights, norms = torch.randn(2, outputs, inputs) / inputs**0.5, torch.rand(6, 2, inputs) + 0.5
    terms = [
        (torch.randn(r, inputs) / inputs**0.5, torch.randn(outputs, r) / r**0.5)
        for r in (1, 16, 37)
    ]
    scale, bias = torch.rand(outputs) + 0.5, torch.randn(outputs)

    def compute(ops):
        base, other = (ops.matrix(weight.chunk(2), gated=True) for weight in weights)
        choices = [
            (base,),
            (base, terms[0]),
            (base, terms[1], None, bias),
            (base, terms[2], scale, bias),
        ]
        choices += [(base, None, scale), (other, terms[0])]
        return ops.linear(
            x.to(ops.device),
            [ops.projection(*choice) for choice in choices],
            indices(slots[:rows], ops),
            norms=[
                ops.norm_weights(w, b if centred else None, 1e-5, centred=centred) for w, b in norms
            ],
            activation="silu",
            residual=residual.to(ops.device),
        )

    check(compute, dtype)


def test_rows_that_differ_without_a_low_rank_term(gpu):
    x, weight, bias = torch.randn(3, 20), torch.randn(30, 20), torch.randn(30)

    def compute(ops):
        matrix = ops.matrix([weight])
        projections = [ops.projection(matrix), ops.projection(matrix, bias=bias)]
        return ops.linear(x.to(ops.device), projections, indices([1, 0, 1], ops))

    check(compute, "float32")


def test_a_row_that_is_not_finite_harms_no_other(gpu):
    ops, x = choose_ops("cuda", "float16"), torch.randn(4, 40)
    matrix = ops.matrix([torch.randn(20, 40)])
    projections = [
        ops.projection(matrix, (torch.randn(4, 40), torch.randn(20, 4))) for _ in range(2)
    ]
    clean = ops.linear(x.to(ops.device), projections, indices([0, 0, 1, 1], ops)).cpu()
    x[1, 7] = torch.nan
    result = ops.linear(x.to(ops.device), projections, indices([0, 0, 1, 1], ops)).cpu()
    assert result[1].isnan().all() and torch.equal(result[[0, 2, 3]], clean[[0, 2, 3]])


def test_rotate_with_a_norm_for_each_row(gpu):
    x, angles, weights = torch.randn(5, 4 * 24), torch.rand(5, 12) * 100, torch.randn(2, 24)

    def compute(ops):
        y, turn = x.clone().to(ops.device), angles.to(ops.device)
        norms = [ops.norm_weights(weight, None, 1e-6, centred=False) for weight in weights]
        ops.rotate(y[:, :72], turn.cos(), turn.sin(), norms, indices([1, 0, 0, 1, 1], ops))
        return y

    check(compute, "float32")


def test_attention_within_segments(gpu, dtype):
    q, kv = torch.randn(3 * 16, 144), torch.randn(3 * 65, 288)
    check(
        lambda ops: ops.attention(
            q.to(ops.device), *kv.to(ops.device).chunk(2, 1), 72, 0.1, segments=3
        ),
        dtype,
    )
