"""The places in a model where adapters attach. The layers register them as they are built."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from torch import Tensor

from lorgnette.checkpoints.names import Rename
from lorgnette.core.adapter import AdaptableLayer, WeightChange
from lorgnette.core.four_bit import FourBitWeight, Weight

Part = Literal["tower", "connector", "language model"]
PARTS: tuple[Part, ...] = ("tower", "connector", "language model")

# A "linear" or an "embedding" site can take low-rank terms. The other two can only be replaced
# whole: a "module" is any other module with a `weight`, such as a norm, and a "parameter" is a
# tensor that is stored under its own name, as no module's `weight`.
SiteKind = Literal["linear", "embedding", "module", "parameter"]
LORA_KINDS: tuple[SiteKind, ...] = ("linear", "embedding")


@dataclass(frozen=True, eq=False)
class Site:
    """A module of the checkpoint. One layer may own several, as a fused q, k and v does."""

    name: str
    part: Part
    kind: SiteKind
    shape: tuple[int, ...]  # of its weight
    owner: AdaptableLayer[object] | None  # None if this process holds no weights for it
    # These read the base model's tensors from the checkpoint, as floats.
    read_weight: Callable[[], Tensor]
    read_bias: Callable[[], Tensor] | None  # None if the module has no bias
    # This reads the weight in the 4 bits that it is to be kept in, or else returns None.
    read_four_bit: Callable[[], FourBitWeight | None]
    tied_to: str | None  # the name of the site whose weight it shares
    stored_name: str  # what the checkpoint's files call the module; empty if it is no module there

    @property
    def has_bias(self) -> bool:
        return self.read_bias is not None

    @cached_property
    def base_bias(self) -> Tensor | None:
        """The base model's bias in float32. Unlike a weight, it is small enough to keep."""
        if self.read_bias is None:
            return None
        return self.read_bias().float()

    def weight(self, change: WeightChange) -> Tensor:
        """Returns the weight that the change brings, or else the base model's."""
        if change.weight is None:
            return self.read_weight()
        return change.weight

    def matrix(self, change: WeightChange) -> Weight:
        """Returns `weight` as (outputs, inputs), and in 4 bits if the base model keeps it so."""
        if change.weight is None:
            four_bit = self.read_four_bit()
            if four_bit is not None:
                return four_bit
        return self.weight(change).flatten(1)

    def bias(self, change: WeightChange) -> Tensor | None:
        """Returns the bias that the change brings, or else the base model's if it has one."""
        if change.bias is None:
            return self.base_bias
        return change.bias


@dataclass
class Sites:
    """All that is needed of a model to fit an adapter to it."""

    by_name: dict[str, Site] = field(default_factory=dict)
    # The modules that the checkpoint has but that never run.
    unused: set[str] = field(default_factory=set)
    # The names of the sites that other processes run, whole or in part.
    shared: set[str] = field(default_factory=set)
    # These translate the names in an adapter's files into the names of the sites.
    renames: Sequence[Rename] = ()

    def is_unused(self, name: str) -> bool:
        """Tells whether a module or tensor is, or lies inside, a module that never runs."""
        return any(f"{name}.".startswith(f"{module}.") for module in self.unused)


def variants(
    changes: Mapping[Site, WeightChange],
) -> Iterator[tuple[AdaptableLayer[object], object]]:
    """Yields each layer that the changes touch with its new weights, building one at a time."""
    by_layer: dict[AdaptableLayer[object], dict[str, WeightChange]] = defaultdict(dict)
    for site, change in changes.items():
        if site.owner is not None:
            by_layer[site.owner][site.name] = change
    for layer, layer_changes in by_layer.items():
        yield layer, layer.variant(layer_changes)
