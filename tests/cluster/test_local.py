"""With no address."""

import ipaddress
import os
import signal
import subprocess
import sys

import psutil
import pytest

from examples.make_page import pdf, text
from serving import NAME, Server, alive, until

pytestmark = pytest.mark.slow


def check_confined(family):
    sockets = [each for process in alive(family) for each in process.net_connections("inet")]
    assert sum(each.status == psutil.CONN_LISTEN for each in sockets) >= 4
    for place in [each.laddr for each in sockets] + [each.raddr for each in sockets if each.raddr]:
        assert ipaddress.ip_address(place.ip.removeprefix("::ffff:")).is_loopback
    assert not any("dashboard.py" in " ".join(process.cmdline()) for process in alive(family))
    assert (
        next(each for each in family if each.name() == "raylet").environ()["RAY_AUTH_MODE"]
        == "token"
    )


def test_a_local_server_keeps_to_loopback_and_ends_whole(tiny_vlm):
    with Server(
        tiny_vlm, "--ray", env={"TMPDIR": "/tmp"}
    ) as server:  # Ray's sockets need a short path
        assert (
            server.openai.completions.create(
                model=NAME, prompt="a", max_tokens=2
            ).usage.prompt_tokens
            == 1
        )
        check_confined([psutil.Process(server.process.pid), *server.children])
    assert server.process.returncode == 0


def test_ctrl_c_leaves_no_process(tiny_vlm, tmp_path):
    (tmp_path / "a.pdf").write_bytes(
        pdf(*(text(5, 10, f"p{n}", size=30) for n in range(500)), size=(200, 40))
    )
    command = [
        sys.executable,
        "-m",
        "lorgnette",
        "convert",
        "a.pdf",
        "--model",
        tiny_vlm,
        "--prompt",
        "x",
        "--ray",
    ]
    with subprocess.Popen(
        command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            assert any(line.startswith("[1/500]") for line in process.stderr)
            check_confined(family := psutil.Process(process.pid).children(recursive=True))
        finally:
            os.killpg(process.pid, signal.SIGINT)
        assert process.stderr.read().endswith("lorgnette: interrupted.\n")
    assert process.returncode == 130
    until(lambda: not alive(family), 30, lambda: alive(family))


OVERLAPPING = """
import sys, lorgnette, ray
start = ray.init
# With a required argument, Ray cannot start itself on its defaults.
ray.init = lambda address, **options: start(address, **options)
options = {"model": sys.argv[1], "prompt": "x", "max_model_len": 80, "ray": True}
first, second, third = (
    lorgnette.convert("a.pdf", pages=pages, **options)
    for pages in ("1", "1-", "1-")
)
next(first), next(second), first.close()
print(len(list(second)), ray.is_initialized(), next(third).number)
"""


def test_conversions_may_overlap_and_be_left_open_at_exit(tiny_vlm, tmp_path):
    (tmp_path / "a.pdf").write_bytes(
        pdf(*(text(5, 10, f"p{n}", size=30) for n in range(3)), size=(200, 40))
    )
    command = [sys.executable, "-c", OVERLAPPING, tiny_vlm]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert done.stdout.endswith("2 False 1\n") and "Traceback" not in done.stderr, done.stderr
