"""The program of ranks 1 and up: it loads a shard, then handles the leader's messages."""

from functools import partial

import torch
from torch import Tensor

from lorgnette.core.adapter import Adapter
from lorgnette.core.batch import DeepstackImage
from lorgnette.core.errors import CheckpointError, InputError
from lorgnette.core.limits import Limits
from lorgnette.engine.parallel.collectives import Collectives
from lorgnette.engine.parallel.messages import (
    AddAdapter,
    AllocateCache,
    DropAdapters,
    Forward,
    LoadShard,
)
from lorgnette.engine.sizing import blocks_fitting_gpu
from lorgnette.engine.stage import Stage
from lorgnette.layers.decoder import Layers
from lorgnette.layers.loader import Loader
from lorgnette.lora.sites import Sites, variants
from lorgnette.ops.choice import choose_ops
from lorgnette.system.child import Parent


def main(parent: Parent) -> None:
    try:
        follower = Follower(parent)
    except (InputError, CheckpointError, OSError, MemoryError) as error:
        parent.send(error)
        parent.wait_for_end()
    while True:
        follower.handle(parent.receive())


class Follower:
    def __init__(self, leader: Parent) -> None:
        """Answers the three messages of the start, which `messages.py` describes."""
        setup: LoadShard = leader.receive()
        shard = setup.shard
        args = setup.args
        torch.set_num_threads(setup.num_threads)
        ops = choose_ops(args.device, args.dtype, shard.rank, shard.world_size)
        if ops.device.type == "cuda":
            torch.cuda.set_device(ops.device)
        self._device = ops.device
        self._hidden_size = shard.config.hidden_size
        self._sites = Sites()
        self._adapters: dict[int, Adapter] = {}
        loader = Loader(setup.open_tensors(), ops, self._sites, setup.quantization)
        with ops.loading():
            layers = Layers(loader, setup.decoder_name, shard)
        leader.send(set(self._sites.by_name))

        leader.receive()  # Connect
        timeout = Limits.of(args.limits).step_seconds
        self._collectives = Collectives(shard, ops.device, setup.scratch, timeout)
        leader.send(blocks_fitting_gpu(shard, ops, args))

        allocate: AllocateCache = leader.receive()
        self._stage = Stage(layers, ops, allocate.size, self._collectives.all_reduce)
        leader.send(None)

    def handle(self, message: AddAdapter | DropAdapters | Forward) -> None:
        match message:
            case AddAdapter():
                self._add_adapter(message)
            case DropAdapters():
                dropped = [self._adapters.pop(adapter_id) for adapter_id in message.adapter_ids]
                self._stage.drop_adapters(dropped)
            case Forward():
                self._forward(message)

    def _add_adapter(self, message: AddAdapter) -> None:
        changes = {self._sites.by_name[name]: change for name, change in message.changes.items()}
        # The digests are for the keys of caches, which only the leader computes.
        adapter = Adapter(dict(variants(changes)), vision_digest=b"", decoder_digest=b"")
        self._adapters[message.adapter_id] = adapter

    def _forward(self, message: Forward) -> None:
        tensors = message.layout.to(self._device)
        images = zip(tensors.image_rows, message.deepstack_layers, strict=True)
        deepstack = [self._receive_deepstack(rows, layers) for rows, layers in images]
        adapters = tuple(self._adapters[adapter_id] for adapter_id in message.adapter_ids)
        num_rows = len(message.layout.positions)
        shape_only = torch.empty(num_rows, self._hidden_size, device="meta")
        compute = partial(self._stage.run, message.layout, tensors, adapters, deepstack=deepstack)
        self._collectives.run_pipeline(shape_only, compute)

    def _receive_deepstack(self, rows: Tensor, layer_numbers: list[int]) -> DeepstackImage:
        by_layer = {}
        for number in layer_numbers:
            by_layer[number] = self._collectives.receive(len(rows), self._hidden_size, source=0)
        return DeepstackImage(rows, by_layer)
