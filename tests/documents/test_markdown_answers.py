"""Answers in the forms that LightOnOCR, InternVL, Ovis and Granite Vision give them."""

from collections import Counter
from pathlib import Path

import pytest

from lorgnette.documents.assemble.headers import mark_headers
from lorgnette.documents.elements import Box, PageContent
from lorgnette.documents.markup import move_boxes, parse_answer
from lorgnette.documents.output.html import render_html
from lorgnette.documents.output.public_page import to_page
from lorgnette.documents.output.text import render_text
from lorgnette.documents.reading.loops import LoopDetector, remove_loop

GROUNDED = """![header](100,20,900,40) Annual report

![title](100,60,600,90) ## 2 Results

![section](100,95,600,110) 1. Sales

![text](100,120,480,300) Sales of **lenses** rose

![text+](520,120,900,200) by \\$x\\$ percent.

![list](520,210,900,300)
- one
- two

![table](100,320,900,420) <table>
  <tr>
    <th>Year</th>
    <td>5</td>
  </tr>
</table>

![image](100,440,480,600) A lens on a desk

![chart](520,440,900,600) <table><tr><td>2020</td><td>41</td></tr></table>

![caption](100,610,900,630) Figure 1: Sales

![formula](100,650,900,700) a + b

![code](100,710,900,760) # add
    x = *a*

![footnote](100,900,900,920) 1. Before tax

![page_number](490,950,510,970) - 3 -"""


def parse(answer):
    return parse_answer(answer, "markdown")


def convert(answer):
    content = PageContent(Path("x"), 1, tuple(parse(answer)))
    return to_page(next(mark_headers([content], keep_headers=False)))


def kinds_and_texts(answer):
    return [(block.kind, block.text) for block in convert(answer).blocks]


def stops_at(detector, answer):
    return next((end for end in range(50, len(answer), 50) if detector(answer[:end])), None)


def blank_rows(count, cell):
    return ("    <tr>\n" + f"      {cell}\n" * 7 + "    </tr>\n") * count


@pytest.mark.parametrize("layer", [None, Counter(["timesheet", "signed"])])
@pytest.mark.parametrize("cell", ["<td></td>", '<td style="width: 9%">&nbsp;</td>'])
def test_a_blank_timesheet_is_no_loop_but_endless_rows_are(cell, layer):
    detector = LoopDetector(page_letters=100, layer_words=layer)
    start = "# Timesheet\n\n<table>\n  <tbody>\n"
    assert (
        stops_at(detector, f"{start}{blank_rows(24, cell)}  </tbody>\n</table>\n\nSigned") is None
    )
    assert detector(start + blank_rows(400, cell))


def test_a_loop_of_grounded_blocks_is_stopped_and_one_copy_is_kept():
    answer = "".join(f"![text](10,{n},900,{n + 9}) The same old line\n\n" for n in range(10, 900))
    end = stops_at(LoopDetector(2000, Counter(["the", "same", "old", "line"])), answer)
    assert end < 1000
    texts = [element.text for element in parse(remove_loop(answer[:end]))]
    assert texts[0] == "The same old line"
    assert len(texts) <= 2


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (
            r"So $\hat{R}_{it}$ and $\hat{S}_{jt}$",
            [("text", r"So $\hat{R}_{it}$ and $\hat{S}_{jt}$")],
        ),
        ("<table><tr><td>$p<n$ holds</td><td>b</td></tr></table>", [("table", "$p<n$ holds\tb")]),
        ("$$\na\n+ b\n=\nc\n$$", [("formula", "a + b =\nc")]),
        ("| a |\n|---|\n| $|x|$ |", [("table", "a\n$|x|$")]),
        (r"If \( a \) is \(b_1\)", [("text", "If $a$ is $b_1$")]),
        ("\\[\nE = mc^2\n\\]", [("formula", "E = mc^2")]),
        (r"See \[1\] \(or not\)", [("text", "See [1] (or not)")]),
        (r"Let \$x_1\$ cost \$5 or \$6", [("text", "Let $x_1$ cost $5 or $6")]),
        ("US$ 5 is **low** at 6 US$", [("text", "US$ 5 is low at 6 US$")]),
    ],
)
def test_latex_is_not_parsed_as_markdown(answer, expected):
    assert kinds_and_texts(answer) == expected


@pytest.mark.parametrize(
    ("answer", "markdown"),
    [
        ("```markdown\n# A\n\nb\n```", "# A\n\nb"),
        ("```markdown\n# A\n\ncut of", "# A\n\ncut of"),
        ("Here it is:\n\n```md\n# A\n```", "Here it is:\n\n# A"),
        ("```markdown\n# A\n```\n\n```markdown\n# B\n```", "# A\n\n# B"),
        ("```markdown\n# A\n```c\nx<y\n```\nb\n```", "# A\n\n```c\nx<y\n```\n\nb"),
        ("```html\n<table><tr><td>a</td></tr></table>\n```", "<table><tr><td>a</td></tr></table>"),
        ("```python\n# A\n<div></div>\n```", "```python\n# A\n<div></div>\n```"),
        ("a\n\n    #include <map>", "a\n\n```\n#include <map>\n```"),
        ("```x = 1\ny = 2\n```", "```\nx = 1\ny = 2\n```"),
        ("```python\ncut of", "```python\ncut of\n```"),
    ],
)
def test_a_fence_around_the_answer_goes_and_a_listing_stays(answer, markdown):
    assert convert(answer).markdown == markdown


