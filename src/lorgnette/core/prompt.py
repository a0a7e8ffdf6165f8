"""What the engine is asked to read: tokens, and images cut into tiles."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lorgnette.core.hashing import digest, integers

Pixels = NDArray[np.uint8]  # height, width, RGB

BLOCK_SIZE = 16  # tokens in a block of the KV cache
BLOCK = BLOCK_SIZE  # the name that `ops` imports


@dataclass(frozen=True, eq=False)
class Tile:
    """What a vision tower sees in one pass."""

    pixels: Pixels
    key: bytes

    @classmethod
    def of(cls, pixels: Pixels) -> Self:
        pixels = np.ascontiguousarray(pixels)
        return cls(pixels, digest(integers(pixels.shape), pixels.data))


@dataclass(frozen=True)
class ImagePlan:
    """How an image of some size is cut and written into a prompt. It needs no pixels, so it is cheap to check."""

    layout: tuple[int, ...]  # the family's own description of the cut
    tokens: tuple[int, ...]  # what replaces the placeholder
    embedded: tuple[
        int, ...
    ]  # ascending indices into `tokens` that take a row of the image's features

    @classmethod
    def of_rows(cls, token: int, count: int) -> Self:
        return cls((), (token,) * count, tuple(range(count)))


@dataclass(frozen=True, eq=False)
class PromptImage:
    offset: int  # of the plan's first token in the prompt
    plan: ImagePlan
    tiles: tuple[Tile, ...]
    encoded: NDArray[np.float32] | None = None  # the caller's own rows, in place of tiles

    @property
    def end(self) -> int:
        """One past the last position that takes features."""
        return self.offset + self.plan.embedded[-1] + 1

    @cached_property
    def key(self) -> bytes:
        if self.encoded is not None:
            return digest(b"rows", self.encoded.data)
        return digest(integers(self.plan.layout), *(tile.key for tile in self.tiles))


@dataclass(frozen=True, eq=False)
class Prompt:
    token_ids: list[int]  # with every placeholder expanded
    images: tuple[PromptImage, ...] = ()
    text: str | None = None  # as the caller or the chat template wrote it
    cache_salt: str = ""
