"""The modules that own weights. Each keeps its own in `base`; an adapter may hold a variant of that for its rows."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lorgnette.core.batch import Routing
from lorgnette.layers.loader import Loader
from lorgnette.ops.interface import Activation


class Norm:
    def __init__(self, loader: Loader, name: str, width: int, eps: float, *, centred: bool = False) -> None:
        """A LayerNorm, with a bias, if `centred`; else an RMSNorm."""
        self._ops = loader.ops
        bias = loader.take(f"{name}.bias", width).float() if centred else None
        self.base = loader.ops.norm_weights(loader.take(f"{name}.weight", width).float(), bias, eps, centred=centred)

    def __call__(self, x: Tensor, routing: Routing, residual: Tensor | None = None) -> Tensor:
        return self._ops.norm(x, routing.choices(self), routing.slots, residual)


class Linear:
    """Every projection of tower, connector and decoder, with the norm before it and the activation after it."""

    def __init__(
        self,
        loader: Loader,
        outputs: Mapping[str, int],
        inputs: int | tuple[int, ...],
        *,
        bias: bool = False,
        norm: Norm | None = None,
        activation: Activation = "none",
        gated: bool = False,
        fast: bool = False,
        tied_to: str | None = None,
    ) -> None:
        """`outputs` names the checkpoint's modules that share this input, with their widths; they run as one.

        A patch convolution gives its kernel's shape as `inputs`. `tied_to` names the module to take the weight from
        when the checkpoint does not store it again.
        """
        self._ops, self._norm, self._activation = loader.ops, norm, activation
        shape = (inputs,) if isinstance(inputs, int) else inputs
        weights = [
            loader.take(f"{name if loader.has(f'{name}.weight') else tied_to or name}.weight", width, *shape).flatten(1)
            for name, width in outputs.items()
        ]
        biases = [loader.take(f"{name}.bias", width).float() for name, width in outputs.items() if bias]
        self.matrix = loader.ops.matrix(weights, gated=gated, fast=fast)
        self.base = loader.ops.projection(self.matrix, bias=torch.cat(biases) if bias else None)

    def __call__(self, x: Tensor, routing: Routing, residual: Tensor | None = None) -> Tensor:
        projections, norms = routing.choices(self), routing.choices(self._norm)
        return self._ops.linear(
            x, projections, routing.slots, norms=norms, activation=self._activation, residual=residual
        )


class Embedding:
    def __init__(self, loader: Loader, name: str, rows: int, width: int) -> None:
        self.base = loader.take(f"{name}.weight", rows, width)  # in the checkpoint's own type, which loses nothing

    def __call__(self, ids: Tensor, routing: Routing) -> Tensor:
        first, *others = routing.choices(self)
        rows: Tensor = first[ids].float()
        for slot, table in enumerate(others, 1):
            mine = routing.slots == slot
            rows[mine] = table[ids[mine]].float()
        return rows
