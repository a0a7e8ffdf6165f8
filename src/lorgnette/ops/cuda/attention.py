"""Paged attention, over a cache that already holds the new keys and values."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorgnette.core.batch import BlockTables
from lorgnette.core.prompt import BLOCK_SIZE
from lorgnette.ops.cuda.dot import dot
from lorgnette.ops.cuda.epilogue import soft_cap
from lorgnette.ops.cuda.paging import cache_tokens, count_programs, find_work
from lorgnette.ops.cuda.tiles import NUM_WARPS, tile_for

_MIN_DOT_SIZE = 16  # the shortest side that tl.dot accepts
_MAX_BLOCK_KEYS = 64
# This bound keeps a program within the 99 KiB of shared memory that smaller GPUs have.
_MAX_KEY_TILE_BYTES = 16 << 10
_NO_WINDOW = 1 << 30  # longer than any sequence

# A few long sequences would leave most of a GPU idle. So their keys are split between programs, as
# in Flash-Decoding, until there are about this many programs.
_TARGET_PROGRAMS = 512
_MIN_KEYS_PER_SPLIT = 1024
_MAX_SPLITS = 8

# Triton would otherwise compile a kernel again when one of these is 1 or a multiple of 16.
_VARYING_SIZES = ["num_sequences", "table_stride", "window", "num_rows"]


@triton.jit(do_not_specialize=_VARYING_SIZES)
def attend(
    q,
    q_stride,
    out,
    log_sum_exp,
    num_rows,
    key_cache,
    value_cache,
    starts,
    lengths,
    tables,
    num_sequences,
    table_stride,
    scale,
    cap,
    window,
    KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SOFT_CAPPED: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
):
    """Computes causal attention over the cache, with an online softmax as in FlashAttention.

    A lane is one query head of one row, and GROUP_SIZE query heads share a KV head. The axes of the
    grid are a block of one sequence's lanes, a KV head, and a split of the keys.

    Of n splits, each takes every nth block of keys. It writes its own result to `out` and the log
    of its softmax's denominator to `log_sum_exp`, which `merge_splits` needs.
    """
    sequence, first_row, query_len, context_len, first_lane = find_work(
        starts, lengths, num_sequences, GROUP_SIZE, BLOCK_LANES
    )
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    if first_lane < query_len * GROUP_SIZE:
        lanes = first_lane + tl.arange(0, BLOCK_LANES)
        channels = tl.arange(0, PADDED_DIM)
        rows = (first_row + lanes // GROUP_SIZE).to(tl.int64)
        query_positions = context_len + lanes // GROUP_SIZE
        heads = kv_head * GROUP_SIZE + lanes % GROUP_SIZE
        lane_mask = lanes < query_len * GROUP_SIZE
        channel_mask = channels < HEAD_DIM
        query_mask = lane_mask[:, None] & channel_mask[None, :]
        query_pointers = q + (rows * q_stride + heads * HEAD_DIM)[:, None] + channels[None, :]
        queries = tl.load(query_pointers, mask=query_mask, other=0.0)

        # The maximum starts finite, because the window may hide a whole block of keys from a lane,
        # and subtracting -inf from -inf would give NaN.
        max_score = tl.full([BLOCK_LANES], -1e30, tl.float32)
        total_weight = tl.zeros([BLOCK_LANES], tl.float32)
        acc = tl.zeros([BLOCK_LANES, PADDED_DIM], tl.float32)

        # The program's lanes see, between them, the keys from `begin` to before `end`.
        last_token = (first_lane + BLOCK_LANES - 1) // GROUP_SIZE
        end = context_len + tl.minimum(query_len, last_token + 1)
        begin = tl.maximum(0, context_len + first_lane // GROUP_SIZE - window + 1)
        for first_key in range(begin + split * BLOCK_KEYS, end, tl.num_programs(2) * BLOCK_KEYS):
            key_positions = first_key + tl.arange(0, BLOCK_KEYS)
            key_mask = key_positions < end
            block_table = tables + sequence * table_stride
            cache_heads = cache_tokens(block_table, key_positions, key_mask) * KV_HEADS + kv_head
            offsets = cache_heads[:, None] * HEAD_DIM + channels[None, :]
            # What lies past `end` must not be read: it may be NaN, which no weight of 0 cancels.
            kv_mask = key_mask[:, None] & channel_mask[None, :]

            keys = tl.load(key_cache + offsets, mask=kv_mask, other=0.0)
            scores = dot(queries, tl.trans(keys), tl.zeros([BLOCK_LANES, BLOCK_KEYS], tl.float32))
            scores *= scale
            if SOFT_CAPPED:
                scores = soft_cap(scores, cap)
            distance = query_positions[:, None] - key_positions[None, :]
            visible = (distance >= 0) & (distance < window)
            scores = tl.where(visible, scores, float("-inf"))

            new_max = tl.maximum(max_score, tl.max(scores, 1))
            weights = tl.exp(scores - new_max[:, None])
            rescale = tl.exp(max_score - new_max)
            total_weight = total_weight * rescale + tl.sum(weights, 1)
            max_score = new_max
            narrow_weights = weights.to(value_cache.dtype.element_ty)
            values = tl.load(value_cache + offsets, mask=kv_mask, other=0.0)
            acc = dot(narrow_weights, values, acc * rescale[:, None])

        out_heads = (split * num_rows + rows) * (KV_HEADS * GROUP_SIZE) + heads
        # A split in which a lane sees no key has no weight, and must not divide by zero.
        total_weight = tl.maximum(total_weight, 1e-30)
        out_pointers = out + out_heads[:, None] * HEAD_DIM + channels[None, :]
        attended = acc / total_weight[:, None]
        tl.store(out_pointers, attended.to(out.dtype.element_ty), mask=query_mask)
        tl.store(log_sum_exp + out_heads, max_score + tl.log(total_weight), mask=lane_mask)


@triton.jit(do_not_specialize=["num_heads", "num_splits"])
def merge_splits(
    parts,
    log_sum_exp,
    out,
    num_heads,
    num_splits,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
):
    """Averages the splits' results, each weighted by the denominator of its softmax.

    `num_heads` counts the heads of all rows, and a program takes a block of them.
    """
    heads = (tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)).to(tl.int64)[:, None]
    channels = tl.arange(0, PADDED_DIM)[None, :]
    head_mask = heads < num_heads
    mask = head_mask & (channels < HEAD_DIM)
    max_log = tl.full([BLOCK_HEADS, 1], float("-inf"), tl.float32)
    total_weight = tl.full([BLOCK_HEADS, 1], 0.0, tl.float32)
    acc = tl.full([BLOCK_HEADS, PADDED_DIM], 0.0, tl.float32)
    for split in range(num_splits):
        split_heads = split * num_heads + heads
        log_weight = tl.load(log_sum_exp + split_heads, mask=head_mask, other=0.0)
        new_max = tl.maximum(max_log, log_weight)
        weight = tl.exp(log_weight - new_max)
        rescale = tl.exp(max_log - new_max)
        part = tl.load(parts + split_heads * HEAD_DIM + channels, mask=mask, other=0.0)
        acc = acc * rescale + part * weight
        total_weight = total_weight * rescale + weight
        max_log = new_max
    merged = (acc / total_weight).to(out.dtype.element_ty)
    tl.store(out + heads * HEAD_DIM + channels, merged, mask=mask)


class _Blocks(NamedTuple):
    """What one program of `attend` takes at a time."""

    lanes: int
    keys: int
    num_warps: int


def _choose_blocks(
    padded_dim: int, dtype: torch.dtype, *, has_prompts: bool, tensor_cores: bool
) -> _Blocks:
    if not tensor_cores:
        # Triton then keeps a product's operands in registers. Larger blocks, or fewer warps to
        # share them, would spill into local memory.
        return _Blocks(_MIN_DOT_SIZE, _MIN_DOT_SIZE, num_warps=8)
    keys_that_fit = _MAX_KEY_TILE_BYTES // (padded_dim * dtype.itemsize)
    keys = max(_MIN_DOT_SIZE, min(_MAX_BLOCK_KEYS, keys_that_fit))
    # A prompt has enough rows to fill a larger block of lanes, which share each read of the keys.
    lanes = keys if has_prompts else _MIN_DOT_SIZE
    return _Blocks(lanes, keys, num_warps=4)


def attend_to_cache(
    q: Tensor,
    cache: Tensor,
    block_tables: BlockTables,
    scale: float,
    cap: float,
    window: int,
    *,
    tensor_cores: bool,
) -> Tensor:
    """Returns what `Ops.paged_attention` does, but in the cache's type, which `q` must have too."""
    kv_heads, head_dim = cache.shape[-2:]
    num_rows, width = q.shape
    num_sequences = len(block_tables.lengths)
    heads = width // head_dim
    group_size = heads // kv_heads
    padded_dim = max(_MIN_DOT_SIZE, triton.next_power_of_2(head_dim))
    has_prompts = num_rows >= _MIN_DOT_SIZE * num_sequences
    blocks = _choose_blocks(
        padded_dim, cache.dtype, has_prompts=has_prompts, tensor_cores=tensor_cores
    )
    lane_blocks = count_programs(num_rows * group_size, num_sequences, blocks.lanes)

    max_length = block_tables.tables.shape[1] * BLOCK_SIZE
    wanted_splits = _TARGET_PROGRAMS // (lane_blocks * kv_heads)
    splits = max(1, min(wanted_splits, max_length // _MIN_KEYS_PER_SPLIT, _MAX_SPLITS))

    out = q.new_empty(num_rows, width)
    parts = out
    if splits > 1:
        parts = q.new_empty(splits, num_rows, width, dtype=torch.float32)
    log_sum_exp = q.new_empty(splits, num_rows, heads, dtype=torch.float32)
    attend[lane_blocks, kv_heads, splits](
        q=q,
        q_stride=q.stride(0),
        out=parts,
        log_sum_exp=log_sum_exp,
        num_rows=num_rows,
        key_cache=cache[0],
        value_cache=cache[1],
        starts=block_tables.starts,
        lengths=block_tables.lengths,
        tables=block_tables.tables,
        num_sequences=num_sequences,
        table_stride=block_tables.tables.stride(0),
        scale=float(scale),
        cap=float(cap),
        window=window or _NO_WINDOW,
        KV_HEADS=kv_heads,
        GROUP_SIZE=group_size,
        HEAD_DIM=head_dim,
        PADDED_DIM=padded_dim,
        SOFT_CAPPED=bool(cap),
        BLOCK_LANES=blocks.lanes,
        BLOCK_KEYS=blocks.keys,
        num_warps=blocks.num_warps,
        num_stages=2,
    )
    if splits > 1:
        _launch_merge(parts, log_sum_exp, out, head_dim)
    return out


def _launch_merge(parts: Tensor, log_sum_exp: Tensor, out: Tensor, head_dim: int) -> None:
    num_heads = out.numel() // head_dim
    tile = tile_for(head_dim)
    merge_splits[(triton.cdiv(num_heads, tile.rows),)](
        parts=parts,
        log_sum_exp=log_sum_exp,
        out=out,
        num_heads=num_heads,
        num_splits=len(parts),
        HEAD_DIM=head_dim,
        BLOCK_HEADS=tile.rows,
        PADDED_DIM=tile.columns,
        num_warps=NUM_WARPS,
    )
