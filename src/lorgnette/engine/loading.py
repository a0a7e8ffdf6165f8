"""From a family and the options to weights on their devices, with a KV cache beside them."""

import logging
import os
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from lorgnette.core.options import EngineArgs
from lorgnette.engine.parallel.leader import Leader
from lorgnette.engine.sizing import gpu_blocks, size_cache
from lorgnette.engine.stage import Stage
from lorgnette.layers.shard import Shard
from lorgnette.models.family import Family, Model
from lorgnette.models.registry import load_model, open_tensors
from lorgnette.ops.choice import choose_ops
from lorgnette.ops.interface import Ops
from lorgnette.system.cores import usable_cores

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    ops: Ops
    model: Model
    layers: Stage | Leader
    blocks: int
    context: int
    description: str


def load(family: Family, args: EngineArgs) -> Loaded:
    if not os.environ.keys() & {
        "OMP_NUM_THREADS",
        "MKL_NUM_THREADS",
    }:  # torch ignores a container's quota
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    shard = Shard(family.decoder, args.tensor_parallel_size, args.pipeline_parallel_size)
    ops = choose_ops(args.device, args.dtype, 0, shard.ranks)
    size_cache(shard, ops, args)  # so that a bad size is refused before the weights load
    if args.gpu_memory_utilization and (args.kv_cache_memory_bytes or not ops.gpu):
        cause = "beside kv_cache_memory_bytes" if ops.gpu else "on a CPU"
        log.warning("gpu_memory_utilization has no effect %s.", cause)
    split = (
        f" in {shard.ranks} processes (tp {shard.tensor}, pp {shard.pipeline})"
        if shard.ranks > 1
        else ""
    )
    log.info("Loading %s on the %s.", args.model, description := ops.description + split)
    if args.load_format == "dummy":
        log.warning("Its weights are random, so its answers mean nothing.")
    tensors = open_tensors(family, dummy=args.load_format == "dummy")

    with ExitStack() as on_failure:
        if (
            team := Leader(shard, ops, args, family.decoder_name, tensors)
            if shard.ranks > 1
            else None
        ):
            on_failure.callback(team.close)
        with ops.loading():
            model = load_model(family, ops, tensors(), shard)
        others = team.connect(model.sites) if team else []
        fitting = gpu_blocks(shard, ops, args)
        blocks, context = size_cache(
            shard, ops, args, None if fitting is None else min([fitting, *others])
        )
        layers = team.start(model.decoder.layers, blocks, context) if team else None
        loaded = Loaded(
            ops,
            model,
            layers or Stage(model.decoder.layers, ops, blocks, context),
            blocks,
            context,
            description,
        )
        on_failure.pop_all()
    if args.max_model_len is None and context < family.decoder.context:
        remedy = (
            "gpu_memory_utilization"
            if ops.gpu and not args.kv_cache_memory_bytes
            else "max_model_len"
        )
        log.info(
            "Requests are limited to the %d tokens that the KV cache holds; %s raises that.",
            context,
            remedy,
        )
    return loaded
