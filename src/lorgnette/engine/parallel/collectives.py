"""Tensors between ranks, by NCCL on GPUs and gloo on CPUs.

The groups are private, so a program may hold several engines, or use torch.distributed itself.
"""

import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lorgnette.layers.decoder import AllReduce
from lorgnette.layers.shard import Shard

distributed: Any = torch.distributed  # its backends are not in its stubs


class Collectives:
    def __init__(self, shard: Shard, device: torch.device, scratch: Path, patience: float) -> None:
        """All ranks call this together."""
        self._shard, self._device = shard, device
        store = distributed.FileStore(str(scratch / "store"), shard.ranks)
        self._groups = [_group(store, "all", shard.rank, shard.ranks, device, patience)]
        if shard.tensor > 1:
            self._groups.append(
                _group(
                    store,
                    str(shard.stage),
                    shard.rank % shard.tensor,
                    shard.tensor,
                    device,
                    patience,
                )
            )
        self._open()

    def _open(self) -> None:
        """NCCL connects two ranks when they first talk, which takes memory and cannot happen inside a graph."""
        x = torch.zeros(1, device=self._device)
        if self._shard.rank:
            self.receive(1, source=0)
        else:
            for rank in range(1, self._shard.ranks):
                self.send(x, rank)
        self.relay(x, self.all_reduce or torch.clone)

    @property
    def all_reduce(self) -> AllReduce | None:
        return self._all_reduce if self._shard.tensor > 1 else None

    def send(self, x: Tensor, rank: int) -> None:
        self._groups[0].send([x.contiguous()], rank, 0).wait()

    def receive(self, *shape: int, source: int) -> Tensor:
        x = torch.empty(shape, dtype=torch.float32, device=self._device)
        self._groups[0].recv([x], source, 0).wait()
        return x

    def relay(self, x: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """Takes rank 0's `x` through each stage's `compute` and back to it. Of the others' only the shape counts."""
        rank, ranks, tensor = self._shard.rank, self._shard.ranks, self._shard.tensor
        if rank:
            x = self.receive(*x.shape, source=max(0, rank - tensor))
        else:
            for peer in range(1, tensor):
                self.send(x, peer)
        y, last = compute(x), ranks - tensor
        if rank < last:
            self.send(y, rank + tensor)
        elif 0 < rank == last:
            self.send(y, 0)
        return self.receive(*x.shape, source=last) if rank == 0 < last else y

    def abort(self) -> None:
        """From any thread. gloo sees a peer's end by itself, but NCCL would wait on."""
        if self._device.type == "cuda":
            self._groups[
                0
            ]._group_start()  # as one, or an abort could wait for a kernel of the next group
            for group in self._groups:
                group.abort()
            self._groups[0]._group_end()

    def _all_reduce(self, x: Tensor) -> Tensor:
        self._groups[1].allreduce([x]).wait()
        return x


def _group(
    store: Any, name: str, rank: int, size: int, device: torch.device, patience: float
) -> Any:
    backend = (
        distributed.ProcessGroupNCCL if device.type == "cuda" else distributed.ProcessGroupGloo
    )
    if device.type == "cuda":
        os.environ.setdefault(
            "TORCH_NCCL_ASYNC_ERROR_HANDLING", "2"
        )  # a fault must not end the caller's program
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        options = backend.Options()
    else:
        options = backend._Options()
        options._devices = [backend.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(
        seconds=patience + 10
    )  # rank 0 gives up first, and names the cause
    return backend(distributed.PrefixStore(name, store), rank, size, options)
