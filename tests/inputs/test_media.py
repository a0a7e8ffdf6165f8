import base64
import contextlib
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.inputs.media import download
from lorgnette.inputs.media.fetch import Fetcher, MediaRules, RequestScope
from lorgnette.inputs.media.hosts import Hosts
from lorgnette.multimodal.utils import encode_image_base64, fetch_image

PICTURE = Image.new("RGB", (3, 2), "teal")
BASE64 = encode_image_base64(PICTURE)
PNG = base64.b64decode(BASE64)
PUBLIC = "93.184.216.34"  # never dialled: the stub connector leads to loopback


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        _, route, rest = [*self.path.split("/", 2), ""][:3]
        self.send_response({"to": 302, "missing": 404}.get(route, 200))
        self.send_header("Location", rest)
        if route == "cut":
            self.send_header("Content-Length", len(PNG) + 1)
        self.flush_headers() if route == "headers" else self.end_headers()
        with contextlib.suppress(OSError):
            while route in ("trickle", "headers"):
                self.wfile.write(b"x")
                time.sleep(0.01)
            self.wfile.write(PNG)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
            thread.join()


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with serving() as port:
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def scope(tmp_path):
    with RequestScope(tmp_path) as scope:
        yield scope


def stub_network(monkeypatch, port, resolve):
    """Every connection goes to our own server. Returns the addresses that were asked for."""
    dialled = []

    def connect(sock, address, _):
        dialled.append(address)
        sock.connect(("127.0.0.1", int(port)))

    monkeypatch.setattr(download, "_resolve", resolve)
    monkeypatch.setattr(download, "_connect", connect)
    return dialled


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
        ("{site}" + "/to/" * 6 + "/a.png", {}, "more than 5 times .limits.redirects"),
        ("{site}/to/{file}", {}, "must be http"),
        (
            "{site}/trickle",
            {"limits": Limits(download_seconds=0.2)},
            "took over 0.2 s .limits.download_seconds",
        ),
        ("{site}/headers", {"limits": Limits(download_seconds=0.2)}, "took over 0.2 s"),
        ("{site}/cut", {}, "ended before the image"),
        ("{site}/cut", {"limits": Limits(download_bytes=len(PNG))}, "limits.download_bytes"),
        ("{site}/a.png", {"remote": True}, "not public"),
        ("data:;base64,QQ==QQ==", {}, "not valid base64"),
        ("{site}/a.png", {"domains": ["localhost"]}, "allowed_media_domains"),
        (
            "http://localhost:{port}/to/{site}/a.png",
            {"domains": ["localhost"]},
            "'127.0.0.1' is not in",
        ),
        ("http://localhost@127.0.0.1:{port}/a.png", {"domains": ["localhost"]}, "no user name"),
    ],
)
def test_refusals_name_the_cause(site, tmp_path, scope, url, rules, words):
    url = url.format(site=site, port=site.rpartition(":")[2], file=(tmp_path / "a.png").as_uri())
    with pytest.raises(InputError, match=words):
        Fetcher(MediaRules(**rules), scope).locate(url)


def test_the_size_limit_covers_a_whole_request(site, scope):
    fetcher = Fetcher(
        MediaRules(domains=["127.0.0.1"], limits=Limits(download_bytes=2 * len(PNG))), scope
    )
    assert [fetcher.locate(site).read_bytes() for _ in range(2)] == [PNG, PNG]
    with pytest.raises(InputError, match=f"{2 * len(PNG)} bytes"):
        fetcher.locate(site)


def test_an_allowed_folder_is_judged_after_links(tmp_path, scope):
    (inside := tmp_path / "media").mkdir()
    (inside / "link.png").symlink_to(tmp_path / "a.png")
    fetcher = Fetcher(MediaRules(folder=str(inside)), scope)
    assert fetcher.locate((inside / "a.png").as_uri()) == inside / "a.png"
    for source in (inside / "link.png", f"{inside}/../a.png"):
        with pytest.raises(InputError, match="allowed_local_media_path"):
            fetcher.locate(source)


def test_a_stranger_learns_nothing_of_other_files(tmp_path, scope):
    (inside := tmp_path / "media").mkdir()
    for path in (inside / "a.png", tmp_path / "secret.png"):
        path.write_bytes(PNG)
    (inside / "link.png").symlink_to(tmp_path / "secret.png")
    (inside / "loop").symlink_to(inside / "loop")
    fetcher = Fetcher(MediaRules(folder=str(inside), remote=True), scope)
    assert fetcher.locate((inside / "a.png").as_uri()) == inside / "a.png"
    names = (
        "../secret.png",
        "../absent.png",
        "link.png",
        "loop",
        "loop/../link.png",
        ".",
        "absent.png",
        "\0",
    )
    messages = set()
    for asked, name in [
        *((fetcher, name) for name in names),
        (Fetcher(MediaRules(remote=True), scope), "a.png"),
    ]:
        with pytest.raises(InputError, match="allowed_local_media_path") as caught:
            asked.locate(f"{inside}/{name}")
        messages.add(str(caught.value))
    assert len(messages) == 1
    assert str(tmp_path) not in messages.pop()


