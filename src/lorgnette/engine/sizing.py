"""How large the KV cache is, and how long a request may therefore be."""

import os
from typing import NamedTuple

from lorgnette.core.arithmetic import ceil_div
from lorgnette.core.engine_args import DEFAULT_GPU_MEMORY_UTILIZATION, EngineArgs
from lorgnette.core.errors import InputError
from lorgnette.core.prompt import BLOCK_SIZE
from lorgnette.layers.shard import Shard
from lorgnette.ops.interface import Ops

# By default a CPU's cache holds a dozen pages in flight, within a bound that suits a laptop.
_DEFAULT_CPU_TOKENS = 32768
_DEFAULT_CPU_BYTES = 4 << 30
# Without this bound, a tiny model would fill a GPU with more blocks than the scheduler can list.
_MAX_DEFAULT_BLOCKS = 1 << 20

# These three estimate the memory that a GPU works in. A forward pass takes some bytes for each
# token and each channel of the MLP and the hidden states, and a fixed amount beside those.
_BYTES_PER_ACTIVATION = 16
_FIXED_WORKING_BYTES = 256 << 20
# Rank 0 also holds a pass of the tower, the features of waiting images, and the logits.
_RANK_0_WORKING_BYTES = 2 << 30


class CacheSize(NamedTuple):
    num_blocks: int
    max_model_len: int


def blocks_fitting_gpu(shard: Shard, ops: Ops, args: EngineArgs) -> int | None:
    """Returns how many KV blocks fit beside a shard's loaded weights, or None without a GPU."""
    if args.kv_cache_memory_bytes:
        utilization = 1.0
    else:
        utilization = args.gpu_memory_utilization or DEFAULT_GPU_MEMORY_UTILIZATION
    spare_bytes = ops.spare_bytes(utilization)
    if spare_bytes is None:
        return None
    cache_bytes = spare_bytes - _gpu_working_bytes(shard, args)
    return max(0, cache_bytes // _block_bytes(shard, ops))


def mm_cache_bytes(args: EngineArgs) -> int:
    """Returns the capacity of the cache of encoded tiles."""
    return int(args.mm_processor_cache_gb * 2**30)


def size_cache(
    shard: Shard, ops: Ops, args: EngineArgs, fitting_blocks: int | None = None
) -> CacheSize:
    """Chooses the size of the cache. `fitting_blocks` is what the fullest GPU has room for.

    One request of the longest length always fits in the cache, so no request waits for ever.
    """
    max_positions = shard.config.max_position_embeddings
    if args.max_model_len is not None and args.max_model_len > max_positions:
        raise InputError(
            f"max_model_len={args.max_model_len} exceeds the {max_positions} positions of this "
            "model. Lower it."
        )
    block_bytes_by_rank = [_block_bytes(rank_shard, ops) for rank_shard in shard.all_shards]
    total_block_bytes = sum(block_bytes_by_rank)
    min_blocks = ceil_div(args.max_model_len or 1, BLOCK_SIZE)

    if args.kv_cache_memory_bytes is None:
        num_blocks = max(min_blocks, _default_blocks(total_block_bytes, fitting_blocks))
    else:
        block_bytes = max(block_bytes_by_rank)
        num_blocks = args.kv_cache_memory_bytes // block_bytes
        if num_blocks < min_blocks:
            raise _too_small_error(args, num_blocks, min_blocks * block_bytes)

    if fitting_blocks is not None and num_blocks > fitting_blocks:
        raise _exceeds_gpu_error(args, num_blocks, fitting_blocks)
    if not ops.gpu:
        _check_fits_memory(num_blocks * total_block_bytes)
    max_model_len = args.max_model_len or min(max_positions, num_blocks * BLOCK_SIZE)
    return CacheSize(num_blocks, max_model_len)


def _block_bytes(shard: Shard, ops: Ops) -> int:
    return (
        BLOCK_SIZE
        * len(shard.layer_numbers)
        * ops.kv_bytes(shard.num_kv_heads, shard.config.head_dim)
    )


def _gpu_working_bytes(shard: Shard, args: EngineArgs) -> int:
    channels = shard.config.intermediate_size // shard.tp_size + 2 * shard.config.hidden_size
    activation_bytes = _BYTES_PER_ACTIVATION * args.max_num_batched_tokens * channels
    working_bytes = activation_bytes + _FIXED_WORKING_BYTES
    if shard.rank == 0:
        working_bytes += _RANK_0_WORKING_BYTES + mm_cache_bytes(args)
    return working_bytes


def _default_blocks(total_block_bytes: int, fitting_blocks: int | None) -> int:
    if fitting_blocks is not None:
        return min(fitting_blocks, _MAX_DEFAULT_BLOCKS)
    return min(_DEFAULT_CPU_TOKENS // BLOCK_SIZE, _DEFAULT_CPU_BYTES // total_block_bytes)


def _too_small_error(args: EngineArgs, num_blocks: int, min_bytes: int) -> InputError:
    remedy = f"Raise it to {min_bytes}"
    if args.max_model_len:
        remedy += ", or lower max_model_len"
    return InputError(
        f"kv_cache_memory_bytes={args.kv_cache_memory_bytes} holds {num_blocks * BLOCK_SIZE} "
        f"tokens, too few for one request. {remedy}."
    )


def _exceeds_gpu_error(args: EngineArgs, num_blocks: int, fitting_blocks: int) -> InputError:
    if args.kv_cache_memory_bytes:
        remedy = "Lower kv_cache_memory_bytes"
    else:
        remedy = "Raise gpu_memory_utilization"
    if args.max_model_len:
        remedy += ", lower max_model_len"
    return InputError(
        "Beside the weights, the GPU has room for the keys and values of "
        f"{fitting_blocks * BLOCK_SIZE} tokens, not {num_blocks * BLOCK_SIZE}. {remedy}, "
        "free the GPU of other programs, or split the model with tensor_parallel_size."
    )


def _check_fits_memory(cache_bytes: int) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if cache_bytes > memory:
        raise InputError(
            f"A KV cache of {cache_bytes} bytes exceeds this machine's memory of {memory}. "
            "Lower kv_cache_memory_bytes or max_model_len."
        )
