"""Load, isolation, faults and disconnects.

Every answer must equal that of a second server, which has no caches and one request at a time.
"""

import functools
import http.server
import io
import json
import random
import re
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest
from PIL import Image

from adapters import WEIGHTS
from server.bad_requests import CHAT, LOAD, all_bad_requests, chat
from serving import (
    DEADLINE,
    NAME,
    Server,
    data_url,
    head,
    limit_flags,
    make_adapters,
    suspended,
    until,
)
from tiny import picture

MODELS = [NAME, "a0", "a1", "a2"]
PAGES = [data_url(picture(100, 90, seed)) for seed in range(4)]
REQUEST_KINDS = 48
# A traceback, an address, a path, an injected fault's words, or too much of the client's input.
INDISCRETION = re.compile(r"Traceback|0x[0-9a-f]{6}|\.py\b|lorgnette-|injected|x{201}")


def mixed(number):
    """One of REQUEST_KINDS bodies, streamed or not."""
    kind = number % REQUEST_KINDS
    first_page = kind % 7  # Past the last page, the request has no image.
    pages = PAGES[first_page : first_page + 1 + kind % 2]
    sampling = [
        {},
        {"n": 2, "temperature": 1, "seed": kind},
        {"guided_regex": "[a-f]{60}", "ignore_eos": False},
    ]
    return chat(
        "the thin " * (kind % 5),
        *pages,
        model=MODELS[kind // 12],
        max_tokens=10 + kind % 4 * 10,
        stream=number % 5 < 2,
        **sampling[kind % 3],
    )


def events(reply):
    return re.findall("data: (.*)", reply.text)


def answer(server, body):
    """The tokens of each choice."""
    reply = server.http.post(CHAT, json=body | {"return_token_ids": True})
    assert reply.status_code == 200, reply.text
    parts = [reply.text]
    if body.get("stream"):
        *parts, last = events(reply)
        assert last == "[DONE]"
    tokens = {}
    for part in parts:
        for choice in json.loads(part)["choices"]:
            tokens.setdefault(choice["index"], []).extend(choice["token_ids"])
    return tokens


def answer_all(server, bodies, clients):
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(functools.partial(answer, server), bodies))


def check_discreet(error, folder):
    assert set(error) == {"message", "type", "param", "code"}
    message = error["message"]
    assert not INDISCRETION.search(message), message
    assert str(folder) not in message
    assert len(message) < 600, message


@pytest.fixture(scope="module")
def adapters(tiny_vlm, tmp_path_factory):
    return make_adapters(tiny_vlm, tmp_path_factory.mktemp("adapters"), 3)


@pytest.fixture(scope="module")
def site():
    """Where images are downloaded from."""
    page = io.BytesIO()
    picture(100, 90).save(page, "PNG")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(OSError):
                if self.path == "/silent":
                    self.rfile.read()
                    return
                self.send_response({"/missing": 404, "/loop": 302}.get(self.path, 200))
                self.send_header("Location", "/loop")
                self.end_headers()
                self.wfile.write(page.getvalue())
                while self.path == "/endless":
                    self.wfile.write(bytes(1 << 16))

        def log_message(self, *_):
            pass

    class Site(http.server.ThreadingHTTPServer):
        request_queue_size = 512

    with Site(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever).start()
        yield f"http://127.0.0.1:{listener.server_port}"
        listener.shutdown()


@pytest.fixture(scope="module")
def common_flags(adapters):
    modules = [f"a{index}={folder}" for index, folder in enumerate(adapters)]
    return ["--max-model-len=512", "--lora-modules", *modules]


@pytest.fixture(scope="module")
def busy_server(tiny_vlm, common_flags):
    flags = [
        "--kv-cache-memory-bytes=400000",
        "--max-loras=2",
        "--max-cpu-loras=2",
        "--allow-runtime-lora-updating",
        "--allowed-media-domains=127.0.0.1",
        *limit_flags(download_seconds=3, download_bytes=1 << 20, image_pixels=64_000_000),
    ]
    with Server(tiny_vlm, *common_flags, *flags, hooks="faults") as server:
        server.http.headers["Connection"] = "close"  # so that descriptors can be counted
        answer(server, mixed(2))  # This starts the grammar compiler.
        yield server


