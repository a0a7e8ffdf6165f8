"""Converts the same pages with lorgnette, transformers and llama-server, and compares them."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import engines, tables
from benchmarks.flags import parse_with_engine_flags
from benchmarks.job import Job, Run
from benchmarks.machine import cpu_name
from benchmarks.pages import Page, load_pages, save_pngs

ENGINES = ["lorgnette", "lorgnette-float32", "lorgnette-cuda", "transformers", "llama"]


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convert", description=__doc__)
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="PDFs or images; every page is converted",
    )
    parser.add_argument(
        "--engines",
        help=f"some of {','.join(ENGINES)} (default: all that can run here, except float32)",
    )
    parser.add_argument(
        "--save",
        type=Path,
        metavar="DIR",
        help="keep each engine's tokens, text and timings as DIR/<engine>.json",
    )
    parser.add_argument(
        "--llama-slots", type=int, default=1, help="pages that llama-server reads at once"
    )
    args = parse_with_engine_flags(parser, argv)
    if args.engines:
        args.engines = args.engines.split(",")
    else:
        args.engines = _default_engines(has_llama=bool(args.llama_command))
    for engine in args.engines:
        if engine not in ENGINES:
            parser.error(f"unknown engine {engine!r}; choose from {', '.join(ENGINES)}")
    if "llama" in args.engines and not args.llama_command:
        parser.error("llama needs --llama-server, --gguf and --mmproj")
    if args.llama_slots < 1:
        parser.error("--llama-slots must be at least 1")
    return args


def _default_engines(has_llama: bool) -> list[str]:
    names = ["lorgnette"]
    if torch.cuda.is_available():
        names.append("lorgnette-cuda")
    names.append("transformers")
    if has_llama:
        names.append("llama")
    return names


def run_engines(args: argparse.Namespace, pages: list[Page]) -> dict[str, Run]:
    runs = {}
    with tempfile.TemporaryDirectory() as scratch:
        results_folder = args.save or Path(scratch)
        results_folder.mkdir(parents=True, exist_ok=True)
        pngs = save_pngs([page.image for page in pages], Path(scratch))
        for engine in args.engines:
            job = Job(
                engine=engine,
                model=args.model,
                files=pngs,
                threads=args.threads,
                max_tokens=args.max_tokens,
                llama_command=args.llama_command,
                llama_slots=args.llama_slots,
            )
            print(f"Running {engine}...", file=sys.stderr)
            run = engines.run_in_new_process(job, results_folder / f"{engine}.json")
            print(f"{engine} took {run.seconds / len(pages):.2f} s a page.", file=sys.stderr)
            runs[engine] = run
    return runs


def print_report(args: argparse.Namespace, pages: list[Page], runs: dict[str, Run]) -> None:
    limit = f", cut at {args.max_tokens} tokens" if args.max_tokens else ""
    print(f"{cpu_name()}, {args.threads} threads. {args.model}. Pages: {len(pages)}{limit}.\n")
    for engine, run in runs.items():
        print(f"- {engine}: {run.description}")
    print(f"\n{tables.summary(pages, runs)}")
    print(f"\n{tables.by_page(pages, runs)}")

    prompt_lengths = set()
    for run in runs.values():
        prompt_lengths.add(tuple(answer.prompt_tokens for answer in run.answers))
    if len(prompt_lengths) > 1:
        print(
            "\nThe engines' prompts differ in length; see the table above. "
            "lorgnette's counts include its retries."
        )


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if float32 and transformers both ran and their tokens differ."""
    args = parse_args(argv)
    pages = load_pages(args.files)
    runs = run_engines(args, pages)
    print_report(args, pages, runs)
    if "lorgnette-float32" not in runs or "transformers" not in runs:
        return 0
    differences = tables.differences(pages, runs["lorgnette-float32"], runs["transformers"])
    verdict = "; ".join(differences) or "every token is equal."
    print(f"\nlorgnette-float32 against transformers: {verdict}")
    return 1 if differences else 0


if __name__ == "__main__":
    raise SystemExit(main())
