"""How much throughput a batch keeps when each request has its own adapter on every linear layer."""

import argparse
import json
import math
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import torch
from safetensors.torch import save_file

from benchmarks.flags import add_speculation_flag, describe_speculation
from benchmarks.job import STAGES
from benchmarks.machine import cpu_name
from benchmarks.page_requests import answer_all, build_request
from benchmarks.pages import load_pages
from benchmarks.tables import table
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.request import Request
from lorgnette.documents import DEFAULT_MODEL
from lorgnette.inputs.frontend import Frontend
from lorgnette.runtime import Runtime


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adapters", description=__doc__)
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="PDFs or images, with a different page for each request",
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument(
        "--tokens", type=int, default=900, help="written for each request (default: a typical page)"
    )
    parser.add_argument("--rounds", type=int, default=1)
    add_speculation_flag(parser)
    args = parser.parse_args(argv)
    if min(args.requests, args.rank, args.rounds) < 1:
        parser.error("--requests, --rank and --rounds must be at least 1")
    if args.tokens < 2:
        parser.error("--tokens must be at least 2")
    return args


def save_adapter(runtime: Runtime, folder: Path, rank: int) -> Path:
    """Saves random factors for what PEFT calls all-linear: every linear layer but the head."""
    tensors = {}
    for site in runtime.engine.model.sites.by_name.values():
        if site.kind == "linear" and len(site.shape) == 2 and site.name != "lm_head":
            outputs, inputs = site.shape
            tensors[f"{site.name}.lora_A.weight"] = torch.randn(rank, inputs) / math.sqrt(inputs)
            tensors[f"{site.name}.lora_B.weight"] = torch.randn(outputs, rank) / 100
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    return folder


def build_batch(runtime: Runtime, args: argparse.Namespace) -> list[Request]:
    batch = []
    for index, page in enumerate(load_pages(args.files)[: args.requests]):
        request = build_request(
            runtime, str(index), page.image, max_tokens=args.tokens, ignore_eos=True
        )
        batch.append(request)
    # Without adapters, equal pages would be encoded only once, which would not be a fair baseline.
    distinct_pages = {request.prompt.images[0].key for request in batch}
    if len(distinct_pages) < args.requests:
        raise SystemExit(
            f"{args.requests} requests need as many different pages, and these files have "
            f"{len(distinct_pages)}. Add files, or lower --requests."
        )
    return batch


def time_batch(runtime: Runtime, batch: list[Request], tokens: int) -> dict[str, float]:
    """Returns the seconds of each stage, and those of the whole batch under "all"."""
    before = runtime.engine.metrics()
    began = perf_counter()
    answers = answer_all(runtime, batch)
    seconds = {"all": perf_counter() - began}
    after = runtime.engine.metrics()
    if any(len(answer.token_ids) != tokens for answer in answers):
        raise SystemExit("A request ended early.")
    for stage in STAGES:
        seconds[stage] = after[f"{stage}_seconds"] - before[f"{stage}_seconds"]
    return seconds


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    engine_args = EngineArgs(
        args.model,
        device="cpu",
        max_loras=args.requests,
        speculation=args.speculation,
        # The caches are off, because only the batch without adapters could share work through them.
        enable_prefix_caching=False,
        mm_processor_cache_gb=0,
    )
    runtime = Runtime(Frontend(engine_args))
    plain_batch = build_batch(runtime, args)

    plain_seconds: Counter[str] = Counter()
    adapted_seconds: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        adapted_batch = []
        for request in plain_batch:
            adapter = save_adapter(runtime, Path(scratch, request.id), args.rank)
            adapted_batch.append(replace(request, adapters=(adapter,)))

        began = perf_counter()
        for request in adapted_batch:
            runtime.engine.adapters.load(request.adapters)
        load_seconds = (perf_counter() - began) / len(adapted_batch)

        for _ in range(args.rounds):
            plain_seconds.update(time_batch(runtime, plain_batch, args.tokens))
            adapted_seconds.update(time_batch(runtime, adapted_batch, args.tokens))

    rows = [["Seconds", "No adapter", f"Rank {args.rank}, one each", "Throughput kept"]]
    for stage in (*STAGES, "all"):
        plain = plain_seconds[stage]
        adapted = adapted_seconds[stage]
        # With very few tokens, every step also holds part of a prompt, and so counts as prefill.
        kept = f"{plain / adapted:.1%}" if adapted > 0 else "-"
        rows.append([stage, f"{plain:.1f}", f"{adapted:.1f}", kept])
    print(f"{cpu_name()}. {args.model}. {runtime.engine.description}.")
    print(f"{describe_speculation(args.speculation)} Loading an adapter: {load_seconds:.2f} s.\n")
    print(table(rows))


if __name__ == "__main__":
    main()
