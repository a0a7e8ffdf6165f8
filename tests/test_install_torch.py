"""`make` chooses a build of torch. Every index here is a mock on loopback, with empty wheels."""

import os
import socket
import subprocess
import sys
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from scripts import install_torch

ROOT = Path(__file__).parents[1]
CONSTRAINTS = ROOT / "constraints.txt"
VERSION = install_torch.pinned_version(CONSTRAINTS)
CPU_VERSION = f"{VERSION}+cpu"


def write_wheel(folder, version):
    folder.mkdir(parents=True)
    info = f"torch-{version}.dist-info"
    with zipfile.ZipFile(folder / f"torch-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """The URL above two indexes: `cpu` is like PyTorch's, and `usual` like PyPI."""
    root = tmp_path_factory.mktemp("indexes")
    write_wheel(root / "cpu/torch", CPU_VERSION)
    write_wheel(root / "usual/torch", VERSION)
    handler = partial(SimpleHTTPRequestHandler, directory=root)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def closed_index():
    """The port is bound, so that nothing else can take it, but it accepts no connection."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed.getsockname()[1]}"


def fake_nvidia_smi(folder, script):
    program = folder / "nvidia-smi"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)


@pytest.fixture
def pip_calls(monkeypatch, tmp_path):
    """Stands for a Linux machine with neither torch nor a driver, and records what pip is asked."""
    calls = []
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(install_torch, "installed_version", lambda: None)
    monkeypatch.setattr(install_torch, "pip_install", lambda arguments, _: calls.append(arguments))
    return calls


@pytest.mark.parametrize(
    ("build", "nvidia_smi", "requirement"),
    [
        ("auto", None, f"torch=={CPU_VERSION}"),
        ("auto", "echo No devices were found; exit 6", f"torch=={CPU_VERSION}"),
        ("auto", "echo GPU 0: NVIDIA H100", f"torch!={CPU_VERSION}"),
        ("cpu", "echo GPU 0: NVIDIA H100", f"torch=={CPU_VERSION}"),
        ("cuda", None, f"torch!={CPU_VERSION}"),
    ],
)
def test_the_gpu_or_the_user_chooses(pip_calls, host, tmp_path, build, nvidia_smi, requirement):
    if nvidia_smi is not None:
        fake_nvidia_smi(tmp_path, nvidia_smi)
    install_torch.install(build, f"{host}/cpu", CONSTRAINTS)
    (arguments,) = pip_calls
    assert arguments[-1] == requirement


@pytest.mark.parametrize("fault", ["refuses", "never answers", "has no torch", "has other builds"])
def test_a_useless_index_is_passed_over_in_one_line(
    pip_calls, host, closed_index, monkeypatch, capsys, fault
):
    monkeypatch.setattr(install_torch, "PROBE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        indexes = {
            "refuses": closed_index,
            "never answers": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "has no torch": f"{host}/missing",
            "has other builds": f"{host}/usual",
        }
        install_torch.install("auto", indexes[fault], CONSTRAINTS)
    assert pip_calls == []
    lines = capsys.readouterr().err.splitlines()
    (notice,) = [line for line in lines if not line.startswith("127.0.0.1")]  # not the mock's log
    assert indexes[fault] in notice
    assert "usual build" in notice


def test_a_cpu_build_that_was_asked_for_is_not_replaced(pip_calls, closed_index):
    with pytest.raises(SystemExit, match="Name a mirror with TORCH_CPU_INDEX"):
        install_torch.install("cpu", closed_index, CONSTRAINTS)
    assert pip_calls == []


def test_without_an_index_only_pips_own_is_asked(pip_calls, capsys):
    install_torch.main(["auto", "", str(CONSTRAINTS)])
    assert pip_calls == []
    assert capsys.readouterr().err == ""
    install_torch.main(["cpu", "", str(CONSTRAINTS)])
    assert pip_calls == [[f"torch=={CPU_VERSION}"]]


def test_macos_needs_no_index(pip_calls, closed_index, monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "darwin")
    install_torch.install("auto", closed_index, CONSTRAINTS)
    assert pip_calls == []
    assert capsys.readouterr().err == ""
    with pytest.raises(SystemExit, match="needs Linux"):
        install_torch.install("cuda", closed_index, CONSTRAINTS)


@pytest.mark.parametrize(
    ("build", "index", "message"),
    [("gpu", "http://127.0.0.1:1", "TORCH_BUILD"), ("auto", "mirror", "http or https URL")],
)
def test_a_wrong_variable_is_named(pip_calls, capsys, build, index, message):
    with pytest.raises(SystemExit):
        install_torch.main([build, index, str(CONSTRAINTS)])
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has two builds")
def test_make_installs_each_build_and_keeps_the_last_choice(host, closed_index, tmp_path):
    for name in ("Makefile", "constraints.txt", "scripts"):
        (tmp_path / name).symlink_to(ROOT / name)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / ".venv"], check=True)
    (tmp_path / ".venv/builder").touch()  # The build tools are not needed here.
    fake_nvidia_smi(tmp_path, "exit 6")
    environment = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": f"{host}/usual",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_NO_CACHE_DIR": "1",
    }

    def version_after_make(build, index):
        variables = [f"TORCH_BUILD={build}", f"TORCH_CPU_INDEX={index}"]
        command = ["make", f".venv/torch-{build}", *variables]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
        (info,) = tmp_path.glob(".venv/lib/*/site-packages/torch-*.dist-info")
        return info.stem.removeprefix("torch-")

    assert version_after_make("auto", f"{host}/cpu") == CPU_VERSION
    assert version_after_make("cuda", closed_index) == VERSION
    assert version_after_make("auto", f"{host}/cpu") == VERSION
    assert version_after_make("cpu", f"{host}/cpu") == CPU_VERSION
    assert version_after_make("cuda", closed_index) == VERSION
