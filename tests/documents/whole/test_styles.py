"""The PDF's links and styles reach the Markdown, and its text stays text."""

from dataclasses import replace
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from books import ADVANCE
from examples.make_page import HEIGHT
from lorgnette.documents.elements import Cell, Element, Span
from lorgnette.documents.markup import parse_answer
from lorgnette.documents.output.markdown import render_markdown
from lorgnette.documents.reconcile.unsure import mark_unsure_numbers
from lorgnette.documents.transcript import ScoredNumber, Transcript

VIEWER = MarkdownIt().enable(["table", "strikethrough"])
SENTENCE = "Give three months of notice."
TOP = 100


def box_of(words, left=72, top=TOP):
    start = left + 10 * ADVANCE * SENTENCE.index(words)
    return (start, top, start + 10 * ADVANCE * len(words), top + 10)


def mixed(book, *runs, tag="text"):
    """Each run is some text with its font, and perhaps its size and its rise."""
    left = 72
    for words, font, *script in runs:
        size, rise = script or (10, 0)
        left = book.draw(left, TOP + 0.8 * (10 - size) - rise, words, font, size)[2]
    book.read_as(tag, (72, TOP, left, TOP + 10), "".join(run[0] for run in runs))


@pytest.mark.parametrize(
    ("runs", "markdown"),
    [
        ([("Do ", "R"), ("not ever", "B"), (" open it.", "R")], "Do **not ever** open it."),
        ([("See ", "R"), ("Emma", "I"), (", p. 3.", "R")], "See *Emma*, p. 3."),
        ([("Note:", "B"), ("shut it.", "R")], "<strong>Note:</strong>shut it."),
        ([("The 21", "R"), ("st", "R", 7, 4), (" day.", "R")], "The 21<sup>st</sup> day."),
        ([("At V", "R"), ("max", "R", 7, -2), (" only.", "R")], "At V<sub>max</sub> only."),
        ([("Of 12 km", "R"), ("2", "R", 7, 4), (" here.", "R")], "Of 12 km² here."),
    ],
)
def test_fonts_give_styles(book, runs, markdown):
    mixed(book, *runs)
    assert book.written() == markdown
    assert book.written("text").replace("²", "2") == "".join(run[0] for run in runs)


def test_a_heading_and_a_page_all_in_bold_have_no_emphasis(book):
    book.block("Rules", tag="section_header_level_1", font="B")
    book.block(*[SENTENCE] * 12, font="B")
    assert "*" not in book.written()


@pytest.mark.parametrize("markup", ["doctags", "markdown"])
@pytest.mark.parametrize("drawn_as", ["line", "rectangle", "annotation"])
def test_struck_words_are_marked(book, drawn_as, markup):
    book.block(SENTENCE)
    left, top, right, bottom = box_of("three months")
    if drawn_as == "line":
        book.stroke(left, right, top + 5.3)
    elif drawn_as == "rectangle":
        book.sheet.content += f"1 0 0 rg {left} {HEIGHT - top - 5.6} {right - left} 0.5 re f 0 g\n"
    else:
        high, low = HEIGHT - top, HEIGHT - bottom
        corners = f"[{left} {high} {right} {high} {left} {low} {right} {low}]"
        book.annotate(box_of("three months"), f"/Subtype /StrikeOut /QuadPoints {corners}")
    assert book.written(markup=markup) == "Give ~~three months~~ of notice."
    assert book.written("text", markup=markup) == "Give [struck out: three months] of notice."


@pytest.mark.parametrize(
    ("left", "right", "height"), [(102, 174, 9.2), (20, 500, 5.3), (70, 500, 5.3)]
)
def test_an_underline_or_a_rule_that_runs_on_strikes_nothing(book, left, right, height):
    book.block(SENTENCE)
    book.stroke(left, right, TOP + height)
    assert book.written() == SENTENCE


def test_a_frame_around_a_word_does_not_strike_it(book):
    book.block(SENTENCE)
    for height in (1.2, 7.8):
        book.stroke(102, 132, TOP + height)
    assert book.written() == SENTENCE


def test_the_right_one_of_two_equal_values_in_a_table_is_struck(book):
    book.table(("Part", "Old", "New"), ("Bolt", "140", "140"), ("Hook", "140", "75"), top=TOP)
    book.stroke(186, 204, TOP + 2 * 18 + 4 + 5.3)
    assert book.written().endswith("| Bolt | 140 | 140 |\n| Hook | ~~140~~ | 75 |")


