"""The web page and the review file without a model: the tests say what each page holds."""

import io
import json
import re
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from PIL import Image
from playwright.sync_api import expect

from lorgnette.documents.elements import PageContent
from lorgnette.documents.markup import parse_answer
from lorgnette.documents.output.formats import HtmlFormat
from lorgnette.documents.output.public_page import to_json
from lorgnette.documents.output.review import preview_url
from lorgnette.documents.sources.source import Source
from lorgnette.server.access import ApiKeys
from lorgnette.server.errors import HttpError
from lorgnette.server.previews import Previews
from lorgnette.server.routes import web_page

ADAPTERS = [f"adapter-{n}" for n in range(6)]
SHEET = Image.new("RGB", (600, 800), "white")
PHONE = {"width": 390, "height": 700}
RUNNING = re.compile("Waiting|Sending|Reading")


@contextmanager
def scripted_site(keys=()):
    """Serves the page's own files and a list of models, and yields the address."""
    app = FastAPI()
    app.include_router(web_page.router)
    models = [{"id": "base"}, *({"id": name, "parent": "base"} for name in ADAPTERS)]
    app.get("/v1/models")(lambda: {"data": models})

    @app.middleware("http")
    async def check_key(request, call_next):
        try:
            ApiKeys(keys).check(request.headers)
        except HttpError as error:
            return error.response()
        return await call_next(request)

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def png(image=SHEET):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def content(*elements, number=1, **fields):
    """A page. A text among its elements is what a model that writes Markdown has answered."""
    parsed = []
    for element in elements:
        parsed += parse_answer(element, "markdown") if isinstance(element, str) else [element]
    return PageContent(Path("upload"), number, tuple(parsed), **fields)


def previews_of(numbers, comments=False):
    source = Source(Path("upload"), pages=numbers)
    options = {"markup": "markdown", "keep_headers": False, "model_text": False}
    return Previews(source, None, file_name="upload", comments=comments, **options)


def events_of(*pages, image=SHEET):
    """What the server sends for these pages."""
    numbers = [page.number for page in pages]
    previews = previews_of(numbers)
    events = [{"type": "document", "pages": numbers} | previews.document_fields()]
    for page in pages:
        url = preview_url(image)
        events.append({"type": "image", "page": page.number, "url": url, "rotation": 0})
        events.append({"type": "page"} | to_json(page) | previews.page_fields(page))
    return [*events, "[DONE]"]


def stream(events):
    lines = [event if event == "[DONE]" else json.dumps(event) for event in events]
    return "".join(f"data: {line}\n\n" for line in lines)


def script(page, events_by_model):
    """Makes the browser get these events in place of a server's. Returns the requests' bodies."""
    bodies = []

    def answer(route):
        body = route.request.post_data_buffer.decode("latin-1")
        bodies.append(body)
        model = re.search(r'name="model"\s+(\S+)', body)[1]
        route.fulfill(body=stream(events_by_model[model]), content_type="text/event-stream")

    page.route("**/v1/convert", answer)
    return bodies


def read(page, name="photo.png", file=None):
    page.set_input_files("#file", {"name": name, "mimeType": "image/png", "buffer": file or png()})
    page.get_by_role("button", name="Read").click()


def wait_for_the_end(page):
    expect(page.get_by_role("status").filter(has_text=RUNNING)).to_have_count(0, timeout=90_000)


def run(page, *events_of_models, name="photo.png"):
    """Reads with the base model, and with an adapter for each further list of events."""
    models = ["base", *ADAPTERS][: len(events_of_models)]
    for model in models[1:]:
        page.get_by_label(model).check()
    script(page, dict(zip(models, events_of_models, strict=True)))
    read(page, name)
    wait_for_the_end(page)


def show_in_web_page(page, *pages, name="photo.png", image=SHEET):
    run(page, events_of(*pages, image=image), name=name)


def show_in_review_file(page, *pages, name="photo.png", image=SHEET):
    review = HtmlFormat(Path(name))
    html = "".join(review.add(each, image) for each in pages) + review.finish()
    page.route("**/review.html", lambda route: route.fulfill(body=html, content_type="text/html"))
    page.goto(page.url.rpartition("/")[0] + "/review.html")


def downloaded(page, model="base"):
    with page.expect_download() as download:
        page.get_by_role("group", name=model).get_by_role("button", name="Download").click()
    return download.value.path().read_bytes().decode()
