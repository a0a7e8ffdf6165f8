"""From a PDF's own coordinates to those of the page as it is displayed."""

import ctypes

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from lorgnette.documents.elements import Box


class Frame:
    """The displayed page, cropped and rotated, measured from its top left in any unit."""

    def __init__(self, page: pdfium.PdfPage, width: int, height: int) -> None:
        self.width = width
        self.height = height
        # pdfium rounds to whole pixels in the direction that we need, so we invert the other one.
        self._x0, self._y0 = _corner(page, 0, 0)
        right_x, right_y = _corner(page, 1, 0)
        bottom_x, bottom_y = _corner(page, 0, 1)
        a = (right_x - self._x0) / width
        b = (right_y - self._y0) / width
        c = (bottom_x - self._x0) / height
        d = (bottom_y - self._y0) / height
        determinant = a * d - b * c
        self._inverse = (d / determinant, -c / determinant, -b / determinant, a / determinant)

    def vector(self, x: float, y: float) -> tuple[float, float]:
        a, b, c, d = self._inverse
        return a * x + b * y, c * x + d * y

    def point(self, x: float, y: float) -> tuple[float, float]:
        a, b, c, d = self._inverse
        x -= self._x0
        y -= self._y0
        return a * x + b * y, c * x + d * y

    def box(self, left: float, top: float, right: float, bottom: float) -> Box:
        x0, y0 = self.point(left, top)
        x1, y1 = self.point(right, bottom)
        if x0 > x1:
            x0, x1 = x1, x0
        if y0 > y1:
            y0, y1 = y1, y0
        return Box(x0, y0, x1, y1)


def _corner(page: pdfium.PdfPage, across: int, down: int) -> tuple[float, float]:
    """A corner of the displayed page, in the PDF's coordinates."""
    x = ctypes.c_double()
    y = ctypes.c_double()
    raw.FPDF_DeviceToPage(page, 0, 0, 1, 1, 0, across, down, x, y)
    return x.value, y.value
