"""From a family and the options to weights on their devices, with a KV cache beside them."""

import logging
import os
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from lorgnette.core.engine_args import EngineArgs
from lorgnette.engine.parallel.leader import Leader
from lorgnette.engine.sizing import CacheSize, blocks_fitting_gpu, size_cache
from lorgnette.engine.stage import Executor, Stage
from lorgnette.layers.quantization import Quantization
from lorgnette.layers.shard import Shard
from lorgnette.models.family import Family, Model
from lorgnette.models.quantization import (
    choose_quantization,
    describe_quantization,
    log_quantization,
)
from lorgnette.models.weights import load_model, open_tensors
from lorgnette.ops.choice import choose_ops
from lorgnette.ops.interface import Ops
from lorgnette.system.cores import usable_cores

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    ops: Ops
    model: Model
    executor: Executor
    cache_size: CacheSize
    description: str  # of the backend, the processes and the number format


def load(family: Family, args: EngineArgs) -> LoadedModel:
    _limit_threads_to_usable_cores()
    shard = Shard(family.decoder, args.tensor_parallel_size, args.pipeline_parallel_size)
    ops = choose_ops(args.device, args.dtype, 0, shard.world_size)
    size_cache(shard, ops, args)  # This refuses a bad size before the weights are loaded.
    opener = open_tensors(family, dummy=args.load_format == "dummy")
    tensors = opener()
    quantization = choose_quantization(family, args, tensors)
    description = _describe(shard, ops, quantization)
    _log_start(args, ops, description)
    log_quantization(family, args, tensors, ops)

    with ExitStack() as on_failure:
        leader = None
        if shard.world_size > 1:
            leader = Leader(shard, ops, args, family.decoder_name, opener, quantization)
            on_failure.callback(leader.close)
        with ops.loading():
            model = load_model(family, ops, tensors, shard, quantization)

        follower_blocks = leader.connect(model.sites) if leader else []
        fitting_blocks = blocks_fitting_gpu(shard, ops, args)
        if fitting_blocks is not None:
            fitting_blocks = min([fitting_blocks, *follower_blocks])
        cache_size = size_cache(shard, ops, args, fitting_blocks)

        executor: Executor
        if leader:
            leader.allocate_cache(model.decoder.layers, cache_size)
            executor = leader
        else:
            executor = Stage(model.decoder.layers, ops, cache_size)
        on_failure.pop_all()

    if (
        args.max_model_len is None
        and cache_size.max_model_len < family.decoder.max_position_embeddings
    ):
        _log_short_context(args, ops, cache_size)
    return LoadedModel(ops, model, executor, cache_size, description)


def _limit_threads_to_usable_cores() -> None:
    """torch ignores a container's quota of cores. A number that the user has set is left alone."""
    if "OMP_NUM_THREADS" not in os.environ and "MKL_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))


def _describe(shard: Shard, ops: Ops, quantization: Quantization) -> str:
    description = ops.description
    if shard.world_size > 1:
        sizes = f"tp {shard.tp_size}, pp {shard.pp_size}"
        description += f" in {shard.world_size} processes ({sizes})"
    number_format = describe_quantization(quantization, ops)
    if number_format is not None:
        description += f" with quantization {number_format}"
    return description


def _log_start(args: EngineArgs, ops: Ops, description: str) -> None:
    if args.gpu_memory_utilization and not ops.gpu:
        log.warning("gpu_memory_utilization has no effect on a CPU.")
    elif args.gpu_memory_utilization and args.kv_cache_memory_bytes:
        log.warning("gpu_memory_utilization has no effect beside kv_cache_memory_bytes.")
    log.info("Loading %s on the %s.", args.model, description)
    if args.load_format == "dummy":
        log.warning("Its weights are random, so its answers mean nothing.")


def _log_short_context(args: EngineArgs, ops: Ops, cache_size: CacheSize) -> None:
    if ops.gpu and not args.kv_cache_memory_bytes:
        option = "gpu_memory_utilization"
    else:
        option = "max_model_len"
    log.info(
        "Requests are limited to the %d tokens that the KV cache holds; %s raises that.",
        cache_size.max_model_len,
        option,
    )
