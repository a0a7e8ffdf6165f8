"""What the web page and the review file both show of a document, in a real browser."""

from html import escape

import pytest
from PIL import Image
from playwright.sync_api import expect

from lorgnette.documents.elements import Box, Cell, Element, Span
from server.web.scripted import PHONE, content, show_in_review_file, show_in_web_page

pytestmark = pytest.mark.parametrize(
    "show", [show_in_web_page, show_in_review_file], ids=["web page", "review file"]
)

HOSTILE = [
    "<script>window.ran = true</script>",
    '"><img src="missing.png" onerror="window.ran = true">',
    "[link](javascript:window.ran=true) ![picture](missing.png)",
]
HOSTILE_LATEX = [
    r"\text{<script>window.ran = true</script>}",
    r"\text{</math><img src=missing.png onerror=window.ran=true>}",
    r"\href{javascript:window.ran=true}{x}",
    r"\style{position:fixed}{x} \class{problem}{y} \color{white} z",
    r'\hspace{1em" onclick="window.ran=true} \frac{<iframe>',
]
TOP = Box(0.1, 0.1, 0.9, 0.2)
BOTTOM = Box(0.5, 0.8, 0.75, 0.95)


def note_of(locator):
    """What appears when a person points at it."""
    return locator.evaluate("node => getComputedStyle(node, '::after').content")


def expect_box(page, box):
    shown = page.locator(".box:visible")
    expect(shown).to_have_count(1)
    expect(shown).to_be_in_viewport(ratio=0.99)
    edges = shown.evaluate("""box => {
        const own = box.getBoundingClientRect();
        const image = box.parentNode.querySelector("img").getBoundingClientRect();
        const across = (x) => (x - image.left) / image.width;
        const down = (y) => (y - image.top) / image.height;
        return [across(own.left), down(own.top), across(own.right), down(own.bottom)];
    }""")
    assert edges == pytest.approx(box, abs=0.01)


def test_hostile_text_links_formulas_and_names_stay_text(page, show):
    name = HOSTILE[1]
    forms = ["{}", "# {}", "- **{}**", "| a |\n|---|\n| {} |", "```\n{}\n```"]
    answers = [form.format(text) for form in forms for text in HOSTILE]
    rows = [f"<tr><td onclick='window.ran = true'>{escape(text)}</td></tr>" for text in HOSTILE]
    answers.append(f"<table>{''.join(rows)}</table>")
    answers.append(f"<table><tr><td>{HOSTILE[0]}{HOSTILE[1]}</table>")
    targets = ["javascript:window.ran=true", " javascript:x", "data:text/html,x", "file:///x", "x"]
    spans = [Span(index, index + 1, "a", target) for index, target in enumerate(targets)]
    spans += [Span(5, 6, "a", f"https://a.test/{name}"), Span(6, 7, "repaired", name)]
    elements = [
        Element("text", "12345678", spans=(*spans, Span(7, 8, "script")), problems=(name,)),
        *(Element(kind, HOSTILE[0]) for kind in ("comment", "attachment", "form_field")),
        *(Element("formula", latex) for latex in HOSTILE_LATEX),
        *(Element("text", f"so ${latex}$") for latex in HOSTILE_LATEX),
    ]
    show(page, content(*answers, *elements, problems=tuple(HOSTILE)), name=name)

    answer = page.locator(".markdown")
    shown = answer.text_content().replace("\u00a0", " ")
    assert shown.count(HOSTILE[0]) == len(forms) + 2 + 3 + 2
    assert shown.count("[link](javascript:window.ran=true)") == len(forms) + 1
    for text in HOSTILE:
        expect(page.locator(".answer")).to_contain_text(text)
        expect(page.get_by_role("navigation")).to_contain_text(text)
    expect(page.locator("#file-name, .review-file h1")).to_have_text(name)
    assert name in answer.locator(".repaired").get_attribute("data-note")
    expect(answer.locator("[href]")).to_have_text(["6"])
    expect(answer.locator("[style], [mathcolor], math [class]")).to_have_count(0)
    live = "body :is(script, iframe, [onclick], [onerror], [src]:not(.sheet > img))"
    expect(page.locator(live)).to_have_count(0)
    assert page.evaluate("window.ran") is None


def test_formulas_are_drawn(page, show):
    elements = [
        Element("formula", r"\frac { 1 } { f }"),
        Element("text", "5 km$^{2}$ for $5 or $6"),
        Element("text", "$x$ in the PDF", origin="pdf"),
        Element("formula", r"\left( unclosed"),
    ]
    show(page, content(*elements))
    above, below = (part.bounding_box() for part in page.locator("mfrac > *").all())
    assert above["y"] + above["height"] <= below["y"]
    assert page.locator(".block").all_inner_texts()[2:] == ["$x$ in the PDF", r"\left( unclosed"]
    expect(page.locator(".block p").first).to_have_text("5 km2 for $5 or $6")
    expect(page.locator(".block p msup mn")).to_have_text("2")


