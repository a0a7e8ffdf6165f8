"""Downloads, from servers that the tests start on this machine.

The system's resolver is never asked. Where a test needs another host, it names that host's
addresses itself, and leads the connection to its own server.
"""

import base64
import contextlib
import os
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import quote, unquote

import pytest
from PIL import Image

from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.inputs.media import network
from lorgnette.inputs.media.fetch import Fetcher, MediaRules
from lorgnette.inputs.policy import TRUSTED, UNTRUSTED
from lorgnette.multimodal.utils import encode_image_base64, fetch_image
from serving import DEADLINE, until

PICTURE = Image.new("RGB", (3, 2), "teal")
PNG = base64.b64decode(encode_image_base64(PICTURE))
# These are only ever given to the stub of `lead_to`, which connects to loopback instead.
PUBLIC = "93.184.216.34"
PUBLIC_IPV6 = "2606:2800::1"
QUICK = Limits(download_seconds=0.2)


class Seen(NamedTuple):
    """A request that the server got."""

    method: str
    target: str
    headers: dict


class Handler(BaseHTTPRequestHandler):
    """Serves PNG, unless the path's first segment names another answer. It can act as a proxy."""

    def do_GET(self):
        self.server.seen.append(Seen("GET", self.path, dict(self.headers)))
        route, _, rest = self.path.removeprefix("/").partition("/")
        with contextlib.suppress(OSError):
            self.answer(route, rest)

    def answer(self, route, rest):
        if route == "to":
            self.write_head("302 Found", f"Location: {rest}")
        elif route == "to-unescaped":
            self.write_head("302 Found", f"Location: {unquote(rest)}")
        elif route == "nowhere":
            self.write_head("302 Found")
        elif route == "missing":
            self.write_head("404 Not Found")
        elif route == "garbage":
            self.wfile.write(b"secret words\r\n\r\n")
        elif route == "cut":
            self.write_head("200 OK", f"Content-Length: {len(PNG) + 1}")
            self.wfile.write(PNG)
        elif route == "chunked":
            self.write_head("200 OK", "Transfer-Encoding: chunked")
            self.wfile.write(b"%x\r\n%b\r\n" % (len(PNG), PNG))
            if rest != "cut":
                self.wfile.write(b"0\r\n\r\n")
        elif route == "huge-header":
            self.write_head("200 OK", "Name: " + "x" * (1 << 20))
        elif route == "two-lengths":
            self.write_head("200 OK", "Content-Length: 1", "Content-Length: 2")
        elif route == "endless-hints":
            self.trickle(b"HTTP/1.1 103 Early Hints\r\n\r\n")
        elif route == "slow-body":
            self.write_head("200 OK")
            self.trickle()
        elif route == "slow-headers":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nName: ")
            self.trickle()
        else:
            self.write_head("200 OK")
            self.wfile.write(PNG)

    def do_CONNECT(self):
        """Opens a tunnel whose other end is this same handler, speaking TLS."""
        self.server.seen.append(Seen("CONNECT", self.path, dict(self.headers)))
        if self.server.tunnel_tls is None:
            self.write_head("407 secret words")
            return
        self.write_head("200 OK")
        with (
            contextlib.suppress(OSError),
            self.server.tunnel_tls.wrap_socket(self.connection, server_side=True) as tunnel,
        ):
            Handler(tunnel, self.client_address, self.server)

    def write_head(self, status, *headers):
        lines = [f"HTTP/1.1 {status}", *headers, "", ""]
        self.wfile.write("\r\n".join(lines).encode())

    def trickle(self, piece=b"x"):
        while True:
            self.wfile.write(piece)
            time.sleep(0.01)