@pytest.mark.parametrize(
    ("answer", "markdown"),
    [
        ("a\n\n![image](image_1.png)\n\nb", "a\n\n<!-- image -->\n\nb"),
        ("- a ![image](image_1.png) b", "- a <!-- image --> b"),
        ('<div align="center">\n    <img src="x.png">\n</div>', "<!-- image -->"),
        ('<div align="center">\n# Title\n</div>\ntext', "# Title\n\ntext"),
        ('<h2>A</h2><p><span class="x">b</span> <b>c</b></p>', "## A\n\nb <b>c</b>"),
        ("a\n\n<br/>\n\nb", "a\n\nb"),
        ("A List<String> in a <div>", "A List\\<String> in a \\<div>"),
        ("<script>x</script> `<div>`", "\\<script>x\\</script> `<div>`"),
        ("<table><tr><td onclick='x'>cut</td><t", "<table><tr><td>cut</td></table>"),
    ],
)
def test_dead_links_and_html_of_layout_go_and_other_tags_are_text(answer, markdown):
    assert convert(answer).markdown == markdown


def test_html_shows_a_models_styles_and_no_div():
    html = render_html(parse("<div>m<sup>2</sup> ~~old~~</div>"))
    assert html == "<p>m<sup>2</sup> <s>old</s></p>\n"


def test_an_html_table_may_have_empty_lines_and_a_caption():
    answer = "<table>\n<caption>T 1</caption>\n\n    <tr><td>a\n\nb</td></tr>\n</table>\nafter"
    assert kinds_and_texts(answer) == [("caption", "T 1"), ("table", "a b"), ("text", "after")]


def test_a_row_that_is_longer_than_the_header_loses_no_cell():
    assert kinds_and_texts("| a |\n|---|\n| 1 | 2 |") == [("table", "a\t\n1\t2")]


def test_a_lists_text_has_an_item_to_a_line_and_its_output_their_numbers():
    (element,) = parse("3. one\n   more\n\n   - inner\n7. two")
    assert element.text == "one more\ninner\ntwo"
    assert render_text(element) == "3. one more\n   - inner\n7. two"


def test_grounding_gives_kinds_and_boxes():
    elements = parse(GROUNDED)
    assert [(element.kind, element.text) for element in elements] == [
        ("page_header", "Annual report"),
        ("heading", "2 Results"),
        ("heading", "1. Sales"),
        ("text", "Sales of lenses rose"),
        ("text", "by $x$ percent."),
        ("list", "one\ntwo"),
        ("table", ""),
        ("picture", "A lens on a desk"),
        ("picture", ""),
        ("table", ""),
        ("caption", "Figure 1: Sales"),
        ("formula", "a + b"),
        ("code", "# add\n    x = *a*"),
        ("footnote", "1. Before tax"),
        ("page_footer", "- 3 -"),
    ]
    assert elements[6].box == (0.1, 0.32, 0.9, 0.42)
    assert [cell.text for cell in elements[6].cells] == ["Year", "5"]
    markdown = convert(GROUNDED).markdown
    assert "## 2 Results\n\n## 1. Sales\n\nSales of **lenses** rose\nby $x$" in markdown
    assert markdown.endswith("1\\. Before tax")


def test_a_description_is_labelled_and_is_no_text_of_the_page():
    descriptions = [element for element in parse(GROUNDED) if element.is_description]
    assert [element.kind for element in descriptions] == ["picture", "table"]
    assert list(map(render_text, descriptions)) == ["", ""]
    page = convert(GROUNDED)
    for output in page.markdown, page.text, render_html(descriptions):
        assert output.count("s description of the picture") == 2
        assert "A lens on a desk" in output
        assert "41" in output
    assert sum(block.is_description for block in page.blocks) == 2


def test_a_grounded_answer_that_is_cut_anywhere_shows_no_marker():
    for end in range(GROUNDED.index("Annual"), len(GROUNDED)):
        assert "![" not in convert(GROUNDED[:end]).markdown


@pytest.mark.parametrize("answer", ["![text](0,0,500,1000) a", "![image](image_1.png)0,0,500,1000"])
def test_boxes_move_from_a_half_to_the_whole_page(answer):
    (element,) = parse(move_boxes(answer, "markdown", Box(0, 0.5, 1, 1)))
    assert element.box == (0, 0.5, 0.5, 1)
