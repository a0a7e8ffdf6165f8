"""The CUDA backend: the reference's ops, with other matmuls and Triton kernels.

Keys, values and all weights but those of 4 bits are in the chosen type, usually of 16 bits.
Activations are float32 between ops. No op waits for the GPU, so a CUDA graph can hold any of them.
"""

import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from lorgnette.core.batch import BlockTables
from lorgnette.core.four_bit import Weight, to_floats
from lorgnette.core.prompt import BLOCK_SIZE
from lorgnette.ops.cuda.attention import paged_attention
from lorgnette.ops.cuda.four_bit import FourBitMatrix, multiply_four_bits, upload_four_bits
from lorgnette.ops.cuda.graphs import Action, GraphRecorder
from lorgnette.ops.cuda.low_rank import SlotEntry, apply_slot_weights
from lorgnette.ops.four_bit import ChunkArranger
from lorgnette.ops.interface import KVCache, Matrix, NormWeights, NumberFormat, Projection, Replay
from lorgnette.ops.reference import Reference, TorchMatrix, TorchNorm, TorchProjection

# Each linear layer has a table of addresses for each set of adapters that share a batch. This many
# are enough for some dozens of sets.
_MAX_CACHED_TABLES = 8192


@dataclass(frozen=True, eq=False)
class _CapturedGraphs:
    """The graphs of a capture, and the actions between them. Calling it replays them."""

    device: torch.device
    actions: list[Action]
    result: Tensor
    # The graphs hold bare pointers into the tensors of these two, which must therefore stay alive.
    compute: Callable[[], Tensor]
    tables: list[Tensor]

    def __call__(self, rows: int) -> Tensor:
        with _use_device(self.device):
            for action in self.actions:
                action()
        return self.result


