"""What share of a conversion's time goes to reading the text layers and repairing the answers."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import lorgnette
from benchmarks.pages import open_file
from benchmarks.tables import table
from lorgnette.documents import DEFAULT_MODEL
from lorgnette.documents.reconcile.page import reconcile
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.transcript import Transcript


def time_repairs(pages: Sequence[lorgnette.Page], markup: str) -> tuple[float, float]:
    """Gives the seconds for the text layers, and those for the repairs."""
    layer_seconds = 0.0
    repair_seconds = 0.0
    with PdfReader() as pdfs:
        loader = PageLoader(pdfs)
        for page in pages:
            if page.number is None:
                raise SystemExit(f"{page.source}: {'; '.join(page.problems)}")
            source = open_file(page.source, pdfs)
            transcript = Transcript(markup, page.raw, page.rotation)
            start = time.perf_counter()
            loader.text_layer(source, page.number)  # The loader keeps it for the repair.
            middle = time.perf_counter()
            reconcile(transcript, source, page.number, loader, model_text=False)
            layer_seconds += middle - start
            repair_seconds += time.perf_counter() - middle
    return layer_seconds, repair_seconds


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="PDF")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--markup", choices=["doctags", "markdown"], default="doctags")
    args = parser.parse_args(argv)
    start = time.perf_counter()
    pages = list(lorgnette.convert(args.files, model=args.model))
    total = time.perf_counter() - start
    layers, repairs = time_repairs(pages, args.markup)
    rows = [[f"{len(pages)} pages", "Seconds", "Share"]]
    for name, seconds in ("Converting", total), ("Text layers", layers), ("Repairs", repairs):
        rows.append([name, f"{seconds:.2f}", f"{seconds / total:.1%}"])
    print(table(rows))


if __name__ == "__main__":
    main()
