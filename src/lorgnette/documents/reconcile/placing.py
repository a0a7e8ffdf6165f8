"""Gives the words that the model got wrong or skipped to the blocks in which they stand."""

from collections.abc import Sequence
from itertools import groupby

from lorgnette.documents.elements import Box, bounds
from lorgnette.documents.reconcile.block import Block
from lorgnette.documents.reconcile.formulas import is_prose_beside
from lorgnette.documents.reconcile.markers import is_marker, starts_with_bullet
from lorgnette.documents.reconcile.matching import Ownership
from lorgnette.documents.reconcile.segments import Neighbours, Segment
from lorgnette.documents.reconcile.tokens import count_letters, letters_in

# These are shares of the font's size.
_WIDEST_MARKER_GAP = 4  # between a bullet and its text
_WIDEST_SPACE = 2  # in a justified line
_SHORT_LINE = 8  # A line that ends this far before the next one is the last of its paragraph.

_LEAST_SHARE_IN_BOX = 0.8  # of a block's matched words, or else its box is not believed
_MOST_LENGTH_RATIO = 3  # between a block and the words that it is taken to be a misreading of
_LETTERS_OF_A_LINE = 80


def place_words(blocks: Sequence[Block], ownership: Ownership) -> None:
    """The rules go from the surest to the least sure. What none of them places was skipped."""
    _fill_segments(ownership)
    boxes = [(block, _region(block)) for block in blocks if block.element.kind != "picture"]
    regions = [(block, box) for block, box in boxes if box is not None]
    for block, box in sorted(regions, key=lambda pair: pair[1].area):
        free = ownership.free_within(box)
        if not block.is_prose or letters_in(free) <= _most_absorbed(block):
            ownership.give(free, block)
    _fill_segments(ownership)
    _fill_gaps(blocks, ownership)
    neighbours = Neighbours(ownership.segments)
    _join_neighbours_on_line(neighbours, ownership)
    _continue_paragraphs(neighbours, ownership)


def ends_paragraph(line: Segment, following: Segment) -> bool:
    if is_marker(following.words[0].text) or starts_with_bullet(following.words):
        return True
    if all(word.is_bold for word in line.words) != all(word.is_bold for word in following.words):
        return True
    return following.box.right - line.box.right > _SHORT_LINE * line.size


def _most_absorbed(block: Block) -> int:
    """A box with far more text than the model wrote in it may lie over several paragraphs."""
    return _MOST_LENGTH_RATIO * sum(map(len, block.keys)) + _LETTERS_OF_A_LINE


def _region(block: Block) -> Box | None:
    """Where all free words are the block's own."""
    box = block.models_box
    if box is not None:
        inside = sum(word.box.overlap(box) > 0 for word in block.words)
        if inside >= _LEAST_SHARE_IN_BOX * len(block.words):
            return box
    # The bounds of prose may reach over two columns, and over whatever lies between.
    if block.words and block.element.kind == "table":
        return bounds(word.box for word in block.words)
    return None


def _fill_segments(ownership: Ownership) -> None:
    """A free word goes with the owned word before it, or else with the first of its segment."""
    for segment in ownership.segments:
        owner = next(filter(None, map(ownership.owner, segment.words)), None)
        if owner is None:
            continue
        for word in segment.words:
            owner = ownership.owner(word) or owner
            ownership.give([word], owner)


def _fill_gaps(blocks: Sequence[Block], ownership: Ownership) -> None:
    """Blocks without a box or a match get the free words between their neighbours' words.

    These are formulas, and text that the model could not read or that the PDF misspells.
    """
    place_of = {
        word.order: place
        for place, segment in enumerate(ownership.segments)
        for word in segment.words
    }
    readable = [block for block in blocks if block.element.kind != "picture"]
    groups = [list(group) for _, group in groupby(readable, lambda block: bool(block.words))]
    for index, group in enumerate(groups):
        if group[0].words or any(block.models_box for block in group):
            continue
        start = 0
        if index > 0:
            start = 1 + max(place_of[word.order] for word in groups[index - 1][-1].words)
        gap = []
        for place in range(start, len(ownership.segments)):
            segment = ownership.segments[place]
            if ownership.owner(segment.words[0]) is not None:
                break
            gap.append(segment)
        if all(block.element.kind == "formula" for block in group):
            latex = " ".join(block.element.text for block in group)
            gap = [segment for segment in gap if not is_prose_beside(segment, latex)]
        _share_out(gap, group, ownership)


def _share_out(segments: list[Segment], blocks: list[Block], ownership: Ownership) -> None:
    """Each block gets segments in proportion to its length."""
    lengths = [sum(map(len, block.keys)) or count_letters(block.element.text) for block in blocks]
    letters = sum(letters_in(segment.words) for segment in segments)
    has_formula = any(block.element.kind == "formula" for block in blocks)
    if not letters or letters > _MOST_LENGTH_RATIO * sum(lengths):
        return
    if sum(lengths) > _MOST_LENGTH_RATIO * letters and not has_formula:  # LaTeX is long.
        return
    scale = letters / sum(lengths)
    index = 0
    given = 0
    end = lengths[0] * scale
    for segment in segments:
        length = letters_in(segment.words)
        while given + length / 2 > end and index + 1 < len(blocks):
            index += 1
            end += lengths[index] * scale
        ownership.give(segment.words, blocks[index])
        given += length


def _join_neighbours_on_line(neighbours: Neighbours, ownership: Ownership) -> None:
    """A marker goes with the text after it, and a wide space does not end a line."""
    for segment in ownership.segments:
        owner = ownership.owner(segment.words[-1])
        if owner is not None and not (owner.is_prose and any(owner.unmatched)):
            continue
        following = neighbours.next_on_line(segment)
        if following is None:
            continue
        gap = (following.box.left - segment.box.right) / segment.size
        next_owner = ownership.owner(following.words[0])
        if owner is None and next_owner is not None and next_owner.is_prose:
            is_label = is_marker(segment.text) or len(segment.text) == 1
            if is_label and gap < _WIDEST_MARKER_GAP:
                ownership.give(segment.words, next_owner)
        elif owner is not None and owner.models_box is None and gap < _WIDEST_SPACE:
            is_next_in_pdf = following.words[0].order == segment.words[-1].order + 1
            if is_next_in_pdf:
                ownership.give(following.words, owner)


def _continue_paragraphs(neighbours: Neighbours, ownership: Ownership) -> None:
    """A free line goes with the paragraph that it continues, or else with the one it begins."""
    downwards = sorted(ownership.segments, key=lambda segment: segment.box.top)
    if not ownership.free(ownership.words):
        return
    pairs = [
        (line, below)
        for line in downwards
        for below in neighbours.lines_below(line)
        if not ends_paragraph(line, below)
    ]
    for line, below in pairs:
        _join_paragraph(below, line, ownership)
    for line, below in reversed(pairs):
        _join_paragraph(line, below, ownership)


def _join_paragraph(line: Segment, neighbour: Segment, ownership: Ownership) -> None:
    owner = ownership.owner(neighbour.words[0])
    if owner is not None and owner.is_prose:
        ownership.give(line.words, owner)
