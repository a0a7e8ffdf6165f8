"""Converts the same pages with lorgnette, transformers and llama-server, and compares their speed."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks import tables
from benchmarks.flags import parse_with_shared
from benchmarks.job import Job, Run
from benchmarks.machine import cpu_name
from benchmarks.pages import load_pages

ENGINES = ["lorgnette", "lorgnette-float32", "lorgnette-cuda", "transformers", "llama"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convert", description=__doc__)
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="PDFs or images; every page is converted",
    )
    add(
        "--engines",
        help=f"some of {','.join(ENGINES)} (default: all that can run here, but float32)",
    )
    add(
        "--save",
        type=Path,
        metavar="DIR",
        help="keep each engine's tokens, text and timings as DIR/<engine>.json",
    )
    add("--llama-slots", type=int, default=1, help="pages that llama-server reads at once")
    args = parse_with_shared(parser)
    usual = (
        "lorgnette"
        + ",lorgnette-cuda" * torch.cuda.is_available()
        + ",transformers"
        + ",llama" * bool(args.llama)
    )
    args.engines = (args.engines or usual).split(",")
    if unknown := set(args.engines) - set(ENGINES):
        parser.error(f"unknown engine {unknown.pop()!r}; choose from {', '.join(ENGINES)}")
    if "llama" in args.engines and not args.llama:
        parser.error("llama needs --llama-server, --gguf and --mmproj")
    if args.llama_slots < 1:
        parser.error("--llama-slots must be at least 1")
    return args


def measure(job: Job, result: Path) -> Run:
    """A fresh process has cold caches, and a peak memory that is the engine's own."""
    command = [sys.executable, "-m", "benchmarks.engines", str(result)]
    environment = os.environ | {"OMP_NUM_THREADS": str(job.threads)}
    if subprocess.run(
        command, input=json.dumps(asdict(job)), text=True, env=environment, stdout=sys.stderr
    ).returncode:
        raise SystemExit(f"{job.engine} failed; see above.")
    return Run.from_json(json.loads(result.read_text()))


def main() -> int:
    args = parse()
    pages = load_pages(args.files)
    runs = {}
    with tempfile.TemporaryDirectory() as scratch:
        results = args.save or Path(scratch)
        results.mkdir(parents=True, exist_ok=True)
        images = [f"{scratch}/{index}.png" for index in range(len(pages))]
        for page, path in zip(pages, images, strict=True):
            page.image.save(path, compress_level=1)
        for engine in args.engines:
            job = Job(
                engine,
                args.model,
                images,
                args.threads,
                args.max_tokens,
                args.llama,
                args.llama_slots,
            )
            print(f"Running {engine}...", file=sys.stderr)
            runs[engine] = measure(job, results / f"{engine}.json")
            print(
                f"{engine} took {runs[engine].seconds / len(pages):.2f} s a page.", file=sys.stderr
            )

    limit = f", cut at {args.max_tokens} tokens" if args.max_tokens else ""
    print(f"{cpu_name()}, {args.threads} threads. {args.model}. Pages: {len(pages)}{limit}.\n")
    print(*(f"- {engine}: {run.description}" for engine, run in runs.items()), sep="\n")
    print("", tables.summary(pages, runs), "", tables.by_page(pages, runs), sep="\n")
    if len({tuple(answer.prompt_tokens for answer in run.answers) for run in runs.values()}) > 1:
        print("\nThe engines' prompts differ in length; see the table above.")
    if {"lorgnette-float32", "transformers"} <= runs.keys():
        differences = tables.differences(pages, runs["lorgnette-float32"], runs["transformers"])
        print(
            "\nlorgnette-float32 against transformers:",
            "; ".join(differences) or "every token is equal.",
        )
        return 1 if differences else 0
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
