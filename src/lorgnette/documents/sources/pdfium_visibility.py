"""Finds which glyphs a viewer shows, by drawing the page with and without them.

Text can be hidden in many ways: by its mode or colour, under a box or a scan, outside a clip, or in
a layer that is switched off. None of them changes a pixel, so one test finds them all.
This runs in `pdf_worker.py`.
"""

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np
import pypdfium2 as pdfium
import pypdfium2.raw as raw
from numpy.typing import NDArray
from PIL import Image, ImageChops

from lorgnette.documents.elements import Box
from lorgnette.documents.sources.glyphs import Glyph
from lorgnette.documents.sources.pdfium_frame import Frame

_DEEPEST_FORM = 64  # pdfium itself draws no deeper nesting of form objects.
_VISIBLE_CONTRAST = 10  # grey levels
_SMALLEST_SIZE = 2  # In pixels, which is 1 point on most pages. Smaller text is only a speck.
_SMALLEST_JUDGED_HEIGHT = 5  # in pixels; a lower glyph has no middle to look at
_BAND = 0.3  # A glyph's top and bottom are this share of its height, and its middle is the rest.

# Two glyphs overlap if they share this much of the smaller one's box.
_OVERLAP = 0.3
_GRID = 16  # pixels; only glyphs that touch the same square are compared
_MOST_GLYPHS_IN_A_SQUARE = 24
_MOST_DRAWINGS = 4


class Visibility:
    """It leaves the page's objects switched off, so the page must be closed afterwards."""

    def __init__(self, page: pdfium.PdfPage, frame: Frame) -> None:
        self._page = page
        self._frame = frame
        self._text_objects = {
            ctypes.addressof(text_object.raw.contents): text_object
            for text_object in page.get_objects([raw.FPDF_PAGEOBJ_TEXT], _DEEPEST_FORM)
        }
        self._displayed = self._draw()
        self._without_text = self._displayed

    def shown(self, glyphs: Sequence[Glyph]) -> list[Glyph]:
        """Returns the glyphs that are shown. One that follows a hidden one follows a space."""
        painted = [
            glyph for glyph in glyphs if glyph.run.is_painted and glyph.run.size >= _SMALLEST_SIZE
        ]
        if not painted:
            return []
        self._without_text = self._draw_with(())
        groups = _groups_without_overlap(painted)
        has_ink = set()
        for group in groups:
            drawn = self._displayed
            if len(groups) > 1:
                drawn = self._draw_with({glyph.run.address for glyph in group})
            contrast = np.asarray(ImageChops.difference(drawn, self._without_text).convert("L"))
            ink = contrast >= _VISIBLE_CONTRAST
            has_ink |= {id(glyph) for glyph in group if _is_legible(glyph, ink)}

        shown = []
        follows_space = False
        for glyph in glyphs:
            if id(glyph) in has_ink or (shown and _belongs_to(glyph, shown[-1])):
                glyph.follows_space |= follows_space
                follows_space = False
                shown.append(glyph)
            elif glyph.text != "\xad":  # A soft hyphen that is not drawn parts nothing.
                follows_space = True
        return shown

    def graphics(self, words: Iterable[Box]) -> Image.Image:
        """The page in grey, as it is displayed but for the text in these boxes."""
        graphics = np.array(self._displayed.convert("L"))
        without_text = np.asarray(self._without_text.convert("L"))
        for box in words:
            area = _area(box.grown(1.5))  # The edges of glyphs are blurred.
            graphics[area] = without_text[area]
        return Image.fromarray(graphics)

    def _draw_with(self, addresses: Iterable[int]) -> Image.Image:
        """Draws the page with these text objects alone, and all else that it has."""
        wanted = set(addresses)
        for address, text_object in self._text_objects.items():
            raw.FPDFPageObj_SetIsActive(text_object, address in wanted)
        return self._draw()

    def _draw(self) -> Image.Image:
        size = (self._frame.width, self._frame.height)
        bitmap = pdfium.PdfBitmap.new_native(*size, raw.FPDFBitmap_BGR, rev_byteorder=True)
        bitmap.fill_rect((255, 255, 255, 255), 0, 0, *size)
        flags = raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER
        raw.FPDF_RenderPageBitmap(bitmap, self._page, 0, 0, *size, 0, flags)
        image: Image.Image = bitmap.to_pil()
        return image


def _area(box: Box) -> tuple[slice, slice]:
    """The rows and columns of a box, which are at least one of each."""
    top = max(0, round(box.top))
    left = max(0, round(box.left))
    return slice(top, max(top + 1, round(box.bottom))), slice(left, max(left + 1, round(box.right)))


def _is_legible(glyph: Glyph, ink: NDArray[np.bool_]) -> bool:
    box = glyph.ink
    if not box.width or not box.height:
        return False
    if box.height < _SMALLEST_JUDGED_HEIGHT or not glyph.text.isalnum():
        return bool(ink[_area(box.grown(0.5))].any())
    # A box that hides a word may let its tips show, and the edge of the letter beside it.
    side = box.width / 5
    inner = box._replace(left=box.left + side, right=box.right - side)
    if not ink[_area(inner)].any():
        return False
    band = box.height * _BAND
    middle = box._replace(top=box.top + band, bottom=box.bottom - band)
    if ink[_area(middle)].any():
        return True
    # Some characters have no middle, such as the Chinese two. They have a top and a bottom.
    top = inner._replace(bottom=middle.top)
    bottom = inner._replace(top=middle.bottom)
    return not glyph.text.isascii() and bool(ink[_area(top)].any() and ink[_area(bottom)].any())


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
    """For the address of each text object, those of the others that it overlaps."""
    squares: dict[tuple[int, int], list[Glyph]] = defaultdict(list)
    for glyph in glyphs:
        left, top, right, bottom = (int(edge // _GRID) for edge in glyph.ink)
        # A glyph's middle is on the page, which is at most a few hundred squares across.
        for column in range(max(0, left), min(right, left + 255) + 1):
            for row in range(max(0, top), min(bottom, top + 255) + 1):
                squares[column, row].append(glyph)
    rivals = defaultdict(set)
    for square in squares.values():
        for one, other in combinations(square[:_MOST_GLYPHS_IN_A_SQUARE], 2):
            if one.run is other.run:
                continue
            if one.ink.overlap(other.ink) > _OVERLAP * min(one.ink.area, other.ink.area):
                rivals[one.run.address].add(other.run.address)
                rivals[other.run.address].add(one.run.address)
    return rivals
