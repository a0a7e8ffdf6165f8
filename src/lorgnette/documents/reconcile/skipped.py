"""Makes blocks of the words that the model skipped, and puts them back at their places."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from types import MappingProxyType
from typing import NamedTuple

from PIL.Image import Image

from lorgnette.documents.elements import HEADERS_AND_FOOTERS, Box, Element, ElementKind, bounds
from lorgnette.documents.reconcile.lines import are_level, spell, split_lines
from lorgnette.documents.reconcile.markers import is_marker, starts_with_bullet, take_marker
from lorgnette.documents.reconcile.merged_text import without_ornaments
from lorgnette.documents.reconcile.placing import ends_paragraph
from lorgnette.documents.reconcile.prose import LOST_GLYPHS
from lorgnette.documents.reconcile.segments import Neighbours, Segment, find_segments
from lorgnette.documents.reconcile.tables.grid import CellWords
from lorgnette.documents.reconcile.tables.rebuild import find_tables
from lorgnette.documents.sources.text_layer import Word

_MARGIN = 0.075  # the share of the page at each edge in which running headers stand
_WIDEST_SPACE = 2  # in sizes of the font: within a justified line, or after a bullet
_LONGEST_LABEL = 12  # words; anything longer in a picture is a paragraph
_MOST_PLACED = 400  # Finding a place looks at every block, so further ones go to the page's end.


class Placed(NamedTuple):
    element: Element
    box: Box | None  # in pixels
    words: Sequence[Word] = ()  # those of the PDF that it was written from
    cell_words: CellWords = MappingProxyType({})  # of a table


def put_back(
    page: Sequence[Placed], words: Sequence[Word], graphics: Image, models_text: str
) -> list[Placed]:
    by_picture = _by_picture(page, words)
    result = []
    for index, placed in enumerate(page):
        result.append(placed)
        if index in by_picture:
            result += _joining_labels(_blocks(by_picture[index], graphics, models_text), graphics)
    for count, placed in enumerate(_blocks(by_picture.get(None, []), graphics, models_text)):
        placed = _as_furniture(placed)
        place = _place_of(placed, result) if count < _MOST_PLACED else len(result)
        result.insert(place, placed)
    return result


def paragraph(words: Sequence[Word], graphics: Image, models_text: str = "") -> Placed:
    box = bounds(word.box for word in words)
    element = Element("text", box=in_shares(box, graphics), origin="pdf")
    lines = split_lines(words)
    if starts_with_bullet(lines[0]) and len(lines[0]) > 1:
        element, lines[0] = take_marker(replace(element, kind="list_item"), lines[0])
    text, has_lost_glyphs = without_ornaments(spell(lines, models_text))
    problems = (LOST_GLYPHS,) if has_lost_glyphs else ()
    return Placed(replace(element, text=text, problems=problems), box, words)


def in_shares(box: Box, graphics: Image) -> Box:
    shares = box.scaled(1 / graphics.width, 1 / graphics.height)
    return Box(*(round(min(1, max(0, edge)), 3) for edge in shares))


def _by_picture(page: Sequence[Placed], words: Sequence[Word]) -> dict[int | None, list[Word]]:
    """Sorts the words by the index of the picture that they lie in, or None."""
    pictures = {
        index: placed.box
        for index, placed in enumerate(page)
        if placed.element.kind == "picture" and placed.box
    }
    by_picture: dict[int | None, list[Word]] = defaultdict(list)
    for segment in find_segments(words):
        centre = bounds(word.box for word in segment.words).centre
        index = next((index for index, box in pictures.items() if box.contains(*centre)), None)
        by_picture[index] += segment.words
    return by_picture


def _blocks(words: Sequence[Word], graphics: Image, models_text: str) -> list[Placed]:
    """Tables and paragraphs, in the PDF's own order."""
    found: list[tuple[int, Placed]] = []
    in_tables: set[Word] = set()
    for table in find_tables(words, graphics) if words else ():
        in_cells = set(table.words) - {*table.above, *table.below}
        in_tables |= in_cells
        box = bounds(word.box for word in in_cells)
        element = Element("table", box=in_shares(box, graphics), cells=table.cells)
        element = replace(element, origin="pdf", problems=table.problems)
        placed = Placed(element, box, table.words, table.cell_words)
        found.append((min(word.order for word in in_cells), placed))
    for group in _paragraphs(find_segments(word for word in words if word not in in_tables)):
        placed = paragraph(group, graphics, models_text)
        if placed.element.text:
            found.append((min(word.order for word in group), placed))
    return [placed for _, placed in sorted(found, key=lambda pair: pair[0])]