@pytest.fixture(scope="module")
def plain_server(tiny_vlm, common_flags):
    flags = ["--no-enable-prefix-caching", "--mm-processor-cache-gb=0"]
    with Server(tiny_vlm, *common_flags, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def solo(plain_server):
    """Gives the answer that a body must get."""
    answers = {}

    def solo(body):
        body = body | {"stream": False}
        key = json.dumps(body)
        if key not in answers:
            answers[key] = answer(plain_server, body)
        return answers[key]

    return solo


def resources_held(server):
    counts = {"files": len(list(server.scratch.glob("lorgnette*/*")))}
    for process in server.processes:
        counts[process.pid, "threads"] = process.num_threads()
        counts[process.pid, "descriptors"] = process.num_fds()
    return counts


@pytest.fixture
def server(busy_server, solo):
    """After each test, the server must hold no more than before, and answer as before."""
    probe = chat("probe", PAGES[0], model="a0")
    assert answer(busy_server, probe) == solo(probe)
    busy_server.settle()
    before = resources_held(busy_server)

    def grown():
        now = resources_held(busy_server)
        return {name: count for name, count in now.items() if count > before.get(name, 0)}

    yield busy_server
    busy_server.settle()
    until(lambda: not grown(), 30, lambda: f"{before} grew to {grown()}")
    assert answer(busy_server, probe) == solo(probe)


@contextmanager
def good_traffic(server, solo, bodies=None):
    """Runs for as long as the block does, and no answer may change."""
    if bodies is None:
        bodies = [mixed(number) for number in range(0, REQUEST_KINDS, 7)]
    expected = [(body, solo(body)) for body in bodies]
    done = threading.Event()

    def repeat(body, tokens):
        while True:
            assert answer(server, body) == tokens
            if done.is_set():
                return

    with ThreadPoolExecutor(len(expected)) as pool:
        clients = [pool.submit(repeat, body, tokens) for body, tokens in expected]
        try:
            yield
        finally:
            done.set()
    for client in clients:
        client.result()


def test_load_with_preemption_changes_no_answer(server, solo):
    before = server.metrics()["vllm:num_preemptions_total"]
    bodies = [mixed(number) for number in range(256)]
    # This one overfills the cache at any pace of arrival.
    bodies[9] = chat("wide", n=12, temperature=1, seed=1, max_tokens=100)
    assert answer_all(server, bodies, clients=96) == list(map(solo, bodies))
    assert server.metrics()["vllm:num_preemptions_total"] > before


def test_health_answers_while_a_huge_image_decodes(server):
    """A hook holds each decoding until health has answered. On the event loop, it would hang."""
    body = chat("huge", Image.linear_gradient("L").resize((8000, 8000)))
    marker = server.scratch / "decoding"
    decodings = 0
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(answer, server, body)
        while not huge.done():
            until(lambda: marker.exists() or huge.done())
            if marker.exists():
                decodings += 1
                assert server.http.get("/health").status_code == 200
                marker.unlink()
    assert len(huge.result()[0]) == body["max_tokens"]
    assert decodings > 0


def test_pages_and_adapters_stay_apart(server, solo):
    bodies = []
    for page in PAGES:
        for model in MODELS:
            bodies.append(chat("one prompt", page, model=model, request_id="same"))
    assert len({str(solo(body)) for body in bodies}) == len(bodies)
    bodies *= 4
    random.Random(0).shuffle(bodies)
    assert answer_all(server, bodies, clients=32) == list(map(solo, bodies))


def test_an_adapter_is_replaced_and_unloaded_under_traffic(server, solo, adapters, tmp_path):
    load = {"lora_name": "moving", "lora_path": str(tmp_path), "load_inplace": True}
    body = chat("moving", PAGES[0], model="moving")
    with good_traffic(server, solo):
        for index in 0, 1, 2, 0:
            shutil.copytree(adapters[index], tmp_path, dirs_exist_ok=True)
            server.http.post(LOAD, json=load).raise_for_status()
            assert answer(server, body) == solo(body | {"model": f"a{index}"})
    server.settle()

    with ThreadPoolExecutor(4) as pool, suspended(server.engine):
        accepted = [pool.submit(answer, server, body) for _ in range(4)]
        until(lambda: server.metrics()["vllm:num_requests_waiting"] == 4)
        server.http.post("/v1/unload_lora_adapter", json={"lora_name": "moving"}).raise_for_status()
        (tmp_path / WEIGHTS).unlink()
        assert server.http.post(CHAT, json=body).status_code == 404
    for request in accepted:
        assert request.result() == solo(body | {"model": "a0"})


def test_bad_inputs_fail_alone(server, solo, site, adapters, tmp_path):
    headers = {"Content-Type": "application/json"}
    odd_but_good = [
        chat("<image><|end|><|turn|>"),
        chat("thin", picture(700, 3)),
        chat("far", f"{site}/page"),
    ]
    wrong = []
    with good_traffic(server, solo):
        for path, body, word, status in all_bad_requests(site, adapters[1], tmp_path):
            content = body if isinstance(body, bytes) else json.dumps(body)
            reply = server.http.post(path, content=content, headers=headers)
            if reply.status_code == status and word in reply.text:
                check_discreet(reply.json()["error"], tmp_path.parent)
            else:
                wrong.append((word, reply.status_code, reply.text[:300]))
        for body in odd_but_good:
            assert len(answer(server, body)[0]) == body["max_tokens"]
    assert wrong == []


def test_by_default_no_image_comes_from_loopback(plain_server, site):
    reply = plain_server.http.post(CHAT, json=chat("look", f"{site}/page"))
    assert reply.status_code == 400
    assert "not public" in reply.text


def test_injected_faults_fail_alone(server, solo, tmp_path):
    """hooks/faults says what makes each of these fail."""
    salts = ["cut", "send", "add", "forward", "sampler", "panic", "nan"]
    late_faults = [chat("fault", PAGES[0], cache_salt=salt, n=2, temperature=1) for salt in salts]
    late_faults.append(chat("encoder", Image.new("RGB", (100, 100))))
    early_fault = chat("decode", picture(13, 13))  # This comes before a stream could start.
    with good_traffic(server, solo):
        for body in [*late_faults, early_fault]:
            reply = server.http.post(CHAT, json=body)
            assert reply.status_code == 500, body.get("cache_salt")
            check_discreet(reply.json()["error"], tmp_path.parent)
        for body in late_faults:
            *chunks, last = events(server.http.post(CHAT, json=body | {"stream": True}))
            assert json.loads(last)["error"]["code"] == 500
            for chunk in chunks:
                assert json.loads(chunk)["choices"][0]["finish_reason"] is None


def test_the_log_names_a_failed_request_by_its_id(server):
    body = chat("fault", PAGES[0], cache_salt="forward", request_id="order-17")
    assert server.http.post(CHAT, json=body).status_code == 500
    assert "Request 'chatcmpl-order-17'" in server.log


def send_and_leave(server, site, seed):
    """Leaves at one of four stages. Returns the number of choices that it asked for."""
    chance = random.Random(seed)
    stage = chance.choice(["sending", "fetching", "waiting", "running"])
    body = chat(
        "shared",
        f"{site}/silent" if stage == "fetching" else PAGES[0],
        cache_salt="leaving",
        model=chance.choice(MODELS),
        n=chance.randint(1, 3),
        temperature=1,
        max_tokens=400,
        stream=stage == "running" or seed % 2 == 0,
    )
    content = json.dumps(body).encode()
    data = head(CHAT, f"Content-Length: {len(content)}") + content
    if stage == "sending":
        data = data[: chance.randrange(len(data))]
    with ExitStack() as stack:
        connection = stack.enter_context(socket.create_connection(server.address, DEADLINE))
        connection.sendall(data)
        if stage == "running":
            lines = stack.enter_context(connection.makefile("rb"))
            assert any(b"data: " in line for line in lines)
        time.sleep(chance.random() / 20)  # This only varies the moment of leaving.
    return body["n"]


def test_clients_that_leave_stop_their_work(server, solo, site):
    """A hook holds the engine at each such answer's fifth token, until its request is aborted."""
    most_tokens = 5 + 24  # The last step may also accept a whole draft.
    good_body = chat("shared", PAGES[0], model="a1")

    def abandoned_tokens():
        values = server.metrics()
        good_answers = values["vllm:e2e_request_latency_seconds_count"]
        return values["vllm:generation_tokens_total"] - good_answers * good_body["max_tokens"]

    before = abandoned_tokens()
    log_length = len(server.log)
    with good_traffic(server, solo, [good_body]), ThreadPoolExecutor(16) as pool:
        choices = sum(pool.map(functools.partial(send_and_leave, server, site), range(500)))
    server.settle()
    assert 0 < abandoned_tokens() - before <= choices * most_tokens
    assert "Traceback" not in server.log[log_length:]
