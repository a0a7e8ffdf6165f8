"""Scores the levels of headings against a PDF's bookmarks, which the converter is not shown.

A heading is found if a bookmark of its page names it. Its right level follows from that bookmark's
depth: 2 for the outermost, or 1 for a sole bookmark that holds all the others.

Bookmarks may have a level that no page shows, or lack one, which shifts all of a file's levels. So
the share in brackets counts those that are right once each file's most common shift is taken off.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from lorgnette import convert
from lorgnette.documents.assemble.bookmarks import Bookmarks
from lorgnette.documents.elements import Element, PageContent
from lorgnette.documents.sources.contents import Contents
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.sources.source import Source
from lorgnette.documents.sources.text_layer import TextLayer

_DEEPEST_LEVEL = 6
# What the converter is shown beside the pages' pictures. The last is as much as a scan has.
_VIEWS = ("Fonts and tags", "Fonts", "Boxes")


class Heading(NamedTuple):
    page: int | None
    text: str
    level: int
    right_level: int


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pdfs", nargs="+", metavar="PDF[:PAGES]", help="Such as a.pdf:1,7-14.")
    parser.add_argument("--answers", type=Path, required=True, help="Keeps the model's answers.")
    parser.add_argument("--misses", action="store_true", help="List each wrong level.")
    arguments = parser.parse_args()

    print(f"| Right of found | {' | '.join(_VIEWS)} |\n|---|{'---|' * len(_VIEWS)}")
    totals: dict[str, list[list[Heading]]] = {view: [] for view in _VIEWS}
    for argument in arguments.pdfs:
        name, _, pages = argument.partition(":")
        pdf = Path(name)
        found = {
            view: list(found_headings(pdf, view, arguments.answers, pages or "1-"))
            for view in _VIEWS
        }
        print(f"| {pdf.name} | {' | '.join(map(_score, found.values()))} |")
        for view, headings in found.items():
            totals[view].append(headings)
            for heading in headings if arguments.misses else ():
                if heading.level != heading.right_level:
                    print(f"    {view}: {heading}")
    print(f"| All | {' | '.join(_score(*files) for files in totals.values())} |")


def found_headings(pdf: Path, view: str, answers: Path, pages: str) -> Iterator[Heading]:
    with PdfReader() as pdfs:
        bookmarks = Bookmarks(pdfs.contents(pdf).bookmarks)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(PageLoader, "contents", return_value=Contents()))
        if view != _VIEWS[0]:
            stack.enter_context(_poorer_layers(keeps_words=view == _VIEWS[1]))
        converted = list(convert(pdf, output=answers, pages=pages))
    for page in converted:
        blocks = [block for block in page.blocks if block.level is not None]
        headings = tuple(Element("heading", block.text) for block in blocks)
        for position, bookmark in bookmarks.match(PageContent(pdf, page.number, headings)).items():
            block = blocks[position]
            right_level = min(_DEEPEST_LEVEL, bookmarks.level_of(bookmark))
            yield Heading(page.number, block.text, block.level or 0, right_level)


def _poorer_layers(*, keeps_words: bool) -> "mock._patch[object]":
    text_layer = PageLoader.text_layer

    def poorer(loader: PageLoader, source: Source, number: int) -> TextLayer:
        if not keeps_words:
            return TextLayer()
        layer = text_layer(loader, source, number)
        return replace(layer, words=[word._replace(tagged_level=0) for word in layer.words])

    return mock.patch.object(PageLoader, "text_layer", poorer)


def _score(*files: list[Heading]) -> str:
    shifts = [Counter(each.level - each.right_level for each in headings) for headings in files]
    found = sum(map(len, files))
    right = sum(own[0] for own in shifts)
    right_if_shifted = sum(max(own.values(), default=0) for own in shifts)
    if not found:
        return "none found"
    return f"{right} of {found}, {right / found:.0%} ({right_if_shifted / found:.0%})"


if __name__ == "__main__":
    main()
