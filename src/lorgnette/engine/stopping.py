"""What can end an answer: a token, a string, its length, or a loop."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lorgnette.core.request import LoopCheck
from lorgnette.core.sampling import RepetitionDetectionParams, SamplingParams


class StopMatch(NamedTuple):
    """A stop string in a text. The least match is the one that is complete first."""

    end: int
    start: int
    string: str


class StopStrings:
    def __init__(self, strings: Iterable[str]) -> None:
        self._sorted = sorted(strings)
        # The most characters at a text's end that can be the start of an unfinished stop string.
        self.max_prefix_length = max(map(len, self._sorted), default=1) - 1

    def first_match(self, text: str, num_searched: int) -> StopMatch | None:
        """Returns the first stop string that ends after the first `num_searched` characters."""
        matches = []
        for string in self._sorted:
            start = text.find(string, max(0, num_searched - len(string) + 1))
            if start >= 0:
                matches.append(StopMatch(start + len(string), start, string))
        return min(matches) if matches else None

    def num_safe_characters(self, text: str) -> int:
        """Returns how much of a text comes before any ending that a stop string starts with."""
        for start in range(len(text)):
            ending = text[start:]
            # The strings that start with the ending come first among those that are not less.
            index = bisect_left(self._sorted, ending)
            if index < len(self._sorted) and self._sorted[index].startswith(ending):
                return start
        return len(text)


class StopRules:
    """What follows from a request alone. Its lists can be long, so its choices share one."""

    def __init__(
        self,
        params: SamplingParams,
        *,
        max_tokens: int,
        eos_ids: frozenset[int],
        is_looping: LoopCheck | None = None,
        has_grammar: bool = False,
    ) -> None:
        self.max_tokens = max_tokens
        self.eos_ids = eos_ids
        # With a grammar, ignore_eos bans the end token instead, until nothing else could follow.
        if params.ignore_eos and not has_grammar:
            self.eos_ids = frozenset()
        self.token_ids = self.eos_ids.union(params.stop_token_ids or ())
        self.strings = StopStrings(params.stop or ())
        self.is_looping = is_looping


class RepetitionDetector:
    """Finds out when one answer's last tokens are a pattern written `min_count` times."""

    def __init__(self, params: RepetitionDetectionParams, max_tokens: int) -> None:
        # The arrays have an entry for each size of pattern, from 1 up.
        max_size = min(params.max_pattern_size, max_tokens)
        sizes = np.arange(1, max_size + 1)
        self._recent_tokens = np.full(max_size, -1)  # the newest first
        # How many of the newest tokens in a row equal the token that is one pattern before them.
        self._run_lengths = np.zeros(max_size, np.int64)
        self._loop_lengths = sizes * (params.min_count - 1)
        # No run is longer than the answer, so this switches off the sizes that are too small.
        self._loop_lengths[sizes < params.min_pattern_size] = max_tokens + 1

    def push(self, token: int) -> bool:
        """Takes the answer's next token, and returns whether the answer then ends in a loop."""
        self._run_lengths = np.where(self._recent_tokens == token, self._run_lengths + 1, 0)
        self._recent_tokens[1:] = self._recent_tokens[:-1]
        self._recent_tokens[0] = token
        return bool((self._run_lengths >= self._loop_lengths).any())
