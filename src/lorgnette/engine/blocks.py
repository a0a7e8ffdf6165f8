"""Which blocks of the KV cache are in use, and which the prefix cache can find by their hash."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.ref_counts = [0] * num_blocks
        # Free blocks without useful content. This is a stack, so that blocks are used again before
        # new ones are touched, whose memory the system has not committed yet.
        self._empty = list(reversed(range(num_blocks)))
        # Free blocks that the prefix cache can still find, with the least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free_blocks(self) -> int:
        return len(self._empty) + len(self._evictable)

    def find_prefix(self, block_hashes: Iterable[bytes]) -> list[int]:
        """Returns the cached block of each hash, up to the first hash that has none."""
        blocks = []
        for block_hash in block_hashes:
            if block_hash not in self._block_by_hash:
                break
            blocks.append(self._block_by_hash[block_hash])
        return blocks

    def allocate(self, num_new: int, cached: Sequence[int] = ()) -> list[int] | None:
        """Takes the `cached` blocks and `num_new` others. Returns None if too few are free."""
        free_cached = [block for block in cached if block in self._evictable]
        if num_new + len(free_cached) > self.num_free_blocks:
            return None
        for block in free_cached:
            del self._evictable[block]
        blocks = list(cached)
        for _ in range(num_new):
            blocks.append(self._take_free_block())
        for block in blocks:
            self.ref_counts[block] += 1
        return blocks

    def cache(self, block: int, block_hash: bytes) -> None:
        """Lets the prefix cache find a full block, unless it has one with that hash already."""
        if block_hash not in self._block_by_hash:
            self._block_by_hash[block_hash] = block
            self._hash_by_block[block] = block_hash

    def free(self, blocks: Sequence[int]) -> None:
        # A block is useless without those before it, so the last ones are to be evicted first.
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            if self.ref_counts[block] > 0:
                continue
            if block in self._hash_by_block:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def reset_prefix_cache(self) -> None:
        self._empty.extend(self._evictable)
        self._evictable.clear()
        self._block_by_hash.clear()
        self._hash_by_block.clear()

    def _take_free_block(self) -> int:
        if self._empty:
            return self._empty.pop()
        block, _ = self._evictable.popitem(last=False)
        block_hash = self._hash_by_block.pop(block)
        del self._block_by_hash[block_hash]
        return block
