"""How large the KV cache is, and how long a request may therefore be."""

import os

from lorgnette.core.errors import InputError
from lorgnette.core.options import DEFAULT_GPU_MEMORY_UTILIZATION, EngineArgs
from lorgnette.core.prompt import BLOCK_SIZE
from lorgnette.layers.shard import Shard
from lorgnette.ops.interface import Ops

# Unless told otherwise a CPU's cache holds a dozen pages in flight, within a bound that suits a laptop.
_DEFAULT_TOKENS = 32768
_DEFAULT_BYTES = 4 << 30
_MOST_BLOCKS = (
    1 << 20
)  # unless asked for: a tiny model would fill a GPU with more than the scheduler can list
_TOWER_BYTES = (
    2 << 30
)  # a pass of the tower, the features of waiting images, and logits being sampled


def gpu_blocks(shard: Shard, ops: Ops, args: EngineArgs) -> int | None:
    """The blocks that fit on a GPU beside a shard's loaded weights and an estimate of the memory that it works in."""
    share = (
        1
        if args.kv_cache_memory_bytes
        else args.gpu_memory_utilization or DEFAULT_GPU_MEMORY_UTILIZATION
    )
    if (spare := ops.spare_bytes(share)) is None:
        return None
    config = shard.config
    spare -= 16 * args.max_num_batched_tokens * (
        config.mlp_width // shard.tensor + 2 * config.width
    ) + (256 << 20)
    spare -= 0 if shard.rank else _TOWER_BYTES + int(args.mm_processor_cache_gb * 2**30)
    return max(0, spare // _block_bytes(shard, ops))


def size_cache(
    shard: Shard, ops: Ops, args: EngineArgs, fitting: int | None = None
) -> tuple[int, int]:
    """The number of blocks and the context length. One request of that length always fits, so none waits for ever.

    `fitting` is what the fullest GPU has room for.
    """
    config, asked = shard.config, args.max_model_len
    if asked is not None and asked > config.context:
        raise InputError(
            f"max_model_len={asked} exceeds the {config.context} positions of this model. Lower it."
        )
    sizes = [_block_bytes(each, ops) for each in shard.all]
    block_bytes, needed = max(sizes), -(-(asked or 1) // BLOCK_SIZE)
    if args.kv_cache_memory_bytes is None:
        usual = (
            min(_DEFAULT_TOKENS // BLOCK_SIZE, _DEFAULT_BYTES // sum(sizes))
            if fitting is None
            else fitting
        )
        blocks = max(needed, min(usual, _MOST_BLOCKS))
    elif (blocks := args.kv_cache_memory_bytes // block_bytes) < needed:
        raise InputError(
            f"kv_cache_memory_bytes={args.kv_cache_memory_bytes} holds {blocks * BLOCK_SIZE} tokens, too few for one "
            f"request. Raise it to {needed * block_bytes}{', or lower max_model_len' if asked else ''}."
        )
    if fitting is not None and blocks > fitting:
        remedy = (
            "Lower kv_cache_memory_bytes"
            if args.kv_cache_memory_bytes
            else "Raise gpu_memory_utilization"
        )
        raise InputError(
            f"Beside the weights, the GPU has room for the keys and values of {fitting * BLOCK_SIZE} tokens, not "
            f"{blocks * BLOCK_SIZE}. {remedy}, {'lower max_model_len, ' if asked else ''}free the GPU of other programs, "
            "or split the model with tensor_parallel_size."
        )
    if not ops.gpu and blocks * sum(sizes) > (
        memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    ):
        raise InputError(
            f"A KV cache of {blocks * sum(sizes)} bytes exceeds this machine's memory of {memory}. "
            "Lower kv_cache_memory_bytes or max_model_len."
        )
    return blocks, asked or min(config.context, blocks * BLOCK_SIZE)


def _block_bytes(shard: Shard, ops: Ops) -> int:
    return BLOCK_SIZE * len(shard.layers) * ops.kv_bytes(shard.kv_heads, shard.config.head_dim)
