"""Makes the header's cells. It has no rows to follow: each column stacks its own lines."""

from collections.abc import Sequence
from itertools import combinations

from lorgnette.documents.reconcile.tables.hints import Hint
from lorgnette.documents.reconcile.tables.layout import Block, Layout
from lorgnette.documents.reconcile.tables.phrases import Line, Phrase
from lorgnette.documents.reconcile.tables.spans import centred_range, ruled_room, widen_to_rules

_WIDEST_LEADING = 1.2  # of the font's size, between two lines of one cell


def build_header(layout: Layout, count: int) -> list[Block]:
    """Takes the table's first `count` lines. The blocks have their rows, counted from 0."""
    lines = layout.lines[:count]
    for line in lines:
        _widen_ruled_phrases(layout, line)
    groups = _repeated_groups(lines)
    blocks = _stack(layout, lines, groups)
    for block in blocks:
        _widen(layout, block, blocks, groups)
    _set_levels(layout, blocks)
    return blocks


def _widen_ruled_phrases(layout: Layout, line: Line) -> None:
    blocks = [Block([phrase], phrase.first, phrase.last) for phrase in line.phrases]
    for index, phrase in enumerate(line.phrases):
        block = blocks[index]
        if not phrase.is_turned and widen_to_rules(
            layout, block, ruled_room(layout, blocks, index)
        ):
            phrase.first, phrase.last = block.first, block.last


def _repeated_groups(lines: Sequence[Line]) -> dict[Phrase, range]:
    """Two phrases over "Men Women Men Women" are each the header of two columns."""
    groups: dict[Phrase, range] = {}
    for upper_line, lower_line in combinations(lines, 2):
        uppers = [phrase for phrase in upper_line.phrases if phrase.first > 0]
        lowers = [phrase for phrase in lower_line.phrases if phrase.first > 0]
        for upper, columns in _periods(uppers, lowers):
            if len(columns) > len(groups.get(upper, ())):
                groups[upper] = columns
    return groups


def _periods(uppers: list[Phrase], lowers: list[Phrase]) -> list[tuple[Phrase, range]]:
    """Finds the stretch of `lowers` that repeats once under each of `uppers`."""
    count = len(uppers)
    # Uppers that repeat too are only one more line of their own columns' headers.
    if count < 2 or len({phrase.text for phrase in uppers}) < count:
        return []
    texts = [phrase.text for phrase in lowers]
    for period in range(len(lowers) // count, 1, -1):
        for start in range(len(lowers) - period * count + 1):
            pattern = texts[start : start + period]
            if len(set(pattern)) == 1 or texts[start : start + period * count] != pattern * count:
                continue
            firsts = range(start, start + period * count, period)
            ranges = [range(lowers[at].first, lowers[at + period - 1].last + 1) for at in firsts]
            pairs = list(zip(uppers, ranges, strict=True))
            if all(upper.first in columns and upper.last in columns for upper, columns in pairs):
                return pairs
    return []


def _stack(layout: Layout, lines: Sequence[Line], groups: dict[Phrase, range]) -> list[Block]:
    blocks: list[Block] = []
    lowest: dict[int, Block] = {}
    for index, line in enumerate(lines):
        for phrase in line.phrases:
            above = {id(lowest[c]): lowest[c] for c in phrase.columns if c in lowest}
            block = next(iter(above.values())) if len(above) == 1 else None
            if block is None or not _continues(layout, block, phrase, lines[index:], groups):
                block = Block([], phrase.first, phrase.last)
                blocks.append(block)
            block.phrases.append(phrase)
            block.first = min(block.first, phrase.first)
            block.last = max(block.last, phrase.last)
            lowest.update(dict.fromkeys(block.columns, block))
    return blocks


def _continues(
    layout: Layout, block: Block, phrase: Phrase, rest: Sequence[Line], groups: dict[Phrase, range]
) -> bool:
    """`rest` is the phrase's line and those of the header below it."""
    upper = block.phrases[-1]
    if upper in rest[0].phrases:
        return True
    if upper in groups or layout.rules_between(upper, phrase):
        return False
    hint = layout.hints.between(upper.text, phrase.text)
    if block.first < block.last:
        for line in rest:
            for other in line.phrases:
                is_under_block = other.first <= block.last and block.first <= other.last
                if is_under_block and (other.last < phrase.first or other.first > phrase.last):
                    # The phrase may still be the short last line of a group's header.
                    is_centred = abs(phrase.x - upper.x) < phrase.size / 2
                    return is_centred and line is not rest[0] and other.box.top > phrase.y
        return hint is not Hint.APART or phrase.columns == block.columns
    if hint is Hint.APART:
        cell = layout.hints.cell_with(block.text)
        is_far = phrase.box.top - upper.box.bottom > _WIDEST_LEADING * phrase.size
        return not is_far and (
            cell is None or cell.columns == 1 or not _has_room(block, rest[0], layout)
        )
    return True


def _has_room(block: Block, line: Line, layout: Layout) -> bool:
    """Whether a column beside the block starts its header only at this line."""
    upper = block.phrases[-1]
    taken = {
        column
        for earlier in layout.lines[: layout.lines.index(line)]
        for phrase in earlier.phrases
        if phrase.box.bottom > upper.box.top
        for column in phrase.columns
    }
    return any(0 < c < layout.width and c not in taken for c in (block.first - 1, block.last + 1))


def _widen(layout: Layout, block: Block, blocks: list[Block], groups: dict[Phrase, range]) -> None:
    """A group's header is mostly narrower than its columns."""
    box = block.box
    phrase = block.phrases[-1]
    beside = [
        other
        for other in blocks
        if other is not block and other.phrases[0].box.top < phrase.y
        if other.phrases[-1].box.bottom > box.top + phrase.size / 4
    ]
    first = max((other.last + 1 for other in beside if other.last < block.first), default=0)
    last = min((other.first for other in beside if other.first > block.last), default=layout.width)
    free = range(first, last)
    if widen_to_rules(layout, block, free):
        return
    below = [other for other in blocks if other.phrases[0].y > phrase.box.bottom]
    children = [other for other in below if other.first <= block.last and block.first <= other.last]
    if not children:
        return
    rules = layout.rules_between(phrase, children[0].phrases[0])
    if rules:
        ruled = layout.columns_under(rules) | set(block.columns)
        is_its_own = 0 not in ruled and ruled.issubset(free)
        if is_its_own:
            block.first, block.last = min(ruled), max(ruled)
            return
        free = range(max(free.start, min(ruled)), min(free.stop, max(ruled) + 1))
    if phrase in groups:
        block.first = min(block.first, max(groups[phrase][0], free[0]))
        block.last = max(block.last, min(groups[phrase][-1], free[-1]))
        return
    if block.first > 0:
        free = range(max(1, free.start), free.stop)
    block.first, block.last = centred_range(layout, block, free)


def _set_levels(layout: Layout, blocks: list[Block]) -> None:
    """A block starts under those above it, and reaches down to the next one or to the body."""
    depths = [0] * layout.width
    for block in blocks:
        block.top = max(depths[column] for column in block.columns)
        for column in block.columns:
            depths[column] = block.top + 1
    starts = [max(depths)] * layout.width
    for block in reversed(blocks):
        block.bottom = min(starts[column] for column in block.columns) - 1
        for column in block.columns:
            starts[column] = block.top
