"""From one file's transcripts to its finished pages, for the command and the server alike."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial

from lorgnette.core.errors import InputError
from lorgnette.documents.assemble.captions import with_captions_in_place
from lorgnette.documents.assemble.headers import PlacedText, mark_headers
from lorgnette.documents.assemble.headings import with_levels
from lorgnette.documents.assemble.joints import with_joints
from lorgnette.documents.assemble.lists import with_depths
from lorgnette.documents.elements import HEADERS_AND_FOOTERS, Element, PageContent
from lorgnette.documents.reconcile.page import reconcile
from lorgnette.documents.reconcile.plain_text import plain_text
from lorgnette.documents.sources.contents import Contents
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
    attachments: bool = False,
) -> Iterator[PageContent]:
    """Yields the pages in order. `transcript_of` takes a page's number, and may wait for it.

    With `model_text`, the blocks keep the model's own kinds, levels and depths, and none is joined.
    """
    if not source.pages:
        return
    contents, problems = _contents(source, loader)

    def reconciled(number: int) -> PageContent:
        page = reconcile(transcript_of(number), source, number, loader, model_text=model_text)
        if number == source.pages[-1]:  # What belongs to no page stands after the last.
            names = map(plain_text, contents.attachments)
            files = (Element("attachment", name, origin="pdf") for name in names)
            elements = (*page.elements, *files)
            page = replace(page, elements=elements, problems=page.problems + problems)
        return page.keeping(comments=comments, attachments=attachments)

    pages: Iterator[PageContent] = map(reconciled, source.pages)
    words_of = lru_cache(_PAGES_OF_WORDS)(partial(_placed_words, source, loader))
    if model_text:
        yield from mark_headers(pages, keep_headers=keep_headers, words_of=words_of)
        return
    # The later steps must know which headers run, also if the user keeps them all.
    pages = mark_headers(pages, keep_headers=False, words_of=words_of, finds_more=True)
    pages = map(with_captions_in_place, pages)
    pages = with_levels(pages, contents.bookmarks, words_of)
    pages = with_depths(with_joints(pages))
    yield from map(_with_headers, pages) if keep_headers else pages


def _contents(source: Source, loader: PageLoader) -> tuple[Contents, tuple[str, ...]]:
    """Also gives the problem, if they cannot be read."""
    try:
        return loader.contents(source), ()
    except InputError as error:
        if source.has_changed():
            return Contents(), ()  # Its pages say so.
        return Contents(), (f"the file's bookmarks and attachments could not be read: {error}",)


def _with_headers(page: PageContent) -> PageContent:
    elements = (
        replace(element, in_body=True) if element.kind in HEADERS_AND_FOOTERS else element
        for element in page.elements
    )
    return replace(page, elements=tuple(elements))


def _placed_words(source: Source, loader: PageLoader, number: int) -> list[PlacedText]:
    if not 1 <= number <= source.page_count:
        return []
    try:
        layer = loader.text_layer(source, number)
    except InputError:
        return []  # If that page is converted, its own result names the problem.
    upright = layer.rotated(layer.rotation or 0)
    height = upright.graphics.height
    side = max(upright.graphics.size)
    return [
        PlacedText(word.text, word.box.centre[1] / height, word.size / side)
        for word in upright.words
    ]