def _paragraphs(segments: list[Segment]) -> Iterator[list[Word]]:
    neighbours = Neighbours(segments)
    links = defaultdict(list)
    for segment in segments:
        linked = [s for s in neighbours.lines_below(segment) if not ends_paragraph(segment, s)]
        following = neighbours.next_on_line(segment)
        if following is not None and _continues_line(segment, following):
            linked.append(following)
        for other in linked:
            links[segment].append(other)
            links[other].append(segment)
    seen = set()
    for segment in segments:
        if segment in seen:
            continue
        seen.add(segment)
        group = [segment]
        for member in group:  # The list grows as its members' links are followed.
            unseen = [other for other in dict.fromkeys(links[member]) if other not in seen]
            seen.update(unseen)
            group += unseen
        yield [word for member in group for word in member.words]


def _continues_line(segment: Segment, following: Segment) -> bool:
    is_near = following.box.left - segment.box.right < _WIDEST_SPACE * segment.size
    is_next_in_pdf = following.words[0].order == segment.words[-1].order + 1
    return is_near and (is_next_in_pdf or is_marker(segment.text))


def _joining_labels(blocks: list[Placed], graphics: Image) -> Iterator[Placed]:
    """A chart's many labels become one block, with a line for each."""

    def is_label(placed: Placed) -> bool:
        element = placed.element
        return element.kind == "text" and len(element.text.split()) <= _LONGEST_LABEL

    for are_labels, group in groupby(blocks, is_label):
        run = list(group)
        if not are_labels:
            yield from run
            continue
        box = bounds(placed.box for placed in run if placed.box)
        text = "\n".join(placed.element.text for placed in run)
        problems = max(placed.element.problems for placed in run)
        element = Element("text", text, in_shares(box, graphics), origin="pdf", problems=problems)
        yield Placed(element, box, [word for placed in run for word in placed.words])


def _as_furniture(placed: Placed) -> Placed:
    box = placed.element.box
    if box is None or placed.element.kind != "text":
        return placed
    kind: ElementKind = "text"
    if box.bottom < _MARGIN or box.right < _MARGIN or box.left > 1 - _MARGIN:
        kind = "page_header"
    elif box.top > 1 - _MARGIN:
        kind = "page_footer"
    return placed._replace(element=replace(placed.element, kind=kind))


def _place_of(new: Placed, page: Sequence[Placed]) -> int:
    """After the nearest block above it, and after any column that then follows to its left."""
    box = new.box
    if box is None or new.element.kind == "page_footer":
        return len(page)
    is_body = new.element.kind not in HEADERS_AND_FOOTERS
    before = []
    for index, (element, other, *_) in enumerate(page):
        if other is None or (is_body and element.kind == "page_footer"):
            continue
        is_above = other.centre[1] < box.top and other.left < box.right and other.right > box.left
        is_label_to_the_left = other.right <= box.left and other.height < 2 * box.height
        is_one_line = "\n" not in new.element.text and len(new.element.text.split()) < 6
        if is_above or (is_one_line and is_label_to_the_left and are_level(box, other)):
            before.append((other.bottom, index))
    place = 1 + max(before, default=(0, -1))[1]
    is_column = len(new.element.text.split()) > _LONGEST_LABEL or new.element.kind == "table"
    while place < len(page):
        element, other, *_ = page[place]
        if other is not None:
            is_left = other.right <= box.left and (is_column or other.top < box.bottom)
            is_higher = other.bottom <= box.top and other.left < box.right
            if element.kind == "page_footer" or not (is_left or is_higher):
                break
        place += 1
    return place
