"""Rope (rotary position embedding): alone for towers, and with the KV cache's store for decoders.

In both kernels a lane is one head of one row. A thread holds channel i of a head together with
channel i + HALF, with which it is rotated, so no thread needs what another has read.
"""

import triton
import triton.language as tl
from torch import Tensor

from lorgnette.core.batch import BlockTables
from lorgnette.ops.cuda.norm import SlotNorms, load_vectors
from lorgnette.ops.cuda.paging import cache_tokens, count_programs, find_work
from lorgnette.ops.cuda.tiles import NUM_WARPS, tile_for


@triton.jit
def _rotated(x1, x2, cos, sin, offsets, mask):
    cosines = tl.load(cos + offsets, mask=mask, other=0.0)
    sines = tl.load(sin + offsets, mask=mask, other=0.0)
    return x1 * cosines - x2 * sines, x2 * cosines + x1 * sines


@triton.jit
def _store_halves(pointers, x1, x2, mask, HALF: tl.constexpr):
    tl.store(pointers, x1.to(pointers.dtype.element_ty), mask=mask)
    tl.store(pointers + HALF, x2.to(pointers.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["num_rows"])
def rotate(
    x,
    x_stride,
    cos,
    sin,
    num_rows,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
):
    """Rotates a block of lanes in place."""
    lanes = (tl.program_id(0) * BLOCK_LANES + tl.arange(0, BLOCK_LANES))[:, None]
    rows = (lanes // HEADS).to(tl.int64)
    channels = tl.arange(0, PADDED_HALF)[None, :]
    mask = (rows < num_rows) & (channels < HALF)
    pointers = x + rows * x_stride + lanes % HEADS * (2 * HALF) + channels
    x1 = tl.load(pointers, mask=mask, other=0.0)
    x2 = tl.load(pointers + HALF, mask=mask, other=0.0)
    y1, y2 = _rotated(x1, x2, cos, sin, rows * HALF + channels, mask)
    _store_halves(pointers, y1, y2, mask, HALF)


@triton.jit
def _load_halves(weight, slots, rows, lane_mask, channels, HALF: tl.constexpr):
    """Loads both halves of each lane's norm weight."""
    first = load_vectors(weight, slots, rows, lane_mask, channels, channels < HALF)
    second = load_vectors(weight, slots, rows, lane_mask, HALF + channels, channels < HALF)
    return first, second


@triton.jit(do_not_specialize=["num_sequences", "table_stride"])
def rotate_and_store(
    qkv,
    cos,
    sin,
    q_weight,
    q_slots,
    k_weight,
    k_slots,
    eps,
    queries,
    key_cache,
    value_cache,
    starts,
    lengths,
    tables,
    num_sequences,
    table_stride,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
):
    """Takes a block of one sequence's lanes from `qkv`, whose rows have HEADS heads in all.

    Queries and keys get their RMSNorm, if there are weights, and are rotated. Then the queries go
    to `queries`, and the keys and values to the cache.
    """
    sequence, first_row, query_len, context_len, first_lane = find_work(
        starts, lengths, num_sequences, HEADS, BLOCK_LANES
    )
    if first_lane < query_len * HEADS:
        lanes = (first_lane + tl.arange(0, BLOCK_LANES))[:, None]
        new_tokens = lanes // HEADS
        heads = lanes % HEADS
        rows = (first_row + new_tokens).to(tl.int64)
        channels = tl.arange(0, PADDED_HALF)[None, :]
        lane_mask = new_tokens < query_len
        mask = lane_mask & (channels < HALF)
        is_query = heads < Q_HEADS
        is_value = heads >= Q_HEADS + KV_HEADS
        is_key = (heads >= Q_HEADS) & (heads < Q_HEADS + KV_HEADS)

        pointers = qkv + (rows * HEADS + heads) * (2 * HALF) + channels
        x1 = tl.load(pointers, mask=mask, other=0.0)
        x2 = tl.load(pointers + HALF, mask=mask, other=0.0)

        block_table = tables + sequence * table_stride
        tokens = cache_tokens(block_table, context_len + new_tokens, lane_mask)
        value_offsets = (tokens * KV_HEADS + heads - Q_HEADS - KV_HEADS) * (2 * HALF) + channels
        _store_halves(value_cache + value_offsets, x1, x2, mask & is_value, HALF)

        if q_weight is not None:
            mean_square = tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True) / (2 * HALF)
            factor = tl.rsqrt(mean_square + eps)
            q1, q2 = _load_halves(q_weight, q_slots, rows, lane_mask, channels, HALF)
            k1, k2 = _load_halves(k_weight, k_slots, rows, lane_mask, channels, HALF)
            x1 *= factor * tl.where(is_query, q1, k1)
            x2 *= factor * tl.where(is_query, q2, k2)
        y1, y2 = _rotated(x1, x2, cos, sin, rows * HALF + channels, mask)

        key_offsets = (tokens * KV_HEADS + heads - Q_HEADS) * (2 * HALF) + channels
        _store_halves(key_cache + key_offsets, y1, y2, mask & is_key, HALF)
        query_offsets = (rows * Q_HEADS + heads) * (2 * HALF) + channels
        _store_halves(queries + query_offsets, y1, y2, mask & is_query, HALF)


def rotate_in_place(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Implements `Ops.rotate` without norms. The channels of a row must be adjacent."""
    num_rows, width = x.shape
    half = cos.shape[1]
    heads = width // (2 * half)
    tile = tile_for(2 * half)
    rotate[(triton.cdiv(num_rows * heads, tile.rows),)](
        x=x,
        x_stride=x.stride(0),
        cos=cos.contiguous(),
        sin=sin.contiguous(),
        num_rows=num_rows,
        HEADS=heads,
        HALF=half,
        PADDED_HALF=tile.columns // 2,
        BLOCK_LANES=tile.rows,
        num_warps=NUM_WARPS,
    )


def rotate_into_cache(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_norms: SlotNorms | None,
    k_norms: SlotNorms | None,
    cache: Tensor,
    block_tables: BlockTables,
) -> Tensor:
    """Stores the rotated keys and the values. Returns the rotated queries, in the cache's type."""
    kv_heads, head_dim = cache.shape[-2:]
    num_rows, width = qkv.shape
    num_sequences = len(block_tables.lengths)
    heads = width // head_dim
    q_heads = heads - 2 * kv_heads
    queries = cache.new_empty(num_rows, q_heads * head_dim)
    tile = tile_for(head_dim)
    rotate_and_store[(count_programs(num_rows * heads, num_sequences, tile.rows),)](
        qkv=qkv.contiguous(),
        cos=cos.contiguous(),
        sin=sin.contiguous(),
        q_weight=q_norms.weight if q_norms else None,
        q_slots=q_norms.slots if q_norms else None,
        k_weight=k_norms.weight if k_norms else None,
        k_slots=k_norms.slots if k_norms else None,
        eps=float(q_norms.eps) if q_norms else None,
        queries=queries,
        key_cache=cache[0],
        value_cache=cache[1],
        starts=block_tables.starts,
        lengths=block_tables.lengths,
        tables=block_tables.tables,
        num_sequences=num_sequences,
        table_stride=block_tables.tables.stride(0),
        Q_HEADS=q_heads,
        KV_HEADS=kv_heads,
        HEADS=heads,
        HALF=head_dim // 2,
        PADDED_HALF=tile.columns // 2,
        BLOCK_LANES=tile.rows,
        num_warps=NUM_WARPS,
    )
    return queries
