"""The web page, in a real browser."""

import io
import json
import shutil
from html import escape
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import serving
from lorgnette.documents.markup import parse_answer
from lorgnette.documents.output.html import render_html
from tiny import picture

ADAPTERS = [f"adapter-{n}" for n in range(6)]
DOCUMENT = {"type": "document", "model": "base", "pages": [1]}
HOSTILE = [
    "<script>window.ran = true</script>",
    '<img src="missing.png" onerror="window.ran = true">',
    "[link](javascript:window.ran=true) ![picture](missing.png)",
]


@pytest.fixture(scope="module")
def server(tiny_vlm, tmp_path_factory):
    [folder] = serving.make_adapters(tiny_vlm, tmp_path_factory.mktemp("adapters"), 1)
    modules = [f"{name}={folder}" for name in ADAPTERS]
    flags = ["--served-model-name", "base", "alias", "--max-model-len=256"]
    flags += ["--lora-modules", *modules]
    with serving.Server(tiny_vlm, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def browser(pytestconfig):
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or playwright.chromium.executable_path
        if not Path(path).exists():
            give_up = pytest.fail if pytestconfig.getoption("require_browser") else pytest.skip
            give_up(
                "The web page's tests need Chromium. "
                "Run `apt-get install chromium` or `.venv/bin/playwright install chromium`."
            )
        # Every name under .test leads to this machine, as a site's own does after DNS rebinding.
        flags = ["--host-resolver-rules=MAP *.test 127.0.0.1", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def page(browser, server):
    """Every test also checks that the page logs no error and asks no other origin for anything."""
    errors = []
    urls = []

    def note_message(message):
        # The browser also logs each request that the server refuses.
        if message.type == "error" and "status of 400" not in message.text:
            errors.append(message.text)

    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", note_message)
        page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
        page.goto(server.url)
        expect(page.get_by_role("checkbox")).to_have_count(1 + len(ADAPTERS))
        yield page
    assert errors == []
    assert [url for url in urls if not url.startswith((f"{server.url}/", "data:"))] == []


def png():
    file = io.BytesIO()
    picture(120, 90).save(file, "PNG")
    return file.getvalue()


def read(page, name="photo.png", content=None):
    file = {"name": name, "mimeType": "image/png", "buffer": content or png()}
    page.set_input_files("#file", file)
    page.get_by_role("button", name="Read").click()


def stream(*events):
    lines = [event if event == "[DONE]" else json.dumps(event) for event in events]
    return "".join(f"data: {line}\n\n" for line in lines)


def script(page, *events):
    """Makes the browser get these events in place of the server's."""

    def answer(route):
        route.fulfill(body=stream(*events), content_type="text/event-stream")

    page.route("**/v1/convert", answer)


def rendered(markdown):
    """What the server sends for a model's answer."""
    return {"markdown": markdown, "html": render_html(parse_answer(markdown, "markdown"))}


def show(page, markdown, problems=(), name="photo.png"):
    event = {"type": "page", "page": 1, "problems": problems, **rendered(markdown)}
    script(page, DOCUMENT, event | {"markdown_with_problems": markdown}, "[DONE]")
    read(page, name)
    expect(page.get_by_role("status")).to_contain_text("Done")
    return page.locator(".markdown")


def downloaded(page, model):
    with page.expect_download() as download:
        page.get_by_role("group", name=model).get_by_role("button", name="Download").click()
    return download.value.path().read_bytes().decode()


@pytest.mark.parametrize("prompt", ["", "what is in the picture?"])
def test_answers_are_those_of_the_api(page, server, prompt):
    models = ["base", ADAPTERS[0]]
    page.get_by_label(ADAPTERS[0]).check()
    page.get_by_label("Question").fill(prompt)
    read(page)
    expect(page.get_by_role("status")).to_contain_text(["Done", "Done"], timeout=90_000)
    expect(page.locator(".answer > .name")).to_have_text(models)
    assert page.get_by_alt_text("Page 1 of photo.png").evaluate("image => image.naturalWidth") > 0
    answers = []
    for model in models:
        form = {"model": model, "prompt": prompt}
        reply = server.http.post("/v1/convert", data=form, files={"file": png()})
        answers.append(reply.json()["markdown"])
    assert [downloaded(page, model) for model in models] == answers
    assert answers[0] != answers[1]


def test_hostile_output_and_file_names_stay_text(page):
    name = HOSTILE[1]
    forms = ["{}", "# {}", "- **{}**", "| a |\n|---|\n| {} |", "```\n{}\n```"]
    parts = [form.format(text) for form in forms for text in HOSTILE]
    rows = [f"<tr><td onclick='window.ran = true'>{escape(text)}</td></tr>" for text in HOSTILE]
    parts.append(f"<table>{''.join(rows)}</table>")
    parts.append(f"<table><tr><td>{HOSTILE[0]}{HOSTILE[1]}</table>")
    answer = show(page, "\n\n".join(parts), HOSTILE, name)
    shown = answer.text_content()
    assert shown.count(HOSTILE[0]) == len(forms) + 2
    assert shown.count("[link](javascript:window.ran=true)") == len(forms) + 1
    assert shown.count(HOSTILE[1]) == 2  # Outside code and escaped cells, it becomes "[picture]".
    for text in HOSTILE:
        expect(page.locator(".problem")).to_contain_text(text)
    expect(page.locator("#file-name")).to_have_text(name)
    expect(page.locator("main :is(script, a, [src], [onclick], [onerror])")).to_have_count(0)
    assert page.evaluate("window.ran") is None


def test_markdown_is_rendered(page):
    text = "**bold** *slanted* `a*b*` \\*plain\\* snake_case_name $x_1 * y_2$ R&amp;D"
    numbered = "3. three\n    - inner\n4. four"
    answer = show(page, f"# Title\n\n{text}\n\n{numbered}\n\n1\\. no list\n\n<!-- image -->")
    expected = {
        "h3": ["Title"],
        "strong": ["bold"],
        "em": ["slanted"],
        "code": ["a*b*"],
        "ol[start='3'] > li": ["three\n\ninner\n\n", "four"],
        "ol ul > li": ["inner"],
        "> p": [
            "bold slanted a*b* *plain* snake_case_name $x_1 * y_2$ R&D",
            "1. no list",
            "[picture]",
        ],
    }
    for selector, texts in expected.items():
        assert answer.locator(selector).all_text_contents() == texts


def test_tables_are_rendered(page):
    pipes = "| Item | Cost |\n|---|--:|\n| a \\| b &#124; c | 3 |\n| | 4 |"
    html = (
        '<table><tr><th colspan="2">Both</th></tr>\n'
        "<tr><td rowspan=2>x</td><td>y<tr><td>z</table> after"
    )
    answer = show(page, f"{pipes}\n\n{html}\n\n<table><tr><td>cut sho")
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
    spans_and_text = answer.locator("th[colspan='2'], td[rowspan='2'], p")
    expect(spans_and_text).to_have_text(["Both", "x", "after"])


def test_nothing_overflows_a_phone(page):
    page.set_viewport_size({"width": 375, "height": 700})
    word = "long" * 50
    wide_table = f"{'| column ' * 30}|\n{'|---' * 30}|"
    show(page, f"{word}\n\n```\n{word}\n```\n\n{wide_table}", [word], f"{word}.png")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_a_refusal_is_shown(page, server):
    refusal = server.http.post("/v1/convert", files={"file": b"not a picture"}).json()
    read(page, content=b"not a picture")
    expect(page.get_by_role("alert")).to_have_text(refusal["error"]["message"], timeout=30_000)


@pytest.mark.parametrize(
    ("end", "message"), [([], "broke off"), ([{"error": {"message": "It died."}}], "It died.")]
)
def test_an_unfinished_answer_is_kept_and_marked(page, end, message):
    script(page, DOCUMENT, {"type": "partial", "page": 1, **rendered("So far")}, *end)
    read(page)
    expect(page.get_by_role("alert")).to_contain_text(message)
    expect(page.locator(".markdown")).to_have_text("So far")
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied == "So far\n\n<!-- lorgnette: page 1: not read to its end -->\n"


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
    held[0].fulfill(body=stream(DOCUMENT, "[DONE]"))
    expect(statuses.filter(has_text="Waiting")).to_have_count(2)
    page.get_by_role("button", name="Stop").press("Enter")
    expect(statuses.filter(has_text="Stopped")).to_have_count(6)
    expect(page.get_by_role("button", name="Read")).to_be_focused()


def test_the_keyboard_is_enough(page):
    script(page, DOCUMENT, "[DONE]")
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Tab")
        page.keyboard.press("Space")
    chooser.value.set_files({"name": "photo.png", "mimeType": "image/png", "buffer": png()})
    for key in ["Tab", "Tab", "Space", *["Tab"] * len(ADAPTERS), "Enter"]:
        page.keyboard.press(key)
    expect(page.get_by_role("status")).to_contain_text(["Done", "Done"])


@pytest.mark.parametrize(
    "event", ["DragEvent('drop', {dataTransfer})", "ClipboardEvent('paste', {clipboardData})"]
)
def test_a_file_can_be_dropped_or_pasted(page, event):
    page.evaluate(f"""() => {{
        const dataTransfer = new DataTransfer(), clipboardData = dataTransfer;
        dataTransfer.items.add(new File(["x"], "scan.png"));
        document.dispatchEvent(new {event});
    }}""")
    expect(page.locator("#file-name")).to_have_text("scan.png")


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
