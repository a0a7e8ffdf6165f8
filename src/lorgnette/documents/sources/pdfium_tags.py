"""Which text a tagged PDF's structure calls a heading. This runs in `pdf_worker.py`."""

import re

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from lorgnette.documents.sources.pdfium_objects import Handle, PageObjects, read_string

_HEADING = re.compile("H([1-6])")
_MOST_ELEMENTS = 50_000  # of the structure that are looked at, since it may hold loops


def read_heading_levels(page: pdfium.PdfPage, objects: PageObjects) -> dict[int, int]:
    """Gives the level of each text object that is part of a heading, by the object's address."""
    tree = raw.FPDF_StructTree_GetForPage(page)
    if not tree:
        return {}
    try:
        levels = _levels_by_content_id(tree)
    finally:
        raw.FPDF_StructTree_Close(tree)
    if not levels:
        return {}
    by_address = {}
    for address, text_object in objects.texts.items():
        content_id = raw.FPDFPageObj_GetMarkedContentID(text_object)
        if content_id in levels:
            by_address[address] = levels[content_id]
    return by_address


def _levels_by_content_id(tree: Handle) -> dict[int, int]:
    levels = {}
    count = raw.FPDF_StructTree_CountChildren(tree)
    roots = (raw.FPDF_StructTree_GetChildAtIndex(tree, index) for index in range(count))
    unseen = [(root, 0) for root in roots if root]  # each with the level of the heading around it
    steps_left = _MOST_ELEMENTS
    while unseen and steps_left > 0:
        element, level = unseen.pop()
        # pdfium has already replaced a name of the PDF's own, such as "Title1", by its role.
        heading = _HEADING.fullmatch(read_string(raw.FPDF_StructElement_GetType, element))
        if heading:
            level = int(heading[1])
        children = raw.FPDF_StructElement_CountChildren(element)
        for index in range(children):
            child = raw.FPDF_StructElement_GetChildAtIndex(element, index)
            if child:  # Those of other pages are not given.
                unseen.append((child, level))
                steps_left -= 1
            elif level:
                levels[raw.FPDF_StructElement_GetChildMarkedContentID(element, index)] = level
    levels.pop(-1, None)  # This stands for a child without content.
    return levels
