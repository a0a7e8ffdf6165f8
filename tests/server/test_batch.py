"""`lorgnette run-batch`."""

import asyncio
import codecs
import io
import json
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil
import pytest

from lorgnette import SamplingParams
from lorgnette.cli.main import main
from lorgnette.core.errors import EngineError, InputError
from lorgnette.core.limits import Limits
from lorgnette.server.batch import transfer
from lorgnette.server.batch.dispatch import Dispatcher
from lorgnette.server.batch.files import open_input, open_output
from lorgnette.server.batch.lines import BatchRequest, parse_request, read_lines
from lorgnette.server.batch.options import BatchOptions
from lorgnette.server.batch.report import BatchReport
from lorgnette.server.batch.results import Result
from server.clients import GREEDY, LOOK
from serving import DEADLINE, NAME, until

CHAT = "/v1/chat/completions"


def line(custom_id, url="/v1/completions", method="POST", **body):
    return json.dumps({"custom_id": custom_id, "method": method, "url": url, "body": body}).encode()


def command(model, *flags):
    words = ["run-batch", "--model", model, "--served_model_name", NAME, *flags]
    return [sys.executable, "-m", "lorgnette", *map(str, words)]


def parsed(content, **limits):
    limits = Limits.of(limits)
    return [parse_request(each, limits) for each in read_lines(io.BytesIO(content), limits)]


def test_each_line_gets_its_own_answer_in_order(tiny_vlm, adapters, answers, llm, tmp_path):
    lines = [
        line("long", prompt="Hello", max_tokens=300, ignore_eos=True),
        line("base", CHAT, model=NAME, messages=LOOK, **GREEDY),
        b"{not JSON",
        b"",
        line("adapter", CHAT, model="a", messages=LOOK, **GREEDY),
        line("no model", CHAT, model="c", messages=LOOK),
        line("bad field", prompt="Hello", temperature=-1),
        line("text", prompt="the 镜", **GREEDY),
    ]
    output = tmp_path / "results"
    output.write_text("earlier")
    flags = ["-i", "-", "-o", output, "--lora-modules", f"a={adapters[0]}", "--api-key", "secret"]
    ended = subprocess.run(
        command(tiny_vlm, *flags), input=b"\n".join(lines), capture_output=True, timeout=DEADLINE
    )
    assert ended.returncode == 1, ended.stderr
    assert re.search(rb"Line 3: .*Answered 4 of 7 requests .* 3 failed", ended.stderr, re.DOTALL)

    results = list(map(json.loads, output.read_bytes().splitlines()))
    assert [(each["custom_id"], each["response"]["status_code"]) for each in results] == [
        ("long", 200),
        ("base", 200),
        (None, 400),
        ("adapter", 200),
        ("no model", 404),
        ("bad field", 400),
        ("text", 200),
    ]
    long, base, _, adapter, _, _, text = (each["response"]["body"] for each in results)
    assert long["usage"]["completion_tokens"] == 300
    assert base["choices"][0]["message"]["content"] == answers[NAME]
    assert adapter["choices"][0]["message"]["content"] == answers["a"]
    (expected,) = llm.generate("the 镜", SamplingParams(**GREEDY))
    assert text["choices"][0]["text"] == expected.outputs[0].text
    assert results[0]["error"] is None
    error = results[4]["error"]
    assert (error["code"], error["line"], error["error"]["code"]) == ("NotFoundError", 6, 404)
    assert "'c' does not exist" in error["message"]


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        (signal.SIGINT, 130),
        pytest.param(signal.SIGTERM, 130, marks=pytest.mark.slow),
        pytest.param("the engine dies", 2, marks=pytest.mark.slow),
    ],
)
def test_lines_share_the_batch_and_a_stop_keeps_what_was_done(tiny_vlm, tmp_path, stop, status):
    requests, results, log = (tmp_path / name for name in ("requests", "results", "log"))
    endless = line("endless", prompt=["a"] * 1000, max_tokens=1000, ignore_eos=True)
    short = [line(str(number), prompt="a", max_tokens=1) for number in range(3)]
    requests.write_bytes(b"\n".join([short[0], endless, *short[1:]]))
    flags = ["-i", requests, "-o", "-", "--enable-metrics", "--port=0", "--api-key=secret"]
    flags += ["--max-num-seqs=4"]
    with (
        log.open("wb") as stderr,
        results.open("wb") as stdout,
        subprocess.Popen(command(tiny_vlm, *flags), stdout=stdout, stderr=stderr) as batch,
    ):
        try:
            found = until(lambda: re.search(r"metrics at (\S+)", log.read_text()) or batch.poll())
            assert batch.poll() is None, log.read_text()
            with httpx.Client(base_url=found[1], trust_env=False, timeout=DEADLINE) as http:
                assert http.get("/metrics").status_code == 401
                http.headers["Authorization"] = "Bearer secret"
                assert http.post("/v1/completions", json={"prompt": "a"}).status_code == 404
                three_ended = r'generation_tokens_bucket\{[^}]*le="1.0"[^}]*\} 3.0'
                until(lambda: re.search(three_ended, http.get("/metrics").text))
                until(lambda: http.get("/load").json() == {"server_load": 1})
            if stop == "the engine dies":
                for child in psutil.Process(batch.pid).children():
                    child.kill()
            else:
                batch.send_signal(stop)
            assert batch.wait(DEADLINE) == status
        finally:
            batch.kill()
    kept = [json.loads(each)["custom_id"] for each in results.read_text().splitlines()]
    assert kept == ["0", "1", "2"]
    assert "1 did not finish" in log.read_text()
    assert "Traceback" not in log.read_text()


