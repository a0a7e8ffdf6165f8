"""The modules whose weights are looked up rather than multiplied."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lorgnette.core.batch import Routing
from lorgnette.layers.loader import Loader
from lorgnette.lora.sites import Change
from lorgnette.ops.interface import Handle


class Parameter:
    """A bare tensor of a tower or connector, which runs under one adapter at a time."""

    def __init__(self, loader: Loader, name: str, *shape: int) -> None:
        self._site, self._device = loader.site(self, "bare", name, shape), loader.ops.device
        self.base = self.variant({name: Change()})

    def variant(self, changes: Mapping[str, Change]) -> Tensor:
        return self._site.weight(changes[self._site.name]).float().to(self._device)

    def __call__(self, routing: Routing) -> Tensor:
        value: Tensor = routing.choices(self)[0]
        return value


class Embedding:
    def __init__(self, loader: Loader, name: str, rows: int, width: int) -> None:
        self._name, self._device = name, loader.ops.device
        # In the checkpoint's own type, which loses nothing.
        self.base = Change(loader.site(self, "table", name, (rows, width)).read().to(self._device))

    def variant(self, changes: Mapping[str, Change]) -> Change:
        change, device = changes[self._name], self._device
        return Change(
            self.base.weight if change.weight is None else change.weight.to(device),
            [(down.to(device), up.to(device)) for down, up in change.terms],
            None if change.scale is None else change.scale.to(device),
        )

    def __call__(self, ids: Tensor, routing: Routing) -> Tensor:
        ids, (first, *others) = ids.to(self._device), routing.choices(self)
        rows = _look_up(first, ids)
        for slot, table in enumerate(others, 1):
            mine = routing.slots == slot
            rows[mine] = _look_up(table, ids[mine])
        return rows


def _look_up(table: Handle, ids: Tensor) -> Tensor:
    rows: Tensor = table.weight[ids].float()
    for down, up in table.terms:
        for amounts, direction in zip(
            down[:, ids], up.T, strict=True
        ):  # a matmul's sums would vary with the batch
            rows += torch.outer(amounts, direction)
    return rows if table.scale is None else rows * table.scale
