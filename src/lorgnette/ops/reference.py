"""Every op in plain float32 torch: the exact path, and the definition that faster backends are tested against."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from lorgnette.core.batch import BlockTables
from lorgnette.core.prompt import BLOCK
from lorgnette.ops.interface import Activation, Handle, NumberFormat, Ops

_ACTIVATIONS: dict[Activation, Callable[[Tensor, float], Tensor]] = {
    "none": lambda x, _: x,
    "silu": lambda x, _: functional.silu(x),
    "gelu": lambda x, _: functional.gelu(x),
    "gelu_tanh": lambda x, _: functional.gelu(x, approximate="tanh"),
    "soft_cap": lambda x, cap: cap * torch.tanh(x / cap),
}


@dataclass(frozen=True, eq=False)
class Matrix:
    weight: Tensor
    gated: bool


@dataclass(frozen=True, eq=False)
class Projection:
    matrix: Matrix
    low_rank: tuple[Tensor, Tensor] | None
    scale: Tensor | None
    bias: Tensor | None


@dataclass(frozen=True, eq=False)
class Norm:
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centred: bool

    def __call__(self, x: Tensor) -> Tensor:
        if self.centred:
            return functional.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)
        y = functional.rms_norm(x, x.shape[-1:], self.weight, self.eps)
        return y if self.bias is None else y + self.bias


def _per_row(
    x: Tensor, choices: Sequence[Callable[[Tensor], Tensor]], slots: Tensor | None
) -> Tensor:
    if len(choices) < 2:
        return choices[0](x) if choices else x
    if slots is None:
        raise ValueError("several choices of weights need a slot for each row")
    by_slot = torch.cat([choice(x[slots == slot]) for slot, choice in enumerate(choices)])
    return by_slot[slots.argsort(stable=True).argsort()]


class Reference(Ops):
    description = "exact float32 path (torch)"

    def matrix(
        self,
        parts: Sequence[Tensor],
        *,
        gated: bool = False,
        number_format: NumberFormat = NumberFormat.CAREFUL,
    ) -> Handle:
        return Matrix(torch.cat([part.float() for part in parts]), gated)

    def projection(
        self,
        matrix: Handle,
        low_rank: tuple[Tensor, Tensor] | None = None,
        scale: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Handle:
        return Projection(matrix, low_rank, scale, bias)

    def norm_weights(
        self, weight: Tensor, bias: Tensor | None, eps: float, *, centred: bool
    ) -> Handle:
        return Norm(weight, bias, eps, centred)

    def kv_cache(self, blocks: int, kv_heads: int, dim: int) -> Handle:
        return torch.empty(2, blocks, BLOCK, kv_heads, dim, dtype=torch.float32)

    def kv_bytes(self, kv_heads: int, dim: int) -> int:
        return 2 * kv_heads * dim * 4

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
        y = self._projected(self._normed(x, norms, slots), projections, slots)
        if projections[0].matrix.gated:
            gates, values = y.chunk(2, dim=1)
            y = _ACTIVATIONS[activation](gates, cap) * values
        else:
            y = _ACTIVATIONS[activation](y, cap)
        return y if residual is None else residual + y

    def norm(
        self,
        x: Tensor,
        norms: Sequence[Handle],
        slots: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        y = self._normed(x, norms, slots)
        return y if residual is None else residual + y

    def rotate(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        norms: Sequence[Handle] = (),
        slots: Tensor | None = None,
    ) -> None:
        a, b = self._normed(x.unflatten(1, (-1, 2 * cos.shape[1])), norms, slots).chunk(2, dim=2)
        cos, sin = cos[:, None], sin[:, None]
        x.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2).flatten(1))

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
        q, k, v = (
            x.unflatten(1, (-1, dim)).unflatten(0, (segments, -1)).transpose(1, 2)
            for x in (q, k, v)
        )
        y = functional.scaled_dot_product_attention(
            q, k, v, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
        return y.transpose(1, 2).flatten(2).flatten(0, 1)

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
        kv_heads, dim = cache.shape[-2:]
        results = []
        for (first, end), length, table in zip(
            pairwise(block_tables.starts.tolist()),
            block_tables.lengths.tolist(),
            block_tables.tables,
            strict=True,
        ):
            if first == end:
                continue
            positions = torch.arange(length - (end - first), length)
            for stored, fresh in zip(cache, (k, v), strict=True):
                stored[table[positions // BLOCK], positions % BLOCK] = fresh[first:end].unflatten(
                    1, (kv_heads, dim)
                )
            blocks = table[: -(-length // BLOCK)]
            keys, values = (
                stored.index_select(0, blocks).flatten(0, 1)[:length] for stored in cache
            )
            scores = (
                torch.einsum("qhgd,khd->hgqk", q[first:end].unflatten(1, (kv_heads, -1, dim)), keys)
                * scale
            )
            if cap:
                scores = cap * torch.tanh(scores / cap)
            distance = positions[:, None] - torch.arange(length)
            scores.masked_fill_((distance < 0) | (distance >= (window or length)), -torch.inf)
            results.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values).flatten(1))
        return torch.cat(results)

    def _normed(self, x: Tensor, norms: Sequence[Handle], slots: Tensor | None) -> Tensor:
        return _per_row(x, norms, slots)

    def _projected(self, x: Tensor, projections: Sequence[Handle], slots: Tensor | None) -> Tensor:
        return _per_row(x, [partial(self._apply, each) for each in projections], slots)

    def _apply(self, projection: Projection, x: Tensor) -> Tensor:
        y = self._product(x, projection.matrix.weight)
        if projection.low_rank is not None:
            down, up = projection.low_rank
            y += self._product(self._product(x, down), up)
        if projection.scale is not None:
            y *= projection.scale
        if projection.bias is not None:
            y += projection.bias
        return y

    def _product(self, x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight.T