@contextlib.contextmanager
def serving(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen = []
        server.tunnel_tls = None
        server.url = f"http://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


@pytest.fixture(autouse=True)
def without_the_machine_s_proxies(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    # With no such variable at all, macOS would use its system settings.
    monkeypatch.setenv("no_proxy", "unused.test")


@pytest.fixture(autouse=True)
def without_the_machine_s_resolver(monkeypatch):
    addresses = {"localhost": ["127.0.0.1"], "127.0.0.1": ["127.0.0.1"]}
    monkeypatch.setattr(network, "_resolve", lambda host: addresses[host])


@pytest.fixture
def site():
    with serving() as server:
        yield server


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """The path of a file with a key and its certificate, for a.test and PUBLIC_IPV6."""
    path = tmp_path_factory.mktemp("tls") / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=a.test"]
    command += ["-addext", f"subjectAltName=DNS:a.test,IP:{PUBLIC_IPV6}"]
    key_path = path.with_name("key.pem")
    subprocess.run([*command, "-keyout", key_path, "-out", path], check=True, capture_output=True)
    path.write_bytes(key_path.read_bytes() + path.read_bytes())
    return path


@pytest.fixture
def tls(certificate, monkeypatch):
    """A server's TLS context, whose certificate downloads trust."""
    trusting = ssl.create_default_context(cafile=certificate)
    monkeypatch.setattr(network, "_tls_context", lambda: trusting)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    return context


@pytest.fixture
def lead_to(monkeypatch):
    """Gives a function that leads every connection to one of our servers.

    That returns a list, which gathers each address and port that a download asks for.
    """

    def lead_to(server, resolve, dead=()):
        dialled = []

        def connect(sock, address, port):
            dialled.append((address, port))
            if address in dead:
                raise ConnectionRefusedError
            # The socket may be one for IPv6, so its descriptor is replaced rather than connected.
            with socket.create_connection(server.server_address, DEADLINE) as ours:
                os.dup2(ours.fileno(), sock.fileno())

        monkeypatch.setattr(network, "_resolve", resolve)
        monkeypatch.setattr(network, "_connect", connect)
        return dialled

    return lead_to


def as_its_own_address(host):
    return [host]


def as_public(host):
    return [PUBLIC]


def download(url, scope, **rules):
    return Fetcher(MediaRules(**rules), scope).locate(url).read_bytes()


@pytest.mark.parametrize("path", ["", "/a 图.png", "/chunked", "/to/" * 5 + "/a.png"])
def test_a_url_gives_the_picture(site, path):
    assert fetch_image(site.url + path).tobytes() == PICTURE.tobytes()


def test_the_request_is_escaped_and_asks_for_the_plain_file(site, scope):
    download(f"{site.url}/a 图%2F.png?b=c d&e#fragment", scope)
    (request,) = site.seen
    assert request.target == "/a%20%E5%9B%BE%2F.png?b=c%20d&e"
    assert request.headers == {
        "Host": f"127.0.0.1:{site.server_port}",
        "User-Agent": "lorgnette",
        "Accept-Encoding": "identity",
        "Connection": "close",
    }


@pytest.mark.parametrize(
    ("url", "rules", "words"),
    [
        ("http://[broken/a.png", {}, "not a valid URL"),
        ("{site}/missing/?signature=secret", {}, "missing/': the server answered 404"),
        ("{site}/nowhere", {}, "the server answered 302"),
        ("{site}/garbage", {}, "is not HTTP"),
        ("{site}/huge-header", {}, "is not HTTP"),
        ("{site}/two-lengths", {}, "is not HTTP"),
        ("{site}" + "/to/" * 6 + "/a.png", {}, "more than 5 times .limits.redirects"),
        ("{site}/to/{file}", {}, "must be http"),
        ("{site}/slow-body", {"limits": QUICK}, "took over 0.2 s .limits.download_seconds"),
        ("{site}/slow-headers", {"limits": QUICK}, "took over 0.2 s"),
        ("{site}/endless-hints", {"limits": QUICK}, "took over 0.2 s"),
        ("{site}/cut", {}, "ended before the image"),
        ("{site}/chunked/cut", {}, "ended before the image"),
        ("{site}/cut", {"limits": Limits(download_bytes=len(PNG))}, "limits.download_bytes"),
        ("{site}/slow-body", {"limits": Limits(download_bytes=3)}, "limits.download_bytes"),
        ("{site}/chunked", {"limits": Limits(download_bytes=3)}, "limits.download_bytes"),
        ("{site}/a.png", {"policy": UNTRUSTED}, "not public"),
        ("{site}/a.png", {"domains": ["localhost"]}, "allowed_media_domains"),
        ("http://localhost:{port}/to/{site}/", {"domains": ["localhost"]}, "'127.0.0.1' is not in"),
        ("http://localhost@127.0.0.1:{port}/a.png", {"domains": ["localhost"]}, "no user name"),
    ],
)
def test_refusals_name_the_cause(site, tmp_path, scope, url, rules, words):
    url = url.format(site=site.url, port=site.server_port, file=(tmp_path / "a.png").as_uri())
    with pytest.raises(InputError, match=words) as caught:
        download(url, scope, **rules)
    assert "secret" not in str(caught.value)


def test_the_size_limit_covers_a_whole_request(site, scope):
    limit = 2 * len(PNG)
    fetcher = Fetcher(MediaRules(["127.0.0.1"], limits=Limits(download_bytes=limit)), scope)
    assert fetcher.locate(site.url).read_bytes() == PNG
    assert fetcher.locate(site.url).read_bytes() == PNG
    with pytest.raises(InputError, match=f"{limit} bytes"):
        fetcher.locate(site.url)


def test_only_a_program_has_the_size_limit_anew_for_each_prompt(site, scope):
    limits = Limits(download_bytes=len(PNG))
    for _ in range(2):
        assert download(site.url, scope, limits=limits) == PNG
    with pytest.raises(InputError, match="download_bytes"):
        download(site.url, scope, limits=limits, policy=UNTRUSTED, domains=["127.0.0.1"])


def test_each_hop_dials_the_address_that_was_checked(site, scope, lead_to):
    answers = iter([[PUBLIC], [PUBLIC], [PUBLIC, "10.0.0.1"]])
    dialled = lead_to(site, lambda host: next(answers))
    assert download("http://a.test/a.png", scope, policy=UNTRUSTED) == PNG
    with pytest.raises(InputError, match="not public"):
        download("http://a.test/to//a.png", scope, policy=UNTRUSTED)
    assert dialled == [(PUBLIC, 80), (PUBLIC, 80)]


@pytest.mark.parametrize("location", ["http://b.test/", "//b.test/", "https://B.test:444/"])
def test_a_redirect_to_a_private_host_is_not_followed(site, scope, lead_to, location):
    dialled = lead_to(site, {"a.test": [PUBLIC], "b.test": ["10.0.0.1"]}.get)
    with pytest.raises(InputError, match=r"'b\.test' has an address that is not public"):
        download(f"http://a.test/to/{location}", scope, policy=UNTRUSTED)
    assert dialled == [(PUBLIC, 80)]


@pytest.mark.parametrize("location", ["/é.png", "/%C3%A9.png"])
def test_a_redirect_is_escaped_once(site, scope, lead_to, location):
    lead_to(site, as_public)
    download(f"http://a.test/to-unescaped/{quote(location, safe='')}", scope)
    assert site.seen[-1].target == "/%C3%A9.png"


def test_an_unlisted_name_is_never_looked_up(site, scope, lead_to):
    looked_up = []
    lead_to(site, looked_up.append)
    with pytest.raises(InputError, match="not in allowed_media_domains"):
        download("http://b.test/", scope, domains=["a.test"], policy=UNTRUSTED)
    assert looked_up == []


def test_port_0_is_not_taken_for_the_default(site, scope, lead_to):
    dialled = lead_to(site, as_public)
    with pytest.raises(InputError, match="its port is 0"):
        download("http://a.test:0/", scope)
    assert dialled == []


def test_a_dead_address_gives_way_to_the_next(site, scope, lead_to):
    dialled = lead_to(site, lambda host: [PUBLIC_IPV6, PUBLIC], dead=[PUBLIC_IPV6])
    assert download("http://a.test:81/", scope, policy=UNTRUSTED) == PNG
    assert dialled == [(PUBLIC_IPV6, 81), (PUBLIC, 81)]


def test_tls_verifies_the_name(scope, tls, lead_to):
    with serving(tls) as site:
        lead_to(site, as_public)
        assert download("https://a.test/a.png", scope, policy=UNTRUSTED) == PNG
        with pytest.raises(InputError, match="certificate is not trusted"):
            download("https://b.test/a.png", scope, policy=UNTRUSTED)


def test_an_ipv6_address_has_brackets_only_in_the_request(scope, tls, lead_to):
    with serving(tls) as site:
        dialled = lead_to(site, as_its_own_address)
        assert download(f"https://[{PUBLIC_IPV6}]:444/", scope) == PNG
    assert dialled == [(PUBLIC_IPV6, 444)]
    assert site.seen[0].headers["Host"] == f"[{PUBLIC_IPV6}]:444"


@pytest.mark.parametrize(
    ("rules", "no_proxy", "dialled_host"),
    [
        ({"policy": TRUSTED}, "", "proxy.test"),
        ({"policy": TRUSTED, "domains": ["a.test"]}, "", "proxy.test"),
        ({"policy": TRUSTED}, "b.test,a.test", PUBLIC),
        ({"policy": TRUSTED, "domains": [PUBLIC]}, "", PUBLIC),
        ({"policy": UNTRUSTED, "domains": ["a.test"]}, "", PUBLIC),
        ({"policy": UNTRUSTED}, "", PUBLIC),
    ],
)
def test_a_proxy_serves_only_trusted_callers_and_unchecked_addresses(
    site, scope, monkeypatch, lead_to, rules, no_proxy, dialled_host
):
    monkeypatch.setenv("no_proxy", no_proxy)
    monkeypatch.setenv("http_proxy", "http://proxy.test")
    addresses = {"a.test": [PUBLIC], "proxy.test": ["proxy.test"]}
    dialled = lead_to(site, addresses.get)
    assert download("http://a.test/a.png", scope, **rules) == PNG
    assert dialled == [(dialled_host, 80)]


@pytest.mark.parametrize("prefix", ["http://", ""])
def test_a_proxy_gets_the_whole_url_and_its_credentials(site, scope, monkeypatch, lead_to, prefix):
    monkeypatch.setenv("http_proxy", f"{prefix}me:a%40/b@proxy.test:3128")
    dialled = lead_to(site, as_its_own_address)
    assert download("http://a.test:81/a.png?b", scope) == PNG
    assert dialled == [("proxy.test", 3128)]
    (request,) = site.seen
    assert request.target == "http://a.test:81/a.png?b"
    assert request.headers["Host"] == "a.test:81"
    credentials = base64.b64encode(b"me:a@/b").decode()
    assert request.headers["Proxy-Authorization"] == f"Basic {credentials}"


@pytest.mark.parametrize("prefix", ["http://", "https://", ""])
def test_https_goes_through_a_tunnel(site, scope, monkeypatch, tls, lead_to, prefix):
    monkeypatch.setenv("https_proxy", f"{prefix}me:word@proxy.test:3128")
    site.tunnel_tls = tls
    dialled = lead_to(site, as_its_own_address)
    assert download("https://a.test/a.png", scope) == PNG
    assert dialled == [("proxy.test", 3128)]
    to_proxy, to_host = site.seen
    assert (to_proxy.method, to_proxy.target) == ("CONNECT", "a.test:443")
    assert (to_host.method, to_host.target) == ("GET", "/a.png")
    assert "Proxy-Authorization" in to_proxy.headers
    assert "Proxy-Authorization" not in to_host.headers
    with pytest.raises(InputError, match="certificate is not trusted"):
        download("https://b.test/a.png", scope)


@pytest.mark.parametrize(
    ("scheme", "setting", "words"),
    [
        ("https", "http://proxy.test:3128", "the proxy answered 407"),
        ("http", "socks5://me:secret@proxy.test", "http_proxy is not the URL of an HTTP proxy"),
        ("https", "http://proxy.test:secret", "https_proxy is not the URL of an HTTP proxy"),
    ],
)
def test_a_failing_proxy_is_named(site, scope, monkeypatch, lead_to, scheme, setting, words):
    monkeypatch.setenv(f"{scheme}_proxy", setting)
    lead_to(site, as_its_own_address)
    with pytest.raises(InputError, match=words) as caught:
        download(f"{scheme}://a.test/a.png", scope)
    assert "secret" not in str(caught.value)


def test_the_deadline_covers_the_look_up(scope, monkeypatch):
    release = threading.Event()

    def resolve_slowly(host):
        release.wait(DEADLINE)
        return []

    monkeypatch.setattr(network, "_resolve", resolve_slowly)
    with pytest.raises(InputError, match="download_seconds"):
        download("http://a.test/", scope, limits=QUICK, policy=UNTRUSTED)
    release.set()


def test_the_deadline_covers_the_tls_handshake(scope):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        with pytest.raises(InputError, match="download_seconds"):
            download(f"https://127.0.0.1:{port}/", scope, limits=QUICK)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_closing_stops_a_download_and_removes_the_folder(site, scope, tmp_path, scheme):
    assert not any(tmp_path.iterdir())
    download(site.url, scope)
    assert any(tmp_path.iterdir())
    patient = Limits(download_seconds=2 * DEADLINE)
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor() as pool:
        port = silent.getsockname()[1]
        waiting = pool.submit(download, f"{scheme}://127.0.0.1:{port}/", scope, limits=patient)
        connection, _ = silent.accept()
        with connection:
            connection.recv(1)  # The download has spoken, and waits for an answer.
            scope.close()
            with pytest.raises(InputError, match="cancelled"):
                waiting.result(DEADLINE)
    until(lambda: not any(tmp_path.iterdir()))
