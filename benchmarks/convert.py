"""Converts the same pages with lorgnette, transformers and llama-server, and compares their speed."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks import tables
from benchmarks.job import Job, Run
from benchmarks.machine import cpu_name, usable_cores
from benchmarks.pages import load_pages
from lorgnette.documents import DEFAULT_MODEL

ENGINES = ["lorgnette", "lorgnette-float32", "transformers", "llama"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convert", description=__doc__)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="PDFs or images; every page is converted")
    add("--engines", help=f"some of {','.join(ENGINES)} (default: lorgnette,transformers, and llama if it is given)")
    add("--model", default=DEFAULT_MODEL)
    add("--threads", type=int, default=usable_cores())
    add("--max-tokens", type=int, help="stop each page early, for short trials")
    add("--save", type=Path, metavar="DIR", help="keep each engine's tokens, text and timings as DIR/<engine>.json")
    add("--llama-server", type=Path, metavar="PATH")
    add("--gguf", type=Path, help="the model for llama-server")
    add("--mmproj", type=Path, help="its vision tower")
    add("--llama-slots", type=int, default=1, help="pages that llama-server reads at once")
    add("--llama-flags", default="", help="more flags for llama-server, like --llama-flags='-fa on'")
    args = parser.parse_args()
    llama_files = [args.llama_server, args.gguf, args.mmproj]
    args.engines = (args.engines or "lorgnette,transformers" + ",llama" * any(llama_files)).split(",")
    if unknown := set(args.engines) - set(ENGINES):
        parser.error(f"unknown engine {unknown.pop()!r}; choose from {', '.join(ENGINES)}")
    if "llama" in args.engines and not all(path and path.is_file() for path in llama_files):
        parser.error("llama needs --llama-server, --gguf and --mmproj, each an existing file")
    if min(args.threads, args.llama_slots, 1 if args.max_tokens is None else args.max_tokens) < 1:
        parser.error("--threads, --llama-slots and --max-tokens must be at least 1")
    return args


def measure(job: Job, result: Path) -> Run:
    """A fresh process has cold caches, and a peak memory that is the engine's own."""
    command = [sys.executable, "-m", "benchmarks.engines", str(result)]
    environment = os.environ | {"OMP_NUM_THREADS": str(job.threads)}
    if subprocess.run(command, input=json.dumps(asdict(job)), text=True, env=environment, stdout=sys.stderr).returncode:
        raise SystemExit(f"{job.engine} failed; see above.")
    return Run.from_json(json.loads(result.read_text()))


def main() -> int:
    args = parse()
    pages = load_pages(args.files)
    server = str(args.llama_server and args.llama_server.absolute())
    llama = [server, "-m", str(args.gguf), "--mmproj", str(args.mmproj), *shlex.split(args.llama_flags)]
    runs = {}
    with tempfile.TemporaryDirectory() as scratch:
        results = args.save or Path(scratch)
        results.mkdir(parents=True, exist_ok=True)
        images = [f"{scratch}/{index}.png" for index in range(len(pages))]
        for page, path in zip(pages, images, strict=True):
            page.image.save(path, compress_level=1)
        for engine in args.engines:
            job = Job(engine, args.model, images, args.threads, args.max_tokens, llama, args.llama_slots)
            print(f"Running {engine}...", file=sys.stderr)
            runs[engine] = measure(job, results / f"{engine}.json")
            print(f"{engine} took {runs[engine].seconds / len(pages):.2f} s a page.", file=sys.stderr)

    limit = f", cut at {args.max_tokens} tokens" if args.max_tokens else ""
    print(f"{cpu_name()}, {args.threads} threads. {args.model}. Pages: {len(pages)}{limit}.\n")
    print(*(f"- {engine}: {run.description}" for engine, run in runs.items()), sep="\n")
    print("", tables.summary(pages, runs), "", tables.by_page(pages, runs), sep="\n")
    if len({tuple(answer.prompt_tokens for answer in run.answers) for run in runs.values()}) > 1:
        print("\nThe engines' prompts differ in length; see the table above.")
    if {"lorgnette-float32", "transformers"} <= runs.keys():
        differences = tables.differences(pages, runs["lorgnette-float32"], runs["transformers"])
        print("\nlorgnette-float32 against transformers:", "; ".join(differences) or "every token is equal.")
        return 1 if differences else 0
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