def test_a_run_that_cannot_start_keeps_the_earlier_output(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "set_int_max_str_digits", lambda _: None)
    monkeypatch.chdir(tmp_path)
    files = {"in": line("a"), "out": b"earlier", "wide": "{}".encode("utf-16"), "gz": b"\x1f\x8b"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "link").symlink_to("in")
    (tmp_path / "empty").mkdir()
    for flags, cause in [
        ("-i in -o out", "config.json"),
        ("-i in -o link", "the same file"),
        ("-i missing -o out", "Cannot read the input missing"),
        ("-i wide -o out", "UTF-16"),
        ("-i gz -o out", "compressed"),
        ("-i in -o empty", "is a folder"),
        ("-i in -o missing/out", "does not exist"),
        ("-i in -o out --output-tmp-dir missing", "--output-tmp-dir"),
        ("-i in -o out --max-inflight 0", "max_inflight"),
        ("-i in -o out --ray", "cannot use --ray"),
        ("-i in", "Name both files"),
    ]:
        assert main(["run-batch", "--model", "./empty", *flags.split()]) == 2
        assert cause in capsys.readouterr().err
    assert {name: (tmp_path / name).read_bytes() for name in files} == files


def test_boms_line_ends_and_blank_lines_change_nothing():
    first, second = line("a", prompt="\u2028 镜 \ud800"), line("b", prompt="x")
    requests = parsed(codecs.BOM_UTF8 + first + b"\r\n \r\n\n" + codecs.BOM_UTF8 + second)
    assert [(each.line_number, each.custom_id, each.refusal) for each in requests] == [
        (1, "a", None),
        (4, "b", None),
    ]
    assert json.loads(requests[0].body.decode()) == {"prompt": "\u2028 镜 \ud800"}
    (longest,) = parsed(codecs.BOM_UTF8 + second + b"\r\n", body_bytes=len(second))
    assert longest.refusal is None


