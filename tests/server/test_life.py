"""How a server ends: killed, drained, or refused at its start."""

import json
import shutil
import signal
import socket
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from adapters import CONFIG, WEIGHTS
from serving import DEADLINE, Server, alive, suspended, until

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "the", "max_tokens": 8, "ignore_eos": True}
ENDLESS = SHORT | {"prompt": ["the"] * 1000, "max_tokens": 1000}


@contextmanager
def running(model, *flags):
    """The block must end the server, which must then leave nothing behind."""
    with Server(model, *flags) as server:
        children = server.children
        try:
            yield server
            server.process.wait(DEADLINE)
            until(lambda: not alive(children))
            assert not list(server.scratch.glob("lorgnette*"))
            assert "Traceback" not in server.log
        finally:
            for child in alive(children):
                child.kill()


@contextmanager
def streaming(server, body):
    with server.http.stream("POST", COMPLETIONS, json=body | {"stream": True}) as reply:
        assert reply.status_code == 200
        yield (line.removeprefix("data: ") for line in reply.iter_lines() if line)


def last_error(events):
    *_, last = events
    return json.loads(last)["error"]


def health(server):
    """Returns the status, or None if the server cannot be reached."""
    with suppress(httpx.TransportError):
        return server.http.get("/health").status_code


def health_once_it_fails(server):
    status = 200

    def has_failed():
        nonlocal status
        status = health(server)
        return status != 200

    until(has_failed)
    return status


@pytest.mark.slow
def test_a_killed_server_takes_its_children_along_and_frees_its_port(tiny_lm):
    with running(tiny_lm) as server:
        constrained = SHORT | {"guided_regex": "a+", "ignore_eos": False}
        server.http.post(COMPLETIONS, json=constrained).raise_for_status()
        children = server.children
        assert len(children) == 2  # the engine and the grammar compiler
        with streaming(server, ENDLESS) as events:
            next(events)
            server.process.kill()
            with pytest.raises(httpx.TransportError):
                list(events)
        until(lambda: not alive(children))
    with running(tiny_lm, "--port", server.address[1]) as again:
        assert again.http.post(COMPLETIONS, json=SHORT).status_code == 200
        again.process.send_signal(signal.SIGINT)
        assert again.process.wait(DEADLINE) == 0


@pytest.mark.parametrize(
    ("harm", "flags", "cause"),
    [
        (psutil.Process.kill, [], "was killed"),
        pytest.param(
            psutil.Process.suspend,
            ["--limits.step_seconds", 4],
            "limits.step_seconds",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["dead", "stuck"],
)
def test_a_failed_engine_tells_every_waiter_and_ends_the_server(tiny_lm, harm, flags, cause):
    with (
        running(tiny_lm, "--max-num-seqs", 1, *flags) as server,
        streaming(server, ENDLESS) as events,
    ):
        next(events)
        with streaming(server, ENDLESS) as queued:
            harm(server.engine)
            assert health_once_it_fails(server) == 503
            for error in last_error(events), last_error(queued):
                assert error["code"] == 503
                assert cause in error["message"]
        assert server.process.wait(DEADLINE) == 1
        assert cause in server.log.splitlines()[-1]


def test_sigterm_refuses_new_work_and_finishes_the_rest(tiny_lm):
    with running(tiny_lm, "--limits.drain_seconds", DEADLINE) as server:
        engine = server.engine
        with suspended(engine), streaming(server, SHORT) as events:
            server.process.terminate()
            until(lambda: health(server) == 503)
            refused = server.http.post(COMPLETIONS, json=SHORT)
            assert refused.status_code == 503
            assert refused.headers["Retry-After"] == "1"
            engine.resume()
            *_, last, done = events
        assert json.loads(last)["choices"][0]["finish_reason"] == "length"
        assert done == "[DONE]"
        assert server.process.wait(DEADLINE) == 0


@pytest.mark.slow
def test_the_drain_has_a_limit(tiny_lm):
    with (
        running(tiny_lm, "--limits.drain_seconds", 0.2) as server,
        streaming(server, ENDLESS) as events,
    ):
        next(events)
        server.process.terminate()
        assert last_error(events)["code"] == 503


@pytest.mark.slow
def test_a_second_signal_exits_at_once(tiny_lm):
    with (
        running(tiny_lm, "--limits.drain_seconds", 10**6) as server,
        streaming(server, ENDLESS) as events,
    ):
        next(events)
        server.process.terminate()
        until(lambda: health(server) == 503)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(DEADLINE) == 130


def refusal(model, *flags):
    """The one line that a server which cannot start writes, beyond that it is loading."""
    server = Server(model, *flags)
    try:
        assert server.process.wait(DEADLINE) == 2, server.log
    finally:
        server.process.kill()
    assert not list(server.scratch.glob("lorgnette*"))
    lines = server.log.splitlines()
    (line,) = [line for line in lines if not line.startswith("lorgnette: Loading")]
    return line


def test_a_taken_port(tiny_lm):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        _, port = taken.getsockname()
        line = refusal(tiny_lm, "--port", port)
    assert f":{port}" in line
    assert "--port" in line


@pytest.mark.slow
def test_a_cut_checkpoint(tiny_lm, tmp_path):
    weights = shutil.copytree(tiny_lm, tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "model.safetensors" in refusal(weights.parent)


def test_a_bad_adapter(tiny_lm, tmp_path):
    (tmp_path / CONFIG).write_text('{"r": 4, "lora_alpha": 4}')
    (tmp_path / WEIGHTS).write_bytes(b"cut")
    line = refusal(tiny_lm, "--lora-modules", f"mine={tmp_path}")
    assert "mine" in line
    assert WEIGHTS in line
