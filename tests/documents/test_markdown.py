import random
import re

import pytest
from markdown_it import MarkdownIt

from lorgnette import Cell
from lorgnette.documents.assemble.headers import mark_headers
from lorgnette.documents.elements import Element, PageContent
from lorgnette.documents.markup import parse_answer
from lorgnette.documents.output.html import render_html
from lorgnette.documents.output.markdown import render_markdown
from lorgnette.documents.output.public_page import to_page

BOX = "<loc_1><loc_2><loc_30><loc_40>"
PAGE = (
    f"<doctag><page_header>{BOX}Page 7</page_header>"
    f"<section_header_level_1>{BOX}Lenses</section_header_level_1>"
    f"<text>{BOX}Some prose.</text>"
    f"<otsl>{BOX}<ched>Name<ched>Price<nl><fcel>Lens<fcel>1.50<nl><fcel>Case<fcel>007<nl>"
    f"<caption>{BOX}Prices</caption></otsl>"
    f"<formula>{BOX}a_1 <b & c_2> d</formula>"
    f"<code>{BOX}<_C++_>#include <vector>\nint a_b = x & y;</code>"
    f"<unordered_list><list_item>{BOX}First</list_item>"
    f"<list_item>{BOX}Second</list_item></unordered_list>"
    f"<picture>{BOX}<logo><caption>{BOX}Figure one</caption></picture></doctag>"
)


def rendered(answer, markup):
    content = PageContent(None, 1, tuple(parse_answer(answer, markup)))
    (assembled,) = mark_headers([content], keep_headers=False)
    return to_page(assembled)


def convert(doctags):
    return rendered(doctags, "doctags").markdown


def cells(markdown):
    return [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in markdown.splitlines()
        if "| " in line and "---" not in line
    ]


def test_each_element_takes_its_markdown_form():
    markdown = convert(PAGE)
    assert markdown.startswith("## Lenses\n\nSome prose.\n\nPrices\n\n|")
    assert cells(markdown) == [["Name", "Price"], ["Lens", "1.50"], ["Case", "007"]]
    assert "$$a_1 <b & c_2> d$$" in markdown
    assert "\n#include <vector>\nint a_b = x & y;\n```" in markdown
    assert "- First\n- Second" in markdown
    assert "Figure one" in markdown
    assert "Page 7" not in markdown
    assert "logo" not in markdown.lower()


@pytest.mark.parametrize("template", ["<text>{}</text>", "<otsl><ched>Head<nl><fcel>{}<nl></otsl>"])
@pytest.mark.parametrize(
    "text",
    [
        "p < 0.05 and q > 1",
        "List<String> of <me@x.org>",
        "R&D &amp; &#38;",
        "__init__ a_b",
        "2*3*4 `x`",
        "a|b",
        "[a](b) ~~c~~ \\#",
    ],
)
def test_a_viewer_shows_special_characters_as_written(template, text):
    tokens = MarkdownIt().enable("table").parse(convert(template.format(text)))
    shown = [token for token in tokens if token.type == "inline"][-1].children
    assert [(token.type, token.content) for token in shown] == [("text", text)]


def test_harmless_characters_and_inline_latex_are_not_escaped():
    text = "R&D on snake_case, 1 < 2, with $x_{1}*y_{2}$"
    assert convert(f"<text>{text}</text>") == text


def test_a_page_cut_anywhere_keeps_its_text():
    words = [
        "Lenses",
        "prose",
        "Price",
        "1.50",
        "007",
        "Prices",
        "a_1",
        "vector",
        "First",
        "Second",
        "Figure",
    ]
    for end in (match.end() for match in re.finditer(r">|<loc_|\w(?=[ <])", PAGE)):
        markdown = convert(PAGE[:end])
        assert [word for word in words if word in PAGE[:end] and word not in markdown] == []
        assert "loc_" not in markdown


@pytest.mark.parametrize(
    ("doctags", "expected"),
    [
        ("no tags at all", "no tags at all"),
        ("<text>one<text>two</text>three", "one\n\ntwo\n\nthree"),
        ("<list_item>alone</list_item>", "- alone"),
        (
            "<key_value_region><key_0>Name<link_1></key_0>"
            "<value_1>Alice</value_1></key_value_region>",
            "Name: Alice",
        ),
        ("<code><title>Hi</title></code>", "```\n<title>Hi</title>\n```"),
        ("<doctag></doctag>", ""),
    ],
)
def test_irregular_markup_keeps_its_text(doctags, expected):
    assert convert(doctags) == expected


def test_an_empty_filled_cell_does_not_swallow_the_next_tag():
    assert cells(convert("<otsl><ched><ched>B<nl><fcel>1<fcel><nl></otsl>")) == [
        ["", "B"],
        ["1", ""],
    ]


def test_a_ragged_table_stays_a_table():
    ragged = "<otsl><fcel>a<fcel>b<nl><fcel>c<ucel><nl><fcel>d<nl></otsl>"
    assert cells(convert(ragged)) == [["a", "b"], ["c", "b"], ["d", ""]]


