"""`lorgnette convert`: PDFs and images to Markdown."""

import argparse
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorgnette.core.errors import InputError
from lorgnette.documents import DEFAULT_MODEL
from lorgnette.documents.selection import Selection

if TYPE_CHECKING:
    from lorgnette.documents.job import Page
    from lorgnette.documents.sources import Source


def register(commands: "argparse._SubParsersAction[Any]") -> None:
    summary = "Convert PDFs and images to Markdown."
    parser = commands.add_parser("convert", help=summary, description=summary)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="a PDF or an image")
    add("-o", "--output", type=Path, metavar="DIR", help="write DIR/<name>.md for each file (default: print)")
    add("--pages", default="1-", help="pages of each file, like 1-3,7,10- (default: all)")
    add("--model", default=DEFAULT_MODEL, help="a hub id or a folder (default: %(default)s)")
    add("--revision", help="the model's branch, tag or commit on the hub")
    add("--lora", metavar="PATH", help="a LoRA adapter's folder or hub id")
    add("--dtype", default="auto", choices=["auto", "float32"], help="auto is fast, float32 exact (default: auto)")
    add("--format", default="md", choices=["md", "doctags"], help="doctags is the model's own markup (default: md)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from lorgnette.cli.report import Report
    from lorgnette.core.options import EngineArgs
    from lorgnette.documents.job import BATCH_PAGES, gather, read_pages
    from lorgnette.documents.output import name_outputs, prepare_folder
    from lorgnette.documents.pdf import PdfReader
    from lorgnette.documents.sources import inspect

    selection = Selection.parse(args.pages)
    loras = None if args.lora is None else {"image": args.lora}
    options = EngineArgs(
        model=args.model, default_mm_loras=loras, revision=args.revision, dtype=args.dtype, max_num_seqs=BATCH_PAGES
    )
    if args.output:
        prepare_folder(args.output)
    with PdfReader() as pdfs:
        sources = [inspect(path, selection, pdfs) for path in args.files]
        report = Report(sources)
        if not report.total:
            return 1
        from lorgnette.llm import Runtime  # only now, since torch takes seconds to import

        start = time.perf_counter()
        runtime = Runtime(options)
        report.say(f"Loaded {args.model} in {time.perf_counter() - start:.1f} s.")
        with report:
            files = gather(sources, report.track(read_pages(runtime, sources, pdfs, args.format)))
            if args.output:
                targets = dict(zip(sources, name_outputs(args.files, args.output, args.format), strict=True))
                for source, pages in files:
                    report.say(_save(targets[source], source, pages))
            else:
                for content in _in_order(sources, files):
                    with report.paused():
                        sys.stdout.buffer.write(content)
                        sys.stdout.buffer.flush()
        report.summarize(runtime.engine.description)
    return 1 if report.problems else 0


def _save(target: Path, source: "Source", pages: Sequence["Page"]) -> str:
    from lorgnette.documents.output import compose, write_whole

    try:
        existed = target.exists()
        if not source.path.exists():
            return f"Wrote nothing for {source.path}, which does not exist."
        if existed and all(page.problems and not page.text for page in pages):
            return f"Kept the existing {target}, since nothing of {source.path} was read."
        write_whole(target, compose(source, pages))
    except OSError as error:
        raise InputError(f"Cannot write {target} ({error.strerror}). Make room, or choose another -o.") from None
    return f"{'Replaced the existing' if existed else 'Wrote'} {target}"


def _in_order(sources: Sequence["Source"], files: Iterable[tuple["Source", list["Page"]]]) -> Iterator[bytes]:
    """One stream has to follow the command line, whichever file finishes first."""
    from lorgnette.documents.output import compose

    ready: dict[Source, bytes] = {}
    done = 0
    for source, pages in files:
        ready[source] = compose(source, pages)
        while done < len(sources) and sources[done] in ready:
            yield (b"\n" if done else b"") + ready.pop(sources[done])
            done += 1
