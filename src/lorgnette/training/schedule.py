"""How far a run has got, and the learning rate and the rows that follow from that."""

import math
import random
from dataclasses import dataclass

_WARM_UP_SHARE = 0.05
_DECAY_SHARE = 0.7  # Over this last share of a run, the rate falls in a line to 0.


@dataclass(frozen=True)
class Schedule:
    rows: int
    epochs: int
    batch_size: int
    seconds: float | None  # the time that the steps may take, if it has a limit
    seed: int

    @property
    def steps(self) -> int:
        return math.ceil(self.epochs * self.rows / self.batch_size)

    def progress(self, step: int, seconds: float) -> float:
        """From 0 to 1. On a slow machine it follows the clock, so that the rate still decays."""
        by_steps = step / self.steps
        if self.seconds is None:
            return by_steps
        by_clock = seconds / self.seconds if self.seconds > 0 else math.inf
        return min(1, max(by_steps, by_clock))

    def epoch(self, step: int) -> float:
        return min(self.epochs, step * self.batch_size / self.rows)

    def rate_factor(self, progress: float) -> float:
        warm_up = (progress + 1 / self.steps) / _WARM_UP_SHARE
        return min(warm_up, 1, (1 - progress) / _DECAY_SHARE)

    def batch(self, step: int) -> list[int]:
        """The indices of a step's rows. They depend on the step alone, as resuming needs."""
        start = step * self.batch_size
        end = min(start + self.batch_size, self.epochs * self.rows)
        orders = {
            epoch: random.Random(f"{self.seed}:{epoch}").sample(range(self.rows), self.rows)
            for epoch in range(start // self.rows, (end - 1) // self.rows + 1)
        }
        return [orders[place // self.rows][place % self.rows] for place in range(start, end)]
