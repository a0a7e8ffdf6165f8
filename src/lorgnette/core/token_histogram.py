"""A histogram that is small enough for the engine to send with each update."""

from bisect import bisect_left
from dataclasses import dataclass, field

BUCKET_TOKENS = (1, *(2**power for power in range(3, 15)))  # vLLM's upper bounds


@dataclass
class TokenHistogram:
    # The last bucket is for what exceeds every bound.
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_TOKENS) + 1))
    total: int = 0

    def observe(self, tokens: int) -> None:
        self.counts[bisect_left(BUCKET_TOKENS, tokens)] += 1
        self.total += tokens
