"""Process groups that belong to one engine: NCCL on GPUs and gloo on CPUs.

The public `init_process_group` sets up one group for the whole program. A program may hold several
engines, or use torch.distributed itself, so these groups are built directly. That takes private
names of torch: `_Options`, `_devices`, `_timeout`, `_group_start` and `_group_end`. All their uses
are in this file. They were tested with torch 2.11 to 2.14, the last two only against a fake NCCL.
"""

import os
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

_distributed: Any = torch.distributed  # Its type stubs lack the backends.

# Rank 0 should give up before torch does, because only it can name the cause.
_GRACE_SECONDS = 10
# With this mode NCCL cleans up after a fault. By default it would end the caller's program too.
_NCCL_CLEAN_UP_ONLY = "2"


class Work(Protocol):
    def wait(self) -> object: ...


class ProcessGroup(Protocol):
    """What the engine uses of `ProcessGroupNCCL` and `ProcessGroupGloo`."""

    def send(self, tensors: list[Tensor], destination: int, tag: int, /) -> Work: ...

    def recv(self, tensors: list[Tensor], source: int, tag: int, /) -> Work: ...

    def allreduce(self, tensors: list[Tensor], /) -> Work: ...

    def abort(self) -> None: ...

    def _group_start(self) -> None: ...

    def _group_end(self) -> None: ...


class Rendezvous:
    """A file through which the ranks find each other."""

    def __init__(self, path: Path, world_size: int, device: torch.device, timeout: float) -> None:
        self._store = _distributed.FileStore(str(path), world_size)
        self._device = device
        self._timeout = timedelta(seconds=timeout + _GRACE_SECONDS)

    def join(self, name: str, rank: int, size: int) -> ProcessGroup:
        """Joins the group of that name, in which this process has `rank` among `size` members."""
        if self._device.type == "cuda":
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", _NCCL_CLEAN_UP_ONLY)
            # NCCL's watchdog thread would otherwise raise a CUDA error, which aborts the program.
            os.environ.setdefault("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            backend = _distributed.ProcessGroupNCCL
            options = backend.Options()
        else:
            backend = _distributed.ProcessGroupGloo
            options = backend._Options()
            options._devices = [backend.create_device(hostname="127.0.0.1")]
        options._timeout = self._timeout
        store = _distributed.PrefixStore(name, self._store)
        group: ProcessGroup = backend(store, rank, size, options)
        return group


def abort_nccl_groups(groups: Sequence[ProcessGroup]) -> None:
    """Aborts all at once. One by one, an abort could wait for a kernel of the next group."""
    groups[0]._group_start()
    for group in groups:
        group.abort()
    groups[0]._group_end()
