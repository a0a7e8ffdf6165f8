"""Who owns each block of the KV cache, and which blocks can be found again by content."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.owners = [0] * size
        self._empty = list(
            reversed(range(size))
        )  # a stack, so that untouched memory stays untouched
        self._idle: OrderedDict[int, None] = (
            OrderedDict()
        )  # unowned but still findable, the stalest first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest run of keys from the first."""
        blocks = []
        for key in keys:
            if key not in self._block_of:
                break
            blocks.append(self._block_of[key])
        return blocks

    def acquire(self, count: int, found: Sequence[int] = ()) -> list[int] | None:
        """The `found` blocks and `count` fresh ones, or nothing if they do not all fit."""
        if count + sum(block in self._idle for block in found) > self.available:
            return None
        for block in found:
            self._idle.pop(block, None)
        blocks = [*found, *(self._fresh() for _ in range(count))]
        for block in blocks:
            self.owners[block] += 1
        return blocks

    def publish(self, block: int, key: bytes) -> None:
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a tail is useless without its head, so it is evicted first
            self.owners[block] -= 1
            if self.owners[block]:
                continue
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def forget(self) -> None:
        self._empty.extend(self._idle)
        self._idle.clear()
        self._block_of.clear()
        self._key_of.clear()

    def _fresh(self) -> int:
        if self._empty:
            return self._empty.pop()
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._key_of.pop(block)]
        return block
