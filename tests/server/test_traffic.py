"""Load, isolation, poison and disconnects: answers equal those of a server without caches that is asked alone."""

import base64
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

import psutil
import pytest
from PIL import Image

from adapters import WEIGHTS, read_tensors, write_tensors
from serving import DEADLINE, NAME, Server, ask, data_url, head, make_adapters, suspended, until
from tiny import picture

CHAT, TEXT, LOAD = "/v1/chat/completions", "/v1/completions", "/v1/load_lora_adapter"
MODELS = [NAME, "a0", "a1", "a2"]
PAGES = [data_url(picture(100, 90, seed)) for seed in range(4)]

# A request's cache_salt says where it is to fail. Images fail by their content, since they are shared.
FAULTS = """
import sys

def before(owner, name, strike):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args: strike(*args) or original(*args))

def fail(condition, kind=RuntimeError):
    if condition:
        raise kind(f"injected at {object()} in {__file__}")

if "serve" in sys.orig_argv:
    from lorgnette.inputs import prompts
    from lorgnette.inputs.media import images
    from lorgnette.system.channel import Channel

    before(images, "_as_viewed", lambda image, _: fail(image.size == (13, 13), MemoryError))
    before(prompts.PromptReader, "cut", lambda _, prompt: fail(prompt.cache_salt == "cut"))
    before(Channel, "send", lambda _, it, *__: fail(hasattr(it, "prompt") and it.prompt.cache_salt == "send", MemoryError))
elif "lorgnette.process.engine_loop" in sys.orig_argv:
    from lorgnette.engine import encoder, engine, request, runner

    def due(sequence, salt):
        answer_length = len(sequence.token_ids) - len(sequence.prompt.token_ids)
        return sequence.prompt.cache_salt == salt and answer_length > 3

    def add(_, request):
        fail(request.prompt.cache_salt == "add", FileNotFoundError)

    def encode(_, image, *__):
        fail(len({tile.key for tile in image.tiles}) == 1)

    def forward(_, scheduled):
        fail(any(due(chunk.sequence, "forward") for chunk in scheduled))

    def spoil_logits(_, logits):
        for row, values in zip(logits.rows, logits.values.numpy()):
            if due(row.chunk.sequence, "nan"):
                values[0] = float("nan")

    def plan(_, sequence, *__):
        fail(due(sequence, "sampler"))

    def accept(_, sequence, sampled):
        fail(due(sequence, "panic"), BaseException)

    before(engine.Engine, "add", add)
    before(encoder.ImageEncoder, "advance", encode)
    before(runner.ModelRunner, "run", forward)
    before(engine.Engine, "_accept", spoil_logits)
    before(request.RequestState, "plan", plan)
    before(request.RequestState, "accept", accept)
"""


def chat(text="what is in the picture?", *images, **options):
    return {
        "messages": ask(text, *images),
        "max_tokens": 12,
        "temperature": 0,
        "ignore_eos": True,
    } | options


