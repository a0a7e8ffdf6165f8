"""llama.cpp's server. The variant "llama-text" decodes one text request in place of the pages."""

import base64
import json
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from benchmarks.job import (
    PROMPT,
    TEXT,
    TEXT_PROMPT_TOKENS,
    Answer,
    Job,
    Run,
)
from benchmarks.machine import peak_bytes
from benchmarks.servers import Json, llama_settings, request, serving

# --special keeps the markup in an answer, and --cache-ram 0 keeps pages from sharing work.
FIXED_FLAGS = ["--special", "--cache-ram", "0"]

_GREEDY = {"temperature": 0, "samplers": ["top_k"], "top_k": 1, "return_tokens": True}
_NO_LIMIT = -1


class _Completion(NamedTuple):
    reply: Json
    seconds: float  # as in `Answer`


def run(job: Job) -> Run:
    program, *own_flags = job.llama_command
    settings = llama_settings(job.threads, job.llama_slots)
    began = perf_counter()
    # The user's own flags come after the settings, so that they can override them.
    with serving([program, *settings, *own_flags, *FIXED_FLAGS]) as port:
        loaded = perf_counter()
        if job.is_text:
            completions = [_decode_text(job, port)]
            seconds = completions[0].seconds
        else:
            completions = _convert_pages(job, port)
            seconds = perf_counter() - loaded

    stages = {}
    if job.llama_slots == 1:  # The times of several slots overlap, so their sum would mean nothing.
        timings = [completion.reply["timings"] for completion in completions]
        stages["encode + prefill"] = sum(timing["prompt_ms"] for timing in timings) / 1000
        stages["decode"] = sum(timing["predicted_ms"] for timing in timings) / 1000
    command_without_folders = [Path(word).name for word in job.llama_command]
    return Run(
        description=" ".join(command_without_folders + settings),
        load_seconds=loaded - began,
        seconds=seconds,
        stages=stages,
        peak_bytes=peak_bytes(resource.RUSAGE_CHILDREN),
        answers=[_to_answer(completion) for completion in completions],
    )


def _convert_pages(job: Job, port: int) -> list[_Completion]:
    image_marker = _call(port, "/props")["media_marker"]
    message = {"role": "user", "content": image_marker + PROMPT}
    text = _call(port, "/apply-template", {"messages": [message]})["prompt"]
    options = _GREEDY | {"cache_prompt": False, "n_predict": job.max_tokens or _NO_LIMIT}

    def convert(file: str) -> _Completion:
        began = perf_counter()
        image = base64.b64encode(Path(file).read_bytes()).decode()
        prompt = {"prompt_string": text, "multimodal_data": [image]}
        reply = _call(port, "/completion", options | {"prompt": prompt})
        return _Completion(reply, perf_counter() - began)

    with ThreadPoolExecutor(job.llama_slots) as pool:
        return list(pool.map(convert, job.files))


def _decode_text(job: Job, port: int) -> _Completion:
    token_ids = _call(port, "/tokenize", {"content": TEXT})["tokens"]
    body = _GREEDY | {
        "prompt": token_ids[:TEXT_PROMPT_TOKENS],
        "ignore_eos": True,
        "n_predict": job.max_tokens,
    }
    reply = _call(port, "/completion", body)
    return _Completion(reply, reply["timings"]["predicted_ms"] / 1000)


def _to_answer(completion: _Completion) -> Answer:
    reply = completion.reply
    return Answer(
        prompt_tokens=reply["timings"]["prompt_n"],
        prompt_ids=None,
        token_ids=reply["tokens"],
        text=reply["content"].removesuffix("<|end_of_text|>"),
        seconds=completion.seconds,
    )


def _call(port: int, route: str, body: Json | None = None) -> Json:
    with request(port, route, body) as response:
        return json.load(response)
