"""A paragraph that a break has cut is joined, and two paragraphs never are."""

import pytest

from lorgnette.documents.output.formats import MarkdownFormat
from lorgnette.documents.output.public_page import to_page

FIRST = ("The harbour office opens at six in", "the morning, and every boat has to")
REST = ("report there before it leaves for", "the open sea.")
WHOLE = " ".join(FIRST + REST)
VIEWS = [{}, {"scan": True}, {"markup": "markdown"}, {"scan": True, "markup": "markdown"}]


def cut(book, first=FIRST, rest=REST, **options):
    book.block(*first, top=700)
    book.new_page()
    book.block(*rest, **options)


@pytest.mark.parametrize("options", VIEWS)
@pytest.mark.parametrize("format", ["md", "text"])
def test_a_paragraph_goes_on_across_a_page(book, format, options):
    cut(book)
    assert book.written(format, **options) == WHOLE


@pytest.mark.parametrize("scan", [False, True])
def test_a_paragraph_goes_on_across_a_column_also_in_its_pages_own_text(book, scan):
    book.block(*FIRST, top=700)
    book.block(*REST, top=100, left=320)
    (page,) = map(to_page, book.pages(scan=scan))
    assert page.markdown == page.text == WHOLE
    assert [block.continues for block in page.blocks] == [False, True]


def test_pages_and_page_markers_keep_each_pages_own_text(book):
    cut(book)
    assert [to_page(page).markdown for page in book.pages()] == [" ".join(FIRST), " ".join(REST)]
    assert book.written(page_markers=True) == (
        f"<!-- page 1 -->\n\n{' '.join(FIRST)}\n\n<!-- page 2 -->\n\n{' '.join(REST)}"
    )


@pytest.mark.parametrize(
    ("end", "start", "joined"),
    [
        ("mainte-", "nance is due.", "maintenance is due."),
        ("well-", "known rules apply.", "well-known rules apply."),
        ("state-", "owned gear.", "state-owned gear."),
        ("high-", "light there.", "highlight there."),
        ("state-of-", "the-art gear.", "state-of-the-art gear."),
        ("Anglo-", "Saxon crew.", "Anglo-Saxon crew."),
        ("1990-", "1995 logs.", "1990-1995 logs."),
        ("pre-", "and post-war logs.", "pre- and post-war logs."),
        ("sea-", "going, as sea-going is.", "sea-going, as sea-going is."),
        ("long-", "boat, a longboat.", "longboat, a longboat."),
    ],
)
def test_a_hyphen_goes_only_if_it_breaks_a_word(book, end, start, joined):
    cut(book, (FIRST[0], f"the morning, and shows its {end}"), (start,))
    assert book.written() == f"{FIRST[0]} the morning, and shows its {joined}"


def test_a_full_line_goes_on_with_a_name(book):
    cut(book, (FIRST[0], "the morning, and every boat meets"), ("Captain Reed before it leaves",))
    assert "meets Captain" in book.written()


@pytest.mark.parametrize(
    ("first", "rest", "options"),
    [
        ((FIRST[0], "the morning, and closes at nine.[2]"), REST, {}),
        ((FIRST[0], "the morning, and closes at nine."), REST, {}),
        ((FIRST[0], "the morning, and needs all these:"), REST, {}),
        ((FIRST[0] + " and at seven in", "the morning on Sundays only"), REST, {}),  # a short line
        (("Signed by the master",), REST, {}),
        (FIRST, ("   Boats have to report there", "before they leave for the sea."), {}),
        (FIRST, ("Notice to all boats",), {"font": "B"}),
        (FIRST, REST, {"size": 14}),
        (FIRST, ("(b) every boat has to report.",), {}),
        (FIRST, ("Algorithm 2: Choosing a berth",), {}),
        (FIRST, ("www.example.org has more.",), {}),
        (FIRST, ("report forms",), {"tag": "section_header_level_1"}),
    ],
)
def test_two_paragraphs_are_not_joined(book, first, rest, options):
    cut(book, first, rest, **options)
    assert book.written("text").count("\n\n") == 1


def test_on_a_scan_a_capital_begins_a_new_paragraph(book):
    cut(book, FIRST, ("Boats have to report there.",))
    assert book.written(scan=True).count("\n\n") == 1


def test_paragraphs_below_each_other_are_not_joined(book):
    book.block(*FIRST)
    book.block(*REST)
    assert book.written().count("\n\n") == 1


@pytest.mark.parametrize("options", [{"pages": "1,3"}, {}])
def test_nothing_is_joined_across_a_page_that_is_left_out_or_empty(book, options):
    book.block(*FIRST, top=700)
    book.new_page()
    book.new_page()
    book.block(*REST)
    assert book.written(**options).count("\n\n") == 1


def test_model_text_joins_nothing(book):
    cut(book)
    assert book.written(model_text=True).count("\n\n") == 1


@pytest.mark.parametrize("tag", ["footnote", "text"])
@pytest.mark.parametrize("keep_headers", [False, True])
def test_what_stands_between_the_parts_follows_them(book, tag, keep_headers):
    book.block(*FIRST, top=700)
    book.block("1 Except in winter.", tag=tag, top=745, size=7)
    book.block("1", tag="page_footer", top=800)
    book.new_page()
    book.picture(100, 200)
    book.block("Figure 1: The office", tag="caption")
    book.block(*REST)
    book.block("The fee is due in May.")
    assert book.written(keep_headers=keep_headers).split("\n\n") == [
        WHOLE,
        "1 Except in winter.",
        *["1"] * keep_headers,
        "<!-- image -->",
        "Figure 1: The office",
        "The fee is due in May.",
    ]


