"""A loaded adapter, as the layers and caches see it. `lorgnette.lora` tells how one is made."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

Weights_co = TypeVar("Weights_co", covariant=True)


class LowRank(NamedTuple):
    """The term `up @ down @ x` that LoRA adds to a layer's output."""

    down: Tensor  # PEFT's lora_A, of shape (rank, inputs)
    up: Tensor  # PEFT's lora_B times its scaling, of shape (outputs, rank)


@dataclass
class WeightChange:
    """What a stack of adapters makes of one module: `scale * (weight @ x + terms) + bias`.

    A field that is None stays as the base model has it. An embedding table counts as the map from
    a row's number to that row, so its `down` has a column for each of its rows.
    """

    weight: Tensor | None = None  # in the shape of the base model's weight
    terms: list[LowRank] = field(default_factory=list)
    scale: Tensor | None = None
    bias: Tensor | None = None


class AdaptableLayer(Protocol[Weights_co]):
    """A layer that owns weights, which an adapter can replace for the rows of its requests."""

    @property
    def base(self) -> Weights_co:
        """The base model's weights, in the form that the layer computes with."""

    def variant(self, changes: Mapping[str, WeightChange]) -> Weights_co:
        """Builds the weights to use in place of `base`, given changes by the name of a module."""


@dataclass(frozen=True, eq=False)
class Adapter:
    # The weights that each changed layer uses in place of its `base`, and of the same type.
    variants: Mapping[AdaptableLayer[object], object]
    # A digest of the changes to the tower and the connector, which is empty if there are none.
    vision_digest: bytes
    # A digest of the changes to the language model, which is empty if there are none.
    decoder_digest: bytes
    # The changes from which other processes build their own variants, by the name of a module.
    changes: Mapping[str, WeightChange] = field(default_factory=dict)


NO_ADAPTER = Adapter(variants={}, vision_digest=b"", decoder_digest=b"")
