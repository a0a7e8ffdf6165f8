"""The modules that own weights. Each keeps its own in `base`; an adapter may hold a variant of that for its rows."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lorgnette.core.batch import Routing
from lorgnette.layers.loader import Loader
from lorgnette.lora.sites import Change
from lorgnette.ops.interface import Activation, Handle, NumberFormat

_ALL = slice(0, None)


def _either(changed: Tensor | None, base: Tensor) -> Tensor:
    return base if changed is None else changed


class Norm:
    def __init__(
        self,
        loader: Loader,
        name: str,
        width: int,
        eps: float,
        *,
        centred: bool = False,
        plus_one: bool = False,
    ) -> None:
        """A LayerNorm, with a bias, if `centred`; else an RMSNorm."""
        self._ops, self._eps, self._centred = loader.ops, eps, centred
        self._offset = int(plus_one)
        self._site = loader.site(self, "plain", name, (width,), bias=centred)
        self.base = self.variant({name: Change()})

    def variant(self, changes: Mapping[str, Change]) -> Handle:
        change = changes[self._site.name]
        bias = self._site.bias if change.bias is None else change.bias
        weight = self._site.weight(change).float() + self._offset
        return self._ops.norm_weights(weight, bias, self._eps, centred=self._centred)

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
        number_format: NumberFormat = NumberFormat.CAREFUL,
        gain: float = 1.0,
        cap: float = 0.0,
        tied_to: str | None = None,
        rows: Sequence[slice] = (),
        columns: slice = _ALL,
    ) -> None:
        """`outputs` names the checkpoint's modules that share this input, with their widths; they run as one.

        A patch convolution gives its kernel's shape as `inputs`. The result is multiplied by `gain`, and
        soft-capped at `cap` unless that is 0. A shard keeps some `rows` of each module's weight, or else some
        `columns`, and then gives a part of a sum.
        """
        self._ops, self._norm, self._gain, self._cap = loader.ops, norm, gain, cap
        self._activation: Activation = "soft_cap" if cap else activation
        shape = (inputs,) if isinstance(inputs, int) else inputs
        self._sites = [
            loader.site(self, "linear", name, (width, *shape), bias=bias, tied_to=tied_to)
            for name, width in outputs.items()
        ]
        self._gated, self._number_format = gated, number_format
        self._rows, self._columns = rows or [_ALL] * len(outputs), columns
        if loader.holds:
            self._matrix = self._packed({})
            self.base = self.variant({})

    def variant(self, changes: Mapping[str, Change]) -> Handle:
        """Shares the base's matrix unless a weight is replaced outright: low-rank terms are never merged into it."""
        replaced = any(change.weight is not None for change in changes.values())
        scales, biases, terms = [], [], []
        for site, rows in zip(self._sites, self._rows, strict=True):
            change, ones = (
                changes.get(site.name, Change()),
                torch.ones(site.shape[0], dtype=torch.float32),
            )
            scales.append(_either(change.scale, ones)[rows])
            biases.append(_either(change.bias, _either(site.bias, 0 * ones))[rows])
            terms.append(
                (len(scales[-1]), [(down[:, self._columns], up[rows]) for down, up in change.terms])
            )
        scale, bias = torch.cat(scales) * self._gain, torch.cat(biases) * self._gain
        return self._ops.projection(
            self._packed(changes) if replaced else self._matrix,
            _stack(terms),
            scale if (scale != 1).any() else None,
            bias if bias.any() and not self._columns.start else None,  # a sum takes it once
        )

    def __call__(self, x: Tensor, routing: Routing, residual: Tensor | None = None) -> Tensor:
        projections, norms = routing.choices(self), routing.choices(self._norm)
        return self._ops.linear(
            x,
            projections,
            routing.slots,
            norms=norms,
            activation=self._activation,
            cap=self._cap,
            residual=residual,
        )

    def _packed(self, changes: Mapping[str, Change]) -> Handle:
        weights = (site.weight(changes.get(site.name, Change())).flatten(1) for site in self._sites)
        parts = [
            weight[rows, self._columns] for weight, rows in zip(weights, self._rows, strict=True)
        ]
        return self._ops.matrix(parts, gated=self._gated, number_format=self._number_format)


def _stack(
    slices: Sequence[tuple[int, Sequence[tuple[Tensor, Tensor]]]],
) -> tuple[Tensor, Tensor] | None:
    """One low-rank term for all slices, given each one's width and terms: its `up` is block-diagonal."""
    if not (downs := [down for _, terms in slices for down, _ in terms]):
        return None
    ups = [
        torch.cat([downs[0].new_zeros(width, 0), *(up for _, up in terms)], dim=1)
        for width, terms in slices
    ]
    return torch.cat(downs), torch.block_diag(*ups)
