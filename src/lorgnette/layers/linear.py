"""The one linear layer of tower, connector and decoder."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lorgnette.core.adapter import LowRank, WeightChange
from lorgnette.core.batch import Routing
from lorgnette.core.rounding import Rounding
from lorgnette.layers.loader import Loader
from lorgnette.layers.norm import Norm
from lorgnette.ops.interface import Activation, Matrix, NumberFormat, Projection

_ALL = slice(0, None)


class Linear:
    """A projection, fused with the norm before it and the activation after it."""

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
        rounding: Rounding | None = None,
        multiplier: float = 1.0,
        soft_cap: float = 0.0,
        tied_to: str | None = None,
        output_slices: Sequence[slice] = (),
        input_slice: slice = _ALL,
    ) -> None:
        """Loads the checkpoint's modules that share one input, to run them as one matrix.

        Args:
            outputs: The name and the output width of each module.
            inputs: The input width, or the shape of the kernel for a patch convolution.
            gated: The first module's outputs are activated and multiply the second module's.
            rounding: Makes 4-bit weights of the modules' floats, before a shard takes its part.
            multiplier: A constant factor on the projection, before any activation.
            soft_cap: Unless it is 0, the activation is `soft_cap * tanh(x / soft_cap)`, and
                `activation` must be left out.
            tied_to: The module whose weight is used if the checkpoint has none for this one.
            output_slices: The outputs of each module that this shard keeps, as in vLLM's
                ColumnParallelLinear.
            input_slice: The inputs that this shard keeps, as in vLLM's RowParallelLinear. The
                result must then be summed over the shards.
        """
        self._ops = loader.ops
        self._norm = norm
        self._activation: Activation = "soft_cap" if soft_cap else activation
        self._gated = gated
        self._number_format = number_format
        self._multiplier = multiplier
        self._soft_cap = soft_cap
        self._output_slices = output_slices or [_ALL] * len(outputs)
        self._input_slice = input_slice

        input_shape = (inputs,) if isinstance(inputs, int) else inputs
        self._sites = [
            loader.site(
                self,
                "linear",
                name,
                (width, *input_shape),
                bias=bias,
                tied_to=tied_to,
                rounding=rounding,
            )
            for name, width in outputs.items()
        ]
        if loader.with_weights:
            self.base_matrix = self._matrix({})
            self.base = self.variant({})

    def __call__(self, x: Tensor, routing: Routing, residual: Tensor | None = None) -> Tensor:
        """Returns `activation(projection(norm(x)))`, plus `residual` if that is given."""
        return self._ops.linear(
            x,
            routing.weights_for(self),
            routing.lora_slots,
            norms=routing.weights_for(self._norm),
            activation=self._activation,
            cap=self._soft_cap,
            residual=residual,
        )

    def inner(self, x: Tensor, routing: Routing) -> Tensor:
        """Returns what a call does, but perhaps in 16 bits, for the next `Linear` alone to read."""
        return self._ops.inner_linear(
            x,
            routing.weights_for(self),
            routing.lora_slots,
            norms=routing.weights_for(self._norm),
            activation=self._activation,
            cap=self._soft_cap,
        )

    def variant(self, changes: Mapping[str, WeightChange]) -> Projection:
        """Builds an adapter's projection.

        Low-rank terms are never merged into the matrix, so the base model's matrix is shared
        unless the adapter replaces a whole weight.
        """
        if any(change.weight is not None for change in changes.values()):
            matrix = self._matrix(changes)
        else:
            matrix = self.base_matrix
        low_rank = self._low_rank(changes)
        return self._ops.projection(matrix, low_rank, self._scale(changes), self._bias(changes))

    def _matrix(self, changes: Mapping[str, WeightChange]) -> Matrix:
        """Reads the weights and has the backend prepare them, which may quantize them."""
        parts = []
        for site, kept in zip(self._sites, self._output_slices, strict=True):
            weight = site.matrix(changes.get(site.name, WeightChange()))
            parts.append(weight[kept, self._input_slice])
        return self._ops.matrix(parts, gated=self._gated, number_format=self._number_format)

    def _low_rank(self, changes: Mapping[str, WeightChange]) -> LowRank | None:
        """Joins the terms of all the modules into one, whose `up` is block-diagonal."""
        if not any(change.terms for change in changes.values()):
            return None
        downs = []
        up_blocks = []
        for site, kept in zip(self._sites, self._output_slices, strict=True):
            # A module without terms still needs its rows in `up`, as a block of no columns.
            ups = [torch.zeros(site.shape[0], 0, dtype=torch.float32)]
            for term in changes.get(site.name, WeightChange()).terms:
                downs.append(term.down[:, self._input_slice])
                ups.append(term.up)
            up_blocks.append(torch.cat(ups, dim=1)[kept])
        return LowRank(torch.cat(downs), torch.block_diag(*up_blocks))

    def _scale(self, changes: Mapping[str, WeightChange]) -> Tensor | None:
        """Returns the factor on each output, or None if they are all 1."""
        parts = []
        for site, kept in zip(self._sites, self._output_slices, strict=True):
            scale = changes.get(site.name, WeightChange()).scale
            if scale is None:
                scale = torch.ones(site.shape[0], dtype=torch.float32)
            parts.append(scale[kept])
        scale = torch.cat(parts) * self._multiplier
        if (scale == 1).all():
            return None
        return scale

    def _bias(self, changes: Mapping[str, WeightChange]) -> Tensor | None:
        """Returns what is added to each output, or None if nothing is."""
        # The results of shards that split the inputs are summed, so only the first adds the bias.
        if self._input_slice.start > 0:
            return None
        parts = []
        for site, kept in zip(self._sites, self._output_slices, strict=True):
            bias = site.bias(changes.get(site.name, WeightChange()))
            if bias is None:
                bias = torch.zeros(site.shape[0], dtype=torch.float32)
            parts.append(bias[kept])
        bias = torch.cat(parts) * self._multiplier
        if not bias.any():
            return None
        return bias
