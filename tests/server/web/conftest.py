"""Chromium, and the web page in it. A module that has a model defines its own `site`."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from server.web.scripted import scripted_site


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


@pytest.fixture(scope="module")
def site():
    """The address of a server of the web page."""
    with scripted_site() as url:
        yield url


@pytest.fixture(scope="module")
def tab(browser):
    """The tests of a module share it, since a new tab takes longer than most of them do."""
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(permissions=permissions, has_touch=True) as context:
        yield context.new_page()


@pytest.fixture
def page(tab, site):
    """Every test also checks that the page logs no error and asks no other origin for anything."""
    errors = []
    urls = []

    def note_message(message):
        # The browser also logs each request that the server refuses.
        if message.type == "error" and "status of 4" not in message.text:
            errors.append(message.text)

    listeners = {
        "pageerror": lambda error: errors.append(str(error)),
        "console": note_message,
        "request": lambda request: urls.append(request.url.removeprefix("blob:")),
    }
    tab.set_viewport_size({"width": 1280, "height": 720})
    tab.mouse.move(0, 0)
    tab.goto(site)  # Playwright agrees when the last test's page asks whether to leave.
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.locator("#models input").first.wait_for()
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.unroute_all(behavior="ignoreErrors")
    assert errors == []
    assert [url for url in urls if not url.startswith((f"{site}/", "data:"))] == []