@pytest.mark.parametrize(
    ("content", "cause", "is_malformed"),
    [
        (b'{"custom_id": "a', "not JSON", True),
        (b'{"custom_id": "\xff"}', "not UTF-8", True),
        (b"[]", "JSON object", True),
        (b"[" * 5000, "nested too deeply", True),
        (b"1" * 5000, "too many digits", True),
        (b"," * 7000, "limits.json_values", True),
        (b"x" * 10_001, "limits.body_bytes", True),
        (b"x" * 30_000, "limits.body_bytes", True),
        (line(None), "custom_id", True),
        (line("a" * 5000), "custom_id", True),
        (line("a").replace(b"{}", b"1"), "body must be", True),
        (line("a").replace(b"{", b'{"model": "b", ', 1), "model stands beside body", True),
        (line("a", method="GET"), "must be POST", False),
        (line("a", "/v1/load_lora_adapter"), "is not supported", False),
        (line("a", stream=True), "cannot stream", False),
        (line("a", stream="True"), "cannot stream", False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_costs_only_itself(content, cause, is_malformed):
    bad, good = parsed(content + b"\n" + line("b"), body_bytes=10_000, json_values=6000)
    assert cause in bad.refusal.message
    assert len(bad.refusal.message) < 300
    assert bad.is_malformed == is_malformed
    assert (good.line_number, good.custom_id, good.refusal) == (2, "b", None)


@pytest.mark.parametrize(
    ("statuses", "exit_status"), [([], 0), ([200, 404], 0), ([404, 400], 1), ([200, 500], 1)]
)
def test_exit_status(statuses, exit_status):
    report = BatchReport(len(statuses))
    for status in statuses:
        report.add(Result(1, b"", status, None if status == 200 else "Failed."))
    assert report.exit_status == exit_status


@pytest.mark.parametrize(("max_bytes", "most_held"), [(10**6, 3 * 16), (50, 5), (1, 1)])
def test_a_slow_line_holds_back_a_bounded_number(max_bytes, most_held):
    running, written, held, in_flight = set(), [], [], []

    async def answer(request):
        number = request.line_number
        running.add(number)
        in_flight.append(len(running))
        held.append(number + 1 - len(written))
        for _ in range(2000 if number == 0 else 10):
            await asyncio.sleep(0)
        running.remove(number)
        return Result(number, request.body, 200)

    dispatcher = Dispatcher(answer, written.append, max_inflight=3, max_bytes=max_bytes)
    asyncio.run(dispatcher.run(BatchRequest(number, body=b"x" * 10) for number in range(200)))
    assert [result.line_number for result in written] == list(range(200))
    assert (max(held), max(in_flight)) == (most_held, min(3, most_held))


def test_a_dead_engine_ends_the_batch_and_keeps_the_results():
    written = []

    async def answer(request):
        if request.line_number == 0:
            await asyncio.Event().wait()
        if request.line_number >= 3:
            raise EngineError("dead")
        return Result(request.line_number, b"", 200)

    dispatcher = Dispatcher(answer, written.append, max_inflight=2, max_bytes=100)
    with pytest.raises(EngineError):
        asyncio.run(dispatcher.run(map(BatchRequest, range(100))))
    assert [result.line_number for result in written] == [1, 2]


@contextmanager
def store(statuses):
    """Answers with these statuses in turn. Yields its URL, and the bodies that it was sent."""
    uploads = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status = statuses.pop(0)
            self.send_response(200 if status == "cut" else status)
            self.send_header("Content-Length", "5")
            self.end_headers()
            self.wfile.write(b"li" if status == "cut" else b"lines")

        def do_PUT(self):
            uploads.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}/file?signature=secret", uploads
        site.shutdown()


def test_urls(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(transfer, "_PAUSES_SECONDS", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with store([503, "cut", 200, 503, 200, 403]) as (url, uploads):
        options = BatchOptions(input_file=url, output_file=url, output_tmp_dir=tmp_path)
        with open_input(options) as file:
            assert list(read_lines(file, Limits())) == [(1, b"lines")]
        with open_output(options) as file:
            file.write(b"results")
        assert uploads == [b"results", b"results"]
        assert not list(tmp_path.iterdir())

        refused = pytest.raises(InputError, match=r"/file \(status 403\)")
        with refused, open_output(options) as file:
            file.write(b"kept")
    (kept,) = tmp_path.iterdir()
    assert kept.read_bytes() == b"kept"
    assert str(kept) in caplog.text
    assert "secret" not in caplog.text
