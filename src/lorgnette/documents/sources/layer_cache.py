"""Keeps recent text layers, since each is needed before the model reads its page and after."""

import pickle
import threading
import zlib
from collections import OrderedDict
from collections.abc import Hashable

from lorgnette.documents.sources.text_layer import TextLayer

# A layer's graphics take 2 MB, but are mostly white. Packed, this holds some 200 usual pages.
_MOST_BYTES = 8 << 20
_MOST_LAYERS = 256


class LayerCache:
    """Any thread may use it. Each caller gets a copy of its own."""

    def __init__(self) -> None:
        self._packed: OrderedDict[Hashable, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> TextLayer | None:
        with self._lock:
            packed = self._packed.get(key)
        if packed is None:
            return None
        layer: TextLayer = pickle.loads(zlib.decompress(packed))  # Only `put` has written these.
        return layer

    def put(self, key: Hashable, layer: TextLayer) -> None:
        packed = zlib.compress(pickle.dumps(layer), level=1)
        with self._lock:
            self._packed[key] = packed
            size = sum(map(len, self._packed.values()))
            while size > _MOST_BYTES or len(self._packed) > _MOST_LAYERS:
                _, oldest = self._packed.popitem(last=False)
                size -= len(oldest)
