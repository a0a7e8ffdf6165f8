"""The key, the defaults and the HTTP limits."""

import http.client
import json
import re
import shutil
import socket
import ssl
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest

from serving import DEADLINE, Server, ask, data_url, head, suspended, until
from tiny import picture

KEY = "key-of-the-test"
AUTHORIZED = f"Authorization: Bearer {KEY}"
SEATS = 2
LIMITS = {
    "body_bytes": 50_000, "json_values": 500, "header_bytes": 2000, "header_fields": 20,
    "waiting_requests": 2, "waiting_bytes": 60_000, "silence_seconds": 3,
}  # fmt: skip
SHORT = {"prompt": "the", "max_tokens": 2}
# Far more than the sockets between server and client can hold.
FLOOD = {
    "prompt": ["the"] * 400,
    "max_tokens": 500,
    "ignore_eos": True,
    "logprobs": 20,
    "stream": True,
}
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def server(tiny_vlm):
    flags = [word for name, value in LIMITS.items() for word in (f"--limits.{name}", value)]
    with Server(tiny_vlm, "--max-num-seqs", SEATS, *flags, key=KEY) as server:
        server.http.headers["Connection"] = "close"  # the server drops idle connections soon
        yield server
        server.settle()
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def proxied(tiny_vlm):
    """With TLS on a Unix socket, under a prefix."""
    if not shutil.which("openssl"):
        pytest.skip("making a certificate needs openssl")
    with (
        tempfile.TemporaryDirectory() as folder
    ):  # pytest's own may be too long for a socket's name
        key, certificate, uds = (f"{folder}/{name}" for name in ("key", "certificate", "socket"))
        make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=DNS:test"
        subprocess.run(
            [*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
        )
        with socket.socket(socket.AF_UNIX) as left_behind:
            left_behind.bind(uds)
        flags = [
            "--uds",
            uds,
            "--ssl-keyfile",
            key,
            "--ssl-certfile",
            certificate,
            "--root-path",
            "/prefix",
        ]
        flags += [
            "--enable-request-id-headers",
            "--allowed-origins",
            "https://friend.test",
            "--max-num-seqs",
            SEATS,
        ]
        with Server(tiny_vlm, *flags, key=KEY) as server:
            transport = httpx.HTTPTransport(
                uds=uds, verify=ssl.create_default_context(cafile=certificate)
            )
            headers = server.http.headers
            server.http = httpx.Client(
                base_url="https://test", transport=transport, headers=headers, timeout=DEADLINE
            )
            yield server


@contextmanager
def sent(server, data):
    with socket.create_connection(server.address, DEADLINE) as connection:
        connection.sendall(data)
        yield connection


def exchange(server, data):
    with sent(server, data) as connection, http.client.HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, reply.read().decode()


def padded(size):
    return json.dumps(SHORT).encode().ljust(size)


def post(server, content):
    return server.http.post("/v1/completions", content=content, headers=JSON)


def open_requests(server):
    return server.metrics()["lorgnette:http_requests_open"]


def test_every_route_but_health_wants_the_key_before_the_body(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = {(method.upper(), path) for path, methods in paths.items() for method in methods}
    routes |= {
        ("GET", path)
        for path in ("/", "/web/page.js", "/openapi.json", "/nowhere", "/health/../metrics")
    }
    assert {("POST", "/tokenize"), ("GET", "/metrics")} < routes
    for method, path in routes - {("GET", "/health")}:
        for given in (
            [],
            [AUTHORIZED + "x"],
            [AUTHORIZED[:-1]],
            ["Authorization: Bearer"],
            [f"Authorization: {KEY}"],
        ):
            status, text = exchange(server, head(path, "Content-Length: 10", *given, method=method))
            assert (status, json.loads(text)["error"]["type"]) == (401, "AuthenticationError"), (
                path,
                given,
            )
    assert exchange(server, head("/health", method="GET"))[0] == 200
    assert exchange(server, b"GET /metrics HTTP/1.1\r\nHost: test/health?\r\n\r\n")[0] == 401
    assert server.http.get("/version", auth=("anyone", KEY)).status_code == 200


def test_other_sites_get_nothing(server):
    origin = {"Origin": "https://stranger.test"}
    preflight = server.http.options(
        "/v1/completions", headers=origin | {"Access-Control-Request-Method": "POST"}
    )
    for reply in preflight, server.http.get("/v1/models", headers=origin):
        assert not any(name.startswith("access-control") for name in reply.headers)
    for site, status in ("https://stranger.test", 403), ("null", 403), (server.url, 200):
        assert (
            server.http.post("/v1/completions", json=SHORT, headers={"Origin": site}).status_code
            == status
        )


def test_one_port_on_loopback(server):
    processes = [psutil.Process(server.process.pid), *server.children]
    ports = [
        each.laddr
        for process in processes
        for each in process.net_connections("all")
        if each.status == "LISTEN"
    ]
    assert ports == [("127.0.0.1", server.address[1])]


def test_the_log_holds_no_prompt_image_or_key(server):
    url = data_url(picture(20, 20))
    for extra, status in ({}, 200), ({"temperature": -1}, 400), ({"n": "private words"}, 400):
        body = {"messages": ask("private words", url), "max_tokens": 2} | extra
        assert server.http.post("/v1/chat/completions", json=body).status_code == status
    assert (
        server.http.get("/v1/models", headers={"Authorization": "Bearer mistyped"}).status_code
        == 401
    )
    assert "/v1/chat/completions" in server.log
    assert not [
        each for each in ("private words", url[40:80], KEY, "mistyped") if each in server.log
    ]


@pytest.mark.parametrize("chunked", [False, True])
def test_body_bytes(server, chunked):
    bodies = [padded(LIMITS["body_bytes"] + extra) for extra in (0, 1)]
    at, past = (
        post(server, iter([body[:30_000], body[30_000:]]) if chunked else body) for body in bodies
    )
    assert (at.status_code, past.status_code) == (200, 413)
    assert "limits.body_bytes" in past.json()["error"]["message"]


def test_a_body_declared_too_large_is_not_awaited(server):
    assert (
        exchange(server, head("/v1/completions", AUTHORIZED, f"Content-Length: {10**12}"))[0] == 413
    )


def test_json_values(server):
    most = LIMITS["json_values"] - 1  # the list is one too
    at, past = (
        server.http.post("/detokenize", json={"tokens": [1] * count}) for count in (most, most + 1)
    )
    assert (at.status_code, past.status_code) == (200, 413)
    assert "limits.json_values" in past.json()["error"]["message"]


def test_header_bytes_and_fields(server):
    def status(*fields):
        code, text = exchange(server, head("/health", *fields, method="GET"))
        assert code == 200 or "limits.header_bytes" in json.loads(text)["error"]["message"]
        return code

    room = (
        LIMITS["header_bytes"]
        - len(head("/health", "A: ", method="GET"))
        + len("GET  HTTP/1.1\r\n\r\n")
    )
    assert [status("A: " + "a" * size) for size in (room, room + 1)] == [200, 431]
    assert [status(*["A: a"] * (LIMITS["header_fields"] - 2 + extra)) for extra in (0, 1)] == [
        200,
        431,
    ]
    assert (
        exchange(server, b"GET /health HTTP/1.1\r\nA: " + b"a" * 4000)[0] == 431
    )  # which never ends


@pytest.mark.parametrize(
    ("limit", "sizes"),
    [
        ("waiting_requests", [100] * (SEATS + LIMITS["waiting_requests"])),
        ("waiting_bytes", [30_000, 30_000]),
    ],
)
def test_a_full_queue_says_when_to_return(server, limit, sizes):
    server.settle()
    with ThreadPoolExecutor(len(sizes)) as pool, suspended(server.engine):
        held = [pool.submit(post, server, padded(size)) for size in sizes]
        until(lambda: server.metrics()["vllm:num_requests_waiting"] == len(sizes))
        for content in padded(100), iter([padded(100)]):
            refused = post(server, content)
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            assert f"limits.{limit}" in refused.text
        assert server.http.get("/health").status_code == 200
    assert [each.result().status_code for each in held] == [200] * len(sizes)
    assert post(server, padded(LIMITS["body_bytes"])).status_code == 200


def test_silent_senders_are_dropped(server):
    half_a_body = head("/v1/completions", AUTHORIZED, "Content-Length: 10") + b"{"
    starts = [b"", b"GET /hea", half_a_body, head("/health", method="GET") + b"GET /hea"]

    def all_it_says(start):
        with sent(server, start) as connection, connection.makefile("rb") as file:
            return re.findall(rb"HTTP/1.1 (\d+)", file.read())

    with ThreadPoolExecutor(len(starts)) as pool:
        assert list(pool.map(all_it_says, starts)) == [[], [], [b"408"], [b"200"]]


def test_a_stalled_reader_is_dropped(server):
    body = json.dumps(FLOOD).encode()
    with sent(
        server, head("/v1/completions", AUTHORIZED, f"Content-Length: {len(body)}") + body
    ) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        server.settle()


def test_a_stalled_reader_delays_nobody(proxied):
    with proxied.http.stream("POST", "/v1/completions", json=FLOOD):
        idle = ("vllm:num_requests_running", "vllm:kv_cache_usage_perc")
        until(
            lambda: (
                (now := proxied.metrics())["vllm:generation_tokens_total"]
                and not any(map(now.get, idle))
            )
        )
        assert post(proxied, padded(0)).status_code == 200
        until(lambda: open_requests(proxied) == 1)
    proxied.settle()


def test_tls_on_a_unix_socket_under_a_prefix(proxied):
    assert not psutil.Process(proxied.process.pid).net_connections("inet")
    assert proxied.http.get("/openapi.json").json()["servers"] == [{"url": "/prefix"}]
    for path, status in ("/health", 200), ("/prefix/health", 401), ("/metrics", 401):
        assert proxied.http.get(path, headers={"Authorization": "none"}).status_code == status


def test_request_ids(server, proxied):
    assert "X-Request-Id" not in server.http.get("/health").headers
    assert len({proxied.http.get("/health").headers["X-Request-Id"] for _ in range(2)}) == 2
    for extra in {}, {"Authorization": "none"}:
        reply = proxied.http.post(
            "/v1/completions", json=SHORT, headers={"X-Request-Id": "mine"} | extra
        )
        assert reply.headers["X-Request-Id"] == "mine"


def test_only_the_named_site_is_allowed(proxied):
    for site, status, allowed in (
        ("https://friend.test", 200, True),
        ("https://stranger.test", 403, False),
    ):
        reply = proxied.http.post("/v1/completions", json=SHORT, headers={"Origin": site})
        assert (reply.status_code, "Access-Control-Allow-Origin" in reply.headers) == (
            status,
            allowed,
        )
