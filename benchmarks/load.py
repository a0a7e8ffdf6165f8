"""Streams pages from `lorgnette serve` and llama-server with several clients, and compares HTTP with the Python API."""

import argparse
import base64
import http.client
import io
import json
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import cycle, islice, pairwise
from pathlib import Path
from statistics import fmean, median
from time import perf_counter, sleep
from typing import Any

from benchmarks.job import PROMPT
from benchmarks.machine import cpu_name
from benchmarks.pages import Page, load_pages
from benchmarks.tables import table
from lorgnette.documents import DEFAULT_MODEL
from lorgnette.system.cores import usable_cores

Messages = list[dict[str, Any]]
TEXT_CLIENTS = 16
COLD = {"device": "cpu", "enable_prefix_caching": False, "mm_processor_cache_gb": 0}


@dataclass
class Stream:
    began: float = field(default_factory=perf_counter)
    moments: list[float] = field(default_factory=list)  # of its chunks
    tokens: int = 0
    leave: threading.Event = field(default_factory=threading.Event)

    def read(self, port: int, messages: Messages, tokens: int) -> "Stream":
        body = {
            "messages": messages,
            "temperature": 0,
            "max_tokens": tokens,
            "ignore_eos": True,
            "stream": True,
        }
        body["stream_options"] = {"include_usage": True}
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(
                "POST",
                "/v1/chat/completions",
                json.dumps(body),
                {"Content-Type": "application/json"},
            )
            if (response := connection.getresponse()).status != 200:
                raise SystemExit(response.read().decode())
            for line in response:
                if self.leave.is_set():
                    return self
                event = json.loads(line[6:]) if line.startswith(b"data: {") else {}
                if event.get("usage"):
                    self.tokens = event["usage"]["completion_tokens"]
                if any(
                    each["delta"].get("content") is not None for each in event.get("choices", ())
                ):
                    self.moments.append(perf_counter())
        if self.tokens != tokens:
            raise SystemExit(f"A stream gave {self.tokens} tokens, not {tokens}.")
        return self


def about(page: Page) -> Messages:
    page.image.save(file := io.BytesIO(), "PNG", compress_level=1)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": PROMPT}]
    return [{"role": "user", "content": parts}]


def counting(start: int) -> Messages:
    return [{"role": "user", "content": f"Count from {start}."}]


@contextmanager
def serving(command: Sequence[str]) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            while server.poll() is None:
                with (
                    suppress(OSError),
                    closing(http.client.HTTPConnection("127.0.0.1", port)) as connection,
                ):
                    connection.request("GET", "/health")
                    if connection.getresponse().status == 200:
                        break
                sleep(0.1)
            else:
                log.seek(0)
                raise SystemExit(log.read()[-2000:].decode(errors="replace"))
            Stream().read(port, counting(0), 8)
            yield port
        finally:
            server.kill()


def together(
    port: int, conversations: Sequence[Messages], tokens: int
) -> tuple[list[Stream], float]:
    """The streams, and their tokens a second."""
    began = perf_counter()
    with ThreadPoolExecutor(len(conversations)) as pool:
        streams = list(pool.map(lambda each: Stream().read(port, each, tokens), conversations))
    return streams, sum(each.tokens for each in streams) / (perf_counter() - began)


def pause(port: int, page: Messages) -> tuple[float, float]:
    """A page's time to its first token alone, and the longest that it then stalls another client's stream."""
    alone = Stream().read(port, page, 1)
    bystander = Stream()
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(bystander.read, port, counting(1), 8000)
        while len(bystander.moments) < 10 and not reading.done():
            sleep(0.01)
        beside = Stream().read(port, page, 1)
        if reading.done():
            raise SystemExit(
                f"The running stream ended before the page was read, at {reading.result().tokens} tokens."
            )
        bystander.leave.set()
    gaps = [
        end - start
        for start, end in pairwise([*bystander.moments, perf_counter()])
        if end > beside.began
    ]
    return alone.moments[0] - alone.began, max(gaps)


def in_python(model: str, workloads: Sequence[Sequence[Messages]], tokens: int) -> list[float]:
    from lorgnette import LLM, SamplingParams

    llm, rates = LLM(model, **COLD), []
    llm.chat(counting(0), SamplingParams(max_tokens=8), use_tqdm=False)
    for conversations in workloads:
        began = perf_counter()
        llm.chat(
            conversations,
            SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True),
            use_tqdm=False,
        )
        rates.append(tokens * len(conversations) / (perf_counter() - began))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.load", description=__doc__)
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="PDFs or images; each client sends one page",
    )
    add("--model", default=DEFAULT_MODEL)
    add("--clients", type=int, nargs="+", default=[1, 2, 6])
    add(
        "--tokens",
        type=int,
        default=400,
        help="of each answer, so that both servers do the same work",
    )
    add(
        "--llama",
        help="llama-server with its files and flags, like 'llama-server -m m.gguf --mmproj p.gguf -fa on'",
    )
    args = parser.parse_args()
    most, threads = max(args.clients), usable_cores()
    pages = [about(page) for page in islice(cycle(load_pages(args.files)), most)]
    texts = [counting(start) for start in range(TEXT_CLIENTS)]
    cold = ["--device=cpu", "--no-enable-prefix-caching", "--mm-processor-cache-gb=0"]
    commands = {"lorgnette": [sys.executable, "-m", "lorgnette", "serve", args.model, *cold]}
    if args.llama:
        slots = max(2, most)
        own = f"-t {threads} -tb {threads} -np {slots} -c {8192 * slots} --special --cache-ram 0 --no-cache-prompt"
        commands["llama-server"] = shlex.split(f"{args.llama} {own}")

    rows = [
        [
            "Server",
            "Clients",
            "To first token, s",
            "Between tokens, ms",
            "Longest pause, s",
            "Tokens a second",
        ]
    ]
    notes, over_http = [], {}
    for name, command in commands.items():
        with serving(command) as port:
            for clients in sorted(args.clients):
                streams, rate = together(port, pages[:clients], args.tokens)
                first = median(each.moments[0] - each.began for each in streams)
                gap = fmean(
                    (each.moments[-1] - each.moments[0]) / (each.tokens - 1) for each in streams
                )
                longest = max(
                    end - start for each in streams for start, end in pairwise(each.moments)
                )
                rows.append(
                    [
                        name,
                        str(clients),
                        f"{first:.1f}",
                        f"{gap * 1000:.1f}",
                        f"{longest:.2f}",
                        f"{rate:.0f}",
                    ]
                )
            if name == "lorgnette":
                over_http = {
                    f"{most} pages": rate,
                    f"{len(texts)} texts": together(port, texts, args.tokens)[1],
                }
            alone, stall = pause(port, pages[0])
            notes.append(
                f"{name}: a page that takes {alone:.1f} s stalls a stream for {stall:.2f} s ({stall / alone:.1%})."
            )
    for (work, rate), own in zip(
        over_http.items(), in_python(args.model, [pages, texts], args.tokens), strict=True
    ):
        notes.append(
            f"{work}: {rate:.0f} tokens a second streamed over HTTP, {own:.0f} in Python ({rate / own:.0%})."
        )
    print(
        f"{cpu_name()}, {threads} cores. {args.model}. {args.tokens} tokens an answer.\n",
        table(rows),
        "",
        sep="\n",
    )
    print(*notes, sep="\n")


if __name__ == "__main__":
    main()