@pytest.mark.parametrize("markup", ["doctags", "markdown"])
@pytest.mark.parametrize(
    ("target", "written"),
    [
        ("https://example.org/a?b=1&c=2", "https://example.org/a?b=1&c=2"),
        ("mailto:ann@example.org", "mailto:ann@example.org"),
        ("www.example.org", "http://www.example.org"),
        ("https://a.org/x) <b>é", "https://a.org/x%29%20%3Cb%3E%C3%A9"),
        ("javascript:alert(1)", None),
        (" JavaScript:alert(1)//https://", None),
        ("data:text/html,x", None),
        ("file:///etc/passwd", None),
        ("https://a.org/" + "a" * 3000, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_link_keeps_only_a_safe_target(book, target, written, markup):
    book.block(SENTENCE)
    book.link(box_of("three months"), target)
    link = f"[three months]({written})" if written else "three months"
    assert book.written(markup=markup) == f"Give {link} of notice."


@pytest.mark.parametrize("target", ["javascript:a()", "<javascript:a>", "java&#115;cript:a", "x:y"])
def test_a_link_that_a_model_wrote_has_only_a_safe_target_too(target):
    viewer = MarkdownIt()
    viewer.validateLink = lambda url: True
    (element,) = parse_answer(f"See [this]({target}) and [that](https://a.org/b).", "markdown")
    assert viewer.render(render_markdown(element)).count("<a ") == 1


def test_what_was_repaired_is_marked_with_the_models_reading(book):
    book.block("Pay 1,250.00 by the first of May.", read="Pay 1,260.00 by the first")
    (element,) = book.pages()[0].body
    marked = [(element.text[start:end], tag, value) for start, end, tag, value in element.spans]
    assert marked == [("1,250.00", "repaired", "1,260.00"), ("of May", "repaired", "")]
    assert render_markdown(element) == element.text


def test_only_the_unsure_one_of_equal_numbers_is_marked():
    cells = (Cell("net 5", 0, 0), Cell("tax 5", 0, 1), Cell("sum 5", 0, 2))
    transcript = Transcript("doctags", numbers=(ScoredNumber("5", "tax", 0.4),))
    (table,) = mark_unsure_numbers([Element("table", cells=cells)], transcript, "")
    assert table.cell_spans == ((), (Span(4, 5, "unsure"),), ())


class Styled(HTMLParser):
    """Each visible character of some HTML, with its styles."""

    def __init__(self, html):
        super().__init__()
        self.characters = []
        self.open = []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        if tag in TAGS:
            self.open.append(tag)
        else:
            assert tag in ("p", "br", "h2", "ul", "li", "table", "thead", "tr", "th")

    def handle_endtag(self, tag):
        if tag in TAGS:
            self.open.remove(tag)

    def handle_data(self, data):
        self.characters += [(each, set(self.open)) for each in data if not each.isspace()]


TAGS = ("strong", "em", "s", "sup", "sub", "a")
PIECES = [*"\\`*_~$<>&#[]()!|:-+=. \nab1é", "**", "~~", "1. ", "<b>", "&amp;", "[a](b)", "word "]


@st.composite
def styled_texts(draw):
    text = "".join(draw(st.lists(st.sampled_from(PIECES), min_size=1, max_size=12)))
    places = st.integers(0, len(text))
    spans = []
    for one, other, tag in draw(st.lists(st.tuples(places, places, st.sampled_from(TAGS)))):
        if one != other:
            spans.append(Span(min(one, other), max(one, other), tag, "http://a" * (tag == "a")))
    return text, tuple(spans)


@pytest.mark.parametrize("kind", ["text", "heading", "list_item", "table"])
@settings(max_examples=150, deadline=None, derandomize=True)
@given(styled_texts())
def test_a_viewer_shows_any_text_with_any_styles(kind, styled):
    text, spans = styled
    element = Element(kind, text, level=2, spans=spans, origin="pdf")
    if kind == "table":
        element = replace(element, cells=(Cell(text, 0, 0),), cell_spans=(spans,))
    assert Styled(VIEWER.render(render_markdown(element))).characters == [
        (character, {span.tag for span in spans if span.start <= index < span.end})
        for index, character in enumerate(text)
        if not character.isspace()
    ]
