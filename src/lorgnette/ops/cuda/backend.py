"""Weights, keys and values in 16 bits, and float32 between ops. No op waits for the GPU, so a graph can hold any."""

import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from lorgnette.core.batch import BlockTables
from lorgnette.core.prompt import BLOCK
from lorgnette.ops.cuda.attention import paged_attention
from lorgnette.ops.cuda.graphs import Recorder
from lorgnette.ops.cuda.low_rank import finish_rows
from lorgnette.ops.interface import Handle, NumberFormat
from lorgnette.ops.reference import Matrix, Norm, Projection, Reference

_TABLES = 8192  # those of some dozens of sets of adapters


class Cuda(Reference):
    gpu = True
    captures = 64

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        """In Triton's interpreter the device is the CPU."""
        self.device, self._dtype, self._real = device, dtype, device.type == "cuda"
        place = torch.cuda.get_device_name(device) if self._real else "Triton's interpreter"
        self.description = f"CUDA path ({place}, {str(dtype).removeprefix('torch.')})"
        self._table = lru_cache(_TABLES)(partial(_upload, device))
        self._recorded: list[Tensor] | None = None  # the tables that the graph being captured reads
        self._recorder = Recorder(device) if self._real else None
        if self._real:
            gc.collect()  # the weights of a dropped engine
            torch.cuda.empty_cache()
            self._of_others = torch.cuda.memory_reserved(device)  # in this process

    def matrix(
        self,
        parts: Sequence[Tensor],
        *,
        gated: bool = False,
        number_format: NumberFormat = NumberFormat.CAREFUL,
    ) -> Handle:
        return Matrix(torch.cat([part.to(self.device, self._dtype) for part in parts]), gated)

    def projection(
        self,
        matrix: Handle,
        low_rank: tuple[Tensor, Tensor] | None = None,
        scale: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Handle:
        if low_rank is not None:
            down, up = (
                each.contiguous().to(self.device, self._dtype)
                for each in (low_rank[0], low_rank[1].T)
            )
            low_rank = down, up.T
        return Projection(matrix, low_rank, self._placed(scale), self._placed(bias))

    def norm_weights(
        self, weight: Tensor, bias: Tensor | None, eps: float, *, centred: bool
    ) -> Handle:
        return Norm(weight.to(self.device), self._placed(bias), eps, centred)

    def kv_cache(self, blocks: int, kv_heads: int, dim: int) -> Handle:
        return torch.empty(2, blocks, BLOCK, kv_heads, dim, dtype=self._dtype, device=self.device)

    def kv_bytes(self, kv_heads: int, dim: int) -> int:
        return 2 * kv_heads * dim * self._dtype.itemsize

    def spare_bytes(self, share: float) -> int | None:
        if not self._real:
            return None
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        return min(
            free, int(share * total) - torch.cuda.memory_reserved(self.device) + self._of_others
        )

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
        q, k, v = (each.to(self._dtype) for each in (q, k, v))
        return super().attention(q, k, v, dim, scale, segments=segments).float()

    def paged_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Handle,
        block_tables: BlockTables,
        scale: float,
        cap: float,
        window: int,
    ) -> Tensor:
        with self._current():
            return paged_attention(q, k, v, cache, block_tables, scale, cap, window)

    def captured_rows(self, rows: int) -> int:
        return 1 << (rows - 1).bit_length()  # a replay computes them all

    def capture(self, compute: Callable[[], Tensor]) -> Callable[[int], Tensor]:
        if self._recorder is None:
            return super().capture(compute)
        tables: list[Tensor] = []
        self._recorded = tables
        try:
            with self._current():
                compute()  # compiles the kernels and uploads the tables, which a capture cannot do
                actions, result = self._recorder.record(compute)
        finally:
            self._recorded = None

        def replay(
            rows: int, _owners: object = (compute, tables)
        ) -> Tensor:  # the graphs hold bare pointers
            with self._current():
                for action in actions:
                    action()
            return result

        return replay

    def uncaptured(self, action: Callable[[], object]) -> None:
        (self._recorder.between if self._recorder else super().uncaptured)(action)

    def _normed(self, x: Tensor, norms: Sequence[Handle], slots: Tensor | None) -> Tensor:
        if len(norms) < 2 or slots is None:
            return super()._normed(x, norms, slots)

        def by_row(vectors: list[Tensor]) -> Tensor:
            return torch.stack(vectors).index_select(0, slots).view(len(x), *[1] * (x.ndim - 2), -1)

        y: Tensor = replace(norms[0], weight=None, bias=None)(x) * by_row(
            [norm.weight for norm in norms]
        )
        return y if norms[0].bias is None else y + by_row([norm.bias for norm in norms])

    def _projected(self, x: Tensor, projections: Sequence[Handle], slots: Tensor | None) -> Tensor:
        x = x.to(self._dtype).contiguous()
        if len(projections) < 2 or slots is None:
            return super()._projected(x, projections, slots)
        first = projections[0].matrix
        y = self._product(x, first.weight)
        for slot, projection in enumerate(projections):
            if projection.matrix is not first:  # an adapter has replaced the whole weight
                y = torch.where(
                    (slots == slot)[:, None], self._product(x, projection.matrix.weight), y
                )
        table = self._table(lines := tuple(map(_line, projections)))
        if self._recorded is not None:
            self._recorded.append(table)
        with self._current():
            finish_rows(x, y, slots, table, max(line[0] for line in lines))
        return y

    def _product(self, x: Tensor, weight: Tensor) -> Tensor:
        x = x.to(self._dtype)
        if self._real and self._dtype != torch.float32:
            return torch.mm(x, weight.T, out_dtype=torch.float32)
        return x.float() @ weight.float().T  # the same sums, which a CPU has no op for

    def _placed(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.contiguous().to(self.device)

    def _current(self) -> AbstractContextManager[object]:
        """Triton and graphs launch on the calling thread's GPU, wherever their tensors are."""
        return torch.cuda.device(self.device.index if self._real else -1)


def _line(projection: Projection) -> tuple[int, ...]:
    tensors = (*(projection.low_rank or (None, None)), projection.scale, projection.bias)
    rank = len(projection.low_rank[0]) if projection.low_rank else 0
    return rank, *(0 if each is None else each.data_ptr() for each in tensors)


def _upload(device: torch.device, lines: tuple[tuple[int, ...], ...]) -> Tensor:
    return torch.tensor(lines).to(device)
