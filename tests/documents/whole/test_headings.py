"""Headings get levels that agree across the document."""

import pytest

from books import BODY, HEADING
from lorgnette.documents.output.public_page import to_json


def levels(book, **options):
    elements = [element for page in book.pages(**options) for element in page.body]
    return [element.level for element in elements if element.kind == "heading"]


@pytest.mark.parametrize("options", [{}, {"scan": True}, {"scan": True, "markup": "markdown"}])
@pytest.mark.parametrize(
    ("headings", "right"),
    [
        (["1 Setup", "1.1 Floor", "1.1.1 Screws", "1.2 Wires", "2 Use"], [2, 3, 4, 3, 2]),
        (["I. Setup", "A. Floor", "1) Screws", "B. Wires", "II. Use"], [2, 3, 4, 3, 2]),
        (["Part I Land", "Chapter 1 Soil", "1.1 Clay", "Chapter 2 Rain"], [2, 3, 4, 3]),
        (["Appendix A Tools", "A.1 Saws", "A.1.1 Blades", "Appendix B Wood"], [2, 3, 4, 2]),
        (["4.2.1 Screws", "4.3 Wires", "5 Use"], [4, 3, 2]),
        (["1.1.1.1.1 Deep", "1.1.1.1.1.1 Deeper"], [6, 6]),
    ],
)
def test_numbers_give_levels_where_all_headings_look_alike(book, headings, right, options):
    for index, heading in enumerate(headings):
        if index == 2:
            book.new_page(top=200)
        book.heading(heading)
    assert levels(book, **options) == right


def test_a_letter_that_is_a_roman_numeral_too_follows_its_alphabet(book):
    for heading in ["I. Setup", "A. Floor", "B. Wall", "H. Door", "I. Roof", "II. Use"]:
        book.heading(heading, size=16 if heading in ("I. Setup", "II. Use") else 12)
    assert levels(book) == [2, 3, 3, 3, 3, 2]


@pytest.mark.parametrize("scan", [False, True])
def test_sizes_give_levels_across_pages(book, scan):
    book.heading("Garden notes", 34)
    book.heading("Spring", 24)
    book.heading("Sowing", 17)
    book.new_page()
    book.heading("Beans", 11)
    book.heading("Weeding", 17)
    book.new_page(top=200)
    book.heading("Summer", 24)
    book.heading("Tomatoes", 11)  # It skips a level, and keeps that of "Beans".
    assert levels(book, scan=scan) == [1, 2, 3, 4, 3, 2, 4]


def test_weight_and_slant_part_headings_of_one_size(book):
    for words, font in [("Spring", "B"), ("Sowing", "I"), ("Summer", "B"), ("Weeding", "I")]:
        book.heading(words, 10, font)
    assert levels(book) == [2, 3, 2, 3]


def test_a_first_section_is_no_title_if_its_font_comes_again(book):
    book.heading("Spring", 18)
    book.heading("Sowing", 12)
    book.new_page(top=200)
    book.heading("Summer", 18)
    assert levels(book) == [2, 3, 2]


def test_no_section_lies_under_a_covers_subtitle_or_the_contents(book):
    book.block("Garden notes", tag=HEADING, size=30)
    book.block("A year outside", tag=HEADING, size=24)
    book.block("Second edition")
    book.new_page()
    book.heading("Contents", 22)
    book.heading("Spring", 18)
    book.heading("Sowing", 12)
    assert levels(book) == [1, 2, 2, 2, 3]


def test_no_section_lies_under_a_title_page_that_repeats_the_cover(book):
    book.block("Garden notes", tag=HEADING, size=30, top=300)
    book.new_page(top=300)
    book.heading("Garden notes", 30)
    book.new_page()
    book.heading("1. Spring", 12)
    assert levels(book)[-1] == 2


def test_a_chapters_name_that_the_model_took_for_text_holds_its_sections(book):
    book.block("Chapter I: Land", size=24, top=300)
    book.new_page()
    book.heading("1 Soil")
    book.block("Chapter 2 has more on this")
    assert levels(book) == [2, 3]


def test_an_unnumbered_heading_takes_the_level_of_those_that_look_like_it(book):
    for words, size in [("1 Setup", 16), ("1.1 Floor", 12), ("Wires", 12), ("Sources", 16)]:
        book.heading(words, size)
    assert levels(book) == [2, 3, 3, 2]


def test_bookmarks_win_over_looks_and_find_what_the_model_took_for_text(book):
    book.heading("Spring", 12)
    book.heading("2 Sowing", 16)
    book.new_page()
    book.heading("Beans", tag="text")
    book.heading("Summer", 12)
    book.bookmarks = [("Spring", 0, 1), ("Sowing", 1, 1), ("Beans", 2, 2), ("Summer", 0, 1)]
    assert levels(book) == [2, 3, 4, 2]
    assert levels(book, pages="2") == [4, 2]


def test_a_sole_outer_bookmark_is_the_title(book):
    for words in ["Garden notes", "Spring", "Sowing"]:
        book.heading(words)
    book.bookmarks = [("Garden notes", 0, 1), ("Spring", 1, 1), ("Sowing", 2, 1)]
    assert levels(book) == [1, 2, 3]


def test_bookmarks_on_one_level_do_not_flatten_numbered_headings(book):
    for words in ["1 Setup", "1.1 Floor"]:
        book.heading(words)
        book.bookmarks.append((words, 0, 1))
    assert levels(book) == [2, 3]


def test_tags_give_levels_and_find_what_the_model_took_for_text(book):
    book.heading("Spring", role="H1")
    book.heading("Sowing", role="Subhead")
    book.new_page()
    book.heading("Beans", role="H3", tag="text")
    book.heading("Summer", role="H1")
    book.block("Not a heading", role="P")
    assert levels(book) == [2, 3, 4, 2]


def test_the_level_reaches_markdown_and_json_also_from_a_model_that_writes_markdown(book):
    book.heading("1 Setup")
    book.heading("1.1 Floor")
    assert book.written(markup="markdown") == f"## 1 Setup\n\n{BODY}\n\n### 1.1 Floor\n\n{BODY}"
    (page,) = book.pages()
    assert [block["level"] for block in to_json(page)["blocks"]] == [2, None, 3, None]


def test_model_text_keeps_the_models_levels(book):
    book.heading("1 Setup")
    book.heading("1.1 Floor")
    assert levels(book, model_text=True) == [2, 2]


@pytest.mark.parametrize(
    ("headings", "right"),
    [
        ([("Setup", 18), ("1. Download", 12), ("2. Unpack", 12), ("Use", 18)], [2, 3, 3, 2]),
        ([("2. Setup", 18), ("1. Download", 11), ("2. Unpack", 11), ("3. Use", 18)], [2, 3, 3, 2]),
        ([("Growth", 18), ("3.5 million users", 18), ("Plans", 18)], [2, 2, 2]),
    ],
)
def test_a_number_does_not_overrule_a_clear_font(book, headings, right):
    for words, size in headings:
        book.heading(words, size)
    assert levels(book) == right


def test_a_series_stays_on_one_level_though_a_scans_boxes_differ(book):
    for words, size in [("Diary", 22), ("Day 1", 13), ("Day 2", 16), ("Day 3", 12)]:
        book.heading(words, size)
    assert levels(book, scan=True) == [1, 2, 2, 2]


def test_a_model_keeps_its_levels_where_nothing_else_tells_them(book):
    book.block("-", read="# 1 Setup\n\n## Floor\n\n### 1. Sweep\n\n# Sources")
    assert levels(book, markup="markdown", scan=True) == [1, 2, 3, 1]
