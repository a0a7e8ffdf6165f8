"""A request's own weights, as the layers and caches see them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class Adapter:
    variants: Mapping[
        object, Any
    ]  # for each module that it changes, what that module uses in place of its `base`
    vision_digest: bytes  # of its content; empty if it leaves tower and connector alone
    decoder_digest: bytes  # likewise
    changes: Mapping[str, Any] = field(
        default_factory=dict
    )  # by site, for other processes' variants


NO_ADAPTER = Adapter({}, b"", b"")
