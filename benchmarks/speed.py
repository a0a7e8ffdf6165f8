"""lorgnette's speed beside an earlier release, its peers and the machine's limits, in one run."""

import argparse
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import report, startup, workloads
from benchmarks.machine import cpu_name
from benchmarks.pages import load_pages
from benchmarks.results import VERSION, DraftResults, SpeedResults
from benchmarks.rounds import Rounds, check_engines
from benchmarks.speed_flags import parse_args

_DOCS = Path(__file__).parents[1] / "docs"


def measure_speed(args: argparse.Namespace) -> Iterator[SpeedResults]:
    """Yields the results so far after every round."""
    with tempfile.TemporaryDirectory() as scratch:
        planned = workloads.plan(args, Path(scratch))
        check_engines(planned)
        startup_seconds = None
        if any(choice.name == "pdfs" for choice in args.workloads):
            startup_seconds = startup.measure(str(args.alone), args.model, args.rounds)
        rounds = Rounds(planned, args.threads, Path(scratch))
        for count in range(1, args.rounds + 1):
            rounds.run_next()
            best_of = "One round." if count == 1 else f"The best of {count} rounds."
            yield SpeedResults(
                version=VERSION,
                setting=f"{_setting(args)} {best_of}",
                peaks=rounds.peaks,
                startup=startup_seconds,
                rows=rounds.rows(),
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
    return DraftResults(version=VERSION, setting=_setting(args), drafts=cases)


def _setting(args: argparse.Namespace) -> str:
    setting = f"{cpu_name()}, {args.threads} threads"
    if args.drafts or any(choice.name not in workloads.SHAPES for choice in args.workloads):
        setting = f"{args.model} on {setting}"
    if args.max_tokens:
        setting += f", cut at {args.max_tokens} tokens"
    if args.shape_size:
        width, height = args.shape_size
        setting += f", the shapes at {width} by {height} pixels"
    return f"{setting}."


def _save(results: SpeedResults | DraftResults, path: Path | None) -> None:
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results, indent=1))


def _load(path: Path) -> SpeedResults | DraftResults:
    try:
        results = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise SystemExit(f"{path}: {error}. Name a file that --save wrote.") from None
    if not isinstance(results, dict) or results.get("version") != VERSION:
        raise SystemExit(f"{path} is not in version {VERSION} of --save's format. Measure again.")
    return results


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if the engines did not do the same work, or a draft changed an answer."""
    args = parse_args(argv, __doc__)
    if args.load:
        results = _load(args.load)
        _save(results, args.save)
    elif args.drafts:
        results = measure_drafts(args)
        _save(results, args.save)
    else:
        for results in measure_speed(args):
            _save(results, args.save)

    if "drafts" in results:
        if args.docs:
            raise SystemExit("--docs cannot go with the results of --drafts. Leave it out.")
        print(report.drafts(results))
        all_identical = all(case["identical"] for case in results["drafts"].values())
        return 0 if all_identical else 1
    print(report.summary(results))
    print()
    print(report.details(results))
    if args.docs:
        report.write_docs(results, _DOCS)
    same_work = not any(row["differences"] for row in results["rows"])
    return 0 if same_work else 1


if __name__ == "__main__":
    raise SystemExit(main())
