"""The key, the defaults and the HTTP limits."""

import asyncio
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
from fastapi import FastAPI

from lorgnette.server.root_path import OptionalPrefix
from lorgnette.server.routes import models
from serving import DEADLINE, Server, ask, data_url, head, limit_flags, suspended, until
from tiny import picture

COMPLETIONS = "/v1/completions"
KEY = "key-of-the-test"
AUTHORIZED = f"Authorization: Bearer {KEY}"
MAX_NUM_SEQS = 2
LIMITS = {
    "body_bytes": 50_000,
    "json_values": 500,
    "header_bytes": 2000,
    "header_fields": 20,
    "waiting_requests": 2,
    "waiting_bytes": 60_000,
    "silence_seconds": 3,
}
SHORT = {"prompt": "the", "max_tokens": 2}
# This asks for far more than the sockets between server and client can hold.
FLOOD = {
    "prompt": ["the"] * 400,
    "max_tokens": 500,
    "ignore_eos": True,
    "logprobs": 20,
    "stream": True,
}


@pytest.fixture(scope="module")
def server(tiny_vlm):
    flags = [f"--max-num-seqs={MAX_NUM_SEQS}", *limit_flags(**LIMITS)]
    with Server(tiny_vlm, *flags, key=KEY) as server:
        server.http.headers["Connection"] = "close"  # The server drops idle connections soon.
        yield server
        server.settle()
        assert "Traceback" not in server.log


