"""Chooses the rows that are held out for validation."""

import logging
import random
from collections import Counter
from collections.abc import Sequence

from lorgnette.core.errors import InputError
from lorgnette.training.examples import Example
from lorgnette.training.options import DEFAULT_VALIDATION_SHARE, MOST_VALIDATION_FILES

log = logging.getLogger(__name__)

_MOST_EXCESS = 2  # Whole files may make the rows held out this many times their share.


def split(
    examples: Sequence[Example], share: float | None, seed: int
) -> tuple[list[Example], list[Example]]:
    """Returns those to train on and those to hold out. A file's pages and copies stay together."""
    if share == 0:
        return list(examples), []
    most_rows = _MOST_EXCESS * _share_of(len(examples), share)
    groups = [example.document.source.digest for example in examples]
    pages = [example.images_key for example in examples]
    if min(Counter(groups).values()) > most_rows and len(set(pages)) > len(set(groups)):
        log.info("Each file has too many rows to be held out whole, so single pages are.")
        groups = pages
    held_out = _choose(Counter(groups), share, most_rows, seed)
    grouped = list(zip(examples, groups, strict=True))
    training = [example for example, group in grouped if group not in held_out]
    validation = [example for example, group in grouped if group in held_out]
    return training, validation


def _share_of(count: int, share: float | None) -> int:
    if share is None:
        return max(1, min(MOST_VALIDATION_FILES, round(DEFAULT_VALIDATION_SHARE * count)))
    return max(1, round(share * count))


def _choose(rows: Counter[str], share: float | None, most_rows: int, seed: int) -> set[str]:
    """`rows` counts each group's. At least one group is chosen, even if it has too many."""
    if len(rows) == 1:
        raise InputError(
            "All rows are about one document, so none can be held out for validation. "
            "Add other files, or pass --validation-share 0."
        )
    most_rows = max(most_rows, min(rows.values()))
    fitting = sorted(group for group, count in rows.items() if count <= most_rows)
    count = min(len(fitting), _share_of(len(rows), share))
    chosen = set()
    rows_left = most_rows
    for group in random.Random(seed).sample(fitting, count):
        if rows[group] <= rows_left:
            chosen.add(group)
            rows_left -= rows[group]
    return chosen