@pytest.mark.parametrize("piece", range(3, 12))
def test_a_data_url_may_be_split_anywhere(monkeypatch, scope, piece):
    monkeypatch.setattr("lorgnette.inputs.media.fetch._PIECE", piece)
    data = bytes(range(256))
    text = base64.encodebytes(data).decode().replace("+", "%2B").replace("=", "%3D")
    assert Fetcher(MediaRules(), scope).locate(f"data:;base64,{text}") == data


def test_the_address_rule():
    hosts = Hosts(remote=True)
    hosts.check(
        "a.test",
        [PUBLIC, f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}", "2002:5db8:d822::", "2606:2800::1"],
    )
    four = "0.0.0.0 127.0.0.1 10.0.0.1 172.16.0.1 192.168.0.1 169.254.0.1 100.64.0.1 192.0.0.192 224.0.0.1 240.0.0.1"
    six = ":: ::1 fe80::1%1 fec0::1 fd00::1 ff0e::1 2001::1 2002:7f00:1:: 64:ff9b:1::1"
    carried = [prefix + each for prefix in ("::ffff:", "64:ff9b::", "::") for each in four.split()]
    for address in (*four.split(), *six.split(), *carried):
        with pytest.raises(InputError, match="not public"):
            hosts.check("a.test", [PUBLIC, address])


def test_a_list_allows_what_it_names_and_nothing_else():
    hosts = Hosts(["Files.test", "10.1.0.0/16", "::1"], remote=True)
    hosts.check("files.test", ["192.168.0.1"])
    hosts.check("a.test", ["10.1.255.255", "::ffff:10.1.0.1", "::1"])
    for address in ("10.2.0.0", PUBLIC):
        with pytest.raises(InputError, match="not in allowed_media_domains"):
            hosts.check("a.test", ["10.1.0.1", address])
    for entry in ("https://a.test", "a.test:80", "*.test", "10.0.0.0/33", ""):
        with pytest.raises(InputError, match="Give a host name"):
            Hosts([entry])


def test_each_hop_dials_the_address_that_was_checked(site, scope, monkeypatch):
    answers = iter([[PUBLIC], [PUBLIC], [PUBLIC, "10.0.0.1"]])
    dialled = stub_network(monkeypatch, site.rpartition(":")[2], lambda _: next(answers))
    fetcher = Fetcher(MediaRules(remote=True), scope)
    assert fetcher.locate("http://a.test/a.png").read_bytes() == PNG
    with pytest.raises(InputError, match="not public"):
        fetcher.locate("http://a.test/to//a.png")
    assert dialled == [PUBLIC, PUBLIC]


@pytest.mark.parametrize(("remote", "expected"), [(False, "proxy.test"), (True, "a.test")])
def test_only_local_callers_use_a_proxy(site, scope, monkeypatch, remote, expected):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", "http://proxy.test")
    dialled = stub_network(monkeypatch, site.rpartition(":")[2], lambda host: [host])
    Fetcher(MediaRules(["a.test"], remote=remote), scope).locate("http://a.test/a.png")
    assert dialled == [expected]


def test_tls_verifies_the_name(tmp_path, scope, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a.test -addext subjectAltName=DNS:a.test"
    subprocess.run(
        [*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    monkeypatch.setattr(download, "_tls", lambda: ssl.create_default_context(cafile=certificate))
    fetcher = Fetcher(MediaRules(remote=True), scope)
    with serving(tls) as port:
        stub_network(monkeypatch, port, lambda _: [PUBLIC])
        assert fetcher.locate("https://a.test/a.png").read_bytes() == PNG
        with pytest.raises(InputError, match="certificate is not trusted"):
            fetcher.locate("https://b.test/a.png")


def test_the_deadline_covers_the_look_up(scope, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(download, "_resolve", lambda _: release.wait(10) and [])
    with pytest.raises(InputError, match="download_seconds"):
        Fetcher(MediaRules(limits=Limits(download_seconds=0.1), remote=True), scope).locate(
            "http://a.test/"
        )
    release.set()


def test_closing_stops_a_download_and_removes_the_folder(site, scope, tmp_path):
    assert not any(tmp_path.iterdir())
    (fetcher := Fetcher(MediaRules(), scope)).locate(site)
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor() as pool:
        waiting = pool.submit(fetcher.locate, f"http://127.0.0.1:{silent.getsockname()[1]}/")
        with silent.accept()[0]:
            scope.close()
            with pytest.raises(InputError, match="cancelled"):
                waiting.result(5)
    deadline = time.monotonic() + 5
    while any(tmp_path.iterdir()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
