"""The web page's form, its runs and their comparison, in a real browser with scripted answers."""

import io
import random

import pytest
from PIL import Image
from playwright.sync_api import expect
from rapidfuzz.distance import Indel

from lorgnette.documents.elements import Box, Element
from server.web.scripted import (
    ADAPTERS,
    SHEET,
    content,
    downloaded,
    events_of,
    png,
    previews_of,
    read,
    run,
    script,
    scripted_site,
    show_in_web_page,
    stream,
)

NO_PAGES = events_of()


def marks(page):
    """The marked words of each answer."""
    answers = page.locator(".answer").all()
    return [answer.locator(".differs").all_text_contents() for answer in answers]


def test_markdown_is_rendered(page):
    text = "**bold** *slanted* `a*b*` \\*plain\\* snake_case_name R&amp;D"
    numbered = "3. three\n    - inner\n4. four"
    pipes = "| Item | Cost |\n|---|--:|\n| a \\| b &#124; c | 3 |\n| | 4 |"
    html = (
        '<table><tr><th colspan="2">Both</th></tr>\n'
        "<tr><td rowspan=2>x</td><td>y<tr><td>z</table> after"
    )
    parts = ["# Title", text, numbered, "1\\. no list", "<!-- image -->", pipes, html]
    show_in_web_page(page, content("\n\n".join([*parts, "<table><tr><td>cut sho"])))
    expect(page.get_by_role("status")).to_have_text("Done")
    answer = page.locator(".markdown")
    expected = {
        "h3": ["Title"],
        "strong": ["bold"],
        "em": ["slanted"],
        "code": ["a*b*"],
        "ol > li[value='3'] > ul > li, ol > li[value='4']": ["inner", "four"],
        "th[colspan='2'], td[rowspan='2'], td.right": ["3", "4", "Both", "x"],
        "p": ["bold slanted a*b* *plain* snake_case_name R&D", "1. no list", "[picture]", "after"],
    }
    for selector, texts in expected.items():
        assert answer.locator(selector).all_text_contents() == texts
    rows = [row.locator("th, td").all_text_contents() for row in answer.locator("tr").all()]
    assert rows == [
        ["Item", "Cost"],
        ["a | b | c", "3"],
        ["", "4"],
        ["Both"],
        ["x", "y"],
        ["z"],
        ["cut sho"],
    ]


def test_differing_words_are_marked_and_three_answers_fit(page):
    base = content("The lens is 1,250.5 mm long, or $x^2$.", "我喜欢苹果")
    other = content("The **le**ns is 1,280.5 mm, or $x^3$.", "我喜欢香蕉")
    same = [content("One", number=2), content("**One**", number=2)]
    run(page, events_of(base, same[0]), events_of(other, same[0]), events_of(base, same[1]))
    first, second, third, *second_page = marks(page)
    assert first == ["1,250.5", "long", "x2", "苹果"]
    assert second == ["1,280.5", "x3", "香蕉"]
    assert [third, *second_page] == [[]] * 4
    expect(page.locator(".answer .agreement")).to_have_text(
        [
            "The others are compared with this one",
            "Differs from base in 4 words",
            "Same as base",
            "The others are compared with this one",
            "Same as base",
            "The same words as base, in another layout or style",
        ]
    )
    expect(page.locator(".run").nth(1)).to_contain_text("Differs from base on 1 of 2 pages")
    boxes = [answer.bounding_box() for answer in page.locator(".answer").all()[:3]]
    assert len({box["y"] for box in boxes}) == 1
    assert min(box["width"] for box in boxes) > 280


def test_equal_answers_are_said_to_be_equal(page):
    run(page, events_of(content("One")), events_of(content("One")))
    expect(page.locator(".answer .agreement")).to_have_text(
        ["Both answers are the same", "Same as base"]
    )


def test_the_diff_is_the_shortest_and_gives_up_on_too_many_edits(page):
    chance = random.Random(0)
    pairs = [[chance.choices("abc", k=chance.randrange(9)) for _ in "12"] for _ in range(300)]
    *results, too_many = page.evaluate(
        """async (pairs) => {
            const { diff } = await import("/web/diff.js");
            pairs.push([Array(1501).fill("a"), Array(1500).fill("b")]);
            return pairs.map((pair) => diff(...pair));
        }""",
        pairs,
    )
    assert too_many is None
    for (first, second), edits in zip(pairs, results, strict=True):
        kept = [item for index, item in enumerate(first) if index not in edits["onlyFirst"]]
        assert kept == [item for i, item in enumerate(second) if i not in edits["onlySecond"]]
        assert len(edits["onlyFirst"] + edits["onlySecond"]) == Indel.distance(first, second)


@pytest.mark.parametrize(("rotation", "corner"), [(180, (0.9, 0.9)), (90, (0.9, 0.1))])
def test_a_turned_scan_is_shown_upright(page, rotation, corner):
    scan = SHEET.copy()
    scan.paste("black", (0, 0, 200, 200))
    text = Element("text", "Text", Box(0, 0, 0.5, 0.5))
    show_in_web_page(page, content(text, rotation=rotation), image=scan)
    shown = Image.open(io.BytesIO(page.locator(".sheet").screenshot())).convert("L")
    assert (shown.width > shown.height) == (rotation == 90)
    assert shown.getpixel((corner[0] * shown.width, corner[1] * shown.height)) < 50
    assert shown.getpixel((0.1 * shown.width, 0.1 * shown.height)) > 200


