"""A table that a break has cut is joined, and two tables never are."""

import json
from dataclasses import replace

import pytest

from lorgnette.documents.output.formats import MarkdownFormat

HEADER = ("Part", "Bin", "Count")
FIRST = [("Bolt", "top", "140"), ("Hinge", "low", "36")]
REST = [("Hook", "top", "75"), ("Latch", "low", "22")]
LOW = 700


def pipes(*rows):
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|" + " --- |" * len(rows[0]), *lines[1:]])


WHOLE = pipes(HEADER, *FIRST, *REST)


def tables_in(markdown):
    return markdown.count("| --- |\n")


@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize("repeats_header", [False, True])
def test_a_table_goes_on_across_pages_and_its_header_stands_once(book, scan, repeats_header):
    book.table(HEADER, *FIRST, top=LOW)
    book.block("1 Counted in May.", tag="footnote", top=770, size=7)
    book.new_page()
    book.table(*[HEADER] * repeats_header, *REST, bold_header=repeats_header)
    book.block("That is all.")
    assert book.written(scan=scan) == f"{WHOLE}\n\n1 Counted in May.\n\nThat is all."
    rows = book.written("text", scan=scan).split("\n\n")[0].split("\n")
    assert [tuple(row.split("\t")) for row in rows] == [HEADER, *FIRST, *REST]


def test_a_letterheads_logo_does_not_part_a_table(book):
    book.table(HEADER, *FIRST, top=LOW)
    book.new_page()
    book.picture(30, 80)
    book.table(HEADER, *REST)
    assert book.written() == f"{WHOLE}\n\n<!-- image -->"


def test_a_table_goes_on_across_a_column(book):
    book.table(HEADER, *FIRST, top=LOW, step=70)
    book.table(HEADER, *REST, top=100, left=320, step=70)
    assert book.written() == WHOLE


@pytest.mark.parametrize("scan", [False, True])
def test_a_models_html_table_is_closed_after_its_last_part(book, scan):
    book.table(HEADER, *FIRST, top=LOW)
    book.new_page()
    book.table(HEADER, *REST)
    written = book.written(markup="markdown", scan=scan)
    assert [written.count(tag) for tag in ("<table>", "<tr>", "Part")] == [1, 5, 1]
    assert written.endswith("<td>22</td></tr>\n</table>")


def test_pages_keep_their_own_tables(book):
    book.table(HEADER, *FIRST, top=LOW)
    book.new_page()
    book.table(HEADER, *REST)
    pages = json.loads(book.written("json"))["pages"]
    assert [page["markdown"] for page in pages] == [pipes(HEADER, *FIRST), pipes(HEADER, *REST)]
    assert [page["blocks"][0]["continues"] for page in pages] == [False, True]
    assert tables_in(book.written(page_markers=True)) == 2


def test_rows_are_written_as_their_page_comes_and_a_doubt_follows_the_table(book):
    book.table(HEADER, *FIRST, top=LOW)
    book.new_page()
    book.table(HEADER, *REST)
    first, second = book.pages()
    doubted = replace(first.elements[0], problems=("unsure",))
    writer = MarkdownFormat(book.path)
    assert writer.add(replace(first, elements=(doubted,), problems=("faint",))) == pipes(
        HEADER, *FIRST
    )
    assert (writer.add(second) + writer.finish()).split("\n\n") == [
        "\n| Hook | top | 75 |\n| Latch | low | 22 |",
        "<!-- lorgnette: page 1: table (block 1, 83% of the way down): unsure -->",
        "<!-- lorgnette: page 1: faint -->\n",
    ]


def test_a_caption_that_says_continued_joins_and_stands_once(book):
    book.block("Table 2: Stock", tag="caption", top=200)
    book.table(HEADER, *FIRST)
    book.new_page()
    book.block("Table 2 (continued)", tag="caption")
    book.table(HEADER, *REST)
    assert book.written() == f"Table 2: Stock\n\n{WHOLE}"
    assert "Table 2 (continued)" in book.written(page_markers=True)


def test_a_running_header_that_is_kept_does_not_part_a_table(book):
    for rows, top in [(FIRST, LOW), (REST, 100)]:
        book.block("Stock list", tag="page_header", top=40)
        book.table(HEADER, *rows, top=top)
        book.new_page()
    assert book.written(keep_headers=True, pages="1-2") == f"Stock list\n\n{WHOLE}\n\nStock list"


@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize(
    "difference",
    [
        "heading",
        "caption",
        "other caption continued",
        "captions below",
        "caption below the second",
        "own page header",
        "text below",
        "ends high",
        "starts low",
        "total",
        "other header",
        "other sign in the header",
        "caption with such a word",
        "other header, though announced",
        "years",
        "other width",
        "other columns",
    ],
)
def test_two_tables_are_not_joined(book, scan, difference):
    if difference == "other caption continued":
        book.block("Table 2: Stock", tag="caption", top=LOW - 20)
    total = [("Total", "all", "176")] * (difference == "total")
    book.table(HEADER, *FIRST, *total, top=200 if difference == "ends high" else LOW)
    if difference == "text below":
        book.block("That is all.")
    if difference == "captions below":
        book.block("Table 2: Stock", tag="caption")
    book.new_page(top=400 if difference == "starts low" else 100)
    before = {
        "heading": ("Second store", "section_header_level_1"),
        "caption": ("Table 3: Orders", "caption"),
        "other caption continued": ("Table 3 (continued)", "caption"),
        "caption with such a word": ("Table 7: Parts of the suite", "caption"),
        "other header, though announced": ("Continued", "text"),
        "own page header": ("Invoice 18", "page_header"),
    }
    if difference in before:
        book.block(before[difference][0], tag=before[difference][1])
    if difference == "other sign in the header":
        book.table(("Part", "Bin", "Count %"), *REST)
    elif difference.startswith("other header"):
        book.table(("Tool", "Shelf", "Price"), *REST)
    elif difference == "years":
        book.table(("Tool", "Shelf", "2031"), *REST, bold_header=False)
    elif difference == "other width":
        book.table(*(row[1:] for row in REST), bold_header=False)
    elif difference == "other columns":
        book.table(*REST, step=150, bold_header=False)
    else:
        book.table(HEADER, *REST)
    if difference == "caption below the second":
        book.block("Table 3: Orders", tag="caption")
    assert tables_in(book.written(scan=scan)) == 2


def test_two_tables_below_each_other_are_not_joined(book):
    book.table(HEADER, *FIRST, top=600)
    book.table(HEADER, *REST, top=720)
    assert tables_in(book.written(scan=True)) == 2


def test_a_row_of_values_is_not_taken_for_a_repeated_header(book):
    rows = [("Bolt", "2", "140"), ("Hinge", "3", "36")]
    book.table(*rows, top=LOW, bold_header=False)
    book.new_page()
    book.table(*rows, bold_header=False)
    assert book.written().count("Bolt") == 2
