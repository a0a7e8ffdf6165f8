"""Finds the grids that a page's ruling lines enclose. Each holds one table, or part of one."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from lorgnette.documents.elements import Box, bounds
from lorgnette.documents.reconcile.tables.rules import Rule, Rules

# These lengths are shares of the font's size.
_TOUCHING = 0.2
_ALIGNED = 0.4
_WIDEST_SPACING = 0.8  # between rows that are each drawn as a box of their own

_MOST_STROKES = 1500  # in each direction; a page with more is a drawing or a map
_LEAST_SIDE = 0.9  # the share of each side that strokes must cover


class Enclosure(NamedTuple):
    box: Box
    dividers: list[float]  # the x of each upright stroke within it


def find_enclosures(rules: Rules, size: float) -> list[Box]:
    """`size` is that of the page's usual font."""
    across, down = rules.strokes()
    if not (0 < len(across) <= _MOST_STROKES and 0 < len(down) <= _MOST_STROKES):
        return []
    found = []
    for own_across, own_down in _connected(across, down, _TOUCHING * size + 1):
        enclosure = _enclosure(own_across, own_down, _ALIGNED * size)
        if enclosure is not None:
            found.append(enclosure)
    joined: list[Enclosure] = []
    for lower in sorted(found, key=lambda enclosure: enclosure.box.top):
        for index, upper in enumerate(joined):
            if _continues(upper, lower, size):
                joined[index] = Enclosure(bounds([upper.box, lower.box]), lower.dividers)
                break
        else:
            joined.append(lower)
    return [enclosure.box for enclosure in joined]


def _connected(
    across: Sequence[Rule], down: Sequence[Rule], reach: float
) -> Iterator[tuple[list[Rule], list[Rule]]]:
    """Yields each set of strokes that touch one another."""
    y, left, right, _ = np.array(across).T[:, :, None]
    x, top, bottom, _ = np.array(down).T[:, None, :]
    touches = (
        (left - reach <= x) & (x <= right + reach) & (top - reach <= y) & (y <= bottom + reach)
    )
    is_unvisited = touches.any(axis=0)
    while is_unvisited.any():
        columns = np.arange(len(down)) == is_unvisited.argmax()
        while True:
            rows = touches[:, columns].any(axis=1)
            reached = touches[rows].any(axis=0)
            if (reached == columns).all():
                break
            columns = reached
        is_unvisited &= ~columns
        yield list(compress(across, rows)), list(compress(down, columns))


def _enclosure(across: list[Rule], down: list[Rule], slack: float) -> Enclosure | None:
    """Gives None unless the strokes close a box and divide it into columns."""
    xs = [rule.position for rule in down]
    ys = [rule.position for rule in across]
    box = Box(min(xs), min(ys), max(xs), max(ys))
    dividers = [x for x in xs if box.left + 2 * slack < x < box.right - 2 * slack]
    sides = [
        (down, box.left, box.height),
        (down, box.right, box.height),
        (across, box.top, box.width),
        (across, box.bottom, box.width),
    ]
    for rules, position, length in sides:
        covered = {
            pixel
            for rule in rules
            if abs(rule.position - position) < slack
            for pixel in range(int(rule.start), int(rule.end))
        }
        if len(covered) < _LEAST_SIDE * length:
            return None
    return Enclosure(box, dividers) if dividers else None


def _continues(upper: Enclosure, lower: Enclosure, size: float) -> bool:
    slack = _ALIGNED * size
    if not 0 <= lower.box.top - upper.box.bottom < _WIDEST_SPACING * size:
        return False
    if max(abs(upper.box.left - lower.box.left), abs(upper.box.right - lower.box.right)) > slack:
        return False
    fewer, more = sorted([upper.dividers, lower.dividers], key=len)
    return all(any(abs(x - other) < slack for other in more) for x in fewer)
