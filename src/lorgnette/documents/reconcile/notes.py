"""Puts a page's comments, and the attachments that are pinned to it, among its elements."""

from collections import defaultdict
from collections.abc import Sequence

from lorgnette.documents.elements import Box, Element
from lorgnette.documents.reconcile.plain_text import plain_text
from lorgnette.documents.sources.text_layer import Note

_ICON_MARGIN = 0.015  # of the page, by which the model's box may be larger than an icon


def without_icons(elements: Sequence[Element], notes: Sequence[Note], turn: int) -> list[Element]:
    """A model takes a note's icon for a picture. The page was turned by `turn` degrees for it."""
    icons = [note.box.rotated(turn).grown(_ICON_MARGIN) for note in notes if note.is_icon]
    return [element for element in elements if not _is_icon(element, icons)]


def with_notes(elements: Sequence[Element], notes: Sequence[Note], turn: int) -> list[Element]:
    """Each follows the element that it stands nearest to."""
    notes = [note._replace(box=note.box.rotated(turn)) for note in notes]
    following: dict[int, list[Element]] = defaultdict(list)
    for kind, text, box, _ in notes:
        if text or kind == "attachment":
            note = Element(kind, plain_text(text), box, origin="pdf")
            following[_nearest(elements, box)].append(note)
    placed = following[-1]
    for index, element in enumerate(elements):
        placed += [element, *following[index]]
    return placed


def _is_icon(element: Element, icons: Sequence[Box]) -> bool:
    box = element.box
    if element.kind != "picture" or box is None:
        return False
    return any(icon.overlap(box) >= box.area / 2 for icon in icons)


def _nearest(elements: Sequence[Element], box: Box) -> int:
    """Its index. A note in the margin belongs to what is level with it, so height counts first."""
    x, y = box.centre
    distances = []
    for index, element in enumerate(elements):
        other = element.box
        if other is not None and element.in_body:
            down = max(0, other.top - y, y - other.bottom)
            across = max(0, other.left - x, x - other.right)
            distances.append((down + across / 10, index))
    return min(distances, default=(0, len(elements) - 1))[1]
