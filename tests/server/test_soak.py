"""Traffic that never repeats, for LORGNETTE_SOAK_ROUNDS. Run it with -s to see the figures."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import pytest
import torch

from adapters import read_tensors, write_tensors
from serving import NAME, Server, ask, limit_flags, make_adapters, until
from tiny import picture

ROUNDS = int(os.environ.get("LORGNETTE_SOAK_ROUNDS", 200))
CLIENTS = 8  # In each round, one adapter is replaced and each client sends one request.
ADAPTERS = 4
FILLING_ROUNDS = 40  # The last cache to fill is that of 64 grammars.
FOR_EVER = 10**6  # seconds, so that suspending the test and its server does no harm
FLAGS = [
    "--allow-runtime-lora-updating",
    "--disable-uvicorn-access-log",
    "--max-loras=2",
    "--max-cpu-loras=3",
    f"--kv-cache-memory-bytes={1 << 20}",
    "--mm-processor-cache-gb=0.0001",
    *limit_flags(step_seconds=FOR_EVER, silence_seconds=FOR_EVER, compile_seconds=FOR_EVER),
]


class Reading(NamedTuple):
    resident_bytes: int  # of all processes
    server_objects: int
    engine_objects: int


def count_objects(server, process):
    """hooks/census answers the signal."""
    file = server.scratch / f"blocks-{process.pid}"
    file.write_text("")
    process.send_signal(signal.SIGUSR1)
    return int(until(file.read_text))


def read(server):
    server.settle()
    return Reading(
        resident_bytes=sum(process.memory_info().rss for process in server.processes),
        server_objects=count_objects(server, server.process),
        engine_objects=count_objects(server, server.engine),
    )


def send_request(server, round_number, client):
    number = round_number * CLIENTS + client
    model = NAME
    if client % 3 != 0:
        # Half of these clients take this round's adapter, and the others the last round's.
        loaded_in_round = max(0, round_number - client % 2)
        model = f"adapter-{loaded_in_round % ADAPTERS}"
    page = picture(100 + number % 7, 90 + number % 11, number)
    body = {
        "model": model,
        "messages": ask(f"Page {number:08}", page),
        "max_tokens": 16,
        "stream": client % 2 == 0,
    }
    if client < 2:
        key = f"field_{number:08}_of_this_page"  # This is too long to finish in 16 tokens.
        properties = {key: {"type": "string"}}
        body["guided_json"] = {"type": "object", "properties": properties, "required": [key]}
    else:
        body["ignore_eos"] = True
    reply = server.http.post("/v1/chat/completions", json=body)
    assert reply.status_code == 200, reply.text
    assert '"finish_reason":"length"' in reply.text


def run_rounds(server, folder, round_numbers):
    tensors = read_tensors(folder)
    with ThreadPoolExecutor(CLIENTS) as pool:
        for round_number in round_numbers:
            noisy = {name: each + 0.01 * torch.randn_like(each) for name, each in tensors.items()}
            write_tensors(folder, noisy)
            body = {
                "lora_name": f"adapter-{round_number % ADAPTERS}",
                "lora_path": str(folder),
                "load_inplace": True,
            }
            server.http.post("/v1/load_lora_adapter", json=body).raise_for_status()
            list(pool.map(partial(send_request, server, round_number), range(CLIENTS)))


@pytest.mark.slow
def test_nothing_grows_once_the_caches_are_full(tiny_vlm, tmp_path):
    """A list or a dict that gained an item with each request would slow a server down in time."""
    (folder,) = make_adapters(tiny_vlm, tmp_path, 1)
    with Server(tiny_vlm, *FLAGS, hooks="census") as server:
        server.http.timeout = FOR_EVER
        server.http.headers["Connection"] = "close"  # An idle connection has objects too.
        run_rounds(server, folder, range(FILLING_ROUNDS))
        first = read(server)
        run_rounds(server, folder, range(FILLING_ROUNDS, FILLING_ROUNDS + ROUNDS))
        last = read(server)
        adapter_files = list(server.scratch.rglob("*.safetensors"))

    requests = ROUNDS * CLIENTS
    print(f"{requests} requests and {ROUNDS} adapters, from {first} to {last}")
    assert last.resident_bytes < 1.05 * first.resident_bytes
    assert last.server_objects - first.server_objects < requests
    assert last.engine_objects - first.engine_objects < requests
    assert len(adapter_files) == ADAPTERS, "replaced adapters are still on disk"
