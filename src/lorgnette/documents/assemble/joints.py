"""Gives a `Joint` to each element that goes on with one that a page or a column break has cut.

Notes, headers and footers may stand between two such parts, and between those of a paragraph also
pictures and tables.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from lorgnette.documents.assemble.block_joints import BlockJoints
from lorgnette.documents.assemble.ends import End
from lorgnette.documents.assemble.headers import MARGIN
from lorgnette.documents.assemble.prose_joints import ProseJoints
from lorgnette.documents.elements import (
    FLOATS,
    HEADERS_AND_FOOTERS,
    Box,
    Element,
    PageContent,
    Place,
)


def with_joints(pages: Iterable[PageContent]) -> Iterator[PageContent]:
    """Takes the pages of one file, in order."""
    prose = ProseJoints()
    blocks = BlockJoints()
    last_number = None
    for page in pages:
        # Nothing goes on across a page that is missing, empty or unread.
        if page.number is None or last_number != page.number - 1 or not page.body:
            prose = ProseJoints()
            blocks = BlockJoints()
        last_number = page.number
        prose.begin_page(page)
        blocks.begin_page(page)
        elements = _joined_elements(page, prose, blocks)
        open_ends = tuple(end.place for end in prose.open_ends + blocks.open_ends)
        yield replace(page, elements=tuple(elements), open_ends=open_ends)


def is_beside_the_text(element: Element) -> bool:
    """A picture in the margin is a letterhead's logo."""
    if element.kind == "picture" and element.box is not None:
        return element.box.bottom < MARGIN or element.box.top > 1 - MARGIN
    return element.kind in ("comment", "attachment", "form_field")


def _joined_elements(page: PageContent, prose: ProseJoints, blocks: BlockJoints) -> list[Element]:
    elements = list(page.elements)
    pictures = [each.box for each in elements if each.kind == "picture" and each.box]
    notices: list[int] = []  # the positions of the lines that have just called a table continued
    for position, element in enumerate(page.elements):
        place = Place(page.number, position)
        if not element.in_body or is_beside_the_text(element):
            continue
        if blocks.take_notice(element):
            notices.append(position)
        elif element.kind in HEADERS_AND_FOOTERS:
            blocks.pass_header()
        elif note := prose.take_note(place, element):
            blocks.pass_note(note)
            elements[position] = note
        else:
            if _is_float(element, pictures):
                prose.pass_over()
                end = End(place, element)
            else:
                end = prose.take(place, element)
            elements[position] = blocks.take(end, page.elements[position + 1 : position + 2])
            for notice in notices if elements[position].joint else ():
                is_repeat = blocks.only_repeats(elements[notice])
                elements[notice] = replace(elements[notice], is_repeat=is_repeat)
            notices = []
    return elements


def _is_float(element: Element, pictures: Sequence[Box]) -> bool:
    """A picture's labels are part of it."""
    if element.kind in (*FLOATS, "caption") or element.is_description:
        return True
    box = element.box
    return box is not None and any(picture.contains(*box.centre) for picture in pictures)
