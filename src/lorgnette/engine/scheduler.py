"""Decides what runs next. It sees counters and keys, never a tensor.

There are no prefill and decode phases: each step lets computed tokens catch up with known ones, oldest sequence first,
within a budget. Order is strict, and only the youngest is ever preempted, so nobody starves.
"""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from lorgnette.core.adapter import NO_ADAPTER
from lorgnette.core.prompt import BLOCK_SIZE, PromptImage
from lorgnette.engine.blocks import BlockPool
from lorgnette.engine.sequence import Sequence


@dataclass(frozen=True)
class Chunk:
    sequence: Sequence
    start: int
    end: int
    drafts: tuple[
        int, ...
    ] = ()  # guesses at the tokens that follow, computed too but not committed

    @property
    def rows(self) -> int:
        return self.end - self.start + len(self.drafts)


Step = list[Chunk]


@dataclass(frozen=True)
class Limits:
    sequences: int
    tokens: int  # in one step
    prefix_caching: bool = True
    feature_bytes: int = 256 << 20  # of images encoded ahead of admission
    adapters: int = 8  # in one step


class Scheduler:
    def __init__(self, pool: BlockPool, limits: Limits) -> None:
        self.pool, self.limits = pool, limits
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.counts = Counter(num_preemptions=0, prefix_cache_queries=0, prefix_cache_hits=0)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

    def next_image(self) -> tuple[Sequence, PromptImage] | None:
        return next(self.images(), None)

    def images(self) -> Iterator[tuple[Sequence, PromptImage]]:
        """Those that keep sequences from free seats, in order. Encoding comes before admission, holding no KV."""
        held = 0
        for sequence in islice(self.waiting, self.limits.sequences - len(self.running)):
            if held > self.limits.feature_bytes:
                break
            if sequence.unencoded(0):
                yield from (
                    (sequence, image)
                    for image in sequence.unencoded(len(self._find(sequence)) * BLOCK_SIZE)
                )
            held += sum(features.nbytes for features in sequence.features.values())

    def schedule(self, most: int | None = None) -> Step:
        """`most` lowers the budget for this step."""
        step: Step = []
        budget = min(self.limits.tokens, most or self.limits.tokens)
        while budget and (
            self._grow(len(step)) if len(step) < len(self.running) else self._admit()
        ):
            sequence = self.running[len(step)]
            step.append(
                Chunk(
                    sequence,
                    sequence.computed,
                    min(len(sequence.tokens), sequence.computed + budget),
                )
            )
            budget -= step[-1].end - step[-1].start
        return step

    def with_drafts(self, chunk: Chunk, drafts: list[int]) -> Chunk:
        """Drafts take only spare blocks, and never preempt."""
        sequence = chunk.sequence
        needed = -(-(chunk.end + len(drafts)) // BLOCK_SIZE) - len(sequence.blocks)
        if needed > 0 and self.pool.available >= needed + len(self.running):
            sequence.blocks += self.pool.acquire(needed) or []
        return Chunk(
            sequence,
            chunk.start,
            chunk.end,
            tuple(drafts[: len(sequence.blocks) * BLOCK_SIZE - chunk.end]),
        )

    def commit(self, chunk: Chunk) -> None:
        """Records that a chunk has been computed."""
        sequence = chunk.sequence
        sequence.computed = chunk.end
        if sequence.features:
            sequence.features = {
                image: held for image, held in sequence.features.items() if image.end > chunk.end
            }
        if self.limits.prefix_caching:
            for index in range(chunk.start // BLOCK_SIZE, chunk.end // BLOCK_SIZE):
                self.pool.publish(sequence.blocks[index], sequence.block_key(index))

    def _grow(self, index: int) -> bool:
        """Finds blocks for a running sequence's newest tokens. False if it had to give way itself."""
        sequence = self.running[index]
        needed = max(0, _blocks_for(sequence) - len(sequence.blocks))
        while (blocks := self.pool.acquire(needed)) is None:
            youngest = self.running.pop()
            self._release(youngest)
            self.waiting.appendleft(youngest)
            self.counts["num_preemptions"] += 1
            if youngest is sequence:
                return False
        sequence.blocks += blocks
        return True

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) == self.limits.sequences:
            return False
        sequence = self.waiting[0]
        if (
            len({each.adapter for each in (sequence, *self.running)} - {NO_ADAPTER})
            > self.limits.adapters
        ):
            return False
        found = self._find(sequence)
        cached = len(found) * BLOCK_SIZE
        if sequence.unencoded(cached):
            return False
        # Room for the whole prompt at once: half-read prompts would only preempt one another.
        if (blocks := self.pool.acquire(_blocks_for(sequence) - len(found), found)) is None:
            return False
        sequence.blocks, sequence.computed = blocks, cached
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
            self.counts.update(prefix_cache_queries=len(sequence.tokens), prefix_cache_hits=cached)
        self.running.append(self.waiting.popleft())
        return True

    def _find(self, sequence: Sequence) -> list[int]:
        """Logits are not cached, so the search ends before the first position that needs them."""
        return self.pool.find(map(sequence.block_key, range(sequence.wanted // BLOCK_SIZE)))

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed, sequence.features = [], 0, {}


def _blocks_for(sequence: Sequence) -> int:
    return -(-len(sequence.tokens) // BLOCK_SIZE)
