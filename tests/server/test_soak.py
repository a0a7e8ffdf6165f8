"""Traffic that never repeats, for LORGNETTE_SOAK_SECONDS. Run it with -s to see the figures."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
import pytest
import torch

from adapters import read_tensors, write_tensors
from serving import NAME, Server, ask, make_adapters
from tiny import picture

SECONDS = float(os.environ.get("LORGNETTE_SOAK_SECONDS", 120))
CLIENTS = 8
FILLING_ROUNDS = 40  # the last cache to fill is that of 64 grammars
LONGEST_ROUND = 3  # seconds that count, so that suspending the test and its server does no harm
FOR_EVER = 10**6
FLAGS = (
    "--allow-runtime-lora-updating", "--disable-uvicorn-access-log", "--max-loras", 2, "--max-cpu-loras", 3,
    "--kv-cache-memory-bytes", 1 << 20, "--mm-processor-cache-gb", 0.0001,
    "--limits.step_seconds", FOR_EVER, "--limits.silence_seconds", FOR_EVER, "--limits.compile_seconds", FOR_EVER,
)  # fmt: skip


class Reading(NamedTuple):
    rounds: int
    cpu_seconds: float
    memory: int


def read(server, rounds):
    processes = [psutil.Process(server.process.pid), *server.children]
    seconds = sum(sum(each.cpu_times()[:4]) for each in processes)
    return Reading(rounds, seconds, sum(each.memory_info().rss for each in processes))


def throughput(start, end):
    """Per second of CPU, which other work on the machine does not take away."""
    return CLIENTS * (end.rounds - start.rounds) / (end.cpu_seconds - start.cpu_seconds)


def request(server, number):
    turn, seat = divmod(number, CLIENTS)
    body = {
        "model": NAME if seat % 3 == 0 else f"adapter-{max(0, turn - seat % 2) % 4}",
        "messages": ask(f"Page {number:08}", picture(100 + number % 7, 90 + number % 11, number)),
        "max_tokens": 16,
        "stream": seat % 2 == 0,
    }
    if seat < 2:
        key = f"field_{number:08}_of_this_page"  # too long to finish, so that all rounds cost the same
        body["guided_json"] = {
            "type": "object",
            "properties": {key: {"type": "string"}},
            "required": [key],
        }
    else:
        body["ignore_eos"] = True
    reply = server.http.post("/v1/chat/completions", json=body)
    assert reply.status_code == 200 and '"finish_reason":"length"' in reply.text, reply.text


def rounds(server, folder, pool):
    tensors = read_tensors(folder)
    for turn in itertools.count():
        write_tensors(
            folder, {name: each + 0.01 * torch.randn_like(each) for name, each in tensors.items()}
        )
        body = {"lora_name": f"adapter-{turn % 4}", "lora_path": str(folder), "load_inplace": True}
        server.http.post("/v1/load_lora_adapter", json=body).raise_for_status()
        list(
            pool.map(
                lambda number: request(server, number), range(turn * CLIENTS, (turn + 1) * CLIENTS)
            )
        )
        yield turn + 1


@pytest.mark.slow
def test_memory_and_throughput_hold_once_the_caches_are_full(tiny_vlm, tmp_path):
    (folder,) = make_adapters(tiny_vlm, tmp_path, 1)
    with Server(tiny_vlm, *FLAGS) as server, ThreadPoolExecutor(CLIENTS) as pool:
        server.http.timeout = FOR_EVER
        traffic = rounds(server, folder, pool)
        readings = [read(server, max(itertools.islice(traffic, FILLING_ROUNDS)))]
        for part in range(12):
            spent = 0
            while spent < SECONDS / 12:
                began, done = time.monotonic(), next(traffic)
                spent += min(time.monotonic() - began, LONGEST_ROUND)
            readings.append(now := read(server, done))
            rate = throughput(*readings[-2:])
            print(
                f"{part + 1}/12: {now.memory / 2**20:.1f} MiB, {rate:.1f} requests per CPU-second",
                flush=True,
            )
        server.settle()
        files = sum(each.is_file() for each in server.scratch.rglob("*.safetensors"))

    growth = readings[-1].memory / readings[0].memory - 1
    change = throughput(readings[-5], readings[-1]) / throughput(readings[0], readings[4]) - 1
    print(
        f"{CLIENTS * done} requests, {done} adapters: memory {growth:+.1%}, throughput {change:+.1%}"
    )
    assert growth < 0.05
    assert change > -0.10
    assert files == 4, "replaced adapters are still on disk"
