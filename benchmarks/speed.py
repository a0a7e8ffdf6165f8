"""lorgnette's speed beside llama-server's and the machine's own limits, in one run."""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks import convert, limits, report, startup
from benchmarks.flags import parse_with_shared
from benchmarks.job import TEXT_CONTEXT, TRIALS, Answer, Job, Run
from benchmarks.machine import cpu_name
from benchmarks.pages import Page, load_pages
from benchmarks.scoring import word_f1


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help="PDFs with a text layer")
    add(
        "--alone",
        type=Path,
        metavar="FILE",
        help="the one of them to time by itself too (default: the first)",
    )
    add(
        "--drafts",
        action="store_true",
        help="instead, decode that file's first page with right and wrong drafts",
    )
    add("--save", type=Path, metavar="JSON", help="keep the results")
    add("--load", type=Path, metavar="JSON", help="report saved results, and time nothing")
    add(
        "--docs",
        action="store_true",
        help="rewrite the table in docs/performance.md, and docs/speed.svg",
    )
    args = parse_with_shared(parser)
    if bool(args.files) == bool(args.load):
        parser.error("give either PDFs or --load")
    if args.docs and (args.drafts or not (args.load or args.llama_server)):
        parser.error("--docs needs llama-server or --load, and cannot go with --drafts")
    args.files = list(dict.fromkeys(path.absolute() for path in args.files))
    args.alone = args.alone.absolute() if args.alone else next(iter(args.files), None)
    if args.files and args.alone not in args.files:
        parser.error("--alone must be one of the files")
    return args


def _side(
    seconds: float, answers: list[Answer], texts: list[str], pages: list[Page]
) -> dict[str, Any]:
    scores = [word_f1(text, page.text_layer) for text, page in zip(texts, pages, strict=True)]
    scores = [score for score in scores if score is not None]
    tokens = sum(len(answer.token_ids) for answer in answers)
    return {"seconds": seconds, "tokens": tokens, "f1": fmean(scores) if scores else None}


def compare(args: argparse.Namespace, files: dict[Path, list[Page]]) -> dict[str, Any]:
    pages = [page for each in files.values() for page in each]
    own = [
        index for index, page in enumerate(pages) if any(page is each for each in files[args.alone])
    ]
    peaks, job = (
        limits.peaks(args.threads),
        Job("", args.model, [], args.threads, args.max_tokens, args.llama, 1),
    )
    launch = startup.measure(str(args.alone), args.model, TRIALS)
    with tempfile.TemporaryDirectory() as scratch:

        def run(engine: str, paths: list[Path]) -> Run:
            found = convert.measure(
                replace(job, engine=engine, images=list(map(str, paths))), Path(scratch, "run.json")
            )
            print(f"{engine}, {len(paths)} files: {found.seconds:.2f} s.", file=sys.stderr)
            # On a shared machine the peaks come and go, and too low a one would flatter every share.
            peaks.update(
                {
                    name: max(rate, peaks.get(name, 0))
                    for name, rate in limits.peaks(args.threads).items()
                }
            )
            return found

        pngs = [Path(scratch, f"{index + 1}.png") for index in range(len(pages))]
        for page, path in zip(pages, pngs, strict=True):
            page.image.save(path, compress_level=1)
        images, pdfs = run("product", pngs), run("product", args.files)
        alone = run("product", [args.alone]) if len(files) > 1 else pdfs
        text = run("product-text", [])
        llama_text, llama = (
            (run("llama-text", []), run("llama", pngs)) if args.llama_server else (None, None)
        )

    def row(name: str, ours: Run, theirs: Run | None, indices: list[int]) -> dict[str, Any]:
        read, peer = [pages[index] for index in indices], None
        if theirs:
            answers = [theirs.answers[index] for index in indices] or theirs.answers
            texts = [answer.text for answer in answers] if read else []
            peer = _side(sum(answer.seconds for answer in answers), answers, texts, read)
        return {
            "name": name,
            "ours": _side(ours.seconds, ours.answers, ours.pages, read),
            "llama": peer,
            "passes": len(ours.answers),
            "shares": limits.shares(ours, peaks) if peaks else {},
            **{key: getattr(ours, key) for key in ("stages", "counts", "flags", "pages")},
        }

    every, count = list(range(len(pages))), f"{len(pages)} page{'s' * (len(pages) > 1)}"
    return {
        "engines": {"lorgnette": images.description, "llama.cpp": llama and llama.description},
        "peaks": peaks,
        "startup": launch,
        "differing": [
            page.name for page, a, b in zip(pages, images.pages, pdfs.pages, strict=True) if a != b
        ],
        "rows": [
            row(f"{count} as images", images, llama, every),
            row(f"{count} as PDFs with their text layer", pdfs, llama, every),
            row("One PDF alone", alone, llama, own),
            row(f"Decoding text at {TEXT_CONTEXT:,} tokens, no drafts", text, llama_text, []),
        ],
    }


def measure(args: argparse.Namespace) -> dict[str, Any]:
    files = {path: load_pages([path]) for path in args.files}
    limit = f", cut at {args.max_tokens} tokens" if args.max_tokens else ""
    results = {"setting": f"{args.model} on {cpu_name()}, {args.threads} threads{limit}."}
    if not args.drafts:
        return results | compare(args, files)
    from benchmarks import drafts

    page = files[args.alone][0]
    others = [
        other for each in files.values() for other in each if other is not page and other.text_layer
    ]
    if not (page.text_layer and others):
        raise SystemExit("--drafts needs a text layer on that page and on one other.")
    return results | {
        "drafts": drafts.measure(args.model, page, others[0], args.threads, args.max_tokens)
    }


def main() -> int:
    args = parse()
    results = json.loads(args.load.read_text()) if args.load else measure(args)
    if args.save:
        args.save.parent.mkdir(parents=True, exist_ok=True)
        args.save.write_text(json.dumps(results, indent=1))
    if "drafts" in results:
        print(results["setting"], report.drafts(results["drafts"]), sep="\n\n")
        return 0 if all(case["identical"] for case in results["drafts"].values()) else 1
    print(report.summary(results), report.details(results), sep="\n\n")
    if args.docs:
        report.write_docs(results, Path(__file__).parents[1] / "docs")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