def test_spans_and_boxes_are_kept():
    (table,) = parse_answer(
        f"<otsl>{BOX}<ched>a<lcel><nl><ucel><xcel><nl><fcel>b<ecel><nl></otsl>", "doctags"
    )
    assert table.box == (0.002, 0.004, 0.06, 0.08)
    assert table.cells == (Cell("a", 0, 0, 2, 2, True), Cell("b", 2, 0), Cell("", 2, 1))


def test_a_models_own_markdown_is_split_but_not_changed():
    html = "<table><tr><td rowspan=2>a</td><td>b &amp; c</td></tr><tr><td>d</td></tr></table>"
    pipes = "| x |\n|---|\n| y |"
    parts = ["# Title", "Some *prose*.", "[1]: note", html, pipes, "$$a_1 * b_1$$", "- one\n- two"]
    raw = "\n\n".join(parts)
    page = rendered(raw, "markdown")
    assert page.markdown == raw.replace("[1]:", "[1\\]:")  # A viewer would hide that line.
    assert [block.kind for block in page.blocks] == [
        "heading",
        "text",
        "text",
        "table",
        "table",
        "formula",
        "list",
    ]
    assert page.blocks[3].cells == (Cell("a", 0, 0, 2), Cell("b & c", 0, 1), Cell("d", 1, 1))
    assert page.text.startswith("Title\n\nSome prose.\n\n[1]: note\n\na\tb & c\nd")


def test_no_order_of_tags_loses_a_word():
    tags = re.findall(
        r"</?[a-z]\w+>", PAGE.replace("page_header", "chart") + "<lcel><ucel><xcel><ecel>"
    )
    for seed in range(300):
        rng = random.Random(seed)
        pieces = [rng.choice(tags) if rng.random() < 0.7 else f" w{n}w " for n in range(30)]
        markdown = convert("".join(pieces))
        assert [
            piece for piece in pieces if piece[0] == " " and piece.strip() not in markdown
        ] == []


@pytest.mark.parametrize(
    "text",
    [
        "Put a <form> in the <title> tag",
        "> 5 mm",
        "- 5 degrees",
        "# 7",
        "1984. A year",
        "$5 per <unit> or US$ 6",
    ],
)
def test_prose_that_looks_like_markup_stays_prose(text):
    opening, inline, _ = MarkdownIt().parse(convert(f"<text>{BOX}{text}</text>"))
    assert (opening.tag, [(token.type, token.content) for token in inline.children]) == (
        "p",
        [("text", text)],
    )


def test_a_listing_may_hold_its_own_tag():
    listing = "<p>run <code>ls</code> now</p><caption>"
    assert (
        convert(f"<code>{BOX}{listing}</code><text>{BOX}a</text><text>b</text>")
        == f"```\n{listing}\n```\n\na\n\nb"
    )


def test_elements_hold_data_and_no_markup():
    items = "<list_item>one</list_item><list_item>7) *seven*</list_item>"
    heading, first, second, box, code = parse_answer(
        "<section_header_level_2>a_ b</section_header_level_2>"
        f"<ordered_list>{items}</ordered_list>"
        "<checkbox_selected>paid</checkbox_selected><code><_Python_>x</code>",
        "doctags",
    )
    assert (heading.kind, heading.level, heading.text) == ("heading", 3, "a_ b")
    assert [(item.number, item.text) for item in (first, second)] == [
        ("1.", "one"),
        ("7)", "*seven*"),
    ]
    assert (box.checked, box.text) == (True, "paid")
    assert (code.language, code.text) == ("python", "x")
    assert parse_answer("#### Deep", "markdown")[0].level == 4


def test_html_keeps_each_items_own_number():
    items = "".join(f"<list_item>{text}</list_item>" for text in ("1. a", "3. b", "c"))
    html = render_html(parse_answer(items, "doctags")).replace("\n", "")
    assert html == '<ol><li value="1">a</li><li value="3">b</li></ol><ul><li>c</li></ul>'


def test_html_of_a_models_markdown_keeps_formulas_and_tables_beside_text():
    answer = "# T\n\n*so* $a_{1}*b_{2}*c$\n\n<table><tr><td>x</table> after"
    html = render_html(parse_answer(answer, "markdown")).replace("\n", "")
    assert re.sub('<math [^>]*alttext="(.*?)">.*</math>', r"{\1}", html) == (
        "<h3>T</h3><p><em>so</em> {a_{1}*b_{2}*c}</p>"
        "<table><tr><td rowspan=1 colspan=1>x</td></tr></table><p>after</p>"
    )


def test_html_of_a_table_of_pipes_keeps_its_styles_and_its_text():
    html = render_html(parse_answer("| a |\n|--:|\n| **List<String>**<br>b |", "markdown"))
    assert ' class="right"><strong>List&lt;String&gt;</strong><br>\nb</td>' in html


