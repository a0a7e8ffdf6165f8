"""The CUDA ops against the torch reference."""

from itertools import accumulate

import pytest
import torch

from lorgnette.core.batch import BlockTables
from lorgnette.ops.choice import choose_ops
from lorgnette.ops.reference import Reference

TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}


@pytest.fixture(
    params=["float32", "bfloat16", pytest.param("float16", marks=pytest.mark.slow_without_gpu)]
)
def dtype(request):
    return request.param


def assert_matches_reference(compute, dtype):
    ops = choose_ops("cuda", dtype)
    result = compute(ops)
    expected = compute(Reference())
    assert result.dtype == torch.float32
    assert result.device == ops.device
    row_errors = (result.cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert row_errors.max() < TOLERANCES[dtype]


def indices(values, ops):
    return torch.as_tensor(values, dtype=torch.int32).to(ops.device)


def attention_steps(steps, heads, kv_heads, dim, cap=0.0, window=0, spare_rows=0, blocks=12):
    """Returns a function that runs paged attention on a backend, on the same random inputs.

    Each of `steps` gives the number of new rows of every sequence. The cache starts as NaN, as a
    failed request may leave it.
    """
    widths = [heads * dim, kv_heads * dim, kv_heads * dim]
    inputs = [torch.randn(sum(counts) + spare_rows, sum(widths)) for counts in steps]
    num_sequences = len(steps[0])
    tables = torch.randperm(num_sequences * blocks).view(-1, blocks)
    scale = 1.5 * dim**-0.5

    def compute(ops):
        cache = ops.kv_cache(tables.numel(), kv_heads, dim).fill_(torch.nan)
        lengths = torch.zeros(num_sequences, dtype=torch.int32)
        results = []
        for counts, qkv in zip(steps, inputs, strict=True):
            starts = [0, *accumulate(counts)]
            lengths = lengths + torch.tensor(counts)
            block_tables = BlockTables(
                indices(starts, ops), indices(lengths, ops), indices(tables, ops)
            )
            q, k, v = qkv.to(ops.device).split(widths, dim=1)
            out = ops.paged_attention(q, k, v, cache, block_tables, scale, cap, window)
            results.append(out[: sum(counts)])
        return torch.cat(results)

    return compute


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "cap", "window"),
    [
        (9, 3, 64, 0, 0),
        (2, 2, 72, 0, 0),
        (4, 1, 80, 0, 70),
        (2, 1, 96, 3, 0),
        (7, 1, 128, 0, 1),
        (2, 1, 256, 2, 17),
        (20, 1, 8, 0, 0),
    ],
)
def test_paged_attention(gpu, dtype, heads, kv_heads, dim, cap, window):
    steps = [(1, 0, 75), (17, 3, 9), (1, 1, 1)]
    assert_matches_reference(attention_steps(steps, heads, kv_heads, dim, cap, window), dtype)


def test_rows_and_sequences_to_spare_are_left_alone(gpu):
    steps = [(20, 2, 0, 0, 0), (1, 3, 0, 0, 0), (1, 1, 0, 0, 0)]
    compute = attention_steps(steps, heads=4, kv_heads=2, dim=24, spare_rows=4)
    assert_matches_reference(compute, "float32")


@pytest.mark.parametrize("window", [0, 100])
def test_sequences_that_may_be_long_are_split_between_programs(gpu, window):
    steps = [(200, 1), (1, 3)]
    compute = attention_steps(
        steps, heads=2, kv_heads=1, dim=16, window=window, spare_rows=1, blocks=200
    )
    assert_matches_reference(compute, "float32")


def test_more_sequences_than_one_search_covers(gpu):
    counts = [0] * 126 + [2, 1, 3, 18]
    assert_matches_reference(attention_steps([counts], heads=2, kv_heads=1, dim=16), "float32")


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 16, 32), (41, 200, 150), (70, 129, 258)]
)
def test_each_row_takes_its_own_norm_matrix_term_scale_and_bias(
    gpu, dtype, rows, inputs, outputs, centred
):
    x = torch.randn(rows, inputs) * 3 + 1
    residual = torch.randn(rows, outputs // 2)
    slots = (torch.randperm(90) % 6)[:rows]
    weights = torch.randn(2, outputs, inputs) / inputs**0.5
    norm_vectors = torch.rand(6, 2, inputs) + 0.5
    terms = [
        (torch.randn(rank, inputs) / inputs**0.5, torch.randn(outputs, rank) / rank**0.5)
        for rank in (1, 16, 37)
    ]
    scale = torch.rand(outputs) + 0.5
    bias = torch.randn(outputs)

    def compute(ops):
        base, replaced = (ops.matrix(weight.chunk(2), gated=True) for weight in weights)
        projections = [
            ops.projection(base),
            ops.projection(base, terms[0]),
            ops.projection(base, terms[1], bias=bias),
            ops.projection(base, terms[2], scale=scale, bias=bias),
            ops.projection(base, scale=scale),
            ops.projection(replaced, terms[0]),
        ]
        norms = [
            ops.norm_weights(norm_weight, norm_bias if centred else None, 1e-5, centred=centred)
            for norm_weight, norm_bias in norm_vectors
        ]
        return ops.linear(
            x.to(ops.device),
            projections,
            indices(slots, ops),
            norms=norms,
            activation="silu",
            residual=residual.to(ops.device),
        )

    assert_matches_reference(compute, dtype)


def test_rows_that_differ_without_a_low_rank_term(gpu):
    x = torch.randn(3, 20)
    weight = torch.randn(30, 20)
    bias = torch.randn(30)

    def compute(ops):
        matrix = ops.matrix([weight])
        projections = [ops.projection(matrix), ops.projection(matrix, bias=bias)]
        return ops.linear(x.to(ops.device), projections, indices([1, 0, 1], ops))

    assert_matches_reference(compute, "float32")


def test_a_row_that_is_not_finite_harms_no_other(gpu):
    ops = choose_ops("cuda", "float16")
    x = torch.randn(4, 40)
    matrix = ops.matrix([torch.randn(20, 40)])
    projections = [
        ops.projection(matrix, (torch.randn(4, 40), torch.randn(20, 4))) for _ in range(2)
    ]
    slots = indices([0, 0, 1, 1], ops)
    clean = ops.linear(x.to(ops.device), projections, slots).cpu()
    x[1, 7] = torch.nan
    result = ops.linear(x.to(ops.device), projections, slots).cpu()
    assert result[1].isnan().all()
    assert torch.equal(result[[0, 2, 3]], clean[[0, 2, 3]])


def test_rope_with_a_norm_for_each_row(gpu):
    dim = 24
    x = torch.randn(5, 4 * dim)
    angles = torch.rand(5, dim // 2) * 100
    weights = torch.randn(2, dim)

    def compute(ops):
        y = x.clone().to(ops.device)
        cos = angles.to(ops.device).cos()
        sin = angles.to(ops.device).sin()
        norms = [ops.norm_weights(weight, None, 1e-6, centred=False) for weight in weights]
        ops.rotate(y[:, : 3 * dim], cos, sin, norms, indices([1, 0, 0, 1, 1], ops))
        return y

    assert_matches_reference(compute, "float32")


def test_attention_within_segments(gpu, dtype):
    q = torch.randn(3 * 16, 144)
    kv = torch.randn(3 * 65, 288)

    def compute(ops):
        k, v = kv.to(ops.device).chunk(2, dim=1)
        return ops.attention(q.to(ops.device), k, v, dim=72, scale=0.1, segments=3)

    assert_matches_reference(compute, dtype)
