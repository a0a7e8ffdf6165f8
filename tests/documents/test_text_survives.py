"""Any text, in a block of any kind, is shown as it is by a viewer of Markdown and by a browser."""

import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from lorgnette.documents.elements import Cell, Element
from lorgnette.documents.latex import INLINE_LATEX
from lorgnette.documents.markup import parse_answer
from lorgnette.documents.output.html import render_html
from lorgnette.documents.output.markdown import LIST_BREAK, render_markdown
from lorgnette.documents.output.text import join_elements
from lorgnette.documents.reconcile.styled import with_cells, with_text

VIEWER = MarkdownIt().enable(["table", "strikethrough"])
PIECES = [
    *"\\`*_~$<>&#[]()!|:;-+=.^{}/@\"' \t\r\n\u00a0\u2028ab1é",
    *["  ", "    ", "\n\n", "\r\n", "---", "===", "```", "~~", "**", "$$", "1. ", "2)", "- ", "# "],
    *["<b>", "</b>", "<br>", "<script>", "<!--", "-->", "&amp;", "&#35;", "<a@b.c>", "<http://a>"],
    *["[a](b)", "![a](b)", "[a]: b", "[x] ", "| - |", "$x$", "$5", "US$ ", "\\alpha", " and "],
]
# Markdown itself turns a NUL into U+FFFD.
ANY = st.characters(codec="utf-8", exclude_characters="\0")
TEXTS = st.lists(st.sampled_from(PIECES) | st.sampled_from(PIECES) | ANY, max_size=12).map("".join)
TEXTS = TEXTS.filter(str.strip)
PARAGRAPHS = ["text", "caption", "footnote", "page_header", "page_footer", "form_field"]
# The tags that a block of each kind may have.
TAGS = {kind: {"p", "br"} for kind in PARAGRAPHS} | {
    "heading": {"h1", "h3", "br"},
    "list_item": {"ul", "li", "br"},
    "list": {"ul", "li"},
    "code": {"pre", "code"},
    "table": {"table", "thead", "tbody", "tr", "th", "td", "br"},
}
EXAMPLES = settings(max_examples=100, deadline=None, derandomize=True)


class Shown(HTMLParser):
    """The words and tags of some HTML."""

    def __init__(self, html):
        super().__init__()
        self.text = ""
        self.tags = set()
        self.feed(html)
        self.close()
        self.words = self.text.split()

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if tag in ("td", "th", "br", "li"):
            self.text += " "

    def handle_data(self, data):
        self.text += data


def block(kind, text, origin):
    """Gives an element, and the words that it must show."""
    if kind != "table":
        return Element(kind, text, origin=origin), text.split()
    cells = (Cell(text, 0, 0), Cell("end", 0, 1), Cell("start", 1, 0), Cell(text, 1, 1))
    words = [word for cell in cells for word in cell.text.split()]
    return Element("table", cells=cells, origin=origin), words


def has_latex(text):
    """LaTeX is not escaped, so only a viewer that knows formulas shows it right."""
    formulas = re.findall(INLINE_LATEX, text) + re.findall(INLINE_LATEX, " ".join(text.split()))
    return any(re.search(r"[\\^_<]", formula) for formula in formulas)


@pytest.mark.parametrize("kind", TAGS)
@EXAMPLES
@given(text=TEXTS, origin=st.sampled_from(["pdf", "model"]))
def test_markdown_shows_the_text(kind, text, origin):
    element, words = block(kind, text, origin)
    shown = Shown(VIEWER.render(render_markdown(element)))
    if (origin == "model" or kind == "table") and has_latex(text):
        assert shown.tags <= TAGS[kind] | {"em", "strong", "code", "s"}
    else:
        assert shown.tags <= TAGS[kind]
        assert shown.words == words


@pytest.mark.parametrize("kind", [*TAGS, "formula"])
@EXAMPLES
@given(text=TEXTS)
def test_html_shows_the_text(kind, text):
    element, words = block(kind, text, "model")
    html = render_html([element])
    if "<math" in html:  # test_mathml.py has the formulas that are drawn.
        assert kind == "formula" or "$" in text
        return
    shown = Shown(html)
    assert shown.tags <= TAGS.get(kind, {"pre"})
    assert shown.words == words


@EXAMPLES
@given(text=TEXTS)
def test_a_formula_changes_only_in_its_spaces_and_holds_no_live_markup(text):
    markdown = render_markdown(Element("formula", text))
    assert "".join(markdown.split()) == f"$${''.join(text.split())}$$"
    assert Shown(VIEWER.render(markdown)).tags <= {"p", "em", "strong", "code", "s"}


@EXAMPLES
@given(st.lists(st.tuples(TEXTS, st.integers(0, 3), st.sampled_from(["", "1.", "2.", "10)"]))))
def test_a_list_shows_each_item_with_its_number_and_depth(rows):
    items = [
        Element("list_item", text, depth=depth, number=number, origin="pdf")
        for text, depth, number in rows
    ]
    notes = [["<!-- note -->"] * (index % 2) for index in range(len(items))]
    shown = []
    counters = []  # for each open list, the number that a viewer gives its next item
    for token in VIEWER.parse(join_elements(items, render_markdown, notes, LIST_BREAK)):
        if token.type.endswith("_list_open"):
            counters.append(int(token.attrs.get("start", 1)))
        elif token.type.endswith("_list_close"):
            counters.pop()
        elif token.type == "list_item_open":
            number = f"{counters[-1]}{token.markup}" if token.info else ""
            counters[-1] += 1
        elif token.type == "inline":
            text = "".join(child.content for child in token.children)
            shown.append((text.split(), len(counters) - 1, number))
    expected = []
    outer = []  # the depths of the items that an item lies within
    for text, depth, number in rows:
        outer = [each for each in outer if each < depth]
        expected.append((text.split(), len(outer), number))
        outer.append(depth)
    assert shown == expected


STYLED = [
    "a **b** *1* [a](http://x) `b` $x$ <sup>1</sup>",
    "## a **b**",
    "> a  \n> b",
    "- a\n- *b*",
]


@pytest.mark.parametrize("markdown", STYLED)
@EXAMPLES
@given(text=TEXTS)
def test_new_text_in_a_models_markdown_is_shown(markdown, text):
    (old,) = parse_answer(markdown, "markdown")
    new = with_text(old, f"a {text}")
    shown = Shown(VIEWER.render(render_markdown(new)))
    assert has_latex(new.text) or shown.words == new.text.split()
    assert not shown.tags & {"script", "img"}


@pytest.mark.parametrize(
    "markdown", ["| **a** | b |\n|---|---|", "<table><tr><td><b>a</b></td><td>b</td></tr></table>"]
)
@EXAMPLES
@given(text=TEXTS)
def test_new_cells_in_a_models_table_are_shown(markdown, text):
    (old,) = parse_answer(markdown, "markdown")
    new = with_cells(old, [replace(old.cells[0], text=text), old.cells[1]])
    shown = Shown(VIEWER.render(render_markdown(new)))
    assert has_latex(text) or shown.words == [*text.split(), "b"]
    assert not shown.tags & {"script", "img", "a"}


@EXAMPLES
@given(st.lists(TEXTS | st.sampled_from(["<table>", "<td>", "<div>", "</div>", "![a](1,2,3,4)"])))
def test_no_answer_puts_a_script_or_an_unsafe_link_into_html(pieces):
    html = render_html(parse_answer("".join(pieces), "markdown"))
    assert not Shown(html).tags & {"script", "img"}
    assert not re.search('<div(?! class="formula">)|<a (?!href="(http://|mailto:))', html)
