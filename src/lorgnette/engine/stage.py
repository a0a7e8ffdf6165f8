"""One process's decoder layers at work: their KV caches, and the decoding steps that it has captured."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorgnette.core.adapter import Adapter
from lorgnette.core.batch import Batch, BlockTables, Deepstack, Routing
from lorgnette.core.prompt import BLOCK_SIZE
from lorgnette.layers.decoder import AllReduce, Layers
from lorgnette.ops.interface import Ops

Indices = NDArray[np.int32]
Adapters = tuple[Adapter, ...]


@dataclass(frozen=True)
class Layout:
    """A decoder pass without its activations, as plain data that can be sent to another process."""

    starts: Indices  # these three as in `BlockTables`
    lengths: Indices
    tables: Indices
    positions: Indices  # of each row
    slots: Indices
    replayed: bool  # through a capture, which has no place for an image's features


class Stage:
    def __init__(
        self,
        layers: Layers,
        ops: Ops,
        blocks: int,
        context: int,
        all_reduce: AllReduce | None = None,
    ) -> None:
        shard, config = layers.shard, layers.shard.config
        caches = [ops.kv_cache(blocks, shard.kv_heads, config.head_dim) for _ in shard.layers]
        self._compute, self._all_reduce = (
            partial(layers, caches=caches, all_reduce=all_reduce),
            all_reduce,
        )
        self._ops, self._width, self._table_width = ops, config.width, -(-context // BLOCK_SIZE)
        self._captures_steps = (
            ops.gpu or all_reduce is None
        )  # a CPU's capture has no room for a collective
        # A table, because torch's cosine may differ in the last bit with an angle's place in the batch.
        angles = torch.outer(torch.arange(context).float(), config.frequencies)
        self._cos, self._sin = angles.cos().to(ops.device), angles.sin().to(ops.device)
        self._captures: OrderedDict[tuple[int, Adapters], tuple[Batch, Callable[[int], Tensor]]] = (
            OrderedDict()
        )

    def run(self, layout: Layout, adapters: Adapters, x: Tensor, deepstack: Deepstack) -> Tensor:
        """Its last layer's output for every row, valid until the next run."""
        arrays = layout.starts, layout.lengths, layout.tables, layout.positions, layout.slots
        starts, lengths, tables, positions, slots = (
            torch.from_numpy(each).to(x.device) for each in arrays
        )
        cos, sin = self._cos.index_select(0, positions), self._sin.index_select(0, positions)
        if not (layout.replayed and self._captures_steps):
            return self._compute(
                Batch(
                    x,
                    cos,
                    sin,
                    BlockTables(starts, lengths, tables),
                    Routing(adapters, slots),
                    deepstack,
                )
            )

        rows, sequences = len(x), len(lengths)
        batch, replay = self._captured(self._ops.captured_rows(rows), adapters)
        block_tables = batch.block_tables
        block_tables.starts.fill_(rows)[: sequences + 1] = (
            starts  # the room to spare becomes empty sequences
        )
        block_tables.lengths.zero_()[:sequences] = lengths
        block_tables.tables[:sequences, : tables.shape[1]] = tables
        for buffer, values in (
            (batch.embeddings, x),
            (batch.cos, cos),
            (batch.sin, sin),
            (batch.routing.slots, slots),
        ):
            if buffer is not None:
                buffer[:rows] = values
        return replay(rows)[:rows]

    def forget(self, adapters: Collection[Adapter]) -> None:
        """Drops the captures that keep these alive."""
        for key in [
            key for key in self._captures if any(adapter in adapters for adapter in key[1])
        ]:
            del self._captures[key]

    def check(self) -> None:
        """Raises EngineError if it can no longer run, which only layers in other processes come to."""

    def _captured(self, rows: int, adapters: Adapters) -> tuple[Batch, Callable[[int], Tensor]]:
        if (key := (rows, adapters)) not in self._captures:
            floats = partial(torch.zeros, dtype=torch.float32, device=self._ops.device)
            indices = partial(floats, dtype=torch.int32)
            block_tables = BlockTables(
                indices(rows + 1), indices(rows), indices(rows, self._table_width)
            )
            cos, sin = floats(2, rows, self._cos.shape[1])
            batch = Batch(
                floats(rows, self._width), cos, sin, block_tables, Routing(adapters, indices(rows))
            )
            reduce = self._all_reduce and partial(
                _reduce_in, self._ops, self._all_reduce, floats(rows, self._width)
            )
            self._captures[key] = (
                batch,
                self._ops.capture(partial(self._compute, batch, all_reduce=reduce)),
            )
            if len(self._captures) > self._ops.captures:
                self._captures.popitem(last=False)
        self._captures.move_to_end(key)
        return self._captures[key]


def _reduce_in(ops: Ops, all_reduce: AllReduce, buffer: Tensor, x: Tensor) -> Tensor:
    """Between graphs, because NCCL cannot abort while a graph holds one of its collectives."""
    ops.uncaptured(partial(all_reduce, buffer.copy_(x)))
    return buffer
