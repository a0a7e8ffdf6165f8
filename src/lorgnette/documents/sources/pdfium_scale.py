"""Chooses the size at which a page is drawn for the model. This runs in `pdf_worker.py`."""

import math

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from lorgnette.documents.sources.pdfium_objects import PageObjects, is_painted, pixel_size

_PIXELS_PER_POINT = 2  # 144 dpi
# In pixels. The model scales a larger page down to this anyway, unless it is read in slices.
_USUAL_LONGEST_SIDE = 2048
_LONGEST_SIDE = 32_000
_MOST_PIXELS = 1 << 24  # `loader.py` scales images down to the same.

# pdfium ignores /UserUnit, so a letter page in units of 10 points seems to be 79 points high. A
# page under 7 cm is such a page or a label, and is drawn with as many pixels as a letter page.
_TINY_POINTS = 200
_TINY_PAGE_PIXELS = 1584

_LARGE_POINTS = 1500  # Beyond this, the usual longest side gives under 100 dpi. A3 has 1,191.
_LONG_ASPECT = 3
_FEWEST_CHARACTERS = 100  # A scan may carry fewer as a stamp or a page number.
_SCAN_SHARE = 0.9  # of the page, which a scan's image covers


def choose_scale(page: pdfium.PdfPage, long_side: int | None) -> float:
    """Returns pixels per point. `long_side` is what the model asks for, if it asks."""
    points = max(page.get_size())
    if long_side is not None:
        scale = _scale_for(long_side, points)
    elif points < _TINY_POINTS:
        scale = _scale_for(_TINY_PAGE_PIXELS, points)
    else:
        scale = min(_PIXELS_PER_POINT, _scale_for(_USUAL_LONGEST_SIDE, points))
    if points > _LARGE_POINTS:
        return max(scale, _scale_for_slices(page))
    return scale


def _scale_for(pixels: int, points: float) -> float:
    return (pixels - 0.01) / points  # pdfium rounds sizes up, so this aims just short.


def _scale_for_slices(page: pdfium.PdfPage) -> float:
    """0 for a page that needs no slices: the model sees its layout, and the PDF gives its text."""
    short_side, long_side = sorted(page.get_size())
    if raw.FPDFPage_CountObjects(page) == 0:
        return 0
    objects = PageObjects(page)
    if long_side < _LONG_ASPECT * short_side and _has_text_layer(page, objects):
        return 0
    # Rounding up adds at most one row and one column.
    pixels = _MOST_PIXELS - 2 * _LONGEST_SIDE
    return min(
        _PIXELS_PER_POINT,
        math.sqrt(pixels / (short_side * long_side)),
        _scale_for(_LONGEST_SIDE, long_side),
        _scale_of_scan(page, objects),
    )


def _has_text_layer(page: pdfium.PdfPage, objects: PageObjects) -> bool:
    if not any(map(is_painted, objects.texts.values())):
        return False
    return bool(page.get_textpage().count_chars() >= _FEWEST_CHARACTERS)


def _scale_of_scan(page: pdfium.PdfPage, objects: PageObjects) -> float:
    """Many programs give a scan's page one point for each pixel, and more pixels show no more."""
    if any(map(is_painted, objects.texts.values())):
        return math.inf
    width, height = page.get_size()
    scales = []
    for image in objects.images:
        matrix = raw.FS_MATRIX()
        raw.FPDFPageObj_GetMatrix(image, matrix)
        area = abs(matrix.a * matrix.d - matrix.b * matrix.c)
        if area >= _SCAN_SHARE * width * height:
            scales.append(math.sqrt(math.prod(pixel_size(image)) / area))
    return max(scales, default=math.inf)
