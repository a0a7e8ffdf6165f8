"""Gives each block the words of the PDF that the model wrote in it.

The words that the model got wrong or skipped are left to `placing.py`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from rapidfuzz.distance import Indel

from lorgnette.documents.elements import Box, bounds
from lorgnette.documents.reconcile.block import Block
from lorgnette.documents.reconcile.lines import split_lines
from lorgnette.documents.reconcile.runs import find_runs
from lorgnette.documents.reconcile.segments import Segment, find_segments
from lorgnette.documents.reconcile.tokens import keys_of, keys_of_words
from lorgnette.documents.sources.text_layer import Word

_BOX_MARGIN = 3  # pixels, which is about one step of the grid on which the model gives boxes
_CHANCE_SHARE = 0.3  # Two unrelated texts share up to this many of their tokens, such as "the".
_CONFIRMED_SHARE = 0.5  # A box is right if this many of its block's tokens are found in it.
_TABLE_SHARE = 0.7  # of a segment's tokens that a table must have written, to own it for sure
_SHORTEST_RUN = 3  # tokens; a shorter one may be found anywhere on a page
_SHORTEST_WHOLE_BLOCK = 6  # tokens
_MOST_SEARCHES = 500  # Each goes through the whole page.


class Ownership:
    """Which block owns each word of a page."""

    def __init__(self, words: Iterable[Word]) -> None:
        self.segments = find_segments(words)
        self.words = [word for segment in self.segments for word in segment.words]
        self.matched: set[Word] = set()  # those that the model also wrote
        self._owners: dict[int, Block] = {}  # by the word's `order`
        self._centres = np.array([word.box.centre for word in self.words]).reshape(-1, 2)

    def owner(self, word: Word) -> Block | None:
        return self._owners.get(word.order)

    def give(self, words: Iterable[Word], block: Block) -> None:
        """A word that has an owner keeps it."""
        for word in words:
            if word.order not in self._owners:
                self._owners[word.order] = block
                block.words.append(word)

    def give_matched(self, words: Sequence[Word], block: Block) -> None:
        self.give(words, block)
        self.matched.update(words)

    def release(self, words: Iterable[Word], block: Block) -> None:
        for word in words:
            del self._owners[word.order]
        block.words = [word for word in block.words if word.order in self._owners]

    def move(self, words: Iterable[Word], block: Block) -> None:
        """Takes them from their owners. A block that loses all its words is no more."""
        by_owner = defaultdict(list)
        for word in words:
            by_owner[self.owner(word)].append(word)
        for owner, owned in by_owner.items():
            if owner is not None and owner is not block:
                self.release(owned, owner)
                owner.is_absorbed = not owner.words
            self.give(owned, block)

    def free(self, words: Iterable[Word]) -> list[Word]:
        return [word for word in words if word.order not in self._owners]

    def free_within(self, box: Box) -> list[Word]:
        return self.free(self.within(box.grown(_BOX_MARGIN)))

    def within(self, box: Box) -> list[Word]:
        left, top, right, bottom = box
        x, y = self._centres.T
        inside = np.flatnonzero((left <= x) & (x <= right) & (top <= y) & (y <= bottom))
        return [self.words[index] for index in inside]


def match_words(blocks: Sequence[Block], ownership: Ownership) -> None:
    boxed = [(block, block.models_box) for block in blocks if block.keys and block.models_box]
    for block, box in boxed:
        if block.element.kind == "table":
            _match_table(block, ownership.free_within(box), ownership)
    _match_whole_blocks([block for block, _ in boxed if block.is_prose], ownership)
    # Where boxes overlap, the smaller one chooses first.
    for block, box in sorted(boxed, key=lambda pair: pair[1].area):
        if block.is_prose and any(block.unmatched):
            _match_in_box(block, ownership.free_within(box), ownership)

    # A box may be wrong, or hold only the part of a paragraph that stands in the first column.
    # But a word amid another block's words stays there, wherever the model wrote it.
    reserved: set[Word] = set()
    for block, _ in boxed:
        if block.words and block.matched_share >= _CONFIRMED_SHARE:
            reserved.update(ownership.free_within(bounds(word.box for word in block.words)))
    searching = [block for block in blocks if block.is_prose or not _has_words_in_box(block)]
    _match_runs(searching, _paragraphs(ownership.segments), reserved, ownership)
    tables = [block for block in searching if block.element.kind == "table"]
    if tables:  # Some PDFs draw a table column by column, while the model writes it row by row.
        by_rows = [word for line in split_lines(ownership.words) for word in line]
        _match_runs(tables, [by_rows], reserved, ownership)
    _match_short_blocks(searching, reserved, ownership)


def _has_words_in_box(block: Block) -> bool:
    return block.models_box is not None and bool(block.words)


def _match_table(table: Block, words: list[Word], ownership: Ownership) -> None:
    """A table's tokens are compared in any order, since its cells may be shifted."""
    written = set(table.keys)
    within = set(words)
    for segment in ownership.segments:
        inside = [word for word in segment.words if word in within]
        # The raised marks of a note below the table may reach into its box.
        if 2 * len(inside) < len(segment.words):
            continue
        keys = keys_of_words(inside)
        if keys and sum(key in written for key in keys) >= _TABLE_SHARE * len(keys):
            ownership.give_matched(inside, table)
    found = Counter(keys_of_words(table.words))
    for index, key in enumerate(table.keys):
        if found[key] > 0:
            found[key] -= 1
            table.unmatched[index] = None


