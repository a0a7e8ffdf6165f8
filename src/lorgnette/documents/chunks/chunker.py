"""Packs a document's pieces into chunks, a page at a time."""

import hashlib
import json
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from lorgnette.documents.assemble.flow import Flow, PageEnd, Part, Passage
from lorgnette.documents.chunks.budget import Budget
from lorgnette.documents.chunks.pieces import Piece, Pieces
from lorgnette.documents.elements import FLOATS, PageContent
from lorgnette.documents.output.markdown import LIST_BREAK
from lorgnette.documents.output.problems import on_page, placed_problems
from lorgnette.documents.output.text import Joiner, with_struck_labelled
from lorgnette.documents.page import Chunk

_ID_DIGITS = 32  # hexadecimal; so many also make a UUID, which some indexes demand


@dataclass
class _Waiting:
    """A piece that is in no chunk yet."""

    piece: Piece
    tokens: int  # that it adds to a chunk, roughly
    headings: tuple[str, ...]
    problems: list[str]  # its own, and those of the pages that end after it


class Chunker:
    """A heading begins a chunk, and stays with what follows it. So does a caption if it fits."""

    def __init__(self, source: Path, budget: Budget) -> None:
        self._source = source
        self._budget = budget
        self._added_tokens = budget.count("")  # by the tokenizer, to any text
        self._flow = Flow()
        self._pieces = Pieces(budget)
        self._sections: list[tuple[int, str]] = []  # the level and text of each open heading
        self._waiting: list[_Waiting] = []
        self._waiting_tokens = 0
        self._page_problems: dict[int | None, tuple[str, ...]] = {}  # of the pages that have any
        self._early_problems: list[str] = []  # of pages before the first piece
        self._copies: Counter[bytes] = Counter()  # by the hash of a chunk's headings and text

    def add(self, page: PageContent) -> list[Chunk]:
        """Takes the pages in order, and gives the chunks that are complete."""
        if page.problems:
            self._page_problems[page.number] = page.problems
        return list(self._take(self._flow.add(page)))

    def finish(self) -> list[Chunk]:
        chunks = [*self._take(self._flow.finish()), *self._empty()]
        if self._early_problems:  # The file has no text, and this must not go unnoticed.
            chunks.append(self._chunk([], ""))
        return chunks

    def _take(self, passages: Iterable[Passage | PageEnd]) -> Iterator[Chunk]:
        for passage in passages:
            if isinstance(passage, PageEnd):
                self._note(on_page(passage.page, passage.problems))
                continue
            element = passage.element
            if element.kind == "heading":
                title = " ".join(with_struck_labelled(element).text.split())
                yield from self._begin_section(element.level, title)
            lead = f"{_text_of(self._waiting)}\n\n" if self._waits_for_text() else ""
            pieces = list(self._pieces.of(passage, lead))
            for piece in pieces:
                yield from self._add_piece(piece)
            if not pieces:
                self._note(_problems_of(passage.parts))

    def _note(self, problems: Iterable[str]) -> None:
        """These have no text of their own, so they go to the chunk that stands at their place."""
        (self._waiting[-1].problems if self._waiting else self._early_problems).extend(problems)

    def _waits_for_text(self) -> bool:
        """Whether the next chunk has only headings so far."""
        kinds = (each.piece.element.kind for each in self._waiting)
        return bool(self._waiting) and all(kind == "heading" for kind in kinds)

    def _begin_section(self, level: int, title: str) -> Iterator[Chunk]:
        if not self._waits_for_text() or self._sections[-1][0] >= level:
            yield from self._empty()
        self._sections = list(takewhile(lambda section: section[0] < level, self._sections))
        self._sections.append((level, title))

    def _add_piece(self, piece: Piece) -> Iterator[Chunk]:
        tokens = self._budget.count(piece.markdown) - self._added_tokens
        headings = tuple(title for _, title in self._sections)
        self._waiting.append(_Waiting(piece, tokens, headings, list(piece.problems)))
        self._waiting_tokens += tokens
        while self._waiting_tokens > self._budget.tokens and len(self._waiting) > 1:
            yield self._next_chunk()

    def _empty(self) -> Iterator[Chunk]:
        while self._waiting:
            yield self._next_chunk()

    def _next_chunk(self) -> Chunk:
        """Takes as many of the waiting pieces as fit. The first always does."""
        waiting = self._waiting

        def is_too_long(count: int) -> bool:
            return not self._budget.fits(_text_of(waiting[:count]))

        count = len(waiting)
        if is_too_long(count):
            count = max(1, bisect_left(range(1, count), True, key=is_too_long))
            best = count
            while best > 1 and _belong_together(waiting[best - 1].piece, waiting[best].piece):
                best -= 1
            # Pieces that belong together are parted if they could not share a chunk anyway.
            fit_together = self._budget.fits(_text_of(waiting[best : count + 1]))
            if fit_together and not is_too_long(best):
                count = best
        taken = waiting[:count]
        del waiting[:count]
        self._waiting_tokens -= sum(each.tokens for each in taken)
        return self._chunk(taken, _text_of(taken))

    def _chunk(self, taken: Sequence[_Waiting], text: str) -> Chunk:
        parts = {part.place: part for each in taken for part in each.piece.parts}.values()
        pages = sorted({part.place.page for part in parts if part.place.page is not None})
        boxes = [
            (place.page, element.box[:])  # The slice is a plain tuple.
            for place, element, _ in parts
            if place.page is not None and element.box is not None
        ]
        problems = [*self._early_problems, *_problems_of(parts)]
        self._early_problems = []
        for page in pages:
            problems += on_page(page, self._page_problems.get(page, ()))
        problems += [problem for each in taken for problem in each.problems]
        headings = taken[-1].headings if taken else ()
        return Chunk(
            id=self._id_of(headings, text),
            text=text,
            tokens=self._budget.count(text),
            headings=headings,
            source=self._source,
            pages=tuple(pages),
            boxes=tuple(boxes),
            problems=tuple(dict.fromkeys(problems)),
        )

    def _id_of(self, headings: tuple[str, ...], text: str) -> str:
        """No page number enters it, so an edit elsewhere in the document leaves it as it is."""
        key = hashlib.sha256(json.dumps([self._source.as_posix(), headings, text]).encode())
        self._copies[key.digest()] += 1
        key.update(b"%d" % self._copies[key.digest()])
        return key.hexdigest()[:_ID_DIGITS]


def _text_of(waiting: Sequence[_Waiting]) -> str:
    joiner = Joiner(LIST_BREAK)
    text = ""
    for piece in (each.piece for each in waiting):
        if text and piece.is_further_row:
            text += f"\n{piece.markdown}"
        else:
            text += joiner.add(piece.element, piece.alone)
    return text


def _belong_together(earlier: Piece, later: Piece) -> bool:
    kinds = (earlier.element.kind, later.element.kind)
    if kinds[0] == "heading":
        return True
    return "caption" in kinds and (kinds[0] in FLOATS or kinds[1] in FLOATS)


def _problems_of(parts: Iterable[Part]) -> list[str]:
    return [
        problem
        for place, element, _ in parts
        for problem in on_page(place.page, placed_problems(element, place.position))
    ]
