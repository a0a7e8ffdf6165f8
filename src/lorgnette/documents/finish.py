"""From one file's transcripts to its finished pages, for the command and the server alike."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial

from lorgnette.core.errors import InputError
from lorgnette.documents.assemble.headers import PlacedText, mark_headers
from lorgnette.documents.elements import PageContent
from lorgnette.documents.reconcile.page import reconcile
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.source import Source
from lorgnette.documents.transcript import Transcript

_PAGES_OF_WORDS = 8  # This holds the neighbours of the page that is being assembled.


def finish_pages(
    source: Source,
    transcript_of: Callable[[int], Transcript],
    loader: PageLoader,
    *,
    keep_headers: bool,
    model_text: bool,
    comments: bool = False,
) -> Iterator[PageContent]:
    """Yields the pages in order. `transcript_of` takes a page's number, and may wait for it."""
    reconciled = (
        reconcile(transcript_of(number), source, number, loader, model_text=model_text)
        for number in source.pages
    )
    words_of = lru_cache(_PAGES_OF_WORDS)(partial(_placed_words, source, loader))
    return mark_headers(reconciled, keep_headers=keep_headers, words_of=words_of)


def _placed_words(source: Source, loader: PageLoader, number: int) -> list[PlacedText]:
    if not 1 <= number <= source.page_count:
        return []
    try:
        layer = loader.text_layer(source, number)
    except InputError:
        return []  # If that page is converted, its own result names the problem.
    upright = layer.rotated(layer.rotation or 0)
    height = upright.graphics.height
    return [PlacedText(word.text, word.box.centre[1] / height) for word in upright.words]