def _match_whole_blocks(blocks: Sequence[Block], ownership: Ownership) -> None:
    """A text that stands just once on the page is there, even if its box is a line off."""
    tokens = [(key, word) for word in ownership.words for key in keys_of(word.text)]
    # With one character for each token, a string's own search finds a block.
    codes = {key: chr(index + 1) for index, key in enumerate({key for key, _ in tokens})}
    page = "".join(codes[key] for key, _ in tokens)
    texts = ["".join(codes.get(key, "\0") for key in block.keys) for block in blocks]
    copies = Counter(texts)
    for block, text in zip(blocks[:_MOST_SEARCHES], texts, strict=False):
        if len(text) < _SHORTEST_WHOLE_BLOCK or copies[text] > 1 or page.count(text) != 1:
            continue
        start = page.index(text)
        words = [word for _, word in tokens[start : start + len(text)]]
        if ownership.free(words) == words and _would_fit(words, block.models_box):
            block.unmatched = [None] * len(block.keys)
            ownership.give_matched(words, block)


def _would_fit(words: Sequence[Word], box: Box | None) -> bool:
    """Words that follow each other in the PDF may stand far apart on the page."""
    own = bounds(word.box for word in words)
    slack = 2 * words[0].size
    return box is not None and own.width < box.width + slack and own.height < box.height + slack


def _match_in_box(block: Block, words: list[Word], ownership: Ownership) -> None:
    in_order = [word for line in split_lines(words) for word in line]
    tokens = [(key, word) for word in in_order for key in keys_of(word.text)]
    runs = Indel.opcodes(block.keys, [key for key, _ in tokens]).as_matching_blocks()
    if sum(run.size for run in runs) < _CHANCE_SHARE * min(len(tokens), len(block.keys)):
        return
    for start, place, length in runs:
        block.unmatched[start : start + length] = [None] * length
        ownership.give_matched([word for _, word in tokens[place : place + length]], block)


def _paragraphs(segments: Sequence[Segment]) -> list[list[Word]]:
    """Cuts the page's words at each empty line, so that no run goes on into the next paragraph."""
    paragraphs: list[list[Word]] = [[]]
    for index, segment in enumerate(segments):
        if index > 0 and segment.box.top - segments[index - 1].box.bottom > segment.size:
            paragraphs.append([])
        paragraphs[-1] += segment.words
    return paragraphs


def _match_runs(
    blocks: Sequence[Block], texts: list[list[Word]], reserved: set[Word], ownership: Ownership
) -> None:
    page: list[str | None] = []
    word_at: list[Word] = []
    for words in filter(None, texts):
        for word in words:
            is_available = ownership.owner(word) is None and word not in reserved
            for key in keys_of(word.text):
                page.append(key if is_available else None)
                word_at.append(word)
        page.append(None)
        word_at.append(words[-1])
    written = {index: block.unmatched for index, block in enumerate(blocks)}
    for index, start, place, length in find_runs(written, page, _SHORTEST_RUN):
        block = blocks[index]
        block.unmatched[start : start + length] = [None] * length
        ownership.give_matched(word_at[place : place + length], block)


def _match_short_blocks(blocks: Sequence[Block], reserved: set[Word], ownership: Ownership) -> None:
    """A heading of one or two words is found as a segment that says just that."""
    segments: dict[str, list[Segment]] = defaultdict(list)
    for segment in reversed(ownership.segments):
        if ownership.free(segment.words) == segment.words and reserved.isdisjoint(segment.words):
            segments["".join(keys_of_words(segment.words))].append(segment)
    for block in blocks:
        equal = segments.get("".join(block.keys))
        if block.keys and not block.words and equal:
            block.unmatched = [None] * len(block.keys)
            ownership.give_matched(equal.pop().words, block)
