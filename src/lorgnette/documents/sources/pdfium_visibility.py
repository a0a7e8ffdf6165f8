"""Finds which glyphs a viewer shows, by drawing the page with and without them.

Text can be hidden in many ways: by its mode or colour, under a box or a scan, outside a clip, or in
a layer that is switched off. None of them changes a pixel, so one test finds them all.
This runs in `pdf_worker.py`.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from itertools import chain, combinations

import numpy as np
import pypdfium2 as pdfium
import pypdfium2.raw as raw
from numpy.typing import NDArray
from PIL import Image, ImageChops

from lorgnette.documents.elements import Box, bounds
from lorgnette.documents.sources.glyphs import Glyph
from lorgnette.documents.sources.pdfium_frame import Frame
from lorgnette.documents.sources.pdfium_glyphs import read_glyphs
from lorgnette.documents.sources.pdfium_objects import PageObjects

_VISIBLE_CONTRAST = 10  # grey levels
_SMALLEST_SIZE = 2  # In pixels, which is 1 point on most pages. Smaller text is only a speck.
_SMALLEST_JUDGED_HEIGHT = 5  # in pixels; a lower glyph has no middle to look at
_THINNEST_BOX = 3  # in pixels
_BAND = 0.3  # A glyph's top and bottom are this share of its height, and its middle is the rest.
_SIDE = 0.2  # Its sides are this share of its width.
# A soft hyphen that is not drawn, and the marks that only steer the order or the breaking of lines.
_PART_NOTHING = "\xad\u200e\u200f\u2060"

# Two glyphs overlap if they share this much of the smaller one's box.
_OVERLAP = 0.3
_GRID = 32  # pixels; only glyphs that touch the same square are compared
_MOST_GLYPHS_IN_A_SQUARE = 64
_MOST_SQUARES_ACROSS = 64  # A larger glyph is compared by its top left part.
_MOST_DRAWINGS = 6
_MOST_READINGS = 4  # of a page on which text is painted over
_BLUR = 1.5  # pixels by which a glyph's ink may pass its box


class Visibility:
    """It leaves the page's objects switched off, so the page must be closed afterwards."""

    def __init__(self, page: pdfium.PdfPage, objects: PageObjects, frame: Frame) -> None:
        self._page = page
        self._frame = frame
        self._text_objects = objects.texts
        self._displayed = self._draw()
        self._without_text = self._draw_with(())

    def shown(self, glyphs: list[Glyph]) -> list[Glyph]:
        """Returns the glyphs that are shown. One that follows a hidden one follows a space."""
        # pdfium leaves out a glyph that repeats one just before it at the same place, even if that
        # one is painted over. "950.00" over "100.00" is then "95". It also mixes the glyphs of
        # both texts by their places. So where text overlaps, the objects with hidden glyphs are set
        # aside, and the rest of the page is read again.
        set_aside: list[Glyph] = []
        remaining = set(self._text_objects)
        for reading in range(1, _MOST_READINGS + 1):
            painted = [glyph for glyph in glyphs if _is_painted(glyph)]
            groups = _groups_without_overlap(painted)
            if reading == 1 and len(groups) == 1:
                return _with_ink(glyphs, self._legible(painted, self._displayed))
            legible: set[int] = set()
            for group in groups:
                addresses = {glyph.run.address for glyph in group}
                drawn = self._draw_with(remaining if len(groups) == 1 else addresses)
                legible |= self._legible(group, drawn)
            shown = _with_ink(glyphs, legible)
            hidden = {glyph.run.address for glyph in painted if id(glyph) not in legible}
            if not hidden or len(groups) == 1 or reading == _MOST_READINGS:
                break
            partly_hidden = [glyph for glyph in glyphs if glyph.run.address in hidden]
            remaining -= hidden
            self._switch_on(remaining)
            rest = read_glyphs(self._page.get_textpage(), self._frame)
            partly_shown = any(id(glyph) in legible for glyph in partly_hidden)
            if partly_shown and len(rest) + len(partly_hidden) <= len(glyphs):
                break  # None was left out, so the words keep the PDF's order.
            set_aside += _with_ink(partly_hidden, legible)
            glyphs = rest
        return shown + set_aside

    def graphics(self, shown: Iterable[Box]) -> Image.Image:
        """The page in grey, as it is displayed but for the text in these boxes."""
        edges = np.fromiter(chain.from_iterable(shown), float).reshape(-1, 4)
        edges += (-_BLUR, -_BLUR, _BLUR, _BLUR)
        is_text = np.zeros((self._frame.height, self._frame.width), bool)
        for left, top, right, bottom in edges.round().clip(0).astype(int).tolist():
            is_text[top:bottom, left:right] = True
        graphics = np.array(self._displayed.convert("L"))
        np.copyto(graphics, np.asarray(self._without_text.convert("L")), where=is_text)
        return Image.fromarray(graphics)

    def _legible(self, glyphs: Iterable[Glyph], drawn: Image.Image) -> set[int]:
        """The ids of those glyphs that this drawing shows."""
        contrast = np.asarray(ImageChops.difference(drawn, self._without_text).convert("L"))
        ink = contrast >= _VISIBLE_CONTRAST
        return {id(glyph) for glyph in glyphs if _is_legible(glyph, ink)}

    def _switch_on(self, addresses: Container[int]) -> None:
        """Switches all other text objects off."""
        for address, text_object in self._text_objects.items():
            raw.FPDFPageObj_SetIsActive(text_object, address in addresses)

    def _draw_with(self, addresses: Container[int]) -> Image.Image:
        """Draws the page with these text objects alone, and all else that it has."""
        self._switch_on(addresses)
        return self._draw()

    def _draw(self) -> Image.Image:
        size = (self._frame.width, self._frame.height)
        # Pillow uses pixels of four bytes where they lie, and would have to copy those of three.
        bitmap = pdfium.PdfBitmap.new_native(*size, raw.FPDFBitmap_BGRx, rev_byteorder=True)
        bitmap.fill_rect((255, 255, 255, 255), 0, 0, *size)
        flags = raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER
        raw.FPDF_RenderPageBitmap(bitmap, self._page, 0, 0, *size, 0, flags)
        image: Image.Image = bitmap.to_pil()
        return image


