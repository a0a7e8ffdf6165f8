from dataclasses import replace

import pytest

from lorgnette.documents.elements import Cell, Element
from lorgnette.documents.markup import parse_answer
from lorgnette.documents.output.markdown import render_markdown
from lorgnette.documents.reconcile.styled import with_cells, with_text


def parse(markdown):
    (element,) = parse_answer(markdown, "markdown")
    return element


@pytest.mark.parametrize(
    ("markdown", "text", "expected"),
    [
        ("The **total** is *1,284*", "The total is 1,234.50", "The **total** is *1,234.50*"),
        ("See [our sit](http://a.b).", "See our site.", "See [our site](http://a.b)."),
        ("Look [here](http://a.b)", "Look!here", "Look\\![here](http://a.b)"),
        ("**a c**", "a b c", "**a b c**"),
        ("**gone** stays", "stays", "stays"),
        (r"If $a*b*c$ is 5", r"If $a*b*c$ is *6*", r"If $a*b*c$ is \*6\*"),
        ("x<sup>2</sup> `a_` 1", "x2 a_ 2", "x<sup>2</sup> `a_` 2"),
        ("**合计**为五", "合计为六", "**合计**为六"),
        ("a **b.** c", "a b.c", "a <strong>b.</strong>c"),
        ("## A **b**", "A c #", "## A **c** \\#"),
        ("> Acme  \n> Mill Lame", "Acme Mill Lane", "> Acme  \n> Mill Lane"),
        ("x", "1. y", "1\\. y"),
        ("```c\nx = 1\n```", "x = *7*", "```c\nx = *7*\n```"),
        ("1. won\n   - **a**\n2. two", "one\na\ntwo", "1. one\n   - **a**\n2. two"),
        ("1. a a\n2. *b* b\n3. c c", "b b\nc c", "2. *b* b\n3. c c"),
        ("- a a\n- *c* c", "a a\nb b\nc c", "- a a\n- b b\n- *c* c"),
        ("1. a\n2. b", "1. a\n7) b", "1. a\n7) b"),
    ],
)
def test_new_text_keeps_the_styles_of_the_words_that_survive(markdown, text, expected):
    assert render_markdown(with_text(parse(markdown), text)) == expected


def test_what_is_unchanged_is_the_same_element():
    paragraph = parse("__odd__  spaces")
    table = parse("a|b\n-|-")
    assert with_text(paragraph, paragraph.text) is paragraph
    assert with_cells(table, list(table.cells)) is table


def test_an_element_without_markdown_only_changes_its_content():
    assert with_text(Element("heading", "a", level=3), "b") == Element("heading", "b", level=3)
    cells = (Cell("b", 0, 0),)
    assert with_cells(Element("table"), cells) == Element("table", cells=cells)


def test_a_table_of_pipes_keeps_its_styles_and_alignment():
    table = parse("| a | b |\n|---|--:|\n| **Total** | **51** |")
    cells = [*table.cells[:3], replace(table.cells[3], text="5|7")]
    expected = "| a | b |\n|---|--:|\n| **Total** | **5\\|7** |"
    assert with_cells(table, cells).models_markdown == expected


def test_a_style_moves_with_its_cell_and_a_span_needs_html():
    table = parse("| **Total** | b |\n|---|---|")
    cells = (Cell("a < b", 0, 0, columns=2, header=True), Cell("Total", 1, 0), Cell("5", 1, 1))
    changed = with_cells(table, cells)
    assert changed.models_markdown == (
        '<table>\n  <tr><th colspan="2">a &lt; b</th></tr>\n'
        "  <tr><td><strong>Total</strong></td><td>5</td></tr>\n</table>"
    )
    assert parse(changed.models_markdown).cells == changed.cells == cells


def test_text_beside_the_cells_stays():
    mixed = parse("<table><tr><td>1</td></tr>note</table>")
    assert render_markdown(with_cells(mixed, [Cell("7", 0, 0)])) == "note\n\n| 7 |\n| --- |"