@pytest.mark.parametrize("tag", ["footnote", "text"])
def test_a_footnote_goes_on_at_the_foot_of_the_next_page(book, tag):
    book.block("The fee is due in May.")
    book.block(*FIRST, tag="footnote", top=750, size=7)
    book.new_page()
    book.block("It has not changed.")
    book.block(*REST, tag=tag, top=750, size=7)
    assert book.written() == f"The fee is due in May.\n\n{WHOLE}\n\nIt has not changed."


def test_a_style_goes_on_across_the_break(book):
    book.block(*FIRST, top=700, font="I")
    book.new_page()
    book.block(*REST, font="I")
    assert book.written() == f"*{WHOLE}*"


def test_only_the_cut_paragraph_waits_for_the_next_page(book):
    book.block("The fee is due in May.")
    cut(book)
    writer = MarkdownFormat(book.path)
    assert list(map(writer.add, book.pages())) == ["The fee is due in May.", f"\n\n{WHOLE}"]


def test_a_caption_that_the_model_wrote_elsewhere_goes_to_its_picture(book):
    book.picture(100, 200)
    book.block("The fee is due in May.", top=300)
    book.block("Figure 1: The office", tag="caption", top=210)
    assert book.written() == "<!-- image -->\n\nFigure 1: The office\n\nThe fee is due in May."


def test_no_footnote_parts_a_caption_from_its_picture_on_the_next_page(book):
    book.block("Figure 1: The office", tag="caption", top=700)
    book.block("1 Except in winter.", tag="footnote", top=745, size=7)
    book.new_page()
    book.picture(100, 200)
    assert book.written() == "Figure 1: The office\n\n<!-- image -->\n\n1 Except in winter."


@pytest.mark.parametrize("options", VIEWS)
def test_a_running_header_that_the_model_took_for_text_is_known_by_repeating(book, options):
    for number, lines in enumerate([FIRST, REST, ("The fee is due in May.",)], 1):
        if number > 1:
            book.new_page()
        book.block("Harbour rules", top=40)
        book.block(*lines, top=700 if number == 1 else 100)
        book.block(f"Page {number} of 3", top=800)
    assert book.written(**options) == f"Harbour rules\n\n{WHOLE}\n\nThe fee is due in May."


@pytest.mark.parametrize("options", VIEWS)
@pytest.mark.parametrize("lines", [["Total 12.50"] * 2, ["Receipt 1", "Receipt 2"]])
def test_a_value_at_the_edge_of_two_pages_is_no_header(book, lines, options):
    for line in lines:
        book.block("One coffee.", top=200)
        book.block("One cake.")
        book.block(line, top=800)
        book.new_page()
    written = book.written(**options)
    assert [line for line in written.split("\n\n") if not line.startswith("One")] == lines


@pytest.mark.parametrize(
    ("names", "is_kept"), [(["Preface", "Tides"], False), (["Invoice", "Order"], True)]
)
def test_a_footer_with_its_sections_name_and_the_pages_number_runs(book, names, is_kept):
    for number, name in enumerate(names, 17):
        book.heading(name)
        book.block(f"{name} {number}", tag="page_footer", top=800)
        book.new_page(top=200)
    assert ("17" in book.written(), "18" in book.written()) == (is_kept, is_kept)


@pytest.mark.parametrize("scan", [False, True])
def test_headings_that_count_the_pages_are_no_running_header(book, scan):
    for number in (1, 2, 3):
        book.block(f"Step {number}", tag="section_header_level_1", top=40, size=20)
        book.block("Open the valve.", top=200)
        book.new_page()
    assert book.written(scan=scan).count("Step") == 3


def test_a_quote_in_small_print_stays_within_its_sentence(book):
    book.block(*FIRST, top=600)
    book.block("as the old rules say", size=8)
    book.block(*REST)
    assert book.written().split("\n\n") == [" ".join(FIRST), "as the old rules say", " ".join(REST)]


def test_the_text_under_a_large_line_is_no_small_print(book):
    book.block("Rules for all the boats in the harbour", size=12)
    cut(book)
    assert book.written().endswith(WHOLE)


@pytest.mark.parametrize("start", ["> ", "- Fees\n- "])
def test_a_models_quote_or_list_is_joined_as_it_was_written(book, start):
    book.block(*FIRST, top=700, read=f"{start}The **harbour** office wants \\$5 for mainte-")
    book.new_page()
    book.block(*REST, read="nance of *each* boat.")
    assert book.written(markup="markdown", scan=True) == (
        f"{start}The **harbour** office wants \\$5 for maintenance of *each* boat."
    )


@pytest.mark.parametrize(
    ("first", "is_joined"), [("甲方：北京有限公司", False), ("港口" * 30, True)]
)
def test_a_script_without_capitals_is_joined_on_a_scan_only_after_several_lines(
    book, first, is_joined
):
    book.block("-", top=700, read=first)
    book.new_page()
    book.block("-", read="附件价格表。")
    assert (book.written(scan=True) == first + "附件价格表。") == is_joined
