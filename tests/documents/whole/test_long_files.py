"""A file of any length is written as its pages come, and no page stays in memory."""

import gc
from pathlib import Path

import psutil
import pytest

from lorgnette.documents.assemble.headers import mark_headers
from lorgnette.documents.assemble.headings import with_levels
from lorgnette.documents.assemble.joints import with_joints
from lorgnette.documents.assemble.lists import with_depths
from lorgnette.documents.chunks.budget import Budget
from lorgnette.documents.elements import Box, Cell, Element, PageContent
from lorgnette.documents.output.formats import ChunksFormat, MarkdownFormat
from lorgnette.documents.sources.pdf import PdfReader

SOURCE = Path("a.pdf")
BOX = Box(0.1, 0.2, 0.9, 0.9)


def table(number):
    rows = [("Part", "Count"), *((f"Bolt {number}.{row}", "140") for row in range(9))]
    cells = (
        Cell(text, row, column, header=row == 0)
        for row, texts in enumerate(rows)
        for column, text in enumerate(texts)
    )
    return Element("table", box=BOX, cells=tuple(cells))


# Each of these goes on through the whole file.
KINDS = {
    "table": table,
    "list": lambda number: Element("list_item", f"Item {number}." * 30, BOX),
    "paragraph": lambda number: Element("text", f"and on {number} " * 500 + "and", BOX),
}


def live_elements():
    gc.collect()
    return sum(type(each) is Element for each in gc.get_objects())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("format", ["md", "chunks"])
def test_pages_are_written_and_let_go(kind, format):
    pages = (PageContent(SOURCE, number, (KINDS[kind](number),)) for number in range(1, 121))
    pages = mark_headers(pages, keep_headers=False, finds_more=True)
    pages = with_depths(with_joints(with_levels(pages, [], lambda number: [])))
    writer = MarkdownFormat(SOURCE) if format == "md" else ChunksFormat(SOURCE, Budget(999, len))
    before = live_elements()
    written = [writer.add(next(pages)) for _ in range(100)]
    assert live_elements() - before < 40
    assert " 85" in "".join(written)


@pytest.mark.slow
def test_the_pdf_workers_memory_does_not_follow_the_number_of_pages(book):
    for _ in range(800):
        for row in range(40):
            book.link((72, 10 * row, 90, 10 * row + 8), "https://example.org")
        book.new_page()
    path = book.save()
    sizes = []
    with PdfReader() as pdfs:
        for index in range(800):
            pdfs.text_layer(path, index)
            sizes.append(psutil.Process(pdfs.workers[0].worker.pid).memory_info().rss)
    assert max(sizes) < 1.1 * max(sizes[:200])
