"""The one child process, with this file as the module that it runs."""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from lorgnette.system.channel import PAYLOAD, Codec
from lorgnette.system.child import answer_calls
from lorgnette.system.worker import RestartingWorker, Worker, WorkerError, WorkerTimeoutError

MODULE = Path(__file__).stem
DEADLINE = 120  # seconds, against a hang


def main(parent):
    def answer(request):
        if "busy" in request:
            Path(request["busy"]).write_text(str(os.getpid()))
        if request["do"] == "crash":
            os.abort()
        if request["do"] == "sleep":
            ctypes.CDLL(None).sleep(1000)
        if request["do"] == "sleep with the GIL":
            ctypes.PyDLL(None).sleep(1000)
        if request["do"] == "send a pickle":
            parent._channel.codec = Codec.PICKLE
        print("A library's chatter.", flush=True)
        return {"pid": os.getpid(), PAYLOAD: bytes(request.get(PAYLOAD, b""))[::-1]}

    answer_calls(parent, lambda setup: answer)


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)


@pytest.fixture
def worker():
    worker = RestartingWorker(MODULE)
    yield worker
    worker.close()


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_bytes_travel_beside_json_and_stdout_stays_clean(worker, capfd):
    payload = b"\n" + os.urandom(3_000_000)
    assert worker.call({"do": "echo", PAYLOAD: payload}, DEADLINE)[PAYLOAD] == payload[::-1]
    printed = capfd.readouterr()
    assert (printed.out, printed.err) == ("", "A library's chatter.\n")


@pytest.mark.parametrize(
    ("fault", "timeout", "error"),
    [
        ("crash", DEADLINE, WorkerError),
        ("sleep", 0.1, WorkerTimeoutError),
        ("sleep with the GIL", 0.1, WorkerTimeoutError),
    ],
)
def test_a_fault_costs_one_call(worker, fault, timeout, error):
    first = worker.call({"do": "echo"}, DEADLINE)["pid"]
    with pytest.raises(WorkerError) as raised:
        worker.call({"do": fault}, timeout)
    assert raised.type is error
    assert not is_running(first)
    assert worker.call({"do": "echo"}, DEADLINE)["pid"] != first


def test_a_child_that_speaks_json_is_never_unpickled(worker, monkeypatch):
    monkeypatch.setattr(pickle, "loads", lambda _: pytest.fail("A child's bytes were unpickled."))
    with pytest.raises(WorkerError, match="sent something that is no message"):
        worker.call({"do": "send a pickle"}, DEADLINE)


def test_closing_ends_a_call_in_progress_and_refuses_later_ones(worker, tmp_path):
    def close_when_busy():
        wait_until((tmp_path / "busy").exists)
        worker.close()

    threading.Thread(target=close_when_busy).start()
    with pytest.raises(WorkerError):
        worker.call({"do": "sleep", "busy": str(tmp_path / "busy")}, 10 * DEADLINE)
    with pytest.raises(WorkerError, match="shut down"):
        worker.call({"do": "echo"}, DEADLINE)


def test_a_dropped_worker_ends():
    pid = Worker(MODULE, Codec.JSON).pid
    assert not is_running(pid)


PARENT = """
import sys
from lorgnette.system.worker import RestartingWorker
module, fault, busy, timeout = sys.argv[1:]
RestartingWorker(module).call({"do": fault, "busy": busy}, float(timeout))
"""


# With the GIL held only the child's own alarm can end it, so there the time limit is short.
@pytest.mark.parametrize(("fault", "timeout"), [("sleep", 1000), ("sleep with the GIL", 3)])
def test_a_busy_child_ends_with_a_killed_parent(tmp_path, fault, timeout):
    busy = tmp_path / "busy"
    with subprocess.Popen(
        [sys.executable, "-c", PARENT, MODULE, fault, busy, str(timeout)]
    ) as parent:
        wait_until(lambda: busy.exists() and busy.read_text())
        parent.send_signal(signal.SIGKILL)
    wait_until(lambda: not is_running(int(busy.read_text())))
