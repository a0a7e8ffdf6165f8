"""An element that a later one may go on from."""

from dataclasses import dataclass

from lorgnette.documents.elements import Box, Element, Place


@dataclass
class End:
    place: Place
    element: Element
    is_in_list: bool = False  # whether it is an item, or the rest of one
    is_interrupted: bool = False  # whether a note or a picture has come since

    def is_elsewhere(self, later: Element, page: int | None) -> bool:
        """Whether a later element is on another page or in another column."""
        return page != self.place.page or _are_abreast(self.element.box, later.box)

    def is_before_break(self, later: Element, page: int | None) -> bool:
        """A new column also begins higher up than the last one ends."""
        if page != self.place.page:
            return True
        return self.is_elsewhere(later, page) and _is_above(later.box, self.element.box)


def within(end: End | None, page: int | None, pages: int) -> End | None:
    """Gives the end unless it lies more than so many pages back."""
    if end is None or page is None or page - (end.place.page or 0) > pages:
        return None
    return end


def _are_abreast(one: Box | None, other: Box | None) -> bool:
    if one is None or other is None:
        return False
    return one.is_beside(other)


def _is_above(one: Box | None, other: Box | None) -> bool:
    if one is None or other is None:
        return False
    return one.top < other.top and one.bottom < other.bottom
