import base64
import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from lorgnette.core.errors import InputError
from lorgnette.inputs.media import Fetcher, MediaRules
from lorgnette.multimodal.utils import encode_image_base64, fetch_image

PICTURE = Image.new("RGB", (3, 2), "teal")
BASE64 = encode_image_base64(PICTURE)
PNG = base64.b64decode(BASE64)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        _, route, rest = [*self.path.split("/", 2), ""][:3]
        self.send_response({"to": 302, "missing": 404}.get(route, 200))
        self.send_header("Location", rest)
        self.end_headers()
        with contextlib.suppress(OSError):
            while route == "trickle":
                self.wfile.write(b"x")
                time.sleep(0.01)
            self.wfile.write(PNG)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


def test_every_kind_of_address_gives_the_picture(site, tmp_path):
    path = tmp_path / "a 图.png"
    path.write_bytes(PNG)
    inline = f"data:image/jpeg;base64,{BASE64[:20]}\n{BASE64[20:]}"
    for url in (inline, str(path), path.as_uri(), f"{site}/a 图.png", site + "/to/" * 5 + "/a.png"):
        assert fetch_image(url).tobytes() == PICTURE.tobytes()


@pytest.mark.parametrize(
    ("url", "rules", "words"),
    [
        ("data:image/png;base64,@@@", {}, "not valid base64"),
        ("data:image/png,abc", {}, "must have the form"),
        ("s3://bucket/a.png", {}, "Cannot fetch"),
        ("http://[broken/a.png", {}, "not a valid URL"),
        ("{site}/missing/?signature=secret", {}, "missing/': the server answered 404"),
        ("{site}" + "/to/" * 6 + "/a.png", {}, "more than 5 times"),
        ("{site}/to/{file}", {}, "must be http"),
        ("{site}/trickle", {"max_seconds": 0.2}, "took over 0.2 s"),
        ("{site}/a.png", {"domains": ["localhost"]}, "allowed_media_domains"),
        ("{site}/to/http://localhost:{port}/a.png", {"domains": ["127.0.0.1"]}, "'localhost' is not in"),
        ("http://localhost@127.0.0.1:{port}/a.png", {"domains": ["localhost"]}, "no user name"),
    ],
)
def test_refusals_name_the_cause(site, tmp_path, url, rules, words):
    url = url.format(site=site, port=site.rpartition(":")[2], file=(tmp_path / "a.png").as_uri())
    with pytest.raises(InputError, match=words):
        Fetcher(MediaRules(**rules), tmp_path).locate(url)


def test_the_size_limit_covers_a_whole_request(site, tmp_path):
    fetcher = Fetcher(MediaRules(domains=["127.0.0.1"], max_bytes=2 * len(PNG)), tmp_path)
    assert [fetcher.locate(site).read_bytes() for _ in range(2)] == [PNG, PNG]
    with pytest.raises(InputError, match=f"{2 * len(PNG)} bytes"):
        fetcher.locate(site)


def test_an_allowed_folder_is_judged_after_links(tmp_path):
    (inside := tmp_path / "media").mkdir()
    (inside / "link.png").symlink_to(tmp_path / "a.png")
    fetcher = Fetcher(MediaRules(folder=str(inside)), tmp_path)
    assert fetcher.locate((inside / "a.png").as_uri()) == inside / "a.png"
    for source in (inside / "link.png", f"{inside}/../a.png"):
        with pytest.raises(InputError, match="allowed_local_media_path"):
            fetcher.locate(source)