def _is_painted(glyph: Glyph) -> bool:
    return glyph.run.is_painted and glyph.run.size >= _SMALLEST_SIZE and glyph.has_outline


def _with_ink(glyphs: Iterable[Glyph], legible: set[int]) -> list[Glyph]:
    shown: list[Glyph] = []
    follows_space = True
    for glyph in glyphs:
        if id(glyph) in legible or (not follows_space and _belongs_to(glyph, shown[-1])):
            glyph.follows_space |= follows_space
            follows_space = False
            shown.append(glyph)
        elif glyph.follows_space or glyph.text not in _PART_NOTHING:
            follows_space = True
    return shown


def _has_ink(ink: NDArray[np.bool_], left: float, top: float, right: float, bottom: float) -> bool:
    """Looks at one pixel at least."""
    row = max(0, round(top))
    column = max(0, round(left))
    area = ink[row : max(row + 1, round(bottom)), column : max(column + 1, round(right))]
    return bool(np.count_nonzero(area))


def _widened(box: Box) -> Box:
    """A glyph is drawn at a whole pixel, so a thin one such as "l" or "-" may miss its own box."""
    x, y = box.centre
    reach = _THINNEST_BOX / 2
    return bounds([box, Box(x - reach, y - reach, x + reach, y + reach)])


def _is_legible(glyph: Glyph, ink: NDArray[np.bool_]) -> bool:
    box = _widened(glyph.ink)
    left, top, right, bottom = box
    if bottom - top < _SMALLEST_JUDGED_HEIGHT or not glyph.text.isalnum():
        return _has_ink(ink, *box.grown(0.5))
    # A box that hides a word may let its tips show, and the edge of the letter beside it.
    side = (right - left) * _SIDE
    band = (bottom - top) * _BAND
    if _has_ink(ink, left + side, top + band, right - side, bottom - band):
        return True
    if not _has_ink(ink, left + side, top, right - side, bottom):
        return False
    if _has_ink(ink, left, top + band, right, bottom - band):
        return True
    # Some characters have no middle, such as the Chinese two. They have a top and a bottom.
    has_top = _has_ink(ink, left + side, top, right - side, top + band)
    has_bottom = _has_ink(ink, left + side, bottom - band, right - side, bottom)
    return not glyph.text.isascii() and has_top and has_bottom


def _belongs_to(glyph: Glyph, shown: Glyph) -> bool:
    """A joiner has no ink, but is part of the spelling of Persian and Indic words."""
    return glyph.text in "\u200c\u200d" and glyph.run is shown.run


def _groups_without_overlap(glyphs: Sequence[Glyph]) -> list[list[Glyph]]:
    """Parts the text objects so that those that overlap are drawn separately.

    An old value that was painted over would otherwise be credited with the new value's ink.
    """
    rivals = _overlapping_runs(glyphs)
    group_of: dict[int, int] = {}
    groups = defaultdict(list)
    for glyph in glyphs:
        address = glyph.run.address
        if address not in group_of:
            taken = {group_of.get(rival) for rival in rivals[address]}
            free = (group for group in range(_MOST_DRAWINGS) if group not in taken)
            group_of[address] = next(free, 0)
        groups[group_of[address]].append(glyph)
    return list(groups.values())


def _overlapping_runs(glyphs: Sequence[Glyph]) -> dict[int, set[int]]:
    """For the address of each text object, those of the others that it overlaps.

    Letters side by side often touch, so that counts only next to glyphs that really overlap.
    """
    squares: dict[tuple[int, int], list[Glyph]] = defaultdict(list)
    for glyph in glyphs:
        left, top, right, bottom = glyph.ink
        first_column = max(0, int(left) // _GRID)
        first_row = max(0, int(top) // _GRID)
        rows = range(first_row, int(bottom) // _GRID + 1)[:_MOST_SQUARES_ACROSS]
        for column in range(first_column, int(right) // _GRID + 1)[:_MOST_SQUARES_ACROSS]:
            for row in rows:
                squares[column, row].append(glyph)
    rivals = defaultdict(set)
    for square in squares.values():
        touching = [
            (one, other)
            for one, other in combinations(square[:_MOST_GLYPHS_IN_A_SQUARE], 2)
            if one.run is not other.run and not _are_apart(one.ink, other.ink)
        ]
        if any(_overlap(one.ink, other.ink) for one, other in touching):
            for one, other in touching:
                rivals[one.run.address].add(other.run.address)
                rivals[other.run.address].add(one.run.address)
    return rivals


def _overlap(one: Box, other: Box) -> bool:
    return one.overlap(other) > _OVERLAP * min(one.area, other.area)


def _are_apart(one: Box, other: Box) -> bool:
    """Nearly all glyphs are, and this is much quicker than measuring their overlap."""
    is_beside = one.right + _BLUR <= other.left or other.right + _BLUR <= one.left
    return is_beside or one.bottom + _BLUR <= other.top or other.bottom + _BLUR <= one.top
