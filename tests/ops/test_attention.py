"""Native attention against the torch reference, at every instruction level."""

import pytest
import torch

from lorgnette.core.batch import BlockTables
from lorgnette.ops.interface import NumberFormat
from lorgnette.ops.reference import Reference
from op_inputs import PagedSequences, indices

HEAD_SIZES = [64, 72, 80, 96, 128, 256]
# On x86 the weights of 128 keys share 32,767 units, so each may be off by a 512th of an even one.
CAREFUL_TOLERANCE = 2.5e-3


def assert_rows_close(result, expected):
    """Each row must be close, so that one query's fault cannot hide in the mean."""
    errors = (result - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < CAREFUL_TOLERANCE


@pytest.mark.parametrize("dim", [7, 8, *HEAD_SIZES])
@pytest.mark.parametrize(("segments", "queries", "keys"), [(1, 1, 1), (1, 53, 300), (3, 16, 65)])
def test_careful_attention(native, dim, segments, queries, keys):
    q = torch.randn(segments * queries, 2 * dim)
    k, v = torch.randn(segments * keys, 4 * dim).chunk(2, dim=1)
    result = native.attention(q, k, v, dim, dim**-0.5, segments=segments)
    expected = Reference().attention(q, k, v, dim, dim**-0.5, segments=segments)
    assert_rows_close(result, expected)


@pytest.mark.parametrize("dim", [64, 256])
@pytest.mark.parametrize("shape", ["even", "one channel"])
def test_careful_attention_takes_queries_that_equal_their_keys(native, dim, shape):
    """These give the largest sum and the largest code. The second key gives the least of each."""
    q = torch.ones(1, dim) if shape == "even" else torch.eye(dim)[:1] * dim**0.5
    v = torch.randn(2, dim)
    result = native.attention(q, torch.cat([q, -q]), v, dim, 1.0)
    assert_rows_close(result, v[:1])


def test_careful_attention_takes_any_number_of_equal_keys_and_values(native):
    """These give the largest sums, and weights that are all rounded the same way."""
    for keys in range(1, 130):
        v = torch.tensor([3.0, -3.0]).repeat(keys, 32)
        result = native.attention(torch.zeros(1, 64), torch.zeros(keys, 64), v, 64, 1.0)
        assert_rows_close(result, v[:1])


def test_careful_attention_beats_float16_where_queries_and_keys_share_huge_channels(native):
    """The biases of Qwen2's projections give its queries and keys such channels."""
    q, k, v = torch.randn(3, 200, 128)
    q[:, :4] += 40
    k[:, :4] += 300
    expected = Reference().attention(q, k, v, 128, 128**-0.5)
    in_float16 = Reference().attention(q, k.half().float(), v, 128, 128**-0.5)
    result = native.attention(q, k, v, 128, 128**-0.5)
    assert (result - expected).norm() < (in_float16 - expected).norm() / 4


def test_a_huge_channel_of_the_keys_alone_costs_careful_attention_little(native):
    """It sets the scale of all other channels, though the queries ignore it."""
    q, k, v = torch.randn(3, 200, 128)
    q[:, 0] = 0
    k[:, 0] += 500
    expected = Reference().attention(q, k, v, 128, 128**-0.5)
    result = native.attention(q, k, v, 128, 128**-0.5)
    assert (result - expected).norm() / expected.norm() < 0.006


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_careful_attention_takes_sizes_beyond_the_range_of_float16(native, size):
    q, k, v = torch.randn(3, 40, 64)
    result = native.attention(q / size, k * size, v * size, 64, 0.125)
    assert_rows_close(result / size, Reference().attention(q, k, v, 64, 0.125))


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_careful_attention_does_not_hide_a_value_that_is_not_finite(native, operand, value):
    q_k_v = torch.randn(3, 20, 64)
    q_k_v[operand, 0, 5] = value
    assert not native.attention(*q_k_v, 64, 0.125)[0].isfinite().all()


@pytest.mark.parametrize("dim", HEAD_SIZES)
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (33, 63), (70, 200)])
def test_fast_attention_ignores_what_keys_or_values_share(native, dim, queries, keys):
    q = torch.randn(queries, 2 * dim)
    k = torch.randn(keys, 2 * dim)
    v = torch.randn(keys, 2 * dim)
    shared = torch.randn(2 * dim) * 10
    scale = dim**-0.5
    result = native.attention(
        q, k + shared, v + shared, dim, scale, number_format=NumberFormat.FAST
    )
    expected = Reference().attention(q, k, v, dim, scale)
    error = (result - shared - expected).norm() / expected.norm()
    tolerance = 0.023 if "AVX2" in native.description else 0.018
    assert error < tolerance