def test_a_complete_run_gives_the_whole_document(page):
    events = events_of(content("A sen-"), content("tence.", number=2))
    events[2]["markdown_appended"] = ""
    events[4]["markdown_appended"] = "A sentence.\n"
    run(page, events)
    assert downloaded(page) == "A sentence.\n"


@pytest.mark.parametrize(
    ("end", "message"), [([], "broke off"), ([{"error": {"message": "It died."}}], "It died.")]
)
def test_an_unfinished_answer_is_kept_and_marked(page, end, message):
    document, *first_page = events_of(content("One"), content(number=2), content(number=3))[:3]
    run(page, [document, *first_page, previews_of([2]).partial_event(2, "So far"), *end])
    expect(page.get_by_role("alert")).to_contain_text(message)
    expect(page.get_by_role("status")).to_have_text("Failed after 1 of 3 pages")
    expect(page.locator(".markdown")).to_have_text(["One", "So far"])
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == (
        "One\n\nSo far\n\n<!-- lorgnette: page 2: not read to its end -->\n\n"
        "<!-- lorgnette: page 3: not read -->\n"
    )


def test_models_take_turns_and_can_be_stopped(page):
    held = []
    page.route("**/v1/convert", lambda route: held.append(route))
    for name in ADAPTERS:
        page.get_by_label(name).check()
    read(page)
    statuses = page.get_by_role("status")
    expect(statuses).to_contain_text(["Sending"] * 4 + ["Waiting"] * 3)
    while not held:
        page.wait_for_timeout(20)
    held[0].fulfill(body=stream(NO_PAGES))
    expect(statuses.filter(has_text="Waiting")).to_have_count(2)
    page.get_by_role("button", name="Stop").press("Enter")
    expect(statuses.filter(has_text="Stopped")).to_have_count(6)
    expect(page.get_by_role("button", name="Read")).to_be_focused()


def test_the_keyboard_is_enough(page):
    events = events_of(content("One"))
    bodies = script(page, {"base": events, ADAPTERS[0]: events})
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Tab")
        page.keyboard.press("Space")
    chooser.value.set_files({"name": "photo.png", "mimeType": "image/png", "buffer": png()})
    to_comments = ["Tab"] * (len(ADAPTERS) + 3)
    for key in ["Tab", "Tab", "Space", *to_comments, "Space", "Tab", "Enter"]:
        page.keyboard.press(key)
    expect(page.get_by_role("status")).to_contain_text(["Done", "Done"])
    assert ['name="comments"\r\n\r\ntrue' in body for body in bodies] == [True, True]


@pytest.mark.parametrize(
    "event", ["DragEvent('drop', {dataTransfer})", "ClipboardEvent('paste', {clipboardData})"]
)
def test_a_dropped_or_pasted_file_sets_the_old_result_aside(page, event):
    show_in_web_page(page, content("The old text"), name="old.png")
    page.evaluate(f"""() => {{
        const dataTransfer = new DataTransfer(), clipboardData = dataTransfer;
        dataTransfer.items.add(new File(["x"], "scan.png"));
        document.dispatchEvent(new {event});
    }}""")
    expect(page.locator("#file-name")).to_have_text("scan.png")
    expect(page.get_by_text("The old text")).to_be_hidden()
    page.get_by_role("button", name="Go back").click()
    expect(page.locator("#file-name")).to_have_text("old.png")
    expect(page.get_by_text("The old text")).to_be_visible()


def test_the_same_file_can_be_chosen_again(page, tmp_path):
    path = tmp_path / "scan.png"
    for kilobytes in (1, 5):
        path.write_bytes(b"x" * 1000 * kilobytes)
        page.set_input_files("#file", path)
        expect(page.locator("#file-hint")).to_contain_text(f"{kilobytes} kB")


def test_a_reload_asks_first_until_the_reading_is_saved(page):
    show_in_web_page(page, content("One"))
    with page.expect_event("dialog") as asked:
        page.evaluate("setTimeout(() => location.reload())")
    assert asked.value.type == "beforeunload"
    asked.value.dismiss()
    assert downloaded(page) == "One\n"

    dialogs = []

    def note(dialog):
        dialogs.append(dialog.type)
        dialog.accept()

    page.on("dialog", note)
    page.reload()
    page.remove_listener("dialog", note)
    assert dialogs == []


def test_a_refusal_by_the_guard_is_in_the_pages_words(page):
    refusal = {"error": {"message": "The body is over limits.body_bytes. Send less."}}
    page.route("**/v1/convert", lambda route: route.fulfill(status=413, json=refusal))
    read(page)
    expect(page.get_by_role("alert")).to_contain_text("The file is too large for this server.")


def test_the_key_may_go_into_either_box_of_the_dialog(browser):
    with scripted_site(keys=["the-key"]) as url:
        for name, password in [("", "the-key"), ("the-key", ""), ("me", "wrong")]:
            credentials = {"username": name, "password": password}
            with browser.new_context(http_credentials=credentials) as context:
                page = context.new_page()
                page.goto(url)
                expected = "as the password" if password == "wrong" else ADAPTERS[0]
                expect(page.locator("body")).to_contain_text(expected)