def mixed(number):
    """One of 48 requests, streamed or not."""
    kind = number % 48
    options = [
        {},
        {"n": 2, "temperature": 1, "seed": kind},
        {"guided_regex": "[a-f]{60}", "ignore_eos": False},
    ]
    body = chat(
        "the thin " * (kind % 5),
        *PAGES[kind % 7 : kind % 7 + 1 + kind % 2],
        model=MODELS[kind // 12],
    )
    return body | options[kind % 3] | {"max_tokens": 10 + kind % 4 * 10, "stream": number % 5 < 2}


def answer(server, body):
    """The tokens of each choice."""
    reply = server.http.post(CHAT, json=body | {"return_token_ids": True})
    assert reply.status_code == 200, reply.text
    *parts, end = (
        re.findall("data: (.*)", reply.text) if body.get("stream") else (reply.text, "[DONE]")
    )
    assert end == "[DONE]"
    tokens = {}
    for choice in (choice for part in parts for choice in json.loads(part)["choices"]):
        tokens.setdefault(choice["index"], []).extend(choice["token_ids"])
    return tokens


def check_discreet(error, folder):
    assert set(error) == {"message", "type", "param", "code"}
    message = error["message"]
    assert not re.search(r"Traceback|0x[0-9a-f]{6}|\.py\b|injected|x{201}|lorgnette-", message), (
        message
    )
    assert str(folder) not in message and len(message) < 600, message


@pytest.fixture(scope="module")
def adapters(tiny_vlm, tmp_path_factory):
    return make_adapters(tiny_vlm, tmp_path_factory.mktemp("adapters"), 3)


@pytest.fixture(scope="module")
def site():
    """Where images are downloaded from."""
    page = base64.b64decode(PAGES[0].partition(",")[2])

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(OSError):
                if self.path == "/silent":
                    self.rfile.read()
                    return
                self.send_response({"/missing": 404, "/loop": 302}.get(self.path, 200))
                self.send_header("Location", "/loop")
                self.end_headers()
                self.wfile.write(page)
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
def servers(tiny_vlm, adapters, tmp_path_factory):
    hooks = tmp_path_factory.mktemp("hooks")
    (hooks / "sitecustomize.py").write_text(FAULTS)
    common = [
        "--max-model-len",
        512,
        "--lora-modules",
        *(f"a{i}={folder}" for i, folder in enumerate(adapters)),
    ]
    flags = ["--kv-cache-memory-bytes", 400_000, "--max-loras", 2, "--max-cpu-loras", 2]
    flags += [
        "--allow-runtime-lora-updating",
        "--allowed-media-domains",
        "127.0.0.1",
        "--limits.download_seconds",
        3,
    ]
    flags += ["--limits.download_bytes", 1 << 20, "--limits.image_pixels", 64_000_000]
    with (
        Server(tiny_vlm, *common, *flags, env={"PYTHONPATH": str(hooks)}) as busy,
        Server(
            tiny_vlm, *common, "--no-enable-prefix-caching", "--mm-processor-cache-gb", 0
        ) as plain,
    ):
        busy.http.headers["Connection"] = "close"  # so that descriptors can be counted
        answer(busy, mixed(2))  # starts the grammar compiler
        yield busy, plain


@pytest.fixture(scope="module")
def solo(servers):
    cached = functools.cache(lambda text: answer(servers[1], json.loads(text)))
    return lambda body: cached(json.dumps(body | {"stream": False}))


def holdings(server):
    processes = [psutil.Process(server.process.pid), *server.children]
    counts = {(each.pid, "threads"): each.num_threads() for each in processes}
    counts |= {(each.pid, "descriptors"): each.num_fds() for each in processes}
    return counts | {"files": len(list(server.scratch.glob("lorgnette*/*")))}


@pytest.fixture
def server(servers, solo):
    """The invariants hold after each test."""
    server, probe = servers[0], chat("probe", PAGES[0], model="a0")
    assert answer(server, probe) == solo(probe)
    server.settle()
    before = holdings(server)
    yield server
    server.settle()

    def grown():
        return {
            name: count for name, count in holdings(server).items() if count > before.get(name, 0)
        }

    until(lambda: not grown(), 30, lambda: f"{before} grew to {grown()}")
    assert answer(server, probe) == solo(probe)


@contextmanager
def good_traffic(server, solo, bodies=None):
    """Runs for as long as the block does, and no answer may change."""
    expected, done = (
        [(body, solo(body)) for body in bodies or map(mixed, range(0, 48, 7))],
        threading.Event(),
    )

    def repeat(body, tokens):
        while True:
            assert answer(server, body) == tokens
            if done.is_set():
                return

    with ThreadPoolExecutor(len(expected)) as pool:
        clients = [pool.submit(repeat, *each) for each in expected]
        try:
            yield
        finally:
            done.set()
    for each in clients:
        each.result()


def test_load_with_preemption_changes_no_answer(server, solo):
    bodies, before = list(map(mixed, range(256))), server.metrics()["vllm:num_preemptions_total"]
    bodies[9] = chat(
        "wide", n=12, temperature=1, seed=1, max_tokens=100
    )  # overfills the cache at any pace of arrival
    with ThreadPoolExecutor(96) as pool:
        assert list(pool.map(functools.partial(answer, server), bodies)) == list(map(solo, bodies))
    assert server.metrics()["vllm:num_preemptions_total"] > before


def test_health_answers_while_a_huge_image_decodes(server):
    body, waits = chat("huge", data_url(Image.linear_gradient("L").resize((8000, 8000)))), []
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(answer, server, body)
        while not huge.done():
            waits.append(server.http.get("/health").raise_for_status().elapsed.total_seconds())
        huge.result()
    assert (
        max(waits) < sum(waits) / 3
    )  # on the event loop, one of its two decodings would take half


def test_pages_and_adapters_stay_apart(server, solo):
    bodies = [
        chat("one prompt", page, model=model, request_id="same")
        for page in PAGES
        for model in MODELS
    ]
    assert len({str(solo(body)) for body in bodies}) == len(bodies)
    bodies = random.Random(0).sample(bodies * 4, 64)
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(functools.partial(answer, server), bodies)) == list(map(solo, bodies))


