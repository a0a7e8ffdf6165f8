"""A block's problems are named once in each output, at the block."""

import json
from pathlib import Path
from types import SimpleNamespace

from lorgnette.cli.report import ProgressReport
from lorgnette.documents.elements import Box, Cell, Element, PageContent
from lorgnette.documents.output.formats import FORMATS
from lorgnette.documents.output.public_page import to_page

ELEMENTS = (
    Element("page_header", "Head", in_body=False, problems=("faint",)),
    Element("table", box=Box(0, 0.4, 1, 0.5), cells=(Cell("5", 0, 0),), problems=("a --> <b>",)),
    Element("list_item", "one", number="1.", origin="pdf", problems=("unsure", "unsure")),
    Element("list_item", "two", number="2."),
)
PAGE = PageContent(Path("x.pdf"), 7, ELEMENTS, problems=("cut off",))
PROBLEMS = (
    "cut off",
    "page header (block 1): faint",
    "table (block 2, 40% of the way down): a --> <b>",
    "list item (block 3): unsure",
)


def render(name):
    return FORMATS[name](PAGE.source).render_page(PAGE, None)


def test_markdown_has_a_note_after_each_block_that_it_shows():
    assert render("md") == (
        "| 5 |\n| --- |\n\n"
        "<!-- lorgnette: page 7: table (block 2, 40% of the way down): a -- > <b> -->\n\n"
        "1. one\n"
        "   <!-- lorgnette: page 7: list item (block 3): unsure -->\n"
        "2. two\n\n"
        "<!-- lorgnette: page 7: cut off -->\n\n"
        "<!-- lorgnette: page 7: page header (block 1): faint -->"
    )


def test_text_has_the_notes_in_brackets():
    assert "1. one\n   [lorgnette: page 7: list item (block 3): unsure]\n2. two" in render("text")


def test_doctags_end_with_every_note():
    assert render("doctags").count("<!-- lorgnette: page 7: ") == len(PROBLEMS)


def test_html_shows_them_at_their_blocks():
    html = render("html")
    assert '</table>\n<p class="doubt">The table above: a --&gt; &lt;b&gt;</p>' in html
    assert 'one<p class="doubt">The list item above: unsure</p>\n</div>\n</li>' in html
    assert html.count("faint") == html.count("cut off") == 1


def test_json_has_them_in_the_page_and_in_the_block():
    page = json.loads(render("json"))
    assert tuple(page["problems"]) == PROBLEMS
    assert [(block["origin"], block["problems"]) for block in page["blocks"][2:]] == [
        ("pdf", ["unsure"]),
        ("model", []),
    ]
    assert "lorgnette" not in page["markdown"]


def test_the_summary_counts_a_page_whose_only_problem_is_a_blocks(capsys):
    source = SimpleNamespace(pages=[7], error=None)
    transcripts = SimpleNamespace(resumed=0, read=0)
    conversion = SimpleNamespace(sources=[source], transcripts=transcripts, computed_on="")
    conversion.left_out_notice = lambda spelling: ""
    with ProgressReport(conversion, 1) as report:
        report.add(to_page(PageContent(PAGE.source, 7, ELEMENTS[2:])))
    report.summarize(None)
    assert report.problems == ["x.pdf, page 7: list item (block 1): unsure"]
    assert "Converted 0 of 1 page" in capsys.readouterr().err
