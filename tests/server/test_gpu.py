"""The real server, whose engine has the fake GPU of tests/fake_cuda.py."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from fake_cuda import FAULT
from lorgnette import EngineArgs
from lorgnette.core.errors import EngineError
from lorgnette.server.page_engine import ServerPageEngine
from lorgnette.server.service import Service
from lorgnette.server.settings import Settings
from serving import DEADLINE, Server, until

pytestmark = pytest.mark.slow

SHORT = {"prompt": "the", "max_tokens": 2, "ignore_eos": True}
HOOKS = Path(__file__).parent / "hooks" / "fake_gpu"


@pytest.fixture
def fault_file(tmp_path, monkeypatch):
    path = tmp_path / "fault"
    monkeypatch.setenv("FAULT_FILE", str(path))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("LORGNETTE_DEVICE", "auto")
    return path


@pytest.fixture
def service(tiny_vlm, fault_file, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HOOKS), prepend=os.pathsep)
    service = Service(EngineArgs(tiny_vlm), Settings())
    yield service
    service.shutdown()


def failed_health(server):
    """Returns the reply of /health, unless it is still good."""
    with suppress(httpx.TransportError):
        reply = server.http.get("/health")
        if reply.status_code != 200:
            return [reply]
    assert server.process.poll() is None, "the server ended before /health had failed"
    return []


@pytest.mark.parametrize("in_request", [True, False], ids=["in a request", "while idle"])
def test_a_lasting_fault_fails_health_and_ends_the_server(tiny_lm, fault_file, in_request):
    environment = {"FAULT_IN_REQUEST": "1" if in_request else ""}
    with Server(tiny_lm, hooks=HOOKS.name, env=environment) as server:
        assert "CUDA path" in server.log
        assert server.http.get("/health").status_code == 200
        fault_file.touch()
        if in_request:
            reply = server.http.post("/v1/completions", json=SHORT)
            assert reply.status_code == 503
            assert FAULT in reply.json()["error"]["message"]
        (health,) = until(lambda: failed_health(server))
        assert health.status_code == 503
        assert server.process.wait(DEADLINE) == 1
        assert FAULT in server.log.splitlines()[-1]
        assert "Traceback" not in server.log


def test_a_server_whose_gpu_fails_at_the_start_serves_on_the_cpu(tiny_lm, fault_file):
    fault_file.touch()
    with Server(tiny_lm, hooks=HOOKS.name) as server:
        assert "Using the CPU instead of the GPU" in server.log
        assert FAULT in server.log
        assert server.http.post("/v1/completions", json=SHORT).status_code == 200
        assert server.http.get("/health").status_code == 200


def test_a_lasting_fault_fails_rays_health_check(service, fault_file):
    from lorgnette.cluster.serve import Replica

    replica = Replica.__new__(Replica)  # Its constructor needs a running Ray.
    replica._service = service
    asyncio.run(replica.check_health())
    fault_file.touch()
    until(lambda: service.client.failure)
    with pytest.raises(EngineError, match=FAULT):
        asyncio.run(replica.check_health())


def test_the_server_takes_the_defaults_of_its_engines_gpu(service):
    async def pages_at_once():
        engine = ServerPageEngine(SimpleNamespace(service=service), on_progress=None)
        return next(pages for pages in range(1000) if not engine.has_room(pages))

    assert service.args.max_num_seqs == 128
    assert asyncio.run(pages_at_once()) == 64
