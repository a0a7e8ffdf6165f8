"""Chunks hold all of a document's text, in order and within the limit."""

import re
from dataclasses import replace
from html.parser import HTMLParser
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from lorgnette import Document
from lorgnette.core.errors import InputError
from lorgnette.documents.assemble.joints import with_joints
from lorgnette.documents.elements import Box, Cell, Element, PageContent, Span
from lorgnette.documents.markup import parse_answer

VIEWER = MarkdownIt().enable(["table", "strikethrough"])
SOURCE = Path("a.pdf")
LOW = Box(0.1, 0.2, 0.9, 0.9)
COUNTERS = {
    "characters": len,
    "words": lambda text: len(text.split()) + 2,
    # As in a real tokenizer, joining two texts may give more tokens than both had, or fewer.
    "uneven": lambda text: len(re.findall(r"\w{1,3}|\n|[^\w\s]+", text)) + len(text) % 3,
}


def document(*pages, source=SOURCE):
    contents = (PageContent(source, number, tuple(page)) for number, page in enumerate(pages, 1))
    return Document(source, with_joints(contents), len)


def table(*rows, header=True, **fields):
    cells = [
        Cell(text, row, column, header=header and row == 0)
        for row, texts in enumerate(rows)
        for column, text in enumerate(texts)
    ]
    return Element("table", cells=tuple(cells), box=LOW, **fields)


class Shown(HTMLParser):
    """The letters and digits that a viewer shows, each with whether it is struck out."""

    def __init__(self, markdown):
        super().__init__()
        self.letters = []
        self.is_struck = False
        self.feed(VIEWER.render(markdown))

    def handle_starttag(self, tag, attrs):
        self.is_struck |= tag == "s"

    def handle_endtag(self, tag):
        self.is_struck &= tag != "s"

    def handle_data(self, data):
        self.letters += [(letter, self.is_struck) for letter in data if letter.isalnum()]


@st.composite
def documents(draw):
    """No word comes twice. Those of a table's header are in capitals."""
    numbers = count()

    def words(most):
        endings = st.sampled_from([" ", " ", " ", ". ", ", ", "\n", "* ", " | ", "x" * 50, "字"])
        chosen = draw(st.lists(endings, min_size=1, max_size=most))
        return "".join(f"w{next(numbers)}{ending}" for ending in chosen).strip()

    def element():
        kinds = ["text", "text", "heading", "list_item", "code", "caption", "footnote", "formula"]
        kind = draw(st.sampled_from([*kinds, "table", "table", "picture", "comment"]))
        if kind == "picture":
            return Element(kind, box=Box(0, 0, 0.01, 0.01))
        if kind == "table":
            rows = [[words(4), words(2)] for _ in range(draw(st.integers(1, 6)))]
            return table(["HEAD", "TAIL"], *rows)
        text = words(30)
        start = draw(st.integers(0, len(text) - 1))
        is_styled = kind in ("text", "heading", "list_item") and draw(st.booleans())
        spans = (Span(start, len(text), "s"),) if is_styled else ()
        level = draw(st.integers(1, 4))
        return Element(kind, text, LOW, level, depth=level - 1, spans=spans, origin="pdf")

    sizes = draw(st.lists(st.integers(0, 4), min_size=1, max_size=4))
    return document(*([element() for _ in range(size)] for size in sizes))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(documents(), st.integers(32, 200), st.sampled_from(sorted(COUNTERS)))
def test_the_chunks_hold_all_the_text_in_order_within_the_limit(whole, limit, counter):
    def text_of(markdown):
        return Shown(re.sub("HEAD|TAIL|Comment:|<!-- image -->", "", markdown)).letters

    chunks = whole.chunks(limit, COUNTERS[counter])
    assert [each for chunk in chunks for each in text_of(chunk.text)] == text_of(whole.markdown)
    assert all(chunk.tokens == COUNTERS[counter](chunk.text) <= limit for chunk in chunks)
    assert all(chunk.text.strip() and chunk.pages for chunk in chunks)
    assert len({chunk.id for chunk in chunks}) == len(chunks)
    assert sum(chunk.text.count("HEAD") for chunk in chunks) >= whole.markdown.count("HEAD")
    # The whole document, in turn, has each word of each page once.
    on_pages = [
        word
        for page in whole.pages
        for b in page.blocks
        for word in re.findall(r"w\d+", b.markdown)
    ]
    assert sorted(re.findall(r"w\d+", whole.markdown)) == sorted(on_pages)


def heading(text, level):
    return Element("heading", text, level=level)


def test_a_section_begins_a_chunk_and_gives_it_its_path():
    page = [heading("Pump", 1), heading("Setup", 2), Element("text", "Unpack it.")]
    page += [heading("Floor", 3), Element("text", "Level it."), heading("Use", 2)]
    assert [(each.headings, each.text) for each in document(page).chunks()] == [
        (("Pump", "Setup"), "# Pump\n\n## Setup\n\nUnpack it."),
        (("Pump", "Setup", "Floor"), "### Floor\n\nLevel it."),
        (("Pump", "Use"), "## Use"),
    ]


