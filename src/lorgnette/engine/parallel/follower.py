"""A worker's life: it loads its shard, then does as `Leader` says."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lorgnette.core.adapter import Adapter
from lorgnette.core.batch import DeepstackImage
from lorgnette.core.errors import CheckpointError, InputError
from lorgnette.core.limits import Limits
from lorgnette.engine.parallel.collectives import Collectives
from lorgnette.engine.parallel.messages import DropAdapters, Forward, LoadAdapter, Setup
from lorgnette.engine.sizing import gpu_blocks
from lorgnette.engine.stage import Stage
from lorgnette.layers.decoder import Layers
from lorgnette.layers.loader import Loader
from lorgnette.lora.sites import Sites, variants
from lorgnette.ops.choice import choose_ops
from lorgnette.system.child import Parent


def main(parent: Parent) -> None:
    try:
        follower = Follower(parent.receive, parent.send)
    except (InputError, CheckpointError, OSError, MemoryError) as error:
        parent.send(error)
        parent.wait_for_end()
    while True:
        follower.handle(parent.receive())


class Follower:
    def __init__(self, receive: Callable[[], Any], answer: Callable[[object], None]) -> None:
        setup: Setup = receive()
        shard, args = setup.shard, setup.args
        torch.set_num_threads(setup.threads)
        ops = choose_ops(args.device, args.dtype, shard.rank, shard.ranks)
        if ops.device.type == "cuda":
            torch.cuda.set_device(ops.device)
        self._sites, self._device, self._width = Sites(), ops.device, shard.config.width
        with ops.loading():
            layers = Layers(Loader(setup.tensors(), ops, self._sites), setup.decoder_name, shard)
        answer(set(self._sites.by_name))

        receive()  # once all have loaded
        self._links = Collectives(
            shard, ops.device, setup.scratch, Limits.of(args.limits).step_seconds
        )
        answer(gpu_blocks(shard, ops, args))

        blocks, context = receive()
        self._stage = Stage(layers, ops, blocks, context, self._links.all_reduce)
        self._adapters: dict[int, Adapter] = {}
        answer(None)

    def handle(self, order: LoadAdapter | DropAdapters | Forward) -> None:
        if isinstance(order, LoadAdapter):
            changes = {self._sites.by_name[name]: change for name, change in order.changes.items()}
            self._adapters[order.adapter] = Adapter(dict(variants(changes)), b"", b"")
        elif isinstance(order, DropAdapters):
            self._stage.forget(list(map(self._adapters.pop, order.adapters)))
        else:
            deepstack = tuple(
                DeepstackImage(
                    torch.from_numpy(rows).to(self._device),
                    {
                        number: self._links.receive(len(rows), self._width, source=0)
                        for number in layers
                    },
                )
                for rows, layers in order.deepstack
            )
            adapters = tuple(self._adapters[number] for number in order.adapters)
            shaped = torch.empty(len(order.layout.positions), self._width, device="meta")
            self._links.relay(
                shaped, partial(self._stage.run, order.layout, adapters, deepstack=deepstack)
            )