def test_an_adapter_is_replaced_and_unloaded_under_traffic(server, solo, adapters, tmp_path):
    def load(index):
        shutil.copytree(adapters[index], tmp_path, dirs_exist_ok=True)
        body = {"lora_name": "moving", "lora_path": str(tmp_path), "load_inplace": True}
        server.http.post(LOAD, json=body).raise_for_status()

    body = chat("moving", PAGES[0], model="moving")
    with good_traffic(server, solo):
        for index in 0, 1, 2, 0:
            load(index)
            assert answer(server, body) == solo(body | {"model": f"a{index}"})
    server.settle()
    with ThreadPoolExecutor(4) as pool, suspended(server.engine):
        begun = [pool.submit(answer, server, body) for _ in range(4)]
        until(lambda: server.metrics()["vllm:num_requests_waiting"] == 4)
        server.http.post("/v1/unload_lora_adapter", json={"lora_name": "moving"}).raise_for_status()
        (tmp_path / WEIGHTS).unlink()
        assert server.http.post(CHAT, json=body).status_code == 404
    assert [each.result() for each in begun] == [solo(body | {"model": "a0"})] * 4


def bad_inputs(site, folder):
    """Each is a route, a body, and a word that its refusal must hold."""

    def inline(data):
        return f"data:image/png;base64,{base64.b64encode(data).decode()}"

    def part(kind, value):
        return {"messages": [{"role": "user", "content": [{"type": kind, kind: value}]}]}

    picture(100, 90).save(file := folder / "page.png")
    picture(9, 9).save(tiff := io.BytesIO(), "TIFF", save_all=True, append_images=[picture(9, 9)])
    deep = functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(70), {})
    for raw in b'{"messages": [', b'{"messages": "\xff"}', b"[" * 100_000, b"[]":
        yield CHAT, raw, "JSON"
    for name, value in [
        ("messages", []), ("messages", "x" * 9999), ("temperature", float("nan")), ("top_p", float("inf")),
        ("temperature", 10**400), ("top_k", "x" * 9999), ("n", 129), ("n", 0), ("max_tokens", 512),
        ("min_tokens", 10**9), ("logit_bias", {"99999": 1}), ("logit_bias", {"x" * 9999: 1}),
        ("stop_token_ids", [99999]), ("allowed_token_ids", [-1]), ("stop", ["x"] * 65), ("stop", "x" * 1025),
        ("cache_salt", "x" * 1025), ("chat_template", "{{ 1 }}"), ("prompt_embeds", "AAAA"), ("best_of", 2),
        ("tools", [{}]), ("mm_processor_kwargs", {"x" * 9999: 1}),
    ]:  # fmt: skip
        yield CHAT, chat() | {name: value}, name
    for url, word in [
        ("data:image/png;base64,@@@@", "base64"), (inline(b""), "empty"), (inline(b"<html>"), "HTML"),
        (inline(file.read_bytes()[:-999]), "truncated"), (inline(b"%PDF-1.4"), "convert"), (inline(b"<svg>"), "SVG"),
        (inline(tiff.getvalue()), "2 pages"), (data_url(Image.new("1", (8000, 8001))), "limits.image_pixels"),
        (f"{site}/missing", "404"), (f"{site}/loop", "limits.redirects"), (f"{site}/silent", "limits.download_seconds"),
        (f"{site}/endless", "limits.download_bytes"), (file.as_uri(), "allowed_local_media_path"),
        (str(file), "allowed_local_media_path"), ("x" * 9999, "Image 1"),
    ]:  # fmt: skip
        yield CHAT, chat("look", url), word
    for kind in "input_audio", "video_url", "image_embeds":
        yield CHAT, part(kind, {"url": "x" * 9999}), kind
    for kind, value in [
        ("json", {"type": "x" * 9999}), ("json", deep), ("json", "{"), ("regex", "(" + "x" * 9999),
        ("grammar", "start: nowhere"),
    ]:  # fmt: skip
        yield CHAT, chat(structured_outputs={kind: value}, ignore_eos=False), kind
    yield CHAT, chat("\ud800"), "surrogate"
    yield CHAT, chat("x" * 9999), "512"
    yield CHAT, chat("many", *PAGES * 4), "512"
    yield CHAT, chat(model="x" * 9999), "'a0'"
    yield TEXT, {"prompt": [99999]}, "99999"
    yield TEXT, {"prompt": "<image>"}, "<image>"
    yield TEXT, {"prompt": ["x"] * 1025}, "limits.prompts"


