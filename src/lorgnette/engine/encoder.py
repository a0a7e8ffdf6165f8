"""Images to features, a tower layer at a time, through a cache of encoded tiles."""

import logging
from collections import Counter, OrderedDict, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import chain
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from lorgnette.core.adapter import Adapter
from lorgnette.core.batch import Features, Routing
from lorgnette.core.prompt import PromptImage, Tile
from lorgnette.models.family import Vision
from lorgnette.ops.interface import Ops

log = logging.getLogger(__name__)

Key = tuple[bytes, bytes]  # the pixels' content, and that of the adapter's tower and connector
_GPU_PIXELS = (
    4 << 20
)  # in one pass of the tower, about a page's worth. One tile already fills a CPU.


class Encoder:
    def __init__(
        self, vision: Vision | None, ops: Ops, deepstack_layers: Sequence[int], cache_bytes: int
    ) -> None:
        self.counts = Counter(mm_cache_queries=0, mm_cache_hits=0)
        self._vision, self._deepstack_layers = vision, deepstack_layers
        self._device, self._pixels = ops.device, _GPU_PIXELS if ops.gpu else 0
        self._capacity, self._used = cache_bytes, 0
        self._tiles: OrderedDict[Key, Tensor] = OrderedDict()
        self._in_use: WeakValueDictionary[Key, Features] = (
            WeakValueDictionary()
        )  # for the other choices of a request
        self._early: WeakKeyDictionary[Tile, tuple[Key, Tensor]] = (
            WeakKeyDictionary()
        )  # came along with another image
        self._job: tuple[Key, Generator[None, None, Features]] | None = None

    def advance(
        self, image: PromptImage, adapter: Adapter, ahead: Iterable[Tile] = ()
    ) -> Features | None:
        """Runs one more layer, and returns the features once there are none left. Another image cancels this one.

        The tiles `ahead` will be asked for under the same tower and connector, and fill up a GPU's pass.
        """
        if image.encoded is not None:
            return Features.of(
                torch.from_numpy(image.encoded).to(self._device), self._deepstack_layers
            )
        key = (image.key, adapter.vision_digest)
        if (features := self._in_use.get(key)) is not None:
            return features
        job = (
            self._job[1]
            if self._job and self._job[0] == key
            else self._encode(image, adapter, ahead)
        )
        self._job = None
        try:
            next(job)
        except StopIteration as end:
            self._in_use[key] = features = end.value
        else:
            self._job = (key, job)
        return features

    @property
    def images_in_use(self) -> int:
        return len(self._in_use) + bool(self._job)

    def cancel(self) -> None:
        self._job = None

    def clear(self) -> None:
        self._tiles.clear()
        self._early.clear()
        self._used = 0

    def _encode(
        self, image: PromptImage, adapter: Adapter, ahead: Iterable[Tile]
    ) -> Generator[None, None, Features]:
        if self._vision is None:
            raise RuntimeError("An image reached a model without a tower.")
        routing, digest = Routing((adapter,)), adapter.vision_digest
        encoded: dict[bytes, Tensor] = {}
        missing: dict[
            bytes, Tile
        ] = {}  # equal tiles of one image are encoded once, even with the cache off
        for tile in image.tiles:
            key, early = (tile.key, digest), self._early.pop(tile, None)
            rows = early[1] if early and early[0] == key else self._tiles.get(key)
            self.counts.update(
                mm_cache_queries=1,
                mm_cache_hits=tile.key in missing or (rows is not None and not early),
            )
            if rows is None:
                missing[tile.key] = tile
            else:
                encoded[tile.key] = rows
                self._keep(key, rows)
        known = encoded.keys() | missing.keys()
        others = (
            t
            for t in ahead
            if not (t.key in known or t in self._early or (t.key, digest) in self._tiles)
        )
        passes = deque(self._passes(missing, others))
        while passes:
            tiles = passes.popleft()
            try:
                results = yield from self._vision.encode(tiles, routing)
            except Exception as error:
                if len(tiles) == 1:
                    raise
                log.warning(
                    "A pass of %d tiles failed (%s), so they are encoded one by one.",
                    len(tiles),
                    repr(error),
                )
                self._pixels //= 2 if isinstance(error, torch.OutOfMemoryError) else 1
                passes += ([tile] for tile in tiles if tile.key in missing)
                continue
            for tile, rows in zip(tiles, results, strict=True):
                rows = (
                    rows.clone() if len(tiles) > 1 else rows
                )  # or one kept tile would hold the whole pass's memory
                self._keep((tile.key, digest), rows)
                if tile.key in missing:
                    encoded[tile.key] = rows
                else:
                    self._early[tile] = (tile.key, digest), rows
        features = self._vision.assemble(
            image.plan, [encoded[tile.key] for tile in image.tiles], routing
        )
        if len(features) != len(image.plan.embedded):
            raise RuntimeError(
                f"An image gave {len(features)} rows for {len(image.plan.embedded)} placeholders."
            )
        return features

    def _passes(self, missing: dict[bytes, Tile], others: Iterable[Tile]) -> Iterator[list[Tile]]:
        """Others only fill up the last one."""
        tiles: dict[bytes, Tile] = {}
        pixels = 0
        for tile in chain(missing.values(), others if missing and self._pixels else ()):
            if tile.key in tiles:
                continue
            pixels += (size := max(tile.pixels.shape) ** 2)  # some towers pad it to a square
            if tiles and pixels > self._pixels:
                if tile.key not in missing:
                    break
                yield list(tiles.values())
                tiles, pixels = {}, size
            tiles[tile.key] = tile
        if tiles:
            yield list(tiles.values())

    def _keep(self, key: Key, rows: Tensor) -> None:
        if self._tiles.pop(key, None) is None:
            self._used += rows.nbytes
        self._tiles[key] = rows
        # Small entries cost more than their bytes: each pins a piece of the heap between large, short-lived buffers.
        while self._used > self._capacity or len(self._tiles) > max(256, self._capacity >> 16):
            self._used -= self._tiles.popitem(last=False)[1].nbytes
