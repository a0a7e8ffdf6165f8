"""Paged attention: one kernel writes the new keys and values to the cache, and another attends.

A launch depends only on the shapes of its tensors, never on what they hold, so a CUDA graph can
replay it on other sequences. Each program therefore looks up for itself which sequence it serves.
Rows past the end of the last sequence are ignored.

The cache has the shape (keys or values, block, token, head, channel).
"""

import triton
import triton.language as tl
from torch import Tensor

from lorgnette.core.batch import BlockTables
from lorgnette.core.prompt import BLOCK_SIZE
from lorgnette.ops.cuda.dot import dot

_KV_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
# A program searches this many sequences at a time for its own.
_SEARCH_WIDTH = tl.constexpr(128)
# A program of `write_kv_cache` copies a tile of this size.
_WRITE_ROWS = tl.constexpr(16)
_WRITE_CHANNELS = tl.constexpr(256)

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


@triton.jit
def _find_work(starts, lengths, num_sequences, LANES_PER_ROW: tl.constexpr, LANES: tl.constexpr):
    """Finds the sequence that this program serves, and the program's place in it.

    A row has LANES_PER_ROW lanes, and a program takes LANES lanes of one sequence. Programs are
    numbered through the sequences in order, with one extra for each sequence to cover the rounding.

    Returns the sequence's index, its first row, its number of rows, the number of its tokens that
    come before those rows, and the program's first lane within the sequence.
    """
    program = tl.program_id(0)
    # The sequence is the last one whose first program is not after this one.
    sequence = -1
    for first_candidate in range(0, num_sequences, _SEARCH_WIDTH):
        candidates = first_candidate + tl.arange(0, _SEARCH_WIDTH)
        exists = candidates < num_sequences
        first_rows = tl.load(starts + candidates, mask=exists, other=0)
        first_programs = first_rows * LANES_PER_ROW // LANES + candidates
        has_begun = exists & (first_programs <= program)
        sequence += tl.sum(has_begun.to(tl.int32), 0)

    first_row = tl.load(starts + sequence)
    query_len = tl.load(starts + sequence + 1) - first_row
    first_lane = (program - sequence - first_row * LANES_PER_ROW // LANES) * LANES
    context_len = tl.load(lengths + sequence) - query_len
    return sequence, first_row, query_len, context_len, first_lane


@triton.jit
def _cache_tokens(block_table, positions, mask):
    """Returns the places of these positions among all tokens of the cache (vLLM's slot mapping).

    They have 64 bits, because a large cache holds more than 2**31 values.
    """
    blocks = tl.load(block_table + positions // _KV_BLOCK_SIZE, mask=mask, other=0)
    return blocks.to(tl.int64) * _KV_BLOCK_SIZE + positions % _KV_BLOCK_SIZE


@triton.jit(do_not_specialize=_VARYING_SIZES)
def write_kv_cache(
    k,
    v,
    k_stride,
    v_stride,
    key_cache,
    value_cache,
    starts,
    lengths,
    tables,
    num_sequences,
    table_stride,
    WIDTH: tl.constexpr,
):
    """Copies rows of `k` and `v`, which are WIDTH wide, into the cache.

    The axes of the grid are a block of one sequence's rows, and a block of channels.
    """
    sequence, first_row, query_len, context_len, first_token = _find_work(
        starts, lengths, num_sequences, 1, _WRITE_ROWS
    )
    if first_token < query_len:
        new_tokens = first_token + tl.arange(0, _WRITE_ROWS)
        channels = (tl.program_id(1) * _WRITE_CHANNELS + tl.arange(0, _WRITE_CHANNELS))[None, :]
        token_mask = new_tokens < query_len
        block_table = tables + sequence * table_stride
        cache_tokens = _cache_tokens(block_table, context_len + new_tokens, token_mask)
        offsets = cache_tokens[:, None] * WIDTH + channels

        rows = (first_row + new_tokens).to(tl.int64)[:, None]
        mask = token_mask[:, None] & (channels < WIDTH)
        keys = tl.load(k + rows * k_stride + channels, mask=mask)
        tl.store(key_cache + offsets, keys.to(key_cache.dtype.element_ty), mask=mask)
        values = tl.load(v + rows * v_stride + channels, mask=mask)
        tl.store(value_cache + offsets, values.to(value_cache.dtype.element_ty), mask=mask)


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
    of its softmax's denominator to `log_sum_exp`, from which the caller merges the splits.
    """
    sequence, first_row, query_len, context_len, first_lane = _find_work(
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
        queries = queries.to(key_cache.dtype.element_ty)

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
            cache_heads = _cache_tokens(block_table, key_positions, key_mask) * KV_HEADS + kv_head
            offsets = cache_heads[:, None] * HEAD_DIM + channels[None, :]
            # What lies past `end` must not be read: it may be NaN, which no weight of 0 cancels.
            kv_mask = key_mask[:, None] & channel_mask[None, :]

            keys = tl.load(key_cache + offsets, mask=kv_mask, other=0.0)
            scores = dot(queries, tl.trans(keys), tl.zeros([BLOCK_LANES, BLOCK_KEYS], tl.float32))
            scores *= scale
            if SOFT_CAPPED:
                # This is cap * tanh(scores / cap), since tanh(x) = 2 * sigmoid(2 * x) - 1.
                scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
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
        tl.store(out_pointers, acc / total_weight[:, None], mask=query_mask)
        tl.store(log_sum_exp + out_heads, max_score + tl.log(total_weight), mask=lane_mask)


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
    """Implements `Ops.paged_attention`."""
    _launch_write(k, v, cache, block_tables)
    return _launch_attend(q, cache, block_tables, scale, cap, window)


def _launch_write(k: Tensor, v: Tensor, cache: Tensor, block_tables: BlockTables) -> None:
    num_rows, width = k.shape
    num_sequences = len(block_tables.lengths)
    row_blocks = num_rows // _WRITE_ROWS.value + num_sequences
    channel_blocks = triton.cdiv(width, _WRITE_CHANNELS.value)
    write_kv_cache[row_blocks, channel_blocks](
        k=k,
        v=v,
        k_stride=k.stride(0),
        v_stride=v.stride(0),
        key_cache=cache[0],
        value_cache=cache[1],
        starts=block_tables.starts,
        lengths=block_tables.lengths,
        tables=block_tables.tables,
        num_sequences=num_sequences,
        table_stride=block_tables.tables.stride(0),
        WIDTH=width,
    )


def _launch_attend(
    q: Tensor, cache: Tensor, block_tables: BlockTables, scale: float, cap: float, window: int
) -> Tensor:
    kv_heads, head_dim = cache.shape[-2:]
    num_rows, width = q.shape
    num_sequences = len(block_tables.lengths)
    heads = width // head_dim
    group_size = heads // kv_heads
    padded_dim = max(_MIN_DOT_SIZE, triton.next_power_of_2(head_dim))

    keys_that_fit = _MAX_KEY_TILE_BYTES // (padded_dim * cache.element_size())
    block_keys = max(_MIN_DOT_SIZE, min(_MAX_BLOCK_KEYS, keys_that_fit))
    # A prompt has enough rows to fill a larger block of lanes, which share each read of the keys.
    has_prompts = num_rows >= _MIN_DOT_SIZE * num_sequences
    block_lanes = block_keys if has_prompts else _MIN_DOT_SIZE
    lane_blocks = num_rows * group_size // block_lanes + num_sequences

    max_length = block_tables.tables.shape[1] * BLOCK_SIZE
    wanted_splits = _TARGET_PROGRAMS // (lane_blocks * kv_heads)
    splits = max(1, min(wanted_splits, max_length // _MIN_KEYS_PER_SPLIT, _MAX_SPLITS))

    out = q.new_empty(splits, num_rows, heads, head_dim)
    log_sum_exp = q.new_empty(splits, num_rows, heads, 1)
    attend[lane_blocks, kv_heads, splits](
        q=q,
        q_stride=q.stride(0),
        out=out,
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
        BLOCK_LANES=block_lanes,
        BLOCK_KEYS=block_keys,
        num_stages=2,
    )
    if splits == 1:
        return out[0].flatten(1)
    split_shares = log_sum_exp.softmax(0)
    return (out * split_shares).sum(0).flatten(1)
