"""Streams pages from `lorgnette serve` and llama-server to several clients at once.

It also compares lorgnette's throughput over HTTP with that of its Python API.
"""

import argparse
import base64
import io
import json
import shlex
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice, pairwise
from pathlib import Path
from statistics import fmean, median
from time import perf_counter, sleep
from typing import NamedTuple

from benchmarks.engines import llama
from benchmarks.flags import add_speculation_flag, describe_speculation
from benchmarks.job import PROMPT
from benchmarks.machine import cpu_name
from benchmarks.pages import Page, load_pages
from benchmarks.servers import Json, llama_settings, request, serving
from benchmarks.tables import table
from lorgnette.documents import DEFAULT_MODEL
from lorgnette.system.cores import usable_cores

Messages = list[Json]

_TEXT_CLIENTS = 16
_WARM_UP_TOKENS = 8
# A stream of this length is still running when another client's page has been read.
_LONG_STREAM_TOKENS = 8000
_CHUNKS_BEFORE_PAGE = 10
_POLL_SECONDS = 0.01
_HEADER = [
    "Server",
    "Clients",
    "To first token, s",
    "Between tokens, ms",
    "Longest pause, s",
    "Tokens a second",
]


class Stream:
    """One streamed answer, with the time at which each of its chunks arrived."""

    def __init__(self) -> None:
        self.began = perf_counter()
        self.chunk_times: list[float] = []
        self.tokens = 0
        self.cancelled = threading.Event()

    def read(self, port: int, messages: Messages, tokens: int) -> None:
        body = {
            "messages": messages,
            "temperature": 0,
            "max_tokens": tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        with request(port, "/v1/chat/completions", body) as response:
            for line in response:
                if self.cancelled.is_set():
                    return
                if line.startswith(b"data: {"):
                    self._record(json.loads(line.removeprefix(b"data: ")))
        if self.tokens != tokens:
            raise SystemExit(f"A stream gave {self.tokens} tokens, not {tokens}.")

    def _record(self, event: Json) -> None:
        if event.get("usage"):
            self.tokens = event["usage"]["completion_tokens"]
        choices = event.get("choices", [])
        if any(choice["delta"].get("content") is not None for choice in choices):
            self.chunk_times.append(perf_counter())

    @property
    def seconds_to_first_token(self) -> float:
        return self.chunk_times[0] - self.began

    @property
    def seconds_between_tokens(self) -> float:
        return (self.chunk_times[-1] - self.chunk_times[0]) / (self.tokens - 1)

    @property
    def longest_pause(self) -> float:
        return max((end - start for start, end in pairwise(self.chunk_times)), default=0)


class ConcurrentStreams(NamedTuple):
    streams: list[Stream]
    tokens_per_second: float  # of all streams together


def page_messages(page: Page) -> Messages:
    png = io.BytesIO()
    page.image.save(png, "PNG", compress_level=1)
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": PROMPT}]
    return [{"role": "user", "content": content}]


def text_messages(start: int) -> Messages:
    return [{"role": "user", "content": f"Count from {start}."}]


def read_stream(port: int, messages: Messages, tokens: int) -> Stream:
    stream = Stream()
    stream.read(port, messages, tokens)
    return stream


def read_concurrently(
    port: int, conversations: Sequence[Messages], tokens: int
) -> ConcurrentStreams:
    began = perf_counter()
    with ThreadPoolExecutor(len(conversations)) as pool:
        futures = [pool.submit(read_stream, port, messages, tokens) for messages in conversations]
        streams = [future.result() for future in futures]
    seconds = perf_counter() - began
    return ConcurrentStreams(streams, sum(stream.tokens for stream in streams) / seconds)


def measure_stall(port: int, page: Messages) -> float:
    """Returns the longest pause in a running stream while another client's page is read."""
    running = Stream()
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(running.read, port, text_messages(1), _LONG_STREAM_TOKENS)
        while len(running.chunk_times) < _CHUNKS_BEFORE_PAGE and not reading.done():
            sleep(_POLL_SECONDS)
        page_stream = read_stream(port, page, tokens=1)
        if reading.done():
            reading.result()  # If the stream failed, this raises its error.
            raise SystemExit(
                f"The running stream ended before the page was read, at {running.tokens} tokens."
            )
        running.cancelled.set()
    pauses = []
    for start, end in pairwise([*running.chunk_times, perf_counter()]):
        if end > page_stream.began:
            pauses.append(end - start)
    return max(pauses)


def measure_python_api(
    args: argparse.Namespace, workloads: dict[str, list[Messages]]
) -> dict[str, float]:
    """Returns the tokens a second of each workload, with the settings of `server_commands`."""
    from lorgnette import LLM, SamplingParams  # This imports torch, which the clients do not need.

    llm = LLM(
        args.model,
        device="cpu",
        enable_prefix_caching=False,
        mm_processor_cache_gb=0,
        speculation=args.speculation,
    )
    llm.chat(text_messages(0), SamplingParams(max_tokens=_WARM_UP_TOKENS), use_tqdm=False)
    params = SamplingParams(temperature=0, max_tokens=args.tokens, ignore_eos=True)
    rates = {}
    for name, conversations in workloads.items():
        began = perf_counter()
        llm.chat(conversations, params, use_tqdm=False)
        rates[name] = args.tokens * len(conversations) / (perf_counter() - began)
    return rates


def server_commands(args: argparse.Namespace) -> dict[str, list[str]]:
    """Both servers run without caches, because the same pages are sent several times."""
    ours = [sys.executable, "-m", "lorgnette", "serve", args.model, "--device=cpu"]
    ours += ["--no-enable-prefix-caching", "--mm-processor-cache-gb=0"]
    if not args.speculation:
        ours.append("--no-speculation")
    commands = {"lorgnette": ours}
    if args.llama:
        slots = max(2, *args.clients)  # `measure_stall` needs two.
        theirs = shlex.split(args.llama) + llama_settings(usable_cores(), slots)
        commands["llama-server"] = [*theirs, *llama.FIXED_FLAGS, "--no-cache-prompt"]
    return commands


def _row(server: str, result: ConcurrentStreams) -> list[str]:
    streams = result.streams
    to_first_token = median(stream.seconds_to_first_token for stream in streams)
    between_tokens = fmean(stream.seconds_between_tokens for stream in streams)
    longest_pause = max(stream.longest_pause for stream in streams)
    return [
        server,
        str(len(streams)),
        f"{to_first_token:.1f}",
        f"{between_tokens * 1000:.1f}",
        f"{longest_pause:.2f}",
        f"{result.tokens_per_second:.0f}",
    ]


def _stall_note(server: str, port: int, page: Messages) -> str:
    alone = read_stream(port, page, tokens=1).seconds_to_first_token
    stall = measure_stall(port, page)
    return (
        f"{server}: a page that takes {alone:.1f} s "
        f"stalls a stream for {stall:.2f} s ({stall / alone:.1%})."
    )


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.load", description=__doc__)
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="PDFs or images; each client sends one page",
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 2, 6])
    parser.add_argument(
        "--tokens",
        type=int,
        default=400,
        help="the length of every answer, so that both servers do the same work",
    )
    parser.add_argument(
        "--llama",
        help="llama-server's command, like 'llama-server -m m.gguf --mmproj p.gguf -fa on'",
    )
    add_speculation_flag(parser)
    args = parser.parse_args(argv)
    if min(args.clients) < 1:
        parser.error("--clients must be at least 1")
    if args.tokens < 2:
        parser.error("--tokens must be at least 2")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    repeated_pages = islice(cycle(load_pages(args.files)), max(args.clients))
    pages = [page_messages(page) for page in repeated_pages]
    texts = [text_messages(start) for start in range(_TEXT_CLIENTS)]
    pages_name = f"{len(pages)} pages"
    texts_name = f"{len(texts)} texts"

    rows = [_HEADER]
    notes = []
    http_rates = {}
    for server, command in server_commands(args).items():
        with serving(command) as port:
            read_stream(port, text_messages(0), _WARM_UP_TOKENS)
            results = []
            for clients in sorted(args.clients):
                results.append(read_concurrently(port, pages[:clients], args.tokens))
            rows += [_row(server, result) for result in results]
            if server == "lorgnette":
                texts_result = read_concurrently(port, texts, args.tokens)
                http_rates[pages_name] = results[-1].tokens_per_second
                http_rates[texts_name] = texts_result.tokens_per_second
            notes.append(_stall_note(server, port, pages[0]))

    python_rates = measure_python_api(args, {pages_name: pages, texts_name: texts})
    for name, http_rate in http_rates.items():
        python_rate = python_rates[name]
        notes.append(
            f"{name}: {http_rate:.0f} tokens a second streamed over HTTP, "
            f"{python_rate:.0f} in Python ({http_rate / python_rate:.0%})."
        )

    print(f"{cpu_name()}, {usable_cores()} cores. {args.model}. {args.tokens} tokens an answer.")
    print(f"{describe_speculation(args.speculation)}\n")
    print(f"{table(rows)}\n")
    print("\n".join(notes))


if __name__ == "__main__":
    main()
