"""How large the KV cache is, and how long a request may therefore be."""

import logging
import os

from lorgnette.core.errors import InputError
from lorgnette.core.options import EngineArgs
from lorgnette.core.prompt import BLOCK
from lorgnette.layers.decoder_config import DecoderConfig
from lorgnette.ops.interface import Ops

log = logging.getLogger(__name__)

# Unless told otherwise the cache holds a dozen pages in flight, within a bound that suits a laptop.
_DEFAULT_TOKENS = 32768
_DEFAULT_BYTES = 4 << 30


def size_cache(config: DecoderConfig, ops: Ops, args: EngineArgs) -> tuple[int, int]:
    """The number of blocks and the context length. One request of that length always fits, so none waits for ever."""
    asked = args.max_model_len
    if asked is not None and asked > config.context:
        raise InputError(f"max_model_len={asked} exceeds the {config.context} positions of this model. Lower it.")
    block_bytes = BLOCK * config.layers * ops.kv_bytes(config.kv_heads, config.head_dim)
    needed = -(-(asked or 1) // BLOCK)
    if args.kv_cache_memory_bytes is None:
        blocks = max(needed, min(_DEFAULT_TOKENS // BLOCK, _DEFAULT_BYTES // block_bytes))
    elif (blocks := args.kv_cache_memory_bytes // block_bytes) < needed:
        raise InputError(
            f"kv_cache_memory_bytes={args.kv_cache_memory_bytes} holds {blocks * BLOCK} tokens, too few for one "
            f"request. Raise it to {needed * block_bytes}{', or lower max_model_len' if asked else ''}."
        )
    if blocks * block_bytes > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise InputError(
            f"A KV cache of {blocks * block_bytes} bytes exceeds this machine's memory of {memory}. "
            "Lower kv_cache_memory_bytes or max_model_len."
        )
    context = asked or min(config.context, blocks * BLOCK)
    if asked is None and context < config.context:
        log.info("Requests are limited to the %d tokens that the KV cache holds; max_model_len raises that.", context)
    return blocks, context
