"""The web page against a real server, in a real browser."""

import pytest
from playwright.sync_api import expect

import serving
from examples.make_page import page as example_page
from examples.make_page import pdf, text
from pdfs import locked
from server.web.scripted import downloaded, png, read, wait_for_the_end
from tiny import picture

PHOTO = png(picture(120, 90))
THREE_PAGES = pdf(*(text(5, 10, word, size=30) for word in ("one", "two", "six")), size=(200, 40))
# An answer to a question is not checked, so the tiny model reads each page only once.
QUESTION = "what is in the picture?"


@pytest.fixture(scope="module")
def server(tiny_vlm, tmp_path_factory):
    [folder] = serving.make_adapters(tiny_vlm, tmp_path_factory.mktemp("adapters"), 1)
    flags = ["--served-model-name", "base", "alias", "--max-model-len=256"]
    flags += ["--lora-modules", f"tuned={folder}"]
    with serving.Server(tiny_vlm, *flags, hooks="held_page") as server:
        yield server


@pytest.fixture(scope="module")
def site(server):
    return server.url


@pytest.fixture
def hold(server):
    """While this file exists, the model does not start on a document's first page."""
    path = server.scratch / "hold"
    path.touch()
    yield path
    path.unlink(missing_ok=True)


def converted(server, file, **fields):
    return server.http.post("/v1/convert", data=fields, files={"file": file}).json()


@pytest.mark.parametrize("prompt", ["", QUESTION])
def test_answers_are_those_of_the_api(page, server, prompt):
    models = ["base", "tuned"]
    expect(page.locator("#models .name")).to_have_text(models)
    page.get_by_label("tuned").check()
    page.get_by_label("Question").fill(prompt)
    page.get_by_label("Pages").fill("All")
    read(page, file=PHOTO)
    wait_for_the_end(page)
    expect(page.locator(".answer .name")).to_have_text(models)
    assert page.get_by_alt_text("Page 1 of photo.png").evaluate("image => image.naturalWidth") > 0
    answers = [converted(server, PHOTO, model=model, prompt=prompt)["markdown"] for model in models]
    assert [downloaded(page, model) for model in models] == answers
    assert answers[0] != answers[1]


def test_a_locked_pdf_asks_for_its_password(page):
    page.get_by_label("Question").fill(QUESTION)
    read(page, "locked.pdf", locked("secret"))
    alert = page.get_by_role("alert")
    expect(alert).to_contain_text("Type it into the Password box", timeout=30_000)
    expect(page.get_by_label("Password")).to_be_focused()
    page.get_by_label("Password").fill("secret")
    page.keyboard.press("Enter")
    wait_for_the_end(page)
    expect(alert).to_have_count(0)
    expect(page.get_by_alt_text("Page 1 of locked.pdf")).to_be_visible()


def test_a_finished_page_does_not_wait_for_an_earlier_one(page, server, hold):
    page.get_by_label("Question").fill(QUESTION)
    page.get_by_label("Pages").fill("1-2")
    read(page, "three.pdf", THREE_PAGES)
    status = page.get_by_role("status")
    expect(status).to_have_text("Reading: 1 of 2 pages finished", timeout=90_000)
    expect(page.locator(".answer").first).to_have_attribute("aria-busy", "true")
    expect(page.locator(".answer").last).to_have_attribute("aria-busy", "false")
    page.get_by_role("button", name="Stop").click()
    expect(status).to_have_text("Stopped after 1 of 2 pages")
    second = converted(server, THREE_PAGES, prompt=QUESTION, pages="2")["markdown"]
    assert downloaded(page) == f"<!-- lorgnette: page 1: not read to its end -->\n\n{second}"


def test_a_scan_is_upright_before_it_has_been_read(page, hold):
    upside_down = pdf(f"-1 0 0 -1 595 842 cm\n{example_page()}", size=(595, 842))
    read(page, "turned.pdf", upside_down)
    expect(page.get_by_role("img")).to_have_css("rotate", "180deg", timeout=30_000)
    page.get_by_role("button", name="Stop").click()


def test_pages_beyond_the_end_are_named_and_the_others_read(page):
    page.get_by_label("Question").fill(QUESTION)
    page.get_by_label("Pages").fill("3-5")
    read(page, "three.pdf", THREE_PAGES)
    wait_for_the_end(page)
    expect(page.get_by_role("heading", name="Page")).to_have_text(["Page 3"])
    problem = "ends at page 3, so it has no page 4-5. Change the Pages box"
    expect(page.locator(".run .problem")).to_have_text(f"The file {problem}.")
    expect(page.get_by_role("status")).not_to_have_text("Done")
    assert downloaded(page).endswith(f"<!-- lorgnette: three.pdf: {problem} -->\n")


def test_refusals_are_in_the_pages_words(page):
    heic = b"\0\0\0\x18ftypheic" + bytes(40)
    for file, pages, message in [
        (b"not a picture", "", "The file is a text file, not a PDF or an image."),
        (heic, "", "This server cannot read HEIC photos. Save it as JPEG."),
        (PHOTO, "2", "The file ends at page 1, so it has no page 2. Change the Pages box."),
        (PHOTO, "x", "'x' is not a page or a range. Write pages like 1-3,7,10-."),
    ]:
        page.get_by_label("Pages").fill(pages)
        read(page, file=file)
        expect(page.get_by_role("alert")).to_contain_text(message, timeout=30_000)
    expect(page.get_by_label("Pages")).to_be_focused()


def test_a_page_under_another_name_cannot_use_the_server(browser, server):
    attempts = """() => {
        const disguise = {"X-Forwarded-For": "192.0.2.1", "X-Forwarded-Host": "localhost",
            "X-Forwarded-Proto": "https", "User-Agent": "curl/8", "Accept-Language": "",
            "Sec-Fetch-Mode": "cors", "Host": "localhost", "Content-Type": "application/json"};
        const post = {method: "POST", body: '{"prompt": "a", "max_tokens": 1}'};
        const hidden = {headers: disguise, referrerPolicy: "no-referrer"};
        const requests = [
            fetch("/v1/models"),
            fetch("/v1/models", hidden),
            fetch("/v1/completions", {...post, headers: {"Content-Type": "application/json"}}),
            fetch("/v1/completions", {...post, ...hidden}),
        ];
        return Promise.all(requests.map(async (request) => (await request).status));
    }"""
    _, port = server.address
    with browser.new_context() as context:
        page = context.new_page()
        assert page.goto(f"http://localhost:{port}/version").status == 200
        assert page.evaluate(attempts) == [200] * 4
        refused = page.goto(f"http://rebound.test:{port}/version")
        assert refused.status == 403
        assert "--allowed-hosts" in refused.text()
        assert page.evaluate(attempts) == [403] * 4
    assert server.http.get("/version", headers={"Host": f"rebound.test:{port}"}).status_code == 200
