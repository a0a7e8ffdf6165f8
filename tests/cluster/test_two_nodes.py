import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from examples.make_page import pdf, text
from lorgnette import LLM, LoRARequest, SamplingParams, convert
from lorgnette.cli.main import main
from lorgnette.core.errors import EngineError, InputError
from pdfs import locked
from serving import NAME, Server, alive, ask, make_adapters, until
from tiny import picture

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def terse(tiny_vlm):
    """Ends its answers within a few dozen tokens, and has a relative path."""
    folder = shutil.copytree(tiny_vlm, Path("terse"))
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": list(range(0, 260, 16))})
    )
    return folder


def write(name, *lines):
    (path := Path(name)).parent.mkdir(exist_ok=True)
    path.write_bytes(pdf(*(text(20, 40, line, size=14) for line in lines), size=(400, 80)))


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def parents(nodes, child):
    """For each node, its workers that have such a child."""

    def found(node):
        for process in psutil.Process(node.all_processes["raylet"][0].process.pid).children(
            recursive=True
        ):
            with suppress(psutil.NoSuchProcess):
                if child in " ".join(process.cmdline()) and (
                    parent := process.parent()
                ).name().startswith("ray::"):
                    yield parent

    return [list(found(node)) for node in nodes.list_all_nodes()]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def joined(nodes, setup=None):
    import ray

    ray.init(nodes.address, runtime_env=setup and {"worker_process_setup_hook": setup})
    try:
        yield ray
    finally:
        ray.shutdown()


def test_a_killed_worker_changes_nothing(nodes, docling):
    write("in/a.pdf", "The first page is about lenses.", "The second page is about frames.")
    Path("in/c.pdf").write_bytes(locked("secret"))
    Path("in/d.pdf").write_bytes(b"%PDF-1.4 cut")
    command = [
        sys.executable,
        "-m",
        "lorgnette",
        "convert",
        "in",
        "--password",
        "secret",
        "--model",
        docling,
    ]
    alone = subprocess.run([*command, "-o", "one"], capture_output=True, text=True)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "-o", "two", "--ray", nodes.address], **pipes) as process:
        try:
            # A worker starts its renderer for its first page.
            readers = until(lambda: all(found := parents(nodes, "pdf_worker")) and found)
            (victim := readers[1][0]).kill()
            # Only pages left unread would make the next worker on that node start one.
            until(lambda: set(parents(nodes, "pdf_worker")[1]) - {victim})
            out, err = process.communicate(timeout=300)
        finally:
            process.kill()
    assert files("two") == files("one") and b"about frames" in files("two")["a.md"]
    assert (process.returncode, out) == (alone.returncode, "") == (1, "")
    assert (
        err.partition("Failed or doubtful:")[2]
        == alone.stderr.partition("Failed or doubtful:")[2]
        != ""
    )


def test_a_deadly_page_costs_only_itself_and_inputs_need_not_be_shared(nodes, terse, capsys):
    copies = Path("copies").absolute()

    def setup():
        from lorgnette.documents.sources.loader import PageLoader
        from lorgnette.documents.sources.source import Source

        has_changed = Source.has_changed
        text_layer = PageLoader.text_layer

        def as_on_another_machine(source):
            return source.path.suffix != "" or has_changed(source)

        def deadly(loader, source, number):
            with copies.open("a") as file:
                print(source.path.readlink(), file=file)
            layer = text_layer(loader, source, number)
            if "deadly" in layer.text:
                os._exit(1)
            return layer

        Source.has_changed = as_on_another_machine
        PageLoader.text_layer = deadly

    write("in/a.pdf", "one", "two", "deadly", "four", "five")
    picture(60, 40).save("in/b.png")
    options = {"model": terse, "prompt": "x"}
    expected = [page.raw for page in convert("in", output="one", **options)]
    with joined(nodes, setup) as ray:
        pages = list(convert("in", output="two", ray=True, replicas=2, **options))
        assert ray.is_initialized()
    assert [page.raw for page in pages] == [*expected[:2], "", *expected[3:]] and len(
        set(expected)
    ) > 2
    assert "died 3 times" in pages[2].problems[0]
    # The copies have no name, so nothing is left of them when a worker dies.
    assert {line.split()[-1] for line in copies.read_text().splitlines()} == {"(deleted)"}

    for folder, flags, finished in ("two", [], 5), ("one", ["--ray", nodes.address], 6):
        main(["convert", "in", "-o", folder, "--model", "terse", "--prompt", "x", *flags])
        assert f"An earlier run had finished {finished}." in capsys.readouterr().err
    assert files("two") == files("one")


def test_a_conversion_that_cannot_start_says_why(nodes, terse):
    write("a.pdf", "one", "two", "three")
    with pytest.raises(InputError, match="Cannot join"):
        list(convert("a.pdf", model=terse, ray=f"127.0.0.1:{free_port()}"))
    with pytest.raises(InputError, match="no room for 3 replicas"):
        list(convert("a.pdf", model=terse, ray=nodes.address, replicas=3))
    extra = terse.absolute() / "extra.json"
    with (
        joined(nodes, lambda: extra.write_text("{}")),
        pytest.raises(EngineError, match="differs from the driver's"),
    ):
        list(convert("a.pdf", model=terse, ray=True, replicas=1))


