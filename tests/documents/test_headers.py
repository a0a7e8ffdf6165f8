"""Only page numbers, and headers and footers that run from page to page, leave the body."""

from dataclasses import replace
from pathlib import Path

import pytest

from examples.make_page import pdf, text
from lorgnette.documents.assemble.headers import PlacedText, mark_headers
from lorgnette.documents.elements import Box, Element, PageContent
from lorgnette.documents.finish import finish_pages
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.sources.selection import Selection
from lorgnette.documents.sources.source import open_source
from lorgnette.documents.transcript import Transcript

TOP = Box(0.1, 0.04, 0.9, 0.06)


def page(number, header, **fields):
    element = replace(Element("page_header", header, TOP), **fields)
    return PageContent(Path("a.pdf"), number, (element,))


def kept(pages, keep_headers=False, **options):
    assembled = mark_headers(pages, keep_headers=keep_headers, **options)
    return [element.text for each in assembled for element in each.body]


def numbered(*headers, **fields):
    return [page(number, header, **fields) for number, header in enumerate(headers, 1)]


@pytest.mark.parametrize(
    "header",
    ["7", "- 12 -", "xiv", "Page 1 of 2", "3/7", "Seite 2 von 10", "p. 3", "第 3 页 共 9 页", "٣"],
)
def test_a_page_number_is_left_out_even_of_a_single_page(header):
    assert kept(numbered(header)) == []


def test_what_may_be_a_negative_amount_is_left_out_only_if_it_counts_the_pages():
    assert kept(numbered("(125)", "-40")) == ["(125)", "-40"]
    assert kept(numbered("(125)", "(126)")) == []


@pytest.mark.parametrize(
    "header",
    [
        "Acme Ltd",
        "Invoice 17",
        "471102",
        "2031",
        "03/2031",
        "12.50",
        "$ 120",
        "MIX",
        "Page 1, Acme",
    ],
)
def test_anything_else_on_a_single_page_stays(header):
    assert kept(numbered(header)) == [header]


@pytest.mark.parametrize(
    "headers",
    [
        ["Annual report 2031"] * 3,
        ["Annual report 11", "12 Annual report", "Annual report 13"],
        ["Acme, page 1 of 2", "Acme, page 2 of 2"],
        ["Optics 4", "5 Ann Lee", "Optics 6", "7 Ann Lee"],
        ["1041", "1042"],
        ["年度报告 1", "年度 报告 2"],
    ],
)
@pytest.mark.parametrize("box", [TOP, None])
def test_a_running_header_is_left_out_of_every_page(headers, box):
    assert kept(numbered(*headers, box=box)) == []
    assert kept(numbered(*headers, box=box), keep_headers=True) == headers


@pytest.mark.parametrize(
    "headers",
    [
        ["Acme Ltd", "Bolt Inc"],
        ["Invoice 17", "Invoice 18"],
        ["Acme QF-20931", "Acme QF-20932"],
        ["Balance 120", "Balance 340"],
        ["Balance 250.00", "Balance -250.00"],
        ["Opening 100.00 Closing 250.00", "Opening 250.00 Closing 100.00"],
        ["Amount due 45", "Amount due 46"],
        ["Carried over 120.50, page 1", "Carried over 340.10, page 2"],
        ["Acme", "one", "two", "Acme"],  # too far apart
    ],
)
def test_headers_that_differ_in_more_than_the_page_number_stay(headers):
    assert kept(numbered(*headers)) == headers


def test_the_same_words_elsewhere_on_the_next_page_are_no_evidence():
    prose = Element("text", "Acme", Box(0.1, 0.4, 0.9, 0.42))
    pages = [page(1, "Acme"), PageContent(Path("a.pdf"), 2, (prose,))]
    assert kept(pages, words_of=lambda number: [PlacedText("Acme", 0.41)]) == ["Acme", "Acme"]


def test_a_watermark_appears_only_if_headers_are_kept():
    pages = numbered("DRAFT", in_body=False)
    assert (kept(pages), kept(pages, keep_headers=True)) == ([], ["DRAFT"])


@pytest.mark.parametrize(
    ("headers", "origin", "waits_for"),
    [
        (["one", "two", "three", "four"], "pdf", [1, 2, 3, 4]),
        (["1", "2", "3", "4"], "model", [1, 2, 3, 4]),
        (["Acme"] * 4, "model", [2, 2, 3, 4]),
        (["one", "two", "three", "four"], "model", [3, 4, 4, 4]),
    ],
)
def test_a_page_waits_only_for_answers_that_it_needs(headers, origin, waits_for):
    taken = []
    pages = (taken.append(each) or each for each in numbered(*headers, origin=origin))
    assert [len(taken) for _ in mark_headers(pages, keep_headers=False)] == waits_for


@pytest.mark.parametrize(("neighbours", "stays"), [("Annual report", False), ("Annex", True)])
@pytest.mark.parametrize("rotation", [0, 90])
def test_one_page_of_a_long_file_is_judged_by_its_neighbours_text(
    tmp_path, neighbours, stays, rotation
):
    headers = [f"{neighbours} {number}" for number in range(1, 6)]
    headers[2] = "Annual report 3"
    content = pdf(*(text(72, 795, header) for header in headers))
    rotate = b"/Rotate %d /Contents" % (-rotation % 360)
    (tmp_path / "a.pdf").write_bytes(content.replace(b"/Contents", rotate))
    answer = "<page_header><loc_58><loc_21><loc_130><loc_30>Annual report 3</page_header>"
    transcripts = {3: Transcript("doctags", answer, rotation)}
    with PdfReader() as pdfs:
        source = open_source(tmp_path / "a.pdf", Selection.parse("3"), pdfs)
        (finished,) = finish_pages(
            source, transcripts.__getitem__, PageLoader(pdfs), keep_headers=False, model_text=False
        )
    assert [(each.text, each.in_body) for each in finished.elements] == [("Annual report 3", stays)]


def test_a_bare_number_beside_a_label_is_left_out_only_if_it_counts_the_pages():
    def labelled(number, value):
        label = Element("page_header", "Pieces", TOP._replace(right=0.3))
        amount = Element("page_header", value, TOP._replace(left=0.8))
        return PageContent(Path("a.pdf"), number, (label, amount))

    assert kept([labelled(1, "535")]) == ["Pieces", "535"]
    assert kept([labelled(1, "535"), labelled(2, "536")]) == []