def test_a_list_leads_to_each_doubt(page, show):
    filler = [Element("text", "A line.")] * 40
    doubtful = Element("text", "Total 75", BOTTOM, problems=("unsure of 75",))
    pages = [
        content(*filler),
        content(*filler, doubtful, number=2),
        content("Cut", number=3, problems=("cut off",)),
    ]
    show(page, *pages)
    expect(page.locator(".status, .review-file nav h2")).to_have_text("2 of 3 pages are doubtful")
    links = page.get_by_role("navigation", name="Doubts").get_by_role("link")
    expect(links).to_have_text(["Page 2 text: unsure of 75", "Page 3 cut off"])
    expect(links.last).to_be_in_viewport()
    links.first.press("Enter")
    block = page.locator(".block", has_text="Total 75")
    expect(block).to_be_focused()
    expect(block).to_be_in_viewport(ratio=0.99)
    expect_box(page, BOTTOM)
    links.last.click()
    expect(page.locator(".problem", has_text="cut off")).to_be_in_viewport()


def test_the_status_says_that_nothing_could_be_read(page, show):
    show(page, content(problems=("damaged",)))
    expect(page.locator(".status, .review-file nav h2")).to_have_text("Nothing could be read")


def test_pointing_shows_boxes_notes_and_targets(page, show):
    spans = (Span(0, 3, "repaired", "50"), Span(4, 6, "unsure"), Span(7, 11, "a", "http://a.test"))
    elements = [
        Element("list_item", "First", TOP),
        Element("list_item", "Second", BOTTOM, depth=1),
        Element("text", "250 75 link", spans=spans),
        Element("comment", "Ann Lee: check this"),
    ]
    show(page, content(*elements, left_out=("attachment",)))
    expect(page.locator(".comment")).to_have_text("Comment Ann Lee: check this")
    expect(page.get_by_text("1 attachment is left out.")).to_be_visible()
    expect(page.get_by_role("img")).to_be_visible()
    page.locator(".page").evaluate("node => node.scrollIntoView()")
    expect(page.locator(".box:visible")).to_have_count(0)
    page.get_by_text("Second").hover()
    expect_box(page, BOTTOM)
    page.mouse.move(0, 0)
    expect(page.locator(".box:visible")).to_have_count(0)
    page.get_by_text("First").tap()
    expect_box(page, TOP)
    page.mouse.move(0, 0)
    page.keyboard.press("Tab")
    expect_box(page, BOTTOM)

    page.keyboard.press("Tab")
    marks = [page.locator(f".markdown {mark}") for mark in (".repaired", ".unsure", "a")]
    for mark, note in zip(marks, ["had read: 50", "unsure", "http://a.test"], strict=True):
        assert note_of(mark) == "none"
        page.keyboard.press("Tab")
        assert note in note_of(mark)
    expect(marks[0]).to_have_css("border-bottom-style", "double")
    expect(marks[1]).to_have_css("border-bottom-style", "dotted")
    expect(page.locator(".legend :is(.repaired, .unsure):visible")).to_have_count(2)


def test_the_picture_can_be_enlarged_and_a_wide_table_seen_whole(page, show):
    cells = tuple(Cell(f"column{column}", 0, column) for column in range(14))
    show(page, content(Element("table", cells=cells)), image=Image.new("RGB", (1200, 1600)))
    image = page.get_by_role("img")
    small = image.bounding_box()["width"]
    page.get_by_role("button", name="Enlarge").press("Enter")
    assert image.bounding_box()["width"] > 2 * small
    page.keyboard.press("Escape")
    assert image.bounding_box()["width"] == small

    last_cell = page.get_by_text("column13")
    page.locator(".block").scroll_into_view_if_needed()
    expect(last_cell).not_to_be_in_viewport()
    page.get_by_label("Wide text").press("Space")
    page.locator(".block").scroll_into_view_if_needed()
    expect(last_cell).to_be_in_viewport(ratio=0.95)

    page.get_by_label("Wide text").press("Space")
    page.locator(".block").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    page.wait_for_function("() => document.querySelector('table').scrollLeft > 0")


def test_a_phone_shows_the_answer_at_once_and_nothing_overflows(page, show):
    page.set_viewport_size(PHONE)
    word = "long" * 50
    formula = "+".join(["x^2"] * 60)
    wide = [f"{word}\n\n```\n{word}\n```\n\n{'| column ' * 30}|\n{'|---' * 30}|"]
    wide += [f"$${formula}$$", f"so ${formula}$"]
    last = Element("text", "The end", BOTTOM)
    show(page, content("The start", *wide, *["A line."] * 30, last), name=f"{word[:30]}.png")
    expect(page.get_by_text("The start")).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    page.get_by_text("The end").tap()
    expect_box(page, BOTTOM)