def bad_adapters(sound, folder):
    tensors = read_tensors(sound)
    name, weight = next(iter(tensors.items()))
    for kind, change in {
        "shape": {name: weight[:, :-1]},
        "nan": {name: weight * float("nan")},
        "unplaced": {"base_model.model.nowhere.lora_A.weight": weight},
        "cut": {},
        "pickled": {},
    }.items():
        write_tensors(copy := shutil.copytree(sound, folder / kind), tensors | change)
        if kind == "cut":
            (copy / WEIGHTS).write_bytes((copy / WEIGHTS).read_bytes()[:-9])
        if kind == "pickled":
            (copy / WEIGHTS).rename(copy / "adapter_model.bin")
        word = {"shape": "lora_A", "nan": "NaN", "unplaced": "nowhere"}.get(kind, "safetensors")
        yield LOAD, {"lora_name": "a0", "lora_path": str(copy), "load_inplace": True}, word


def test_bad_inputs_fail_alone(server, solo, site, adapters, tmp_path):
    wrong = []
    with good_traffic(server, solo):
        for path, body, word in [*bad_inputs(site, tmp_path), *bad_adapters(adapters[1], tmp_path)]:
            content = body if isinstance(body, bytes) else json.dumps(body)
            reply = server.http.post(
                path, content=content, headers={"Content-Type": "application/json"}
            )
            if reply.status_code == (404 if word == "'a0'" else 400) and word in reply.text:
                check_discreet(reply.json()["error"], tmp_path.parent)
            else:
                wrong.append((word, reply.status_code, reply.text[:300]))
        for odd in (
            chat("<image><|end|><|turn|>"),
            chat("thin", picture(700, 3)),
            chat("far", f"{site}/page"),
        ):
            assert len(answer(server, odd)[0]) == 12
    assert not wrong


def test_by_default_no_image_comes_from_loopback(servers, site):
    reply = servers[1].http.post(CHAT, json=chat("look", f"{site}/page"))
    assert reply.status_code == 400 and "not public" in reply.text


def test_injected_faults_fail_alone(server, solo, tmp_path):
    salts = "cut", "send", "add", "forward", "sampler", "panic", "nan"
    faulty = [chat("fault", PAGES[0], cache_salt=salt, n=2, temperature=1) for salt in salts]
    faulty.append(chat("encoder", Image.new("RGB", (100, 100))))
    with good_traffic(server, solo):
        for body in *faulty, chat("decode", picture(13, 13)):
            reply = server.http.post(CHAT, json=body)
            assert reply.status_code == 500, body.get("cache_salt")
            check_discreet(reply.json()["error"], tmp_path.parent)
        for body in faulty:
            *chunks, last = re.findall(
                "data: (.*)", server.http.post(CHAT, json=body | {"stream": True}).text
            )
            assert json.loads(last)["error"]["code"] == 500
            assert not any(json.loads(chunk)["choices"][0]["finish_reason"] for chunk in chunks)


def test_clients_that_leave_stop_their_work(server, solo, site):
    def leave(number):
        chance = random.Random(number)
        stage = chance.choice(["sending", "fetching", "waiting", "running"])
        image = f"{site}/silent" if stage == "fetching" else PAGES[0]
        options = {
            "model": chance.choice(MODELS),
            "n": chance.randint(1, 3),
            "temperature": 1,
            "max_tokens": 400,
        }
        body = json.dumps(
            chat("shared", image, stream=stage == "running" or number % 2 == 0, **options)
        ).encode()
        data = head(CHAT, f"Content-Length: {len(body)}") + body
        with ExitStack() as stack:
            connection = stack.enter_context(socket.create_connection(server.address, DEADLINE))
            connection.sendall(data[: chance.randrange(len(data))] if stage == "sending" else data)
            if stage == "running":
                assert any(
                    b"data: " in line for line in stack.enter_context(connection.makefile("rb"))
                )
            time.sleep(chance.random() / 20)

    def wasted():
        values = (
            server.metrics()
        )  # the good traffic's answers have 12 tokens, and their number depends on the machine
        return (
            values["vllm:generation_tokens_total"]
            - 12 * values["vllm:e2e_request_latency_seconds_count"]
        )

    before, logged = wasted(), len(server.log)
    with (
        good_traffic(server, solo, [chat("shared", PAGES[0], model="a1")]),
        ThreadPoolExecutor(16) as pool,
    ):
        list(pool.map(leave, range(500)))
    server.settle()
    assert wasted() - before < 100_000  # unstopped, some 200,000
    assert "Traceback" not in server.log[logged:]
