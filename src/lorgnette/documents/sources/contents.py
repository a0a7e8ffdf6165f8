"""What a PDF says of itself as a whole."""

from collections.abc import Sequence
from typing import NamedTuple

MOST_ATTACHMENTS = 1000  # of one file
LARGEST_ATTACHMENT = 256 << 20  # bytes

_REMEDY = "Add --attachments to `lorgnette convert`, or save them from a PDF viewer"
PORTFOLIO = f"is only the cover of a PDF portfolio, whose files are left out. {_REMEDY}"
ATTACHED_PDFS = f"the PDFs that are attached to this file are left out. {_REMEDY}"


class Bookmark(NamedTuple):
    title: str
    depth: int  # how many bookmarks stand above it
    page: int | None  # from 1; None if it leads to no page


class Contents(NamedTuple):
    bookmarks: Sequence[Bookmark] = ()
    attachments: Sequence[str] = ()  # the names of those that are pinned to no page
