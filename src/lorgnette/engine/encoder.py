"""Images to features, a tower layer at a time, through a cache of encoded tiles."""

from collections import Counter, OrderedDict
from collections.abc import Generator, Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lorgnette.core.adapter import Adapter
from lorgnette.core.batch import Features, Routing
from lorgnette.core.prompt import PromptImage
from lorgnette.models.family import Vision

Key = tuple[bytes, bytes]  # the pixels' content, and that of the adapter's tower and connector


class Encoder:
    def __init__(self, vision: Vision | None, deepstack_layers: Sequence[int], cache_bytes: int) -> None:
        self.counts = Counter(mm_cache_queries=0, mm_cache_hits=0)
        self._vision, self._deepstack_layers = vision, deepstack_layers
        self._capacity, self._used = cache_bytes, 0
        self._tiles: OrderedDict[Key, Tensor] = OrderedDict()
        self._in_use: WeakValueDictionary[Key, Features] = WeakValueDictionary()  # for the other choices of a request
        self._job: tuple[Key, Generator[None, None, Features]] | None = None

    def advance(self, image: PromptImage, adapter: Adapter) -> Features | None:
        """Runs one more layer, and returns the features once there are none left. Another image cancels this one."""
        if image.encoded is not None:
            return Features.of(torch.from_numpy(image.encoded), self._deepstack_layers)
        key = (image.key, adapter.vision_digest)
        if (features := self._in_use.get(key)) is not None:
            return features
        job = self._job[1] if self._job and self._job[0] == key else self._encode(image, adapter)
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
        self._used = 0

    def _encode(self, image: PromptImage, adapter: Adapter) -> Generator[None, None, Features]:
        if self._vision is None:
            raise RuntimeError("An image reached a model without a tower.")
        routing = Routing((adapter,))
        encoded: dict[bytes, Tensor] = {}  # equal tiles of one image are encoded once, even with the cache off
        for tile in image.tiles:
            key = (tile.key, adapter.vision_digest)
            rows = encoded.get(tile.key, self._tiles.get(key))
            self.counts.update(mm_cache_queries=1, mm_cache_hits=rows is not None)
            if rows is None:
                rows = yield from self._vision.encode(tile, routing)
            encoded[tile.key] = rows
            self._keep(key, rows)
        features = self._vision.assemble(image.plan, [encoded[tile.key] for tile in image.tiles], routing)
        if len(features) != len(image.plan.embedded):
            raise RuntimeError(f"An image gave {len(features)} rows for {len(image.plan.embedded)} placeholders.")
        return features

    def _keep(self, key: Key, rows: Tensor) -> None:
        if self._tiles.pop(key, None) is None:
            self._used += rows.nbytes
        self._tiles[key] = rows
        # Small entries cost more than their bytes: each pins a piece of the heap between large, short-lived buffers.
        while self._used > self._capacity or len(self._tiles) > max(256, self._capacity >> 16):
            self._used -= self._tiles.popitem(last=False)[1].nbytes
