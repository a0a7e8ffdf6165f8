"""Finds where on a page the model's passages stand, by the runs of tokens that they share.

This is greedy string tiling: the longest run is settled first, and no token is used twice.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

Keys = Sequence[str | None]  # None stands for a token that is used up.

# These two keep the work linear on a page that repeats one phrase.
_MOST_PLACES = 24  # at which one phrase is tried
_LONGEST_RUN = 100


class Run(NamedTuple):
    passage: int
    start: int  # in the passage
    place: int  # on the page
    length: int


def find_runs(passages: Mapping[int, Keys], page: Keys, shortest: int) -> list[Run]:
    """Of two runs that are equally long, the earlier passage gets the earlier place."""
    candidates = sorted(_candidates(passages, page, shortest), key=lambda run: -run.length)
    used_in_passages: set[tuple[int, int]] = set()
    used_places: set[int] = set()
    runs = []
    for passage, start, place, length in candidates:
        is_free = [
            (passage, start + step) not in used_in_passages and place + step not in used_places
            for step in range(length)
        ]
        for first, end in _stretches(is_free):
            if end - first >= shortest:
                runs.append(Run(passage, start + first, place + first, end - first))
                used_in_passages.update((passage, start + step) for step in range(first, end))
                used_places.update(range(place + first, place + end))
    return runs


def _candidates(passages: Mapping[int, Keys], page: Keys, shortest: int) -> Iterator[Run]:
    places = defaultdict(list)
    for place, phrase in _phrases(page, shortest):
        places[phrase].append(place)
    seen: dict[tuple[str | None, ...], int] = defaultdict(int)
    for passage, keys in passages.items():
        for start, phrase in _phrases(keys, shortest):
            # The tenth copy of a phrase in the answer is most likely about the tenth on the page.
            all_places = places.get(phrase, [])
            first = max(0, min(seen[phrase] - _MOST_PLACES // 2, len(all_places) - _MOST_PLACES))
            seen[phrase] += 1
            for place in all_places[first : first + _MOST_PLACES]:
                before = page[place - 1] if place else None
                is_within_run = before is not None and start > 0 and keys[start - 1] == before
                if not is_within_run or start % _LONGEST_RUN == 0:
                    yield Run(passage, start, place, _length(keys, start, page, place))


def _phrases(keys: Keys, length: int) -> Iterator[tuple[int, tuple[str | None, ...]]]:
    for start in range(len(keys) - length + 1):
        phrase = tuple(keys[start : start + length])
        if None not in phrase:
            yield start, phrase


def _length(keys: Keys, start: int, page: Keys, place: int) -> int:
    models = keys[start : start + _LONGEST_RUN]
    pdfs = page[place : place + _LONGEST_RUN]
    for step, (key, other) in enumerate(zip(models, pdfs, strict=False)):
        if key is None or key != other:
            return step
    return min(len(models), len(pdfs))


def _stretches(flags: list[bool]) -> Iterator[tuple[int, int]]:
    """The start and end of each stretch of true flags."""
    first = 0
    for index, flag in enumerate([*flags, False]):
        if not flag:
            if index > first:
                yield first, index
            first = index + 1
