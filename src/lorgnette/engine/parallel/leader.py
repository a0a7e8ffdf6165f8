"""Rank 0's side: starts the workers, leads each pass, and ends them all when one fails."""

import itertools
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from lorgnette.checkpoints.dummy import DummyTensors
from lorgnette.checkpoints.tensors import Tensors
from lorgnette.core.adapter import Adapter
from lorgnette.core.batch import Deepstack
from lorgnette.core.limits import Limits
from lorgnette.core.options import EngineArgs
from lorgnette.engine.parallel.collectives import Collectives
from lorgnette.engine.parallel.messages import DropAdapters, Forward, LoadAdapter, Setup
from lorgnette.engine.parallel.processes import Workers
from lorgnette.engine.stage import Adapters, Layout, Stage
from lorgnette.layers.decoder import Layers
from lorgnette.layers.shard import Shard
from lorgnette.lora.sites import Sites
from lorgnette.ops.interface import Ops
from lorgnette.system.concurrency import start_thread
from lorgnette.system.worker import close_once


class Leader:
    """The workers load while rank 0 does. After `connect` and `start` it acts as one `Stage` of all layers."""

    def __init__(
        self,
        shard: Shard,
        ops: Ops,
        args: EngineArgs,
        name: str,
        tensors: Callable[[], Tensors | DummyTensors],
    ) -> None:
        self._shard, self._others, self._ops = shard, shard.all[1:], ops
        self._patience = Limits.of(args.limits).step_seconds
        self._threads = max(
            1, torch.get_num_threads() // shard.tensor
        )  # stages take turns, but a stage's ranks do not
        self._numbers: dict[Adapter, int] = {}
        self._counter = itertools.count()
        self.workers = Workers(len(self._others), self._patience)
        self.close = close_once(self, self.workers.close)
        for other in self._others:
            self.workers.send(
                other.rank, Setup(other, args, name, tensors, self._threads, self.workers.scratch)
            )

    def connect(self, sites: Sites) -> list[int]:
        """Returns the KV blocks that each worker's GPU has room for."""
        self._sites: list[set[str]] = self.workers.answers()
        sites.shared.update(*self._sites)
        with self.workers.exchange():
            self.workers.send_all(None)
            # Nothing wakes this thread if a worker never comes.
            met = start_thread(
                Collectives, self._shard, self._ops.device, self.workers.scratch, self._patience
            )
            while not wait([met], 0.1).done:
                self.check()
            self._links = met.result()
            self.workers.on_failure = self._links.abort
        return self.workers.answers()

    def start(self, layers: Layers, blocks: int, context: int) -> Self:
        self.workers.send_all((blocks, context))
        self._stage = Stage(layers, self._ops, blocks, context, self._links.all_reduce)
        self.workers.answers()
        return self

    def run(self, layout: Layout, adapters: Adapters, x: Tensor, deepstack: Deepstack) -> Tensor:
        with _uninterrupted(), self.workers.exchange(), _threads(self._threads):
            numbers, image_rows = (
                list(map(self._number, adapters)),
                [image.rows.cpu().numpy() for image in deepstack],
            )
            for other in self._others:
                layers = [
                    [number for number in image.by_layer if number in other.layers]
                    for image in deepstack
                ]
                self.workers.send(
                    other.rank, Forward(layout, numbers, list(zip(image_rows, layers, strict=True)))
                )
                for image, its_layers in zip(deepstack, layers, strict=True):
                    for number in its_layers:
                        self._links.send(image.by_layer[number], other.rank)
            y = self._links.relay(
                x, partial(self._stage.run, layout, adapters, deepstack=deepstack)
            )
            if y.is_cuda:
                torch.cuda.current_stream(y.device).synchronize()
        return y

    def forget(self, adapters: Collection[Adapter]) -> None:
        with _uninterrupted():
            self._stage.forget(adapters)
            self.workers.send_all(
                DropAdapters(
                    [self._numbers.pop(each) for each in adapters if each in self._numbers]
                )
            )

    def check(self) -> None:
        self.workers.check()

    def _number(self, adapter: Adapter) -> int:
        """Workers never read an adapter's files, which may since have changed."""
        if adapter not in self._numbers:
            self._numbers[adapter] = number = next(self._counter)
            for other, names in zip(self._others, self._sites, strict=True):
                changes = {
                    name: change for name, change in adapter.changes.items() if name in names
                }
                self.workers.send(other.rank, LoadAdapter(number, changes))
        return self._numbers[adapter]


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C waits for the pass to end, so that the engine survives it."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for arguments in caught[:1]:
            handler(*arguments)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    if (before := torch.get_num_threads()) <= count:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
