"""The ops on our own CPU kernels (csrc/): 8-bit weights, a 16-bit KV cache, and results that ignore the batch."""

import os
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch  # before the kernels, so that they find its OpenMP runtime loaded
from torch import Tensor

import lorgnette.ops._kernels as kernels
from lorgnette.core.batch import BlockTables
from lorgnette.core.errors import InputError
from lorgnette.ops.interface import Activation, Handle, NumberFormat, Ops

LEVEL_VARIABLE = "LORGNETTE_CPU_LEVEL"
_LEVEL_NAMES = {"avx512": "AVX-512 VNNI", "avx2": "AVX2"}
_CAPTURED_ROWS = 128
_POOLED_VALUES = 1 << 19
_VALUES_AT_ONCE = 1 << 20  # weights of other types are widened to float32 in pieces of this size


def usable_levels() -> list[str]:
    """The instruction sets that this CPU can run, best first."""
    return [level.name for level in kernels.levels()]


def _array(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.numpy()


def _balance(parts: Sequence[Tensor]) -> Tensor:
    """A factor for each input that moves half of its column's size from the weights to the activations.

    Trained layers tend to meet their largest activations with their smallest weights, so this evens out both.
    A sample of rows is enough, and numpy sums them in one order on any number of threads.
    """
    stride = -(-sum(map(len, parts)) // 256)
    sample = np.concatenate([part[::stride].float().numpy() for part in parts])
    sizes = (np.einsum("ij,ij->j", sample, sample, dtype=np.float64) / len(sample)) ** 0.25
    return torch.from_numpy(np.clip((sizes + 1e-30) / (np.median(sizes) + 1e-30), 0.25, 4)).float()


class _Pool:
    """Reuses memory whose last tensor has gone, so that all layers work in the same few buffers, warm and mapped."""

    def __init__(self, kept: int | None = None) -> None:
        """`kept` bounds the spare buffers of each size."""
        self._spare: defaultdict[int, deque[Any]] = defaultdict(lambda: deque(maxlen=kept))

    def empty(self, rows: int, width: int) -> Tensor:
        size = 1 << (4 * rows * width).bit_length()  # numpy asks for huge pages from 4 MiB
        memory = self._spare[size].pop() if self._spare[size] else np.empty(size + 64, np.uint8)
        lease = np.ndarray((rows, width), np.float32, memory, -memory.ctypes.data % 64)
        weakref.finalize(lease, self._spare[size].append, memory)
        return torch.from_numpy(lease)


class Native(Ops):
    def __init__(self, level: str | None = None) -> None:
        usable = usable_levels()
        level = level or os.environ.get(LEVEL_VARIABLE) or usable[0]
        if level not in usable:
            raise InputError(
                f"{LEVEL_VARIABLE}={level} cannot run here. Unset it, or choose from {', '.join(usable)}."
            )
        self._level = kernels.levels()[usable.index(level)]
        self._pool = _Pool(kept=6)
        self._recorded: list[Any] | None = None
        name = _LEVEL_NAMES.get(level, level)
        self.description = f"native 8-bit CPU path ({name}, {torch.get_num_threads()} threads)"

    def matrix(
        self,
        parts: Sequence[Tensor],
        *,
        gated: bool = False,
        number_format: NumberFormat = NumberFormat.CAREFUL,
    ) -> Handle:
        balance, filled = _balance(parts), 0
        fast = number_format is NumberFormat.FAST
        matrix = kernels.Matrix(self._level, sum(map(len, parts)), balance.numpy(), gated, fast)
        for part in parts:
            if part.dtype == torch.bfloat16:
                matrix.fill_bfloat16(filled, part.contiguous().view(torch.uint16).numpy())
            else:
                for first in range(0, len(part), rows := -(-_VALUES_AT_ONCE // part.shape[1])):
                    matrix.fill(
                        filled + first, part[first : first + rows].float().contiguous().numpy()
                    )
            filled += len(part)
        return matrix

    def projection(
        self,
        matrix: Handle,
        low_rank: tuple[Tensor, Tensor] | None = None,
        scale: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Handle:
        down, up = (factor.contiguous() for factor in low_rank) if low_rank else (None, None)
        return kernels.Projection(matrix, *map(_array, (down, up, scale, bias)))

    def norm_weights(
        self, weight: Tensor, bias: Tensor | None, eps: float, *, centred: bool
    ) -> Handle:
        return kernels.Norm(_array(weight), _array(bias), eps, centred)

    def kv_cache(self, blocks: int, kv_heads: int, dim: int) -> Handle:
        return kernels.Cache(blocks, kv_heads, dim)

    def kv_bytes(self, kv_heads: int, dim: int) -> int:
        return 2 * kv_heads * (dim + -dim % 16) * 2

    def linear(
        self,
        x: Tensor,
        projections: Sequence[Handle],
        slots: Tensor | None = None,
        *,
        norms: Sequence[Handle] = (),
        activation: Activation = "none",
        cap: float = 0.0,
        residual: Tensor | None = None,
    ) -> Tensor:
        out = self._empty(len(x), projections[0].width)
        arrays = map(_array, (x, residual, out, slots))
        self._run(kernels.linear(*arrays, projections, norms, kernels.Activation[activation], cap))
        return out

    def norm(
        self,
        x: Tensor,
        norms: Sequence[Handle],
        slots: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        out = self._empty(*x.shape)
        self._run(self._level.norm(*map(_array, (x, residual, out, slots)), norms))
        return out

    def rotate(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        norms: Sequence[Handle] = (),
        slots: Tensor | None = None,
    ) -> None:
        self._run(self._level.rotate(*map(_array, (x, cos, sin, slots)), norms))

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
        out = self._empty(*q.shape)
        fast = number_format is NumberFormat.FAST
        self._run(self._level.attention(*map(_array, (q, k, v, out)), dim, scale, segments, fast))
        return out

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
        out = self._empty(*q.shape)
        layout = map(_array, (block_tables.starts, block_tables.lengths, block_tables.tables))
        self._run(
            self._level.paged_attention(
                *map(_array, (q, k, v, out)), cache, *layout, scale, cap, window
            )
        )
        return out

    def captured_rows(self, rows: int) -> int:
        return max(rows, _CAPTURED_ROWS)  # a replay computes only the rows that matter

    def capture(self, compute: Callable[[], Tensor]) -> Callable[[int], Tensor]:
        """A decoding step is some 200 small ops. Recorded, they cost one call from Python and one parallel region."""
        calls: list[Any] = []
        shared, pool = self._pool, _Pool()
        self._recorded, self._pool = calls, pool
        try:
            result = compute()
        finally:
            self._recorded, self._pool = None, shared

        def replay(
            rows: int, _owners: object = (compute, pool)
        ) -> Tensor:  # the calls hold bare pointers into these
            kernels.run(calls, rows)
            return result

        return replay

    def _empty(self, rows: int, width: int) -> Tensor:
        if (
            self._recorded is None and rows * width < _POOLED_VALUES
        ):  # a small result may be kept for long
            return torch.empty(rows, width, dtype=torch.float32)
        return self._pool.empty(rows, width)

    def _run(self, call: Any) -> None:
        if self._recorded is None:
            kernels.run([call])
        else:
            self._recorded.append(call)