@pytest.mark.parametrize("dim", [64, 72, 128])
def test_what_queries_share_costs_fast_attention_no_precision(native, dim):
    """The shared part is large, but it is at right angles to the keys and so changes no score."""
    q, k, v = torch.randn(3, 100, dim)
    k[:, 0] = 0
    expected = Reference().attention(q, k, v, dim, dim**-0.5)
    q[:, 0] += 1000
    result = native.attention(q, k, v, dim, dim**-0.5, number_format=NumberFormat.FAST)
    assert (result - expected).norm() / expected.norm() < 0.025


@pytest.mark.parametrize("order", ["rising", "falling"])
def test_fast_attention_follows_scores_beyond_the_range_of_a_float(native, order):
    """Each block of keys outweighs its neighbour by e^60, so only one end counts."""
    q, k, v = torch.randn(3, 320, 64)
    q[:, 0] = 8
    k[:, 0] = torch.arange(320) // 64 * (60 if order == "rising" else -60)
    q[:, 1:] = 0
    result = native.attention(q, k, v, 64, 0.125, number_format=NumberFormat.FAST)
    last_block = v[-64:] if order == "rising" else v[:64]
    torch.testing.assert_close(result, last_block.mean(0).expand(320, 64), rtol=0, atol=0.01)


def test_fast_attention_takes_weights_that_match_the_values(native):
    """Even weights on values of one sign in each block give the largest sums that can occur."""
    zeros = torch.zeros(128, 64)
    v = torch.cat([torch.full((64, 64), 3.0), torch.full((64, 64), -1.0)])
    result = native.attention(zeros, zeros, v, 64, 1.0, number_format=NumberFormat.FAST)
    torch.testing.assert_close(result, torch.ones(128, 64), rtol=0, atol=0.01)


def test_fast_attention_takes_queries_that_equal_their_keys(native):
    """All products of such a score are positive, so no sum is larger for codes of their size."""
    k = torch.randn(256, 64)
    k = 8 * k / k.norm(dim=1, keepdim=True)
    v = torch.randn(256, 64)
    result = native.attention(k, k, v, 64, 1.0, number_format=NumberFormat.FAST)
    torch.testing.assert_close(result, v, rtol=0, atol=0.1)


def test_one_dominant_key_does_not_erase_the_diffuse_ones(native):
    """Each of 1023 keys weighs a thousandth of the first.

    With 8 bits and one scale for all of a query's weights, they would all round to zero.
    """
    q = torch.zeros(1, 64)
    q[0, 0] = 1
    k = torch.zeros(1024, 64)
    k[0, 0] = 6.93  # the logarithm of 1023
    v = torch.ones(1024, 64)
    v[0] = 0
    result = native.attention(q, k, v, 64, 1.0, number_format=NumberFormat.FAST)
    assert result.mean().item() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("number_format", "tolerance"), [(NumberFormat.CAREFUL, 2e-3), (NumberFormat.FAST, 0.05)]
)
def test_huge_scores_select_one_value(native, number_format, tolerance):
    k = torch.eye(64) * 1e4
    v = torch.randn(64, 64)
    result = native.attention(k.flip(0), k, v, 64, 1.0, number_format=number_format)
    torch.testing.assert_close(result, v.flip(0), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "cap", "window"),
    [
        (9, 3, 64, 0, 0),
        (2, 2, 72, 0, 0),
        (4, 1, 80, 0, 100),
        (2, 1, 96, 3, 0),
        (7, 1, 128, 0, 1),
        (2, 1, 256, 50, 17),
        (50, 1, 8, 0, 0),
    ],
)
def test_paged_attention(native, heads, kv_heads, dim, cap, window):
    paged = PagedSequences([1, 17, 150], heads, kv_heads, dim, cap, window)
    result = paged.run(native, chunk_size=90)
    expected = paged.run(Reference(), chunk_size=1000)
    assert_rows_close(result, expected)


@pytest.mark.parametrize("window", [0, 70])
def test_a_query_has_the_same_bits_however_it_is_chunked_or_batched(native, window):
    paged = PagedSequences([300, 40], heads=3, kv_heads=1, dim=24, window=window)
    whole = paged.run(native, chunk_size=1000)
    for chunk_size in 1, 7, 129:
        assert torch.equal(paged.run(native, chunk_size), whole)
    assert torch.equal(paged.run(native, chunk_size=1000, sequences=[1]), whole[300:])


@pytest.mark.parametrize(
    ("starts", "length", "block", "message"),
    [
        ([0, 2], 2, 4, "not in the cache"),
        ([0, 2], 2, -1, "not in the cache"),
        ([0, 2], 17, 0, "does not fit"),
        ([0, 2], 1, 0, "does not fit"),
        ([0, 1], 2, 0, "cover all rows"),
    ],
)
def test_a_wrong_layout_is_refused(native, starts, length, block, message):
    x = torch.randn(2, 8)
    cache = native.kv_cache(blocks=4, kv_heads=1, dim=8)
    block_tables = BlockTables(indices(starts), indices([length]), indices([[block]]))
    with pytest.raises(ValueError, match=message):
        native.paged_attention(x, x, x, cache, block_tables, scale=1.0, cap=0.0, window=0)
