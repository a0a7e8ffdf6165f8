"""Native attention against its torch twin, at every instruction level."""

from itertools import accumulate

import pytest
import torch

from lorgnette.core.batch import BlockTables
from lorgnette.ops.interface import NumberFormat
from lorgnette.ops.reference import Reference

HEAD_SIZES = [64, 72, 80, 96, 128, 256]


def halves(*shape):
    """Values that the 16-bit cache holds exactly, so that the tolerance can be that of float32."""
    return torch.randn(shape).half().float()


def indices(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("dim", [8, *HEAD_SIZES])
@pytest.mark.parametrize(("segments", "queries", "keys"), [(1, 1, 1), (1, 53, 300), (3, 16, 65)])
def test_float_attention(native, dim, segments, queries, keys):
    q, (k, v) = (
        torch.randn(segments * queries, 2 * dim),
        halves(segments * keys, 4 * dim).chunk(2, dim=1),
    )
    result, expected = (
        ops.attention(q, k, v, dim, dim**-0.5, segments=segments) for ops in (native, Reference())
    )
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dim", HEAD_SIZES)
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (33, 63), (70, 200)])
def test_fast_attention_ignores_what_keys_or_values_share(native, dim, queries, keys):
    q, k, v = torch.randn(queries, 2 * dim), torch.randn(keys, 2 * dim), torch.randn(keys, 2 * dim)
    shared = torch.randn(2 * dim) * 10
    result = (
        native.attention(q, k + shared, v + shared, dim, dim**-0.5, number_format=NumberFormat.FAST)
        - shared
    )
    expected = Reference().attention(q, k, v, dim, dim**-0.5)
    assert (result - expected).norm() / expected.norm() < (
        0.02 if "AVX2" in native.description else 0.018
    )


def test_one_dominant_key_does_not_erase_the_diffuse_ones(native):
    """Each of 1023 keys weighs a thousandth of the first, which 8 bits against the row's largest would round away."""
    q, k, v = torch.zeros(1, 64), torch.zeros(1024, 64), torch.ones(1024, 64)
    q[0, 0], k[0, 0], v[0] = 1, 6.93, 0
    assert native.attention(
        q, k, v, 64, 1.0, number_format=NumberFormat.FAST
    ).mean().item() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("number_format", NumberFormat)
def test_huge_scores_select_one_value(native, number_format):
    k, v = torch.eye(64) * 1e4, torch.randn(64, 64)
    result = native.attention(k.flip(0), k, v, 64, 1.0, number_format=number_format)
    torch.testing.assert_close(
        result, v.flip(0), rtol=0, atol=0.05 if number_format is NumberFormat.FAST else 2e-3
    )


class Paged:
    """Sequences scattered over a cache that first held NaN, as a failed request would leave it."""

    def __init__(self, lengths, heads, kv_heads, dim, cap=0.0, window=0):
        self.shape, self.options = (kv_heads, dim), (dim**-0.5, cap, window)
        self.q = [torch.randn(n, heads * dim) * 2 for n in lengths]
        self.k, self.v = ([halves(n, kv_heads * dim) for n in lengths] for _ in range(2))
        self.tables = torch.randperm(len(lengths) * 20).int().view(-1, 20)

    def run(self, ops, chunk, which=None):
        which = which or range(len(self.q))
        cache = ops.kv_cache(self.tables.numel(), *self.shape)
        poison = torch.full((320, self.k[0].shape[1]), torch.nan)
        for table in self.tables:
            ops.paged_attention(
                *[poison] * 3,
                cache,
                BlockTables(indices([0, 320]), indices([320]), table[None]),
                1,
                0,
                1,
            )
        results = {i: [] for i in which}
        for first in range(0, max(map(len, self.q)), chunk):
            if live := [i for i in which if len(self.q[i]) > first]:
                q, k, v = (
                    [x[i][first : first + chunk] for i in live] for x in (self.q, self.k, self.v)
                )
                counts = [len(rows) for rows in q]
                block_tables = BlockTables(
                    indices([0, *accumulate(counts)]), indices(counts) + first, self.tables[live]
                )
                out = ops.paged_attention(
                    *map(torch.cat, (q, k, v)), cache, block_tables, *self.options
                )
                for i, rows in zip(live, out.split(counts), strict=True):
                    results[i].append(rows)
        return torch.cat([rows for i in which for rows in results[i]])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "cap", "window"),
    [(9, 3, 64, 0, 0), (2, 2, 72, 0, 0), (4, 1, 80, 0, 100), (2, 1, 96, 3, 0), (7, 1, 128, 0, 1), (2, 1, 256, 50, 17),
     (50, 1, 8, 0, 0)],
)  # fmt: skip
def test_paged_attention(native, heads, kv_heads, dim, cap, window):
    paged = Paged([1, 17, 150], heads, kv_heads, dim, cap, window)
    torch.testing.assert_close(
        paged.run(native, 90), paged.run(Reference(), 1000), rtol=1e-4, atol=3e-5
    )


@pytest.mark.parametrize("window", [0, 70])
def test_a_query_has_the_same_bits_however_it_is_chunked_or_batched(native, window):
    paged = Paged([300, 40], 3, 1, 24, window=window)
    whole = paged.run(native, 1000)
    for chunk in 1, 7, 129:
        assert torch.equal(paged.run(native, chunk), whole)
    assert torch.equal(paged.run(native, 1000, [1]), whole[300:])


def test_values_beyond_16_bits_are_clamped(native):
    v = torch.tensor([[1e9, -1e9, 1e-7, 65504]])
    assert native.attention(v * 0, v * 0, v, 4, 1.0).tolist() == [[65504, -65504, 2**-23, 65504]]


@pytest.mark.parametrize(
    ("starts", "length", "block", "message"),
    [([0, 2], 2, 4, "not in the cache"), ([0, 2], 2, -1, "not in the cache"), ([0, 2], 17, 0, "does not fit"),
     ([0, 2], 1, 0, "does not fit"), ([0, 1], 2, 0, "cover all rows")],
)  # fmt: skip
def test_a_wrong_layout_is_refused(native, starts, length, block, message):
    x, block_tables = (
        torch.randn(2, 8),
        BlockTables(indices(starts), indices([length]), indices([[block]])),
    )
    with pytest.raises(ValueError, match=message):
        native.paged_attention(x, x, x, native.kv_cache(4, 1, 8), block_tables, 1.0, 0.0, 0)
