"""The layers whose weights are looked up rather than multiplied."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from lorgnette.core.adapter import LowRank, WeightChange
from lorgnette.core.batch import Routing
from lorgnette.layers.loader import Loader
from lorgnette.ops.interface import Matrix, Ops
from lorgnette.ops.transfer import upload


class Parameter:
    """A bare tensor of a tower or a connector."""

    def __init__(self, loader: Loader, name: str, shape: tuple[int, ...]) -> None:
        self._device = loader.ops.device
        self._site = loader.site(self, "parameter", name, shape)
        if loader.with_weights:
            self.base = self.variant({name: WeightChange()})

    def variant(self, changes: Mapping[str, WeightChange]) -> Tensor:
        return self._site.weight(changes[self._site.name]).float().to(self._device)

    def __call__(self, routing: Routing) -> Tensor:
        """Returns the tensor. There is only one, since images are encoded an adapter at a time."""
        return routing.weights_for(self)[0]


@dataclass(frozen=True)
class MatrixRows:
    """A tied head's matrix, indexed as the table of embeddings that it was made of."""

    ops: Ops
    matrix: Matrix

    def __getitem__(self, ids: Tensor) -> Tensor:
        return self.ops.matrix_rows(self.matrix, ids)


class EmbeddingTable(NamedTuple):
    """An embedding's weights on their device. The fields mean what they do in a `WeightChange`."""

    weight: Tensor | MatrixRows  # A tensor is in the checkpoint's own dtype, which loses nothing.
    terms: list[LowRank]
    scale: Tensor | None

    def look_up(self, ids: Tensor) -> Tensor:
        rows = self.weight[ids].float()
        # The low-rank terms are added one rank at a time. A matrix product would sum in an order
        # that depends on the batch, and a request's result must not.
        for down, up in self.terms:
            for coefficients, direction in zip(down[:, ids], up.T, strict=True):
                rows += torch.outer(coefficients, direction)
        if self.scale is None:
            return rows
        return rows * self.scale


class Embedding:
    """A table of token or position embeddings."""

    def __init__(
        self,
        loader: Loader,
        name: str,
        num_embeddings: int,
        width: int,
        *,
        tied_head: str | None = None,
    ) -> None:
        self._device = loader.ops.device
        self._site = loader.site(
            self, "embedding", name, (num_embeddings, width), tied_head=tied_head
        )
        if loader.with_weights:
            weight = self._site.read_weight().to(self._device)
            self.base = EmbeddingTable(weight, terms=[], scale=None)

    def replace_weight(self, rows: MatrixRows) -> None:
        """Frees the base model's table, whose rows another layer can give."""
        self.base = self.base._replace(weight=rows)

    def variant(self, changes: Mapping[str, WeightChange]) -> EmbeddingTable:
        change = changes[self._site.name]
        weight = self.base.weight
        if change.weight is not None:
            weight = change.weight.to(self._device)
        terms = [LowRank(down.to(self._device), up.to(self._device)) for down, up in change.terms]
        scale = None
        if change.scale is not None:
            scale = change.scale.to(self._device)
        return EmbeddingTable(weight, terms, scale)

    def __call__(self, ids: Tensor, routing: Routing) -> Tensor:
        if ids.device != self._device:
            (ids,) = upload([ids], self._device)
        tables = routing.weights_for(self)
        # Every row is looked up in the first slot's table, and the other slots overwrite theirs.
        rows = tables[0].look_up(ids)
        for slot in range(1, len(tables)):
            in_slot = cast(Tensor, routing.lora_slots) == slot
            if ids.is_cuda:  # To select by a mask, the host would have to wait for the GPU.
                rows = torch.where(in_slot[:, None], tables[slot].look_up(ids), rows)
            else:
                rows[in_slot] = tables[slot].look_up(ids[in_slot])
        return rows
