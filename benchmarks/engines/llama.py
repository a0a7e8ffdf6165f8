"""llama.cpp's server, started here on loopback and stopped afterwards."""

import base64
import json
import resource
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter, sleep
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from benchmarks.job import PROMPT, TEXT, TEXT_CONTEXT, TEXT_TOKENS, TRIALS, Answer, Job, Run
from benchmarks.machine import peak_bytes

CONTEXT = 8192  # granite-docling's, for each slot
LOAD_SECONDS = 300
_GREEDY = {"temperature": 0, "samplers": ["top_k"], "top_k": 1, "return_tokens": True}


def run(job: Job) -> Run:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = (
        f"-t {job.threads} -tb {job.threads} -np {job.llama_slots} -c {CONTEXT * job.llama_slots}"
    )
    # --special keeps the markup; --cache-ram 0 keeps one page's work from serving the next.
    fixed = f"--special --cache-ram 0 --host 127.0.0.1 --port {port}"
    command = [job.llama_command[0], *settings.split(), *job.llama_command[1:], *fixed.split()]
    start = perf_counter()
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            _wait_until_ready(server, port)
            loaded = perf_counter()
            replies = (
                [_decode_text(job, port)] if job.engine == "llama-text" else _convert(job, port)
            )
            seconds = perf_counter() - loaded
        except OSError as error:
            log.seek(0)
            tail = log.read()[-2000:].decode(errors="replace")
            raise SystemExit(f"llama-server failed ({error}). Its log ends:\n{tail}") from None
        finally:
            server.kill()
    stages = {}
    if job.llama_slots == 1:  # the clocks of several slots overlap
        for stage, key in ("encode + prefill", "prompt_ms"), ("decode", "predicted_ms"):
            stages[stage] = sum(reply["timings"][key] for reply in replies) / 1000
    answers = [
        Answer(
            reply["timings"]["prompt_n"],
            None,
            reply["tokens"],
            reply["content"].removesuffix("<|end_of_text|>"),
            reply["seconds"],
        )
        for reply in replies
    ]
    description = " ".join([*(Path(word).name for word in job.llama_command), settings])
    return Run(
        description, loaded - start, seconds, stages, peak_bytes(resource.RUSAGE_CHILDREN), answers
    )


def _convert(job: Job, port: int) -> list[Any]:
    message = {"role": "user", "content": _call(port, "props")["media_marker"] + PROMPT}
    text = _call(port, "apply-template", {"messages": [message]})["prompt"]
    options = _GREEDY | {"cache_prompt": False, "n_predict": job.max_tokens or -1}

    def convert(path: str) -> Any:
        start = perf_counter()
        prompt = {
            "prompt_string": text,
            "multimodal_data": [base64.b64encode(Path(path).read_bytes()).decode()],
        }
        return _call(port, "completion", {"prompt": prompt, **options}) | {
            "seconds": perf_counter() - start
        }

    with ThreadPoolExecutor(job.llama_slots) as pool:
        return list(pool.map(convert, job.images))


def _decode_text(job: Job, port: int) -> Any:
    ids = _call(port, "tokenize", {"content": TEXT})["tokens"][:TEXT_CONTEXT]
    body = _GREEDY | {"prompt": ids, "ignore_eos": True, "n_predict": job.max_tokens or TEXT_TOKENS}
    best = min(
        (_call(port, "completion", body) for _ in range(TRIALS)),
        key=lambda r: r["timings"]["predicted_ms"],
    )
    return best | {"seconds": best["timings"]["predicted_ms"] / 1000}


def _wait_until_ready(server: "subprocess.Popen[bytes]", port: int) -> None:
    deadline = perf_counter() + LOAD_SECONDS
    while True:
        try:
            _call(port, "health")
            return
        except OSError:
            if server.poll() is not None or perf_counter() > deadline:
                raise
            sleep(0.05)


def _call(port: int, route: str, body: dict[str, Any] | None = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = Request(
        f"http://127.0.0.1:{port}/{route}", data, {"Content-Type": "application/json"}
    )
    with build_opener(ProxyHandler({})).open(
        request
    ) as response:  # loopback must not go through a proxy
        return json.load(response)