def make_certificate(key, certificate):
    """It is valid for the host `test`."""
    if not shutil.which("openssl"):
        pytest.skip("making a certificate needs openssl")
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    command += ["-subj", "/CN=test", "-addext", "subjectAltName=DNS:test"]
    command += ["-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)


@pytest.fixture(scope="module")
def proxied(tiny_vlm):
    """A server with TLS on a Unix socket, under a prefix."""
    # The path of pytest's own folder may be too long for a socket's name.
    with tempfile.TemporaryDirectory() as folder:
        key = f"{folder}/key"
        certificate = f"{folder}/certificate"
        uds = f"{folder}/socket"
        make_certificate(key, certificate)
        with socket.socket(socket.AF_UNIX) as left_behind:
            left_behind.bind(uds)
        flags = [
            f"--uds={uds}",
            f"--ssl-keyfile={key}",
            f"--ssl-certfile={certificate}",
            "--root-path=/prefix",
            "--enable-request-id-headers",
            "--allowed-origins=https://friend.test",
            '--allowed-methods=["POST"]',
            '--allowed-headers=["Authorization"]',
            "--allow-credentials",
            f"--max-num-seqs={MAX_NUM_SEQS}",
        ]
        with Server(tiny_vlm, *flags, key=KEY) as server:
            trust = ssl.create_default_context(cafile=certificate)
            server.http = httpx.Client(
                base_url="https://test",
                transport=httpx.HTTPTransport(uds=uds, verify=trust),
                headers=server.http.headers,
                timeout=DEADLINE,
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
        return httpx.Response(reply.status, content=reply.read())


def padded(size):
    return json.dumps(SHORT).encode().ljust(size)


def post(server, content):
    headers = {"Content-Type": "application/json"}
    return server.http.post(COMPLETIONS, content=content, headers=headers)


def post_from(server, origin):
    return server.http.post(COMPLETIONS, json=SHORT, headers={"Origin": origin})


def message(reply):
    return reply.json()["error"]["message"]


def test_every_route_but_health_wants_the_key_before_the_body(server):
    unlisted = ["/", "/web/page.js", "/openapi.json", "/nowhere", "/health/../metrics"]
    routes = {("GET", path) for path in unlisted}
    for path, methods in server.http.get("/openapi.json").json()["paths"].items():
        routes.update((method.upper(), path) for method in methods)
    assert {("POST", "/tokenize"), ("GET", "/metrics")} < routes
    wrong_keys = [
        [],
        [AUTHORIZED + "x"],
        [AUTHORIZED[:-1]],
        ["Authorization: Bearer"],
        [f"Authorization: {KEY}"],
    ]
    for method, path in routes - {("GET", "/health")}:
        for fields in wrong_keys:
            reply = exchange(server, head(path, "Content-Length: 10", *fields, method=method))
            assert reply.status_code == 401, (path, fields)
            assert reply.json()["error"]["type"] == "AuthenticationError"
    assert exchange(server, head("/health", method="GET")).status_code == 200
    health_in_host = b"GET /metrics HTTP/1.1\r\nHost: test/health?\r\n\r\n"
    assert exchange(server, health_in_host).status_code == 401
    assert server.http.get("/version", auth=("anyone", KEY)).status_code == 200
    assert server.http.get("/version", auth=(KEY, "")).status_code == 200
    assert server.http.get("/version", auth=(KEY[:-1], KEY[-1:])).status_code == 401
    assert server.http.get("/version", auth=("", "")).status_code == 401


def test_other_sites_get_nothing(server):
    origin = {"Origin": "https://stranger.test"}
    preflight = origin | {"Access-Control-Request-Method": "POST"}
    replies = [
        server.http.options(COMPLETIONS, headers=preflight),
        server.http.get("/v1/models", headers=origin),
    ]
    for reply in replies:
        assert not any(name.startswith("access-control") for name in reply.headers)
    assert post_from(server, "https://stranger.test").status_code == 403
    assert post_from(server, "null").status_code == 403
    assert post_from(server, server.url).status_code == 200


def test_only_the_named_site_is_allowed(proxied):
    friend = post_from(proxied, "https://friend.test")
    assert friend.status_code == 200
    assert "Access-Control-Allow-Origin" in friend.headers
    assert friend.headers["Access-Control-Allow-Credentials"] == "true"
    for method, header, status in [
        ("POST", "Authorization", 200),
        ("GET", "Authorization", 400),
        ("POST", "X-Other", 400),
    ]:
        asked = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": header}
        reply = proxied.http.options(COMPLETIONS, headers=asked | {"Origin": "https://friend.test"})
        assert reply.status_code == status
    stranger = post_from(proxied, "https://stranger.test")
    assert stranger.status_code == 403
    assert "Access-Control-Allow-Origin" not in stranger.headers


def test_one_port_on_loopback(server):
    addresses = []
    for process in server.processes:
        connections = process.net_connections("all")
        addresses += [each.laddr for each in connections if each.status == "LISTEN"]
    assert addresses == [("127.0.0.1", server.address[1])]


def test_the_log_holds_no_prompt_image_or_key(server):
    url = data_url(picture(20, 20))
    body = {"messages": ask("private words", url), "max_tokens": 2}
    for extra, status in [({}, 200), ({"temperature": -1}, 400), ({"n": "private words"}, 400)]:
        assert server.http.post("/v1/chat/completions", json=body | extra).status_code == status
    mistyped = server.http.get("/v1/models", headers={"Authorization": "Bearer mistyped"})
    assert mistyped.status_code == 401
    assert "/v1/chat/completions" in server.log
    for secret in "private words", url[40:80], KEY, "mistyped":
        assert secret not in server.log


@pytest.mark.parametrize("chunked", [False, True])
def test_body_bytes(server, chunked):
    def send(size):
        content = padded(size)
        if chunked:
            content = iter([content[:30_000], content[30_000:]])
        return post(server, content)

    assert send(LIMITS["body_bytes"]).status_code == 200
    refused = send(LIMITS["body_bytes"] + 1)
    assert refused.status_code == 413
    assert "limits.body_bytes" in message(refused)


def test_a_body_declared_too_large_is_not_awaited(server):
    request = head(COMPLETIONS, AUTHORIZED, f"Content-Length: {10**12}")
    assert exchange(server, request).status_code == 413


def test_json_values(server):
    most = LIMITS["json_values"] - 1  # The list is a value too.
    assert server.http.post("/detokenize", json={"tokens": [1] * most}).status_code == 200
    refused = server.http.post("/detokenize", json={"tokens": [1] * (most + 1)})
    assert refused.status_code == 413
    assert "limits.json_values" in message(refused)


def test_header_bytes_and_fields(server):
    def health(*fields):
        return exchange(server, head("/health", *fields, method="GET"))

    # Of the request line, only the URL counts.
    used = len(head("/health", "A: ", method="GET")) - len("GET  HTTP/1.1\r\n\r\n")
    longest_field = "A: " + "a" * (LIMITS["header_bytes"] - used)
    most_fields = ["A: a"] * (LIMITS["header_fields"] - 2)  # `head` writes two of its own.
    assert health(longest_field).status_code == 200
    assert health(*most_fields).status_code == 200
    refusals = [
        health(longest_field + "a"),
        health(*most_fields, "A: a"),
        exchange(server, b"GET /health HTTP/1.1\r\nA: " + b"a" * 4000),  # This one never ends.
    ]
    for reply in refusals:
        assert reply.status_code == 431
        assert "limits.header_bytes" in message(reply)


def test_what_is_not_http_gets_an_error_object(server):
    reply = exchange(server, b"Hello\r\n\r\n")
    assert reply.status_code == 400
    assert "not valid HTTP" in message(reply)


@pytest.mark.parametrize(
    ("limit", "sizes"),
    [
        ("waiting_requests", [100] * (MAX_NUM_SEQS + LIMITS["waiting_requests"])),
        ("waiting_bytes", [30_000, 30_000]),
    ],
)
def test_a_full_queue_says_when_to_return(server, limit, sizes):
    server.settle()
    rejections = server.metrics()["vllm:admission_rejections_total"]
    with ThreadPoolExecutor(len(sizes)) as pool, suspended(server.engine):
        held = [pool.submit(post, server, padded(size)) for size in sizes]
        until(lambda: server.metrics()["vllm:num_requests_waiting"] == len(sizes))
        for content in padded(100), iter([padded(100)]):
            refused = post(server, content)
            assert refused.status_code == 429
            assert refused.headers["Retry-After"] == "1"
            assert f"limits.{limit}" in message(refused)
        assert server.http.get("/health").status_code == 200
        assert server.http.post("/ping").status_code == 200
        assert server.http.get("/load").json() == {"server_load": len(sizes)}
        values = server.metrics()
        assert values["vllm:admission_rejections_total"] == rejections + 2
        assert values["vllm:num_requests_waiting_by_reason"] == len(sizes)
    assert [request.result().status_code for request in held] == [200] * len(sizes)
    assert post(server, padded(LIMITS["body_bytes"])).status_code == 200


def test_silent_senders_are_dropped(server):
    half_a_head = b"GET /hea"
    statuses_by_start = {
        b"": [],
        half_a_head: [],
        head(COMPLETIONS, AUTHORIZED, "Content-Length: 10") + b"{": [b"408"],
        head("/health", method="GET") + half_a_head: [b"200"],
    }

    def statuses_until_dropped(start):
        with sent(server, start) as connection, connection.makefile("rb") as file:
            return re.findall(rb"HTTP/1.1 (\d+)", file.read())

    with ThreadPoolExecutor(len(statuses_by_start)) as pool:
        statuses = list(pool.map(statuses_until_dropped, statuses_by_start))
    assert statuses == list(statuses_by_start.values())


@pytest.mark.slow
def test_a_stalled_reader_is_dropped(server):
    body = json.dumps(FLOOD).encode()
    request = head(COMPLETIONS, AUTHORIZED, f"Content-Length: {len(body)}") + body
    with sent(server, request) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        server.settle()


def test_a_stalled_reader_delays_nobody(proxied):
    tokens_before = proxied.metrics()["vllm:generation_tokens_total"]

    def engine_has_stopped_writing():
        values = proxied.metrics()
        has_written = values["vllm:generation_tokens_total"] > tokens_before
        is_busy = values["vllm:num_requests_running"] or values["vllm:kv_cache_usage_perc"]
        return has_written and not is_busy

    with proxied.http.stream("POST", COMPLETIONS, json=FLOOD):
        until(engine_has_stopped_writing)
        assert post(proxied, padded(0)).status_code == 200
        until(lambda: proxied.metrics()["lorgnette:http_requests_open"] == 1)
    proxied.settle()


def test_tls_on_a_unix_socket_under_a_prefix(proxied):
    assert not psutil.Process(proxied.process.pid).net_connections("inet")
    assert proxied.http.get("/openapi.json").json()["servers"] == [{"url": "/prefix"}]
    for prefix in "", "/prefix":
        for path, status in [("/health", 200), ("/metrics", 401), ("/prefix/prefix/health", 401)]:
            reply = proxied.http.get(prefix + path, headers={"Authorization": "none"})
            assert reply.status_code == status
        assert proxied.http.post(prefix + COMPLETIONS, json=SHORT).status_code == 200
        assert proxied.http.get(f"{prefix}/").status_code == 200
    assert proxied.http.get("/prefixhealth").status_code == 404


@pytest.mark.parametrize("sent_path", ["/v1/models", "/v1/v1/models"])
def test_a_prefix_may_be_the_start_of_a_route(sent_path):
    paths = []

    async def note(scope, receive, send):
        paths.append(scope["path"])

    app = FastAPI()
    app.include_router(models.router)
    scope = {"type": "http", "method": "GET", "root_path": "/v1", "path": f"/v1{sent_path}"}
    asyncio.run(OptionalPrefix(note, app.router)(scope | {"headers": []}, None, None))
    assert paths == ["/v1/v1/models"]


def test_request_ids(server, proxied):
    assert "X-Request-Id" not in server.http.get("/health").headers
    first = proxied.http.get("/health")
    second = proxied.http.get("/health")
    assert first.headers["X-Request-Id"] != second.headers["X-Request-Id"]
    for extra in {}, {"Authorization": "none"}:
        reply = proxied.http.post(COMPLETIONS, json=SHORT, headers={"X-Request-Id": "mine"} | extra)
        assert reply.headers["X-Request-Id"] == "mine"
