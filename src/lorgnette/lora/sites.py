"""What the layers and the adapters know of each other."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from torch import Tensor

from lorgnette.checkpoints.names import Respelling

Part = Literal["tower", "connector", "language model"]
Kind = Literal[
    "linear", "table", "plain", "bare"
]  # the last two can only be replaced; a bare one is no module
PARTS: tuple[Part, ...] = ("tower", "connector", "language model")


@dataclass
class Change:
    """What a list of adapters makes of one site: `scale * (weight @ x + up @ down @ x) + bias`. None is unchanged.

    A table counts as the map from a row's number to that row, so its `down` has a column for each of its rows.
    """

    weight: Tensor | None = None  # in the site's own shape
    terms: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # (down, up)
    scale: Tensor | None = None
    bias: Tensor | None = None


class Owner(Protocol):
    def variant(self, changes: Mapping[str, Change]) -> Any:
        """What to use in place of its base weights, given the changes to some of its sites."""


@dataclass(frozen=True, eq=False)
class Site:
    """A module of the checkpoint. One layer may own several, as a fused q, k and v does."""

    name: str
    part: Part
    kind: Kind
    shape: tuple[int, ...]
    owner: Owner | None  # None if only other processes run it
    read: Callable[[], Tensor]  # the base weight as it is in the checkpoint, unquantized
    bias: Tensor | None = None
    tied_to: str | None = None
    stored_name: str = ""  # as the checkpoint's files spell it; empty if it is no module there

    def weight(self, change: Change) -> Tensor:
        return self.read() if change.weight is None else change.weight


def variants(changes: Mapping[Site, Change]) -> Iterator[tuple[Owner, Any]]:
    by_owner: dict[Owner, dict[str, Change]] = defaultdict(dict)
    for site, change in changes.items():
        if site.owner is not None:
            by_owner[site.owner][site.name] = change
    return ((owner, owner.variant(its_own)) for owner, its_own in by_owner.items())


@dataclass
class Sites:
    by_name: dict[str, Site] = field(default_factory=dict)
    unused: list[str] = field(
        default_factory=list
    )  # modules that the checkpoint has but that never run
    shared: set[str] = field(
        default_factory=set
    )  # names of those that other processes run, whole or in part
    spellings: Sequence[Respelling] = ()
    token_id: Callable[[str], int | None] = lambda _: None

    def is_unused(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{module}.") for module in self.unused)
