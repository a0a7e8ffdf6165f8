"""A page's links to addresses outside the file. This runs in `pdf_worker.py`."""

import ctypes
from typing import NamedTuple

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from lorgnette.documents.elements import Box
from lorgnette.documents.links import is_safe_target
from lorgnette.documents.sources.pdfium_frame import Frame
from lorgnette.documents.sources.pdfium_objects import Handle

_MOST_AREAS = 5000  # of one page's links together


class Link(NamedTuple):
    target: str
    box: Box  # in shares of the page as it is displayed


def read_links(document: pdfium.PdfDocument, page: pdfium.PdfPage) -> list[Link]:
    """Gives those with a safe target. One that runs over several lines comes once for each."""
    shares = Frame(page, width=1, height=1)
    links: list[Link] = []
    position = ctypes.c_int(0)
    link = raw.FPDF_LINK()
    while len(links) < _MOST_AREAS and raw.FPDFLink_Enumerate(page, position, link):
        target = _target(document, link)
        if is_safe_target(target):
            links += [Link(target, box) for box in _areas(link, shares)]
    return links


def _target(document: pdfium.PdfDocument, link: Handle) -> str:
    action = raw.FPDFLink_GetAction(link)
    if not action or raw.FPDFAction_GetType(action) != raw.PDFACTION_URI:
        return ""
    buffer = ctypes.create_string_buffer(raw.FPDFAction_GetURIPath(document, action, None, 0) + 1)
    raw.FPDFAction_GetURIPath(document, action, buffer, len(buffer))
    target = buffer.value.decode("utf-8", "replace").strip()
    # Viewers take such an address for a web site's, and Markdown would take it for a file's.
    return f"http://{target}" if target.startswith("www.") else target


def _areas(link: Handle, shares: Frame) -> list[Box]:
    areas = []
    corners = raw.FS_QUADPOINTSF()
    for index in range(min(raw.FPDFLink_CountQuadPoints(link), _MOST_AREAS)):
        raw.FPDFLink_GetQuadPoints(link, index, corners)
        xs = (corners.x1, corners.x2, corners.x3, corners.x4)
        ys = (corners.y1, corners.y2, corners.y3, corners.y4)
        areas.append(shares.box(min(xs), max(ys), max(xs), min(ys)))
    if areas:
        return areas
    whole = raw.FS_RECTF()
    raw.FPDFLink_GetAnnotRect(link, whole)
    return [shares.box(whole.left, whole.top, whole.right, whole.bottom)]
