"""Rank 0's side: it starts the followers, and leads them through each forward pass."""

import itertools
import signal
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial
from types import FrameType

import torch
from torch import Tensor

from lorgnette.core.adapter import Adapter
from lorgnette.core.batch import Deepstack
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.limits import Limits
from lorgnette.engine.layout import BatchLayout, LayoutTensors
from lorgnette.engine.parallel.collectives import Collectives
from lorgnette.engine.parallel.messages import (
    AddAdapter,
    AllocateCache,
    Connect,
    DropAdapters,
    Forward,
    LoadShard,
    OpenTensors,
)
from lorgnette.engine.parallel.processes import FollowerProcesses
from lorgnette.engine.sizing import CacheSize
from lorgnette.engine.stage import BatchAdapters, Stage
from lorgnette.layers.decoder import Layers
from lorgnette.layers.quantization import Quantization
from lorgnette.layers.shard import Shard
from lorgnette.lora.sites import Sites
from lorgnette.ops.interface import Ops
from lorgnette.system.concurrency import start_thread
from lorgnette.system.worker import close_once

_CHECK_SECONDS = 0.1  # how often the followers are checked while the ranks connect


class Leader:
    """After `connect` and `allocate_cache`, this acts as one `Stage` that has all the layers.

    Creating it starts the followers, which then load their shards while rank 0 loads its own.
    """

    def __init__(
        self,
        shard: Shard,
        ops: Ops,
        args: EngineArgs,
        decoder_name: str,
        open_tensors: OpenTensors,
        quantization: Quantization,
    ) -> None:
        self._shard = shard
        self._follower_shards = shard.all_shards[1:]
        self._ops = ops
        self._timeout = Limits.of(args.limits).step_seconds
        # Stages run one after the other, so only the ranks of one stage compete for the cores.
        self._num_threads = max(1, torch.get_num_threads() // shard.tp_size)
        self._adapter_ids: dict[Adapter, int] = {}
        self._unused_ids = itertools.count()
        self.followers = FollowerProcesses(len(self._follower_shards), self._timeout)
        self.close = close_once(self, self.followers.close)
        scratch = self.followers.scratch
        for other in self._follower_shards:
            message = LoadShard(
                other, args, decoder_name, open_tensors, quantization, self._num_threads, scratch
            )
            self.followers.send(other.rank, message)

    def connect(self, sites: Sites) -> list[int]:
        """Connects the ranks. On GPUs, returns the KV blocks that each follower has room for."""
        self._follower_modules: list[set[str]] = self.followers.receive_answers()
        sites.shared.update(*self._follower_modules)
        with self.followers.collective_work():
            self.followers.send_all(Connect())
            # If a follower dies before it connects, nothing wakes the thread that waits for it.
            # So another thread does the waiting, and this one watches the followers.
            connecting = start_thread(
                Collectives, self._shard, self._ops.device, self.followers.scratch, self._timeout
            )
            while not wait([connecting], _CHECK_SECONDS).done:
                self.check()
            self._collectives = connecting.result()
            self.followers.on_failure = self._collectives.abort
        return self.followers.receive_answers()

    def allocate_cache(self, layers: Layers, size: CacheSize) -> None:
        """Gives every rank its KV cache. `layers` are those of rank 0."""
        self.followers.send_all(AllocateCache(size))
        self._stage = Stage(layers, self._ops, size, self._collectives.all_reduce)
        self.followers.receive_answers()

    def run(
        self,
        layout: BatchLayout,
        tensors: LayoutTensors,
        adapters: BatchAdapters,
        hidden_states: Tensor,
        deepstack: Deepstack,
    ) -> Tensor:
        """Does what `Stage.run` does, on all ranks."""
        with (
            _deferring_ctrl_c(),
            self.followers.collective_work(),
            _limiting_threads(self._num_threads),
        ):
            self._send_forward(layout, adapters, deepstack)
            compute = partial(self._stage.run, layout, tensors, adapters, deepstack=deepstack)
            output = self._collectives.run_pipeline(hidden_states, compute)
            if output.is_cuda:
                # NCCL's calls return at once, so the wait must happen here to fall in the deadline.
                torch.cuda.current_stream(output.device).synchronize()
        return output

    def drop_adapters(self, adapters: Collection[Adapter]) -> None:
        with _deferring_ctrl_c():
            self._stage.drop_adapters(adapters)
            sent = [adapter for adapter in adapters if adapter in self._adapter_ids]
            adapter_ids = [self._adapter_ids.pop(adapter) for adapter in sent]
            self.followers.send_all(DropAdapters(adapter_ids))

    def check(self) -> None:
        """Raises EngineError once a follower has failed."""
        self.followers.check()

    def _send_forward(
        self, layout: BatchLayout, adapters: BatchAdapters, deepstack: Deepstack
    ) -> None:
        """Starts a pass on each follower, and sends it the deepstack features of its layers."""
        adapter_ids = [self._adapter_id(adapter) for adapter in adapters]
        for other in self._follower_shards:
            layers_by_image = []
            features = []
            for image in deepstack:
                layer_numbers = [
                    number for number in image.by_layer if number in other.layer_numbers
                ]
                layers_by_image.append(layer_numbers)
                features += [image.by_layer[number] for number in layer_numbers]
            self.followers.send(other.rank, Forward(layout, adapter_ids, layers_by_image))
            for tensor in features:
                self._collectives.send(tensor, other.rank)

    def _adapter_id(self, adapter: Adapter) -> int:
        """Returns the id by which the followers know an adapter, after sending it if it is new.

        Followers never read an adapter's files, which may have changed since the leader did.
        """
        if adapter not in self._adapter_ids:
            adapter_id = next(self._unused_ids)
            self._adapter_ids[adapter] = adapter_id
            for other, names in zip(self._follower_shards, self._follower_modules, strict=True):
                changes = {name: adapter.changes[name] for name in adapter.changes if name in names}
                self.followers.send(other.rank, AddAdapter(adapter_id, changes))
        return self._adapter_ids[adapter]


@contextmanager
def _deferring_ctrl_c() -> Iterator[None]:
    """Makes Ctrl-C wait until the block ends, because it would leave the ranks out of step."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    interrupted_frames: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: interrupted_frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if interrupted_frames:
            handler(signal.SIGINT, interrupted_frames[0])


@contextmanager
def _limiting_threads(limit: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    if previous <= limit:
        yield
        return
    torch.set_num_threads(limit)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
