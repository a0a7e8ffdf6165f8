"""lorgnette's speed beside llama-server's and the machine's own limits, in one run."""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import engines, limits, report, startup
from benchmarks.flags import parse_with_engine_flags
from benchmarks.job import TEXT_PROMPT_TOKENS, TRIALS, Answer, Job, Run
from benchmarks.machine import cpu_name
from benchmarks.pages import Page, load_pages, save_pngs
from benchmarks.results import DraftResults, EngineResult, SpeedResults, Workload
from benchmarks.scoring import mean_word_f1

_DOCS = Path(__file__).parents[1] / "docs"


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "files", nargs="*", type=Path, metavar="FILE", help="PDFs with a text layer"
    )
    parser.add_argument(
        "--alone",
        type=Path,
        metavar="FILE",
        help="the one of them that is also timed by itself (default: the first)",
    )
    parser.add_argument(
        "--drafts",
        action="store_true",
        help="instead, decode that file's first page with right and wrong drafts",
    )
    parser.add_argument("--save", type=Path, metavar="JSON", help="keep the results")
    parser.add_argument(
        "--load", type=Path, metavar="JSON", help="report saved results, and time nothing"
    )
    parser.add_argument(
        "--docs",
        action="store_true",
        help="rewrite the table in docs/performance.md, and docs/speed.svg",
    )
    args = parse_with_engine_flags(parser, argv)
    if bool(args.files) == bool(args.load):
        parser.error("give either PDFs or --load")
    if args.docs and args.drafts:
        parser.error("--docs cannot go with --drafts")
    if args.docs and not args.load and not args.llama_command:
        parser.error("--docs needs llama-server or --load")
    if args.files:
        args.files = list(dict.fromkeys(path.absolute() for path in args.files))
        args.alone = (args.alone or args.files[0]).absolute()
        if args.alone not in args.files:
            parser.error("--alone must be one of the files")
    return args


class _Runner:
    """Runs the engines one after another, and measures the machine's peaks between them."""

    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.peaks = limits.measure_peaks(args.threads)
        self._args = args
        self._result_file = scratch / "run.json"

    def run(self, engine: str, files: Sequence[Path | str] = ()) -> Run:
        args = self._args
        job = Job(
            engine=engine,
            model=args.model,
            files=[str(file) for file in files],
            threads=args.threads,
            max_tokens=args.max_tokens,
            llama_command=args.llama_command,
        )
        run = engines.run_in_new_process(job, self._result_file)
        print(f"{engine}, {len(files)} files: {run.seconds:.2f} s.", file=sys.stderr)
        # A shared machine's peaks vary, and one that is too low would inflate every share of it.
        for name, rate in limits.measure_peaks(args.threads).items():
            self.peaks[name] = max(rate, self.peaks.get(name, 0))
        return run


def measure_speed(args: argparse.Namespace) -> SpeedResults:
    pages = []
    alone = slice(0)  # where the pages of `args.alone` are among all pages
    for path in args.files:
        start = len(pages)
        pages += load_pages([path])
        if path == args.alone:
            alone = slice(start, len(pages))

    startup_seconds = startup.measure(str(args.alone), args.model, TRIALS)
    llama_answers = []
    llama_text_answers = []
    with tempfile.TemporaryDirectory() as scratch:
        runner = _Runner(args, Path(scratch))
        pngs = save_pngs([page.image for page in pages], Path(scratch))
        images_run = runner.run("lorgnette", pngs)
        pdfs_run = runner.run("lorgnette", args.files)
        alone_run = pdfs_run
        if len(args.files) > 1:
            alone_run = runner.run("lorgnette", [args.alone])
        text_run = runner.run("lorgnette-text")
        descriptions = {"lorgnette": images_run.description}
        if args.llama_command:
            llama_text_answers = runner.run("llama-text").answers
            # llama-server reads one page at a time and takes no PDFs, so one run serves three rows.
            llama_run = runner.run("llama", pngs)
            llama_answers = llama_run.answers
            descriptions["llama.cpp"] = llama_run.description

    differing = []
    for page, as_image, as_pdf in zip(pages, images_run.answers, pdfs_run.answers, strict=True):
        if as_image.text != as_pdf.text:
            differing.append(page.name)

    peaks = runner.peaks
    page_count = "1 page" if len(pages) == 1 else f"{len(pages)} pages"
    images_name = f"{page_count} as images"
    pdfs_name = f"{page_count} as PDFs with their text layer"
    text_name = f"Decoding text at {TEXT_PROMPT_TOKENS:,} tokens, no drafts"
    return SpeedResults(
        setting=_setting(args),
        engines=descriptions,
        peaks=peaks,
        startup=startup_seconds,
        differing=differing,
        rows=[
            _workload(images_name, images_run, llama_answers, pages, peaks),
            _workload(pdfs_name, pdfs_run, llama_answers, pages, peaks),
            _workload("One PDF alone", alone_run, llama_answers[alone], pages[alone], peaks),
            _workload(text_name, text_run, llama_text_answers, [], peaks),
        ],
    )


def _workload(
    name: str, ours: Run, llama_answers: list[Answer], pages: list[Page], peaks: limits.Peaks
) -> Workload:
    """`llama_answers` is empty if llama-server did not run, and `pages` for the text request."""
    llama = None
    if llama_answers:
        llama_seconds = sum(answer.seconds for answer in llama_answers)
        llama = _engine_result(llama_seconds, llama_answers, pages)
    return Workload(
        name=name,
        ours=_engine_result(ours.seconds, ours.answers, pages),
        llama=llama,
        passes=len(ours.passes),
        stages=ours.stages,
        shares=limits.shares(ours, peaks) if peaks else {},
        counts=ours.counts,
        flags=ours.flags,
        pages=[answer.text for answer in ours.answers] if pages else [],
    )


def _engine_result(seconds: float, answers: list[Answer], pages: list[Page]) -> EngineResult:
    return EngineResult(
        seconds=seconds,
        tokens=sum(len(answer.token_ids) for answer in answers),
        f1=mean_word_f1(answers, pages) if pages else None,
    )


def measure_drafts(args: argparse.Namespace) -> DraftResults:
    # This imports torch, which would only take memory while the other engines are being timed.
    from benchmarks import drafts

    pages_by_file = {path: load_pages([path]) for path in args.files}
    page = pages_by_file[args.alone][0]
    other_pages = []
    for pages in pages_by_file.values():
        other_pages += [other for other in pages if other is not page and other.text_layer]
    if not page.text_layer or not other_pages:
        raise SystemExit("--drafts needs a text layer on that page and on one other.")
    cases = drafts.measure(args.model, page, other_pages[0], args.threads, args.max_tokens)
    return DraftResults(setting=_setting(args), drafts=cases)


def _setting(args: argparse.Namespace) -> str:
    limit = f", cut at {args.max_tokens} tokens" if args.max_tokens else ""
    return f"{args.model} on {cpu_name()}, {args.threads} threads{limit}."


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a draft changed an answer."""
    args = parse_args(argv)
    if args.load:
        results = json.loads(args.load.read_text())
    elif args.drafts:
        results = measure_drafts(args)
    else:
        results = measure_speed(args)
    if args.save:
        args.save.parent.mkdir(parents=True, exist_ok=True)
        args.save.write_text(json.dumps(results, indent=1))

    if "drafts" in results:
        print(report.drafts(results))
        all_identical = all(case["identical"] for case in results["drafts"].values())
        return 0 if all_identical else 1
    print(report.summary(results))
    print()
    print(report.details(results))
    if args.docs:
        report.write_docs(results, _DOCS)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
