"""How tensors travel between the ranks."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lorgnette.engine.parallel.process_group import ProcessGroup, Rendezvous, abort_nccl_groups
from lorgnette.layers.decoder import AllReduce
from lorgnette.layers.shard import Shard

_TAG = 0  # Tensors between two ranks arrive in order, so they need no tags to tell them apart.


class Collectives:
    """One rank's connections to the others. All ranks must create theirs at the same time."""

    def __init__(self, shard: Shard, device: torch.device, scratch: Path, timeout: float) -> None:
        self._shard = shard
        self._device = device
        rendezvous = Rendezvous(scratch / "store", shard.world_size, device, timeout)
        self._world = rendezvous.join("all", shard.rank, shard.world_size)
        self._groups = [self._world]
        # Sums a tensor in place over the ranks of this stage. A stage of one rank needs none.
        self.all_reduce: AllReduce | None = None
        if shard.tp_size > 1:
            stage_group = rendezvous.join(
                str(shard.stage), shard.rank % shard.tp_size, shard.tp_size
            )
            self._groups.append(stage_group)
            self.all_reduce = partial(_all_reduce, stage_group)
        self._warm_up()

    def send(self, tensor: Tensor, rank: int) -> None:
        self._world.send([tensor.contiguous()], rank, _TAG).wait()

    def receive(self, *shape: int, source: int) -> Tensor:
        tensor = torch.empty(shape, dtype=torch.float32, device=self._device)
        self._world.recv([tensor], source, _TAG).wait()
        return tensor

    def run_pipeline(self, hidden_states: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """Takes rank 0's hidden states through every stage's `compute`, and back to rank 0.

        All ranks call this together. The other ranks receive their input, so their argument
        `hidden_states` only gives its shape.
        """
        rank = self._shard.rank
        stage_size = self._shard.tp_size
        last_stage_start = self._shard.world_size - stage_size  # the first rank of the last stage
        shape = hidden_states.shape

        if rank == 0:
            for peer in range(1, stage_size):
                self.send(hidden_states, peer)
        elif rank < stage_size:
            hidden_states = self.receive(*shape, source=0)
        else:
            hidden_states = self.receive(*shape, source=rank - stage_size)

        output = compute(hidden_states)
        if self._shard.pp_size == 1:
            return output

        if rank < last_stage_start:
            self.send(output, rank + stage_size)
        elif rank == last_stage_start:
            self.send(output, 0)
        if rank == 0:
            return self.receive(*shape, source=last_stage_start)
        return output

    def abort(self) -> None:
        """Ends all waits for other ranks, and may be called from any thread.

        gloo notices by itself that a peer has ended, but NCCL would keep waiting.
        """
        if self._device.type == "cuda":
            # After a lasting fault of the GPU this may fail too, which must not hide that fault.
            with suppress(RuntimeError):
                abort_nccl_groups(self._groups)

    def _warm_up(self) -> None:
        """Uses every connection once.

        NCCL connects two ranks when they first talk. That takes memory, and it cannot happen inside
        a CUDA graph.
        """
        probe = torch.zeros(1, device=self._device)
        if self._shard.rank == 0:
            for rank in range(1, self._shard.world_size):
                self.send(probe, rank)
        else:
            self.receive(1, source=0)
        self.run_pipeline(probe, self.all_reduce or torch.clone)


def _all_reduce(group: ProcessGroup, tensor: Tensor) -> Tensor:
    group.allreduce([tensor]).wait()
    return tensor
