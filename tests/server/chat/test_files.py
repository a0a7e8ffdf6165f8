"""PDFs in a chat."""

import base64
import io
import json
import socket

import psutil
import pytest

from examples.make_page import pdf, text
from pdfs import locked, one_page, slow_page
from server.chat.bodies import CHAT, RESPONSES, refusal
from serving import head, until
from tiny import picture

PAGES = [text(50, 700 - 200 * number, f"Page {number}", size=90) for number in range(4)]


def encoded(content):
    return base64.b64encode(content).decode()


def file_part(content):
    data = f"data:application/pdf;base64,{encoded(content)}"
    return {"type": "file", "file": {"filename": "a.pdf", "file_data": data}}


def body(*parts):
    content = [*parts, {"type": "text", "text": "Read."}]
    fields = {"temperature": 0, "max_tokens": 4, "logprobs": True, "return_token_ids": True}
    return {"messages": [{"role": "user", "content": content}]} | fields


def seen(server, *parts):
    """The prompt, and logprobs that depend on every pixel."""
    reply = server.http.post(CHAT, json=body(*parts)).raise_for_status().json()
    return reply["prompt_token_ids"], reply["choices"][0]["logprobs"]


def test_each_page_is_an_image_in_its_order(server):
    first, second = (file_part(pdf(page)) for page in PAGES[:2])
    both = file_part(pdf(*PAGES[:2]))
    prompt, logprobs = seen(server, both)
    assert (prompt, logprobs) == seen(server, first, second)
    assert logprobs != seen(server, second, first)[1]

    counted = server.http.post("/tokenize", json={"messages": body(both)["messages"]})
    assert counted.json()["tokens"] == prompt
    bare = {"type": "input_file", "file_data": encoded(pdf(*PAGES[:2]))}
    content = [bare, {"type": "input_text", "text": "Read."}]
    response = server.openai.responses.create(
        input=[{"role": "user", "content": content}], max_output_tokens=1
    )
    assert response.usage.input_tokens == len(prompt)


def test_a_picture_may_come_as_a_file(server):
    file = io.BytesIO()
    picture(100, 80).save(file, "PNG")
    url = f"data:image/png;base64,{encoded(file.getvalue())}"
    as_image = seen(server, {"type": "image_url", "image_url": {"url": url}})
    assert seen(server, {"type": "file", "file": {"file_data": url}}) == as_image


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([file_part(pdf(*PAGES[:2]))] * 2, "File 2: with it the files have 4 pages"),
        ([file_part(locked("word"))], "the PDF is locked"),
        ([file_part(b"%PDF-1.4 and no more")], "File 1"),
        ([file_part(one_page("", catalog="/Collection << >>"))], "portfolio"),
        ([file_part(b"Some plain words.")], "in a text part"),
        ([file_part(b"")], "is empty"),
        ([{"type": "file", "file": {"file_data": "@@@"}}], "Encode the file again"),
        ([{"type": "file", "file": {"file_id": "file-1"}}], "stores no files"),
        ([{"type": "file", "file": "a.pdf"}], "file_data"),
        ([{"type": "input_file", "file_url": __file__}], "allowed_local_media_path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes(server, parts, words):
    assert words in refusal(server, CHAT, body(*parts))


def test_a_url_is_held_to_the_rules_for_images(server):
    part = {"type": "input_file", "file_url": f"{server.url}/health"}
    message = refusal(server, RESPONSES, {"input": [{"role": "user", "content": [part]}]})
    assert "allowed_media_domains" in message


def test_the_renderer_ends_when_the_client_leaves(server):
    def renderers():
        return [each for each in server.children if "pdf_worker" in " ".join(command_of(each))]

    content = json.dumps(body(file_part(slow_page()))).encode()
    fields = [f"Content-Length: {len(content)}", f"Authorization: Bearer {server.key}"]
    with socket.create_connection(server.address) as client:
        client.sendall(head(CHAT, *fields) + content)
        until(renderers)
    until(lambda: not renderers(), seconds=20)
    server.settle()


def command_of(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []
