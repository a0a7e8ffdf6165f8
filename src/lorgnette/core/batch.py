"""The tensors of one pass. Everything about a request travels in these; models hold only weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lorgnette.core.adapter import NO_ADAPTER, Adapter


class DeepstackImage(NamedTuple):
    """What one image adds to the hidden states between decoder layers."""

    rows: Tensor  # the indices of the batch's rows that belong to the image
    by_layer: Mapping[int, Tensor]  # added to those rows before the layer of that number


Deepstack = Sequence[DeepstackImage]


class Module(Protocol):
    base: Any


@dataclass(frozen=True, eq=False)
class Routing:
    """Which adapter each row takes."""

    adapters: tuple[Adapter, ...] = (NO_ADAPTER,)
    slots: Tensor | None = None  # int32 indices into `adapters`; not needed when there is only one

    def choices(self, module: Module | None) -> list[Any]:
        """A module's weights by slot, or just one if all rows agree."""
        if module is None:
            return []
        chosen = [adapter.variants.get(module, module.base) for adapter in self.adapters]
        return chosen[:1] if all(weights is chosen[0] for weights in chosen) else chosen

    def select(self, rows: Tensor | slice) -> "Routing":
        return self if self.slots is None else Routing(self.adapters, self.slots[rows])


@dataclass(frozen=True, eq=False)
class Features:
    """An encoded image: a row for each of its plan's embedded tokens."""

    embeddings: Tensor  # replace the tokens' own
    deepstack: Mapping[int, Tensor] = field(
        default_factory=dict
    )  # added before the decoder layer of that number

    @classmethod
    def of(cls, rows: Tensor, layers: Sequence[int]) -> "Features":
        """From one matrix: the embeddings, or else, side by side, what is added at each of `layers` to zeros."""
        if not layers:
            return cls(rows)
        streams = rows.chunk(len(layers), dim=1)
        return cls(torch.zeros_like(streams[0]), dict(zip(layers, streams, strict=True)))

    def matrix(self) -> Tensor:
        """The inverse of `of`."""
        return torch.cat(list(self.deepstack.values()) or [self.embeddings], dim=1)

    def __len__(self) -> int:
        return len(self.embeddings)

    def __getitem__(self, rows: slice) -> "Features":
        return Features(
            self.embeddings[rows], {layer: added[rows] for layer, added in self.deepstack.items()}
        )

    @property
    def nbytes(self) -> int:
        return self.embeddings.nbytes + sum(added.nbytes for added in self.deepstack.values())


@dataclass(frozen=True, eq=False)
class BlockTables:
    """Where the sequences of a batch keep their keys and values. All int32."""

    starts: Tensor  # each sequence's first row, then the row count
    lengths: Tensor  # its tokens, with those of this batch, which are the last
    tables: Tensor  # its blocks


@dataclass(frozen=True, eq=False)
class Batch:
    embeddings: Tensor
    cos: Tensor  # of each row's position
    sin: Tensor
    block_tables: BlockTables
    routing: Routing
    deepstack: Deepstack = ()
