"""What a PDF has beside its pages: bookmarks and attachments. This runs in `pdf_worker.py`."""

from itertools import islice

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from lorgnette.documents.sources.contents import Bookmark
from lorgnette.documents.sources.pdfium_objects import Handle, read_string

_MOST_BOOKMARKS = 20_000  # The headings beyond these get their levels from other signs.
_LONGEST_TITLE = 300  # characters
_MOST_LISTED = 5000  # attachments; far more than are saved


def read_bookmarks(document: pdfium.PdfDocument) -> list[Bookmark]:
    bookmarks = []
    for entry in islice(document.get_toc(), _MOST_BOOKMARKS):
        destination = entry.get_dest()
        index = destination.get_index() if destination else None
        page = None if index is None else index + 1
        title = read_string(raw.FPDFBookmark_GetTitle, entry)[:_LONGEST_TITLE]
        bookmarks.append(Bookmark(title, entry.level, page))
    return bookmarks


def attachment_names(document: pdfium.PdfDocument) -> list[str]:
    """Those of the whole file. `pdfium_notes.py` gives those that are pinned to a page."""
    count = min(document.count_attachments(), _MOST_LISTED)
    return [name_of(document.get_attachment(index)) for index in range(count)]


def name_of(attachment: Handle) -> str:
    return read_string(raw.FPDFAttachment_GetName, attachment)
