"""Spans, lists and the review file as HTML. tests/server/web has what needs a browser."""

import base64
import io
import re
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import fromstring

from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from lorgnette.documents.elements import Cell, Element, PageContent, Span
from lorgnette.documents.markup import parse_answer
from lorgnette.documents.output import review_file
from lorgnette.documents.output.formats import HtmlFormat
from lorgnette.documents.output.html import render_html
from lorgnette.documents.output.review import list_doubts, preview_url, render_blocks

TAGS = ["strong", "em", "s", "sup", "sub", "u", "mark", "code", "a", "repaired", "unsure"]
TEXT = "ab <c> & d"


def short(*elements):
    """Their HTML, with each formula as its LaTeX in braces, and without what every mark has."""
    html = render_html(elements).replace("\n", "")
    html = re.sub('<math [^>]*alttext="(.*?)">.*?</math>', r"{\1}", html)
    return re.sub(' (tabindex|data-note|target|rel)="[^"]*"| rowspan=1 colspan=1', "", html)


def tags_of_characters(node, outer=frozenset()):
    tags = outer | {node.get("class", node.tag)}
    yield from [tags] * len(node.text or "")
    for child in node:
        yield from tags_of_characters(child, tags)
        yield from [tags] * len(child.tail or "")


EDGES = st.integers(0, len(TEXT))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.builds(Span, EDGES, EDGES, st.sampled_from(TAGS), st.just("http://a.test"))))
def test_each_character_has_the_tags_of_its_spans_however_they_overlap(spans):
    paragraph = fromstring(render_html([Element("text", TEXT, spans=tuple(spans))]))
    assert "".join(paragraph.itertext()) == TEXT
    assert list(tags_of_characters(paragraph)) == [
        {"p", *(span.tag for span in spans if span.start <= index < span.end)}
        for index in range(len(TEXT))
    ]


def test_a_link_stays_whole_and_shows_what_its_target_hides():
    spans = (Span(0, 3, "em"), Span(1, 5, "a", "https://a.test/\u202e b"))
    assert render_html([Element("text", "abc\nd", spans=spans)]) == (
        '<p><em>a</em><a href="https://a.test/%E2%80%AE%20b" target="_blank" '
        'rel="noopener noreferrer"><em>bc</em><br>\nd</a></p>\n'
    )


def test_a_mark_says_what_the_model_had_read():
    spans = (Span(0, 1, "repaired", "x" * 500), Span(1, 2, "repaired"))
    read, skipped = re.findall(
        'data-note="(.*?)"', render_html([Element("text", "ab", spans=spans)])
    )
    assert read.endswith(f"had read: {'x' * 200}…")
    assert "skipped" in skipped


def test_spans_stand_beside_a_models_markdown():
    answer = "## **a** 12\n\n- b\n  - *c* 34\n\n| d |\n|---|\n| ~~e~~<br>56 |\n\n> f"
    heading, items, table, quote = parse_answer(answer, "markdown")
    assert short(
        replace(heading, spans=(Span(2, 4, "unsure"),), level=3),
        replace(items, spans=(Span(4, 6, "unsure"),)),
        replace(table, cell_spans=((), (Span(2, 4, "repaired"),))),
        quote,
    ) == (
        '<h5><strong>a</strong> <span class="unsure">12</span></h5>'
        '<ul><li>b<ul><li><em>c</em> <span class="unsure">34</span></li></ul></li></ul>'
        "<table><tr><th>d</th></tr>"
        '<tr><td><s>e</s><br><span class="repaired">56</span></td></tr></table>'
        "<blockquote>f</blockquote>"
    )


def test_a_formula_takes_the_marks_of_any_part_and_code_has_none():
    spans = (Span(3, 5, "unsure"), Span(1, 2, "em"), Span(7, 10, "code"))
    assert short(Element("text", "$x=12$ $y$ $2*3*4$", spans=spans)) == (
        '<p><span class="unsure">{x=12}</span> <code>$y$</code> $2*3*4$</p>'
    )


def test_a_cell_of_the_pdfs_text_may_have_kept_a_formula():
    cells = (Cell("km$^{2}$", 0, 0), Cell("$a$", 0, 1))
    assert short(Element("table", cells=cells, origin="pdf")) == (
        "<table><tr><td>km{^{2}}</td><td>$a$</td></tr></table>"
    )


def test_a_page_may_begin_deep_in_a_list():
    items = [
        Element("list_item", text, depth=depth) for text, depth in [("a", 2), ("b", 2), ("c", 0)]
    ]
    assert short(*items) == (
        '<ul><li class="unmarked"><ul><li class="unmarked"><ul><li>a</li><li>b</li></ul></li></ul>'
        "</li><li>c</li></ul>"
    )


def test_all_six_heading_levels_differ():
    assert len({short(Element("heading", "a", level=level)) for level in range(1, 7)}) == 6


def test_a_page_names_what_it_leaves_out_and_the_doubts_of_blocks_that_it_hides():
    elements = (
        Element("page_header", "Head", in_body=False, problems=("faint",)),
        Element("attachment", "a.txt", problems=("odd",), spans=(Span(0, 5, "a", "http://a.b"),)),
    )
    page = PageContent(Path("x"), 1, elements, left_out=("comment", "attachment", "comment"))
    html = render_blocks(page, body_only=True, with_ids=False)
    assert re.findall(r'data-block="(\d)"', html) == ["2"]
    assert '<span class="label">Attachment</span> a.txt</p>' in html
    assert "2 comments and 1 attachment are left out." in html
    assert list_doubts(page, body_only=True) == [
        (None, "page header (block 1): faint"),
        (2, "attachment: odd"),
    ]


def test_the_review_files_list_is_bounded(monkeypatch):
    monkeypatch.setattr(review_file, "_MOST_LISTED", 3)
    review = HtmlFormat(Path("x.pdf"))
    for number in (1, 2, 3):
        assert "y" * 999 in review.add(PageContent(Path("x"), number, problems=("x", "y" * 999)))
    tail = review.finish()
    assert re.findall('href="#(.*?)"', tail) == ["page-1", "page-1", "page-2"]
    assert "3 more are marked" in tail
    assert "y" * 301 not in tail


def test_a_long_screenshot_keeps_a_legible_width():
    url = preview_url(Image.new("RGB", (800, 10_000)))
    assert Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size == (400, 5000)
