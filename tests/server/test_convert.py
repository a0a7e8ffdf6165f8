"""/v1/convert, which must give what `lorgnette convert` gives."""

import json

import pytest

from examples.make_page import pdf, text
from lorgnette.cli.main import main
from server.clients import PICTURE
from serving import NAME, Server


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    PICTURE.save(folder / "a.png")
    pages = [text(5, 10, word, size=30) for word in ("one", "two", "three")]
    (folder / "a.pdf").write_bytes(pdf(*pages, size=(200, 40)))
    return folder


@pytest.fixture(scope="module")
def server(tiny_vlm, adapters):
    with Server(tiny_vlm, "--lora-modules", f"a={adapters[0]}") as server:
        yield server
        server.settle()


def convert(server, content, **fields):
    return server.http.post("/v1/convert", files={"file": ("upload.bin", content)}, data=fields)


def events_of(reply):
    *lines, done = reply.text.removesuffix("\n\n").split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


@pytest.mark.parametrize(("name", "model", "pages"), [("a.pdf", NAME, [1, 3]), ("a.png", "a", [1])])
def test_convert_equals_the_command(server, tiny_vlm, loras, files, capsys, name, model, pages):
    selection = ",".join(map(str, pages))
    command = ["convert", str(files / name), "--model", str(tiny_vlm), "--pages", selection]
    if loras[model]:
        command += ["--lora", loras[model].path]
    main(command)
    content = (files / name).read_bytes()
    whole = convert(server, content, model=model, pages=selection).json()
    assert whole["markdown"] == capsys.readouterr().out
    assert [page["page"] for page in whole["pages"] if page["markdown"]] == pages

    stream = convert(server, content, model=model, pages=selection, stream=True, preview=True)
    first, *events = events_of(stream)
    assert first == {"type": "document", "model": model, "pages": pages, "problems": []}
    assert sorted(event["page"] for event in events if event["type"] == "image") == pages
    page_events = [event for event in events if event["type"] == "page"]
    pieces = []
    appended = ""
    for event, page in zip(page_events, whole["pages"], strict=True):
        pieces.append(event.pop("markdown_with_problems"))
        html = event.pop("html")
        assert html.startswith("<")
        assert len(event.pop("doubts")) == len(page["problems"])
        appended += event.pop("markdown_appended")
        assert event == {"type": "page"} | page
    assert appended == whole["markdown"]
    for piece, page in zip(pieces, whole["pages"], strict=True):
        assert piece.count("<!-- lorgnette: ") == len(page["problems"])
        assert piece.startswith(page["markdown"][:5])


def test_a_stream_without_preview_has_only_the_pages(server, files):
    content = (files / "a.pdf").read_bytes()
    whole = convert(server, content, pages="2-3", comments=True).json()
    assert events_of(convert(server, content, pages="2-3", comments=True, stream=True)) == [
        {"type": "document", "model": NAME, "pages": [2, 3]},
        *({"type": "page"} | page for page in whole["pages"]),
    ]


def test_convert_names_what_is_wrong_and_no_path(server, files):
    good = (files / "a.pdf").read_bytes()
    cut_image = (files / "a.png").read_bytes()[:-900]
    for content, fields, status, message in [
        (b"", {}, 400, "empty"),
        (b"words", {}, 400, "file"),
        (good[:60], {"stream": True}, 400, "PDF"),
        (good, {"pages": "4"}, 400, "no page 4"),
        (good, {"pages": "3-4", "stream": True}, 400, "no page 4. Change the field pages"),
        (good, {"pages": "x"}, 400, "pages"),
        (good, {"format": "html"}, 400, "format"),
        (good, {"model": "c"}, 404, "does not exist"),
        (cut_image, {}, 200, "<!-- lorgnette: page 1"),
    ]:
        reply = convert(server, content, **fields)
        assert reply.status_code == status, reply.text
        assert message in reply.text
        assert str(server.scratch) not in reply.text
        # The command's flags mean nothing to a client, so no message may name one.
        assert "--" not in reply.text.replace("<!--", "").replace("-->", "")