def test_an_engine_that_dies_while_loading_is_tried_three_times(nodes, terse):
    write("a.pdf", "one")
    tries = Path("tries").absolute()

    def setup():
        from lorgnette.cluster import page_worker

        def dying(_):
            with tries.open("a") as file:
                file.write("x")
            raise EngineError("The engine lost its worker.")

        page_worker.Runtime = dying

    with joined(nodes, setup), pytest.raises(EngineError, match="died 3 times while loading"):
        list(convert("a.pdf", model=terse, ray=True))
    assert tries.read_text() == "xxx"


def test_two_replicas_answer_for_each_adapter(nodes, tiny_vlm):
    folders = dict(zip("ab", make_adapters(tiny_vlm, ".", 2), strict=True))
    messages, llm = ask("read", picture(90, 70)), LLM(tiny_vlm)
    params = SamplingParams(temperature=0, max_tokens=12)
    loras = {NAME: None} | {
        name: LoRARequest(name, 1, str(folder)) for name, folder in folders.items()
    }
    expected = {
        name: llm.chat(messages, params, False, lora)[0].outputs[0].text
        for name, lora in loras.items()
    }
    assert len(set(expected.values())) == 3
    flags = ["--ray", nodes.address, "--replicas", 2, "--port", free_port(), "--lora-modules"]
    flags += [f"{name}={folder}" for name, folder in folders.items()]
    with Server(tiny_vlm, *flags, key="key", env={"TMPDIR": "/tmp"}) as server:

        def answer(name, stream):
            options = {
                "model": name,
                "messages": messages,
                "temperature": 0,
                "max_tokens": 12,
                "stream": stream,
            }
            reply = server.openai.chat.completions.create(**options)
            if stream:
                return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
            return reply.choices[0].message.content

        def counts(name):
            """Of one replica or the other."""
            families = text_string_to_metric_families(server.http.get("/metrics").text)
            return sum(
                each.value for family in families for each in family.samples if each.name == name
            )

        names = list(expected) * 11
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(answer, names, [False, True] * 17)) == [
                expected[name] for name in names
            ]
        seen = set()
        until(
            lambda: seen.add(counts("lorgnette:requests_started_total")) or len(seen) == 2,
            30,
            lambda: seen,
        )
        assert min(seen) > 0 and sum(seen) == len(names)  # an odd number, so the two shares differ

        with httpx.Client(base_url=server.url, trust_env=False) as stranger:
            assert [stranger.get(path).status_code for path in ("/health", "/v1/models")] == [
                200,
                401,
            ]
        assert (
            server.http.post("/v1/completions", json={"model": "c", "prompt": "a"}).status_code
            == 404
        )

        long = {
            "model": NAME,
            "prompt": "a",
            "max_tokens": 1000,
            "ignore_eos": True,
            "n": 128,
            "stream": True,
        }
        with server.http.stream("POST", "/v1/completions", json=long) as response:
            next(response.iter_lines())
        until(lambda: aborted(server.http.get("/metrics").text), 30)

        (first,), (second,) = parents(nodes, "lorgnette.process.engine_loop")
        next(
            child
            for child in first.children()
            if "lorgnette.process.engine_loop" in child.cmdline()
        ).kill()
        (third,) = until(
            lambda: not alive([first]) and parents(nodes, "lorgnette.process.engine_loop")[0]
        )
        assert answer("a", False) == expected["a"]
    assert server.process.returncode == 0
    until(lambda: not alive([second, third]))


def aborted(metrics):
    samples = (
        each for family in text_string_to_metric_families(metrics) for each in family.samples
    )
    return any(
        each.value
        for each in samples
        if each.name.endswith("_total") and "abort" in each.labels.values()
    )


def test_the_builder_deploys_and_the_command_respects_its_serve(nodes, tiny_vlm):
    from ray import serve

    from lorgnette.ray_serve import build

    port = free_port()
    with joined(nodes):
        serve.start(proxy_location="HeadOnly", http_options={"port": port})
        try:
            serve.run(
                build({"model": str(tiny_vlm), "api_key": "key"}),
                name="theirs",
                route_prefix="/ocr",
            )
            with httpx.Client(base_url=f"http://127.0.0.1:{port}/ocr", trust_env=False) as client:
                assert [client.get(path).status_code for path in ("/health", "/v1/models")] == [
                    200,
                    401,
                ]
                models = client.get("/v1/models", headers={"Authorization": "Bearer key"}).json()
                assert models["data"][0]["id"] == str(tiny_vlm)
            command = [
                sys.executable,
                "-m",
                "lorgnette",
                "serve",
                "./absent",
                "--ray",
                nodes.address,
                "--port",
            ]
            for given, words in (1, f"its --port is {port}"), (port, "./absent is not a folder"):
                result = subprocess.run([*command, str(given)], capture_output=True, text=True)
                assert result.returncode == 2 and words in result.stderr.splitlines()[-1], (
                    result.stderr
                )
            assert list(serve.status().applications) == ["theirs"]
        finally:
            serve.shutdown()