def test_a_heading_is_not_left_alone_before_a_long_paragraph():
    text = "The pump needs a level floor. " * 8
    chunks = document([heading("Setup", 2), Element("text", text.strip())]).chunks(100)
    assert chunks[0].text.startswith("## Setup\n\nThe pump")
    assert all(chunk.text.endswith("floor.") for chunk in chunks)


def test_a_long_table_is_split_between_rows_under_its_header():
    rows = [(f"Bolt {number}", "140") for number in range(6)]
    header = ("Part", "Count")
    chunks = document([table(header, *rows[:3])], [table(header, *rows[3:])]).chunks(66)
    assert [(chunk.text, chunk.pages) for chunk in chunks] == [
        (f"| Part | Count |\n| --- | --- |\n| Bolt {n} | 140 |\n| Bolt {n + 1} | 140 |", pages)
        for n, pages in [(0, (1,)), (2, (1, 2)), (4, (2,))]
    ]


def test_a_first_row_of_values_is_not_repeated_as_a_header():
    rows = [(f"Bolt {number}", "140") for number in range(6)]
    chunks = document([table(*rows, header=False)]).chunks(64)
    assert len(chunks) > 1
    assert "".join(chunk.text for chunk in chunks).count("Bolt 0") == 1


def test_one_long_row_does_not_cost_the_others_their_header():
    rows = [("Bolt " * 30, "140"), ("Hook", "75")]
    chunks = document([table(("Part", "Count"), *rows)]).chunks(64)
    assert chunks[-1].text.endswith("| Part | Count |\n| --- | --- |\n| Hook | 75 |")


def test_each_chunk_of_a_description_says_that_it_is_one():
    estimate = table(("Year", "Boats"), *[("2031", "140")] * 9, is_description=True)
    picture = Element("picture", "A chart of boats. " * 9, is_description=True)
    chunks = document([picture, estimate]).chunks(128)
    assert len(chunks) > 3
    assert all(chunk.text.startswith("*The model's description") for chunk in chunks)


def test_a_models_own_markdown_and_a_formula_stay_whole_if_they_fit():
    markdown = "- [x] Run it:\n  ```\n  if a:\n      b()\n  ```"
    assert document(parse_answer(markdown, "markdown")).chunks()[0].text == markdown
    chunks = document([Element("text", "It holds for all the pairs $f(a, b) = 1$ here.")]).chunks(
        36
    )
    assert chunks[1].text == "$f(a, b) = 1$ here."


def test_a_caption_stays_with_its_table():
    page = [Element("text", "A" * 60 + "."), Element("caption", "Table 1: Stock")]
    chunks = document([*page, table(("Part", "Count"), ("Bolt", "140"))]).chunks(90)
    assert chunks[1].text.startswith("Table 1: Stock\n\n| Part")


def test_each_part_of_a_joined_paragraph_has_its_own_pages_boxes_and_problems():
    first = Element("text", "The office opens at six. It closes at", LOW, problems=("faint",))
    second = Element("text", "nine. Boats report there before they go.", Box(0, 0, 1, 0.1))
    chunks = document([first], [second]).chunks(44)
    assert [(chunk.pages, len(chunk.boxes), len(chunk.problems)) for chunk in chunks] == [
        ((1, 2), 2, 1),
        ((2,), 1, 0),
    ]
    assert chunks[0].boxes[0] == (1, LOW)
    assert chunks[0].problems == ("page 1: text (block 1, 20% of the way down): faint",)


def test_a_page_that_failed_is_named_in_a_chunk():
    failed = PageContent(SOURCE, 2, problems=("is damaged",))
    read = PageContent(SOURCE, 1, (Element("text", "Unpack it."),))
    for pages in ([read, failed], [failed, replace(read, number=3)], [failed]):
        (chunk,) = Document(SOURCE, pages, len).chunks()
        assert chunk.problems == ("page 2: is damaged",)


def test_an_id_changes_only_with_its_own_chunk_or_its_source():
    def ids(*pages, **options):
        return [chunk.id for chunk in document(*pages, **options).chunks()]

    section = [heading("Use", 2), Element("text", "Open the valve.")]
    first, copy = ids(section, section)
    assert first != copy
    assert ids([heading("New", 2), Element("text", "Read this.")], section)[1] == first
    assert ids(section, source=Path("b.pdf")) != [first]
    assert ids([section[0], Element("text", "Shut the valve.")]) != [first]


def test_a_link_that_fits_no_chunk_keeps_its_words_and_is_named():
    link = Span(4, 13, "a", "https://example.org/" + "a" * 100)
    chunks = document([Element("text", "See the rules now.", spans=(link,))]).chunks(40)
    assert " ".join(chunk.text for chunk in chunks).split() == ["See", "the", "rules", "now."]
    assert any("link" in problem for chunk in chunks for problem in chunk.problems)


@pytest.mark.parametrize(
    ("arguments", "words"), [((8,), "max_tokens"), ((64, str.split), "number of tokens")]
)
def test_a_bad_limit_or_counter_is_refused(arguments, words):
    with pytest.raises(InputError, match=words):
        document([]).chunks(*arguments)
