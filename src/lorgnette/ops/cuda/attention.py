"""Paged attention. A launch depends only on the shapes of its tensors, so a graph can replay it on other sequences.

A cache is (keys or values, block, token, head, channel). Rows past the last sequence's are left as they are.
"""

import triton
import triton.language as tl
from torch import Tensor

from lorgnette.core.batch import BlockTables
from lorgnette.core.prompt import BLOCK
from lorgnette.ops.cuda.dot import dot

_BLOCK, _CHANNELS = tl.constexpr(BLOCK), tl.constexpr(256)
# Triton would otherwise compile again for some of their values.
_SIZES = ["sequences", "table_width", "window", "count_of_rows"]


@triton.jit
def _work(starts, lengths, sequences, GROUP: tl.constexpr, LANES: tl.constexpr):
    """This program's sequence, its first row, its rows, its earlier tokens, and the program's first lane in it.

    A row has GROUP lanes, and a program takes LANES of one sequence. A spare program for each covers the rounding.
    """
    sequence = -1
    for first in range(0, sequences, 128):
        each = first + tl.arange(0, 128)
        begins = tl.load(starts + each, each < sequences, 0) * GROUP // LANES + each
        sequence += tl.sum(((each < sequences) & (begins <= tl.program_id(0))).to(tl.int32), 0)
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    first_lane = (tl.program_id(0) - sequence - start * GROUP // LANES) * LANES
    return sequence, start, count, tl.load(lengths + sequence) - count, first_lane


@triton.jit
def _place(table, position, mask):
    """A token's number in the cache, in 64 bits since a large cache has over 2**31 values."""
    return tl.load(table + position // _BLOCK, mask, 0).to(tl.int64) * _BLOCK + position % _BLOCK


@triton.jit(do_not_specialize=_SIZES[:2])
def store(
    k, v, k_stride, v_stride, keys, values, starts, lengths, tables, sequences, table_width,
    WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    sequence, start, count, before, first = _work(starts, lengths, sequences, 1, ROWS)
    if first < count:
        fresh, channels = (
            first + tl.arange(0, ROWS),
            (tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS))[None, :],
        )
        target = (
            _place(tables + sequence * table_width, before + fresh, fresh < count)[:, None] * WIDTH
            + channels
        )
        rows, mask = (
            (start + fresh).to(tl.int64)[:, None],
            (fresh < count)[:, None] & (channels < WIDTH),
        )
        tl.store(
            keys + target,
            tl.load(k + rows * k_stride + channels, mask).to(keys.dtype.element_ty),
            mask,
        )
        tl.store(
            values + target,
            tl.load(v + rows * v_stride + channels, mask).to(keys.dtype.element_ty),
            mask,
        )


@triton.jit(do_not_specialize=_SIZES)
def attend(
    q, q_stride, out, sizes, count_of_rows, keys, values, starts, lengths, tables, sequences, table_width,
    scale, cap, window,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, CAPPED: tl.constexpr,
    LANES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A lane is one head of one row. All lanes of a program share a sequence and a head of keys.

    Programs along the third axis take runs of keys in turn. Each gives its own result and the log of its weight.
    """
    sequence, start, count, before, first_lane = _work(starts, lengths, sequences, GROUP, LANES)
    kv_head, part = tl.program_id(1), tl.program_id(2)
    if first_lane < count * GROUP:
        lanes, channels = first_lane + tl.arange(0, LANES), tl.arange(0, PADDED)
        rows, positions = (start + lanes // GROUP).to(tl.int64), before + lanes // GROUP
        heads = kv_head * GROUP + lanes % GROUP
        wanted = (lanes < count * GROUP)[:, None] & (channels < DIM)[None, :]
        queries = tl.load(
            q + (rows * q_stride + heads * DIM)[:, None] + channels[None, :], wanted, 0.0
        )
        queries = queries.to(keys.dtype.element_ty)

        peak = tl.full(
            [LANES], -1e30, tl.float32
        )  # finite, since a window may hide a whole run of keys from a lane
        weight, total = tl.zeros([LANES], tl.float32), tl.zeros([LANES, PADDED], tl.float32)
        end = before + tl.minimum(count, (first_lane + LANES - 1) // GROUP + 1)
        begin = tl.maximum(0, before + first_lane // GROUP - window + 1)
        for first in range(begin + part * KEYS, end, tl.num_programs(2) * KEYS):
            seen = first + tl.arange(0, KEYS)
            places = _place(tables + sequence * table_width, seen, seen < end) * KV_HEADS + kv_head
            offsets = places[:, None] * DIM + channels[None, :]
            held = (seen < end)[:, None] & (channels < DIM)[None, :]  # what lies beyond may be NaN
            scores = dot(
                queries,
                tl.trans(tl.load(keys + offsets, held, 0.0)),
                tl.zeros([LANES, KEYS], tl.float32),
            )
            scores *= scale
            if CAPPED:
                scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)  # tanh
            distance = positions[:, None] - seen[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            odds, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            weight, peak = weight * fade + tl.sum(odds, 1), higher
            total = dot(
                odds.to(values.dtype.element_ty),
                tl.load(values + offsets, held, 0.0),
                total * fade[:, None],
            )
        results, weight = (
            (part * count_of_rows + rows) * (KV_HEADS * GROUP) + heads,
            tl.maximum(weight, 1e-30),
        )
        tl.store(out + results[:, None] * DIM + channels[None, :], total / weight[:, None], wanted)
        tl.store(sizes + results, peak + tl.log(weight), lanes < count * GROUP)


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    block_tables: BlockTables,
    scale: float,
    cap: float,
    window: int,
) -> Tensor:
    (kv_heads, dim), (rows, width), sequences = cache.shape[-2:], k.shape, len(block_tables.lengths)
    layout = (
        cache[0],
        cache[1],
        block_tables.starts,
        block_tables.lengths,
        block_tables.tables,
        sequences,
        block_tables.tables.stride(0),
    )
    grid = rows // 16 + sequences, triton.cdiv(width, _CHANNELS.value)
    store[grid](k, v, k.stride(0), v.stride(0), *layout, width, 16)

    group, padded = q.shape[1] // width, max(16, triton.next_power_of_2(dim))
    # A run of keys is at most 16 KiB, which keeps a program within the 99 KiB of shared memory of smaller GPUs.
    keys = max(16, min(64, (16 << 10) // (padded * cache.element_size())))
    lanes = keys if rows >= 16 * sequences else 16  # a prompt's rows share each read of the keys
    units = rows * group // lanes + sequences
    # A few long sequences would leave most of a GPU idle, so they are split until there are some hundreds of programs.
    parts = max(1, min(512 // (units * kv_heads), block_tables.tables.shape[1] * BLOCK // 1024, 8))
    out, sizes = (
        q.new_empty(parts, rows, kv_heads * group, dim),
        q.new_empty(parts, rows, kv_heads * group, 1),
    )
    attend[units, kv_heads, parts](
        *(q, q.stride(0), out, sizes, rows, *layout, float(scale), float(cap), window or 1 << 30),
        *(kv_heads, group, dim, padded, bool(cap), lanes, keys),
        num_stages=2,
    )
    return (out[0] if parts == 1 else (out * sizes.softmax(0)).sum(0)).flatten(1)
