"""Makes a file's pages into one document, by deciding what belongs to its running text.

It takes and gives a stream of pages. A rule that must look across pages can therefore hold a few of
them back, while memory stays flat and pages still appear as the job runs.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from lorgnette.documents.elements import HEADERS_AND_FOOTERS, Element, PageContent


def assemble(pages: Iterable[PageContent], *, keep_headers: bool) -> Iterator[PageContent]:
    """Takes the pages of one file, in order."""
    for page in pages:
        if keep_headers:
            yield page
        else:
            yield replace(page, elements=tuple(map(_leave_out_if_header, page.elements)))


def _leave_out_if_header(element: Element) -> Element:
    if element.kind in HEADERS_AND_FOOTERS:
        return replace(element, in_body=False)
    return element
