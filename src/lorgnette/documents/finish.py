"""From one file's transcripts to its finished pages, for the command and the server alike."""

from collections.abc import Callable, Iterator

from lorgnette.documents.assemble import assemble
from lorgnette.documents.elements import PageContent
from lorgnette.documents.reconcile.page import reconcile
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.source import Source
from lorgnette.documents.transcript import Transcript


def finish_pages(
    source: Source,
    transcript_of: Callable[[int], Transcript],
    loader: PageLoader,
    *,
    keep_headers: bool,
    model_text: bool,
) -> Iterator[PageContent]:
    """Yields the pages in order. `transcript_of` takes a page's number, and may wait for it."""
    reconciled = (
        reconcile(transcript_of(number), source, number, loader, model_text=model_text)
        for number in source.pages
    )
    return assemble(reconciled, keep_headers=keep_headers)