@pytest.mark.parametrize(
    "text",
    ["US$ 5*2 and 3*4 US$", "$x ![i](x.png) y$", "$a [click](x) b$", "#", "*", "2024.", "--- ---"],
)
def test_prices_and_lone_signs_stay_prose(text):
    _, inline, _ = MarkdownIt().parse(convert(f"<text>{BOX}{text}</text>"))
    assert [(token.type, token.content) for token in inline.children] == [("text", text)]


@pytest.mark.parametrize(
    "text",
    ["$5 or $6", "$5-$10", "from $ 5 to $ 6", "Cost ($)", "5 * 3", "~5 to ~10", "C:\\dir", "#7"],
)
def test_what_no_viewer_takes_for_markup_is_not_escaped(text):
    assert convert(f"<text>{text}</text>") == text


def test_only_a_model_writes_formulas():
    text = "Set $a_{1}$ to $b$"
    assert render_markdown(Element("text", text, origin="both")) == text
    assert render_markdown(Element("text", text, origin="pdf")) == r"Set \$a\_{1}\$ to \$b\$"


def test_a_table_from_the_pdf_keeps_the_models_latex_in_a_cell():
    table = Element("table", cells=(Cell("$x_{i}$", 0, 0), Cell("$a$", 0, 1)), origin="pdf")
    assert render_markdown(table).startswith(r"| $x_{i}$ | \$a\$ |")


def test_a_formula_holds_no_tag_and_starts_no_list():
    assert convert("<formula>a\n+ <script>b</formula>") == "$$a + < script>b$$"


def test_a_line_break_is_one_in_every_output():
    answer = "<text>Acme<br>5 Mill Lane<br/># 12</text><otsl><fcel>a<br>b<fcel>c<nl></otsl>"
    page = rendered(answer, "doctags")
    assert page.markdown.startswith("Acme  \n5 Mill Lane  \n\\# 12\n\n| a<br>b | c |")
    assert page.text == "Acme\n5 Mill Lane\n# 12\n\na b\tc"
    assert "<p>Acme<br>\n5 Mill Lane<br>\n# 12</p>" in render_html(parse_answer(answer, "doctags"))


INNER = "<unordered_list><list_item>a</list_item><list_item>b</list_item></unordered_list>"


@pytest.mark.parametrize(
    "first",
    [
        f"<list_item>one</list_item>\n<list_item>{INNER}</list_item>",
        f"<list_item>one</list_item>{INNER}",
        f"<list_item>{BOX}one{INNER}</list_item>",
    ],
)
def test_a_nested_list_keeps_its_depth_and_the_outer_numbers(first):
    answer = f"<ordered_list>{first}<list_item>two</list_item></ordered_list>"
    page = rendered(answer, "doctags")
    assert page.markdown == page.text == "1. one\n   - a\n   - b\n2. two"
    assert render_html(parse_answer(answer, "doctags")).replace("\n", "") == (
        '<ol><li value="1">one<ul><li>a</li><li>b</li></ul></li><li value="2">two</li></ol>'
    )


INLINE = (
    "<inline><text>Call</text><code><_Python_>f(x)</code><text> where </text>"
    "<formula>x>0</formula><text>.</text></inline>"
)


@pytest.mark.parametrize(
    ("doctags", "expected"),
    [
        (f"<reference>{BOX}Smith 2020</reference>", "Smith 2020"),
        (f"<handwritten_text>{BOX}Paid</handwritten_text>", "Paid"),
        (f"<section_header_level_0>{BOX}Intro</section_header_level_0>", "# Intro"),
        (f"{INLINE}<text>Next</text>", "Call f(x) where $x>0$.\n\nNext"),
        (f"<list_item>{BOX}{INLINE}</list_item>", "- Call f(x) where $x>0$."),
        (f"<inline><text>a</text><text>{BOX}b</text><title>c</title>", "a b\n\n# c"),
        (
            "<otsl><fcel><text>a</text><text>b</text><fcel>2<nl><fcel>3<fcel>4<nl></otsl>",
            "| a b | 2 |\n| --- | --- |\n| 3 | 4 |",
        ),
        ("<otsl><fcel>a<nl><text>after</text>", "| a |\n| --- |\n\nafter"),
        (
            "<key_0>From:<link_3></key_0><key_1>To<link_2></key_1>"
            "<value_2>Bob</value_2><value_3>Ann</value_3><value_4>alone</value_4>",
            "From: Ann\n\nTo: Bob\n\nalone",
        ),
    ],
)
def test_the_rarer_tags_of_docling(doctags, expected):
    assert convert(doctags) == expected


def test_a_cell_stays_in_its_column_when_others_are_missing():
    table = Element("table", cells=(Cell("d", 1, 2), Cell("a", 0, 0, rows=2), Cell("b", 0, 1)))
    assert to_page(PageContent(None, 1, (table,))).text == "a\tb\n\td"
    assert re.findall(r"<td[^>]*>(\w*)", render_html([table])) == ["a", "b", "", "d"]
