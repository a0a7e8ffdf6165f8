"""Mends the order and the spaces of glyphs that a PDF draws out of turn.

A printer driver may draw "1.9" as "1 9" and then the point, and a space stays where it goes.
"""

from itertools import pairwise

from lorgnette.documents.sources.glyphs import Glyph

# These distances are shares of the font's size.
NARROWEST_SPACE = 0.15
_TOUCHING = 0.04
_SAME_BASELINE = 0.1
_MOST_OVERLAP = 0.15

_POINTS = (".", ",")
_FARTHEST_BACK = 12  # glyphs
# Other scripts rightly put a sign to the left of the letter before it.
_END_OF_LATIN = "\u0250"


def in_drawn_order(glyphs: list[Glyph]) -> list[Glyph]:
    """It changes the glyphs' `follows_space`."""
    ordered: list[Glyph] = []
    moved: set[int] = set()
    for glyph in _with_points_in_place(glyphs):
        place = _hole_for(glyph, ordered)
        if place is None:
            ordered.append(glyph)
        else:
            ordered.insert(place, glyph)
            moved.update((id(glyph), id(ordered[-1])))
    for previous, glyph in pairwise(ordered):
        was_parted = id(glyph) in moved or id(previous) in moved
        if (was_parted or glyph.follows_space) and _are_on_one_line(previous, glyph):
            gap = (glyph.start - previous.end) / glyph.run.size
            if was_parted:
                glyph.follows_space = not -_MOST_OVERLAP < gap < NARROWEST_SPACE
            # Digits may touch where two full cells meet, so only a point or a comma joins them.
            elif abs(gap) < _TOUCHING and (glyph.text in _POINTS or previous.text in _POINTS):
                glyph.follows_space = False
    return ordered


def _with_points_in_place(glyphs: list[Glyph]) -> list[Glyph]:
    """A point or a comma may be drawn long before or after the rest of its line."""
    lone = [
        glyph
        for previous, glyph in zip([None, *glyphs], glyphs, strict=False)
        if glyph.text in _POINTS and (previous is None or not _is_in_turn(previous, glyph))
    ]
    if not lone:
        return glyphs
    by_end = {
        (round(glyph.baseline), round(glyph.end)): glyph for glyph in glyphs if glyph.text.isalnum()
    }
    point_after = {}
    for point in lone:
        for offset in 0, -1, 1:
            before = by_end.get((round(point.baseline), round(point.start) + offset))
            if before is not None and _touches(before, point):
                point_after[id(before)] = point
    moved = set(map(id, point_after.values()))
    placed: list[Glyph] = []
    for glyph in glyphs:
        if id(glyph) not in moved:
            placed += filter(None, [glyph, point_after.get(id(glyph))])
    return placed


def _is_in_turn(previous: Glyph, point: Glyph) -> bool:
    """The dots of a leader are in turn too. They may run on under the label's letters."""
    is_next_dot = previous.text == "." and 0 < point.start - previous.start < point.run.size
    return _touches(previous, point) or (is_next_dot and _are_on_one_line(previous, point))


def _touches(previous: Glyph, glyph: Glyph) -> bool:
    is_close = abs(glyph.start - previous.end) < _TOUCHING * glyph.run.size
    return is_close and _are_on_one_line(previous, glyph)


def _hole_for(glyph: Glyph, ordered: list[Glyph]) -> int | None:
    """The place among the last glyphs at which there is just room for this one."""
    if not ordered or glyph.start >= ordered[-1].start:
        return None
    slack = _MOST_OVERLAP * glyph.run.size
    for place in range(len(ordered) - 1, max(0, len(ordered) - _FARTHEST_BACK), -1):
        before, after = ordered[place - 1 : place + 1]
        if not _are_on_one_line(before, glyph) or not _are_on_one_line(glyph, after):
            return None
        if before.end - slack <= glyph.start and glyph.end <= after.start + slack:
            is_near = min(glyph.start - before.end, after.start - glyph.end) < slack
            return place if is_near else None
    return None


def _are_on_one_line(one: Glyph, other: Glyph) -> bool:
    is_latin = one.text < _END_OF_LATIN and other.text < _END_OF_LATIN
    is_level = abs(one.baseline - other.baseline) < _SAME_BASELINE * other.run.size
    return is_latin and is_level and one.run.direction == other.run.direction