class Cuda(Reference):
    gpu = True
    captures = 64

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        """In Triton's interpreter the device is the CPU."""
        self.device = device
        self._dtype = dtype
        self._arranger = ChunkArranger()
        self._on_gpu = device.type == "cuda"
        # Returns the table of addresses for some slots, and uploads it only the first time.
        self._table = lru_cache(_MAX_CACHED_TABLES)(partial(_upload_table, device))
        # During a capture, this collects the tables that the graphs read.
        self._captured_tables: list[Tensor] | None = None
        self._recorder: GraphRecorder | None = None
        device_name = "Triton's interpreter"
        if self._on_gpu:
            device_name = torch.cuda.get_device_name(device)
            self._recorder = GraphRecorder(device)
            # What this process has reserved already is not this backend's. The weights of an engine
            # that has been dropped are freed first, so that they are not counted.
            gc.collect()
            torch.cuda.empty_cache()
            self._reserved_by_others = torch.cuda.memory_reserved(device)
        self.description = f"CUDA path ({device_name}, {str(dtype).removeprefix('torch.')})"

    def matrix(
        self,
        parts: Sequence[Weight],
        *,
        gated: bool = False,
        number_format: NumberFormat = NumberFormat.CAREFUL,
    ) -> Matrix:
        chunked = self._arranger.arrange(parts)
        if chunked is not None:
            return Matrix(upload_four_bits(chunked, self.device, gated=gated))
        weight = torch.cat([to_floats(part).to(self.device, self._dtype) for part in parts])
        return Matrix(TorchMatrix(weight, gated))

    def projection(
        self,
        matrix: Matrix,
        low_rank: tuple[Tensor, Tensor] | None = None,
        scale: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Projection:
        if low_rank is not None:
            down, up = low_rank
            down = down.contiguous().to(self.device, self._dtype)
            # `up` keeps its shape, but its memory is laid out as (rank, outputs) for the kernel.
            up = up.T.contiguous().to(self.device, self._dtype).T
            low_rank = (down, up)
        return super().projection(matrix, low_rank, self._to_device(scale), self._to_device(bias))

    def norm_weights(
        self, weight: Tensor, bias: Tensor | None, eps: float, *, centred: bool
    ) -> NormWeights:
        return NormWeights(TorchNorm(weight.to(self.device), self._to_device(bias), eps, centred))

    def kv_cache(self, blocks: int, kv_heads: int, dim: int) -> KVCache:
        shape = (2, blocks, BLOCK_SIZE, kv_heads, dim)
        return KVCache(torch.empty(shape, dtype=self._dtype, device=self.device))

    def kv_bytes(self, kv_heads: int, dim: int) -> int:
        return 2 * kv_heads * dim * self._dtype.itemsize

    def spare_bytes(self, share: float) -> int | None:
        if not self._on_gpu:
            return None
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        used = torch.cuda.memory_reserved(self.device) - self._reserved_by_others
        return min(free, int(share * total) - used)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dim: int,
        scale: float,
        *,
        segments: int = 1,
        number_format: NumberFormat = NumberFormat.CAREFUL,
    ) -> Tensor:
        q = q.to(self._dtype)
        k = k.to(self._dtype)
        v = v.to(self._dtype)
        return super().attention(q, k, v, dim, scale, segments=segments).float()

    def paged_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: KVCache,
        block_tables: BlockTables,
        scale: float,
        cap: float,
        window: int,
    ) -> Tensor:
        with _use_device(self.device):
            return paged_attention(q, k, v, cast(Tensor, cache), block_tables, scale, cap, window)

    def captured_rows(self, rows: int) -> int:
        """A graph computes all of its rows, so there is a size for each power of two."""
        return 1 << (rows - 1).bit_length()

    def capture(self, compute: Callable[[], Tensor]) -> Replay:
        if self._recorder is None:
            return super().capture(compute)
        tables: list[Tensor] = []
        self._captured_tables = tables
        try:
            with _use_device(self.device):
                # A first run compiles the kernels and uploads the tables, which a capture cannot.
                compute()
                actions, result = self._recorder.record(compute)
        finally:
            self._captured_tables = None
        return _CapturedGraphs(self.device, actions, result, compute, tables)

    def uncaptured(self, action: Callable[[], object]) -> None:
        if self._recorder is None:
            action()
        else:
            self._recorder.run_between_graphs(action)

    def _normalize(self, x: Tensor, norms: Sequence[TorchNorm], slots: Tensor | None) -> Tensor:
        """Gathers weights for each row, because selecting rows by slot would wait for the GPU."""
        if len(norms) < 2 or slots is None:
            return super()._normalize(x, norms, slots)

        def by_row(vectors: list[Tensor]) -> Tensor:
            rows = torch.stack(vectors).index_select(0, slots)
            if x.ndim == 3:  # All heads of a row share its vector.
                return rows[:, None]
            return rows

        # The slots differ only in their weights, so the first gives the kind of norm for all.
        first = norms[0]
        if first.centred:
            y = functional.layer_norm(x, x.shape[-1:], eps=first.eps)
        else:
            y = functional.rms_norm(x, x.shape[-1:], eps=first.eps)
        y = y * by_row([norm.weight for norm in norms])
        if first.bias is None:
            return y
        return y + by_row([cast(Tensor, norm.bias) for norm in norms])

    def _project(
        self, x: Tensor, projections: Sequence[TorchProjection], slots: Tensor | None
    ) -> Tensor:
        """Multiplies all rows by the shared matrix, then applies what each slot has of its own."""
        x = x.to(self._dtype).contiguous()
        if len(projections) < 2 or slots is None:
            return super()._project(x, projections, slots)

        shared_matrix = projections[0].matrix
        y = self._multiply(x, shared_matrix)
        for slot, projection in enumerate(projections):
            if projection.matrix is not shared_matrix:  # An adapter has replaced the whole weight.
                in_slot = (slots == slot)[:, None]
                y = torch.where(in_slot, self._multiply(x, projection.matrix), y)

        entries = tuple(_slot_entry(projection) for projection in projections)
        table = self._table(entries)
        if self._captured_tables is not None:
            self._captured_tables.append(table)
        max_rank = max(entry.rank for entry in entries)
        with _use_device(self.device):
            apply_slot_weights(x, y, slots, table, max_rank)
        return y

    def _multiply(self, x: Tensor, matrix: TorchMatrix) -> Tensor:
        if not isinstance(matrix, FourBitMatrix):
            return super()._multiply(x, matrix)
        with _use_device(self.device):
            return multiply_four_bits(x, matrix)

    def _matmul(self, x: Tensor, weight: Tensor) -> Tensor:
        x = x.to(self._dtype)
        if self._on_gpu and self._dtype != torch.float32:
            return torch.mm(x, weight.T, out_dtype=torch.float32)
        # A CPU has no op with 16-bit operands and a float32 result, but this gives the same sums.
        return x.float() @ weight.float().T

    def _to_device(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        return tensor.contiguous().to(self.device)


def _use_device(device: torch.device) -> AbstractContextManager[object]:
    """Makes `device` the calling thread's current GPU.

    Triton kernels and graphs are launched on the current GPU, wherever their tensors are.
    """
    if device.type != "cuda":
        return torch.cuda.device(-1)  # A negative index changes nothing.
    return torch.cuda.device(device.index)


def _slot_entry(projection: TorchProjection) -> SlotEntry:
    scale = _address(projection.scale)
    bias = _address(projection.bias)
    if projection.low_rank is None:
        return SlotEntry(rank=0, down=0, up=0, scale=scale, bias=bias)
    down, up = projection.low_rank
    return SlotEntry(len(down), down.data_ptr(), up.data_ptr(), scale, bias)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _upload_table(device: torch.device, entries: tuple[SlotEntry, ...]) -> Tensor:
    return torch.tensor(entries).to(device)
