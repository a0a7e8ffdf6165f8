"""A conversion's progress and summary, on stderr: a bar on a terminal, a line a page in a log."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

from lorgnette.documents.page import Page
from lorgnette.documents.sources import Source


class Report:
    def __init__(self, sources: Sequence[Source]) -> None:
        self.total = sum(len(source.pages) for source in sources)
        self.problems = [f"{source.path}: {source.problem}" for source in sources if source.problem]
        self.clean_pages = 0
        self.seconds = 0.0
        self.console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self.bar = Progress(
            *(
                SpinnerColumn(),
                "Reading pages",
                BarColumn(),
                MofNCompleteColumn(),
                TimeElapsedColumn(),
            ),
            console=self.console,
            disable=not self.console.is_terminal,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,  # each refresh takes the GIL from the engine
        )
        for problem in self.problems:  # now, while stopping to mend a typo costs nothing
            self.say(f"lorgnette: {problem}")

    def __enter__(self) -> Self:
        self.bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Clears the bar, for stdout may be the same terminal."""
        self.__exit__()
        yield
        self.bar.start()

    def say(self, line: str) -> None:
        self.console.print(line)

    def track(self, pages: Iterable[Page]) -> None:
        start = time.perf_counter()
        task = self.bar.add_task("", total=self.total)
        for done, page in enumerate((page for page in pages if page.number), 1):
            self.problems += [
                f"{page.source}, page {page.number}: {problem}" for problem in page.problems
            ]
            self.clean_pages += not page.problems
            self.seconds = time.perf_counter() - start
            self.bar.advance(task)
            if self.bar.disable or page.problems:
                note = "".join(f": {problem}" for problem in page.problems)
                self.say(f"[{done}/{self.total}] {page.source}, page {page.number}{note}")

    def summarize(self, compute_path: str, resumed: int, folder: Path | None) -> None:
        if self.total:
            self.say(
                f"Converted {self.clean_pages} of {self.total} page{'s' * (self.total != 1)}"
                f"{f' into {folder}' if folder else ''} in {self.seconds:.1f} s on the {compute_path}."
                + (f" An earlier run had finished {resumed}." if resumed else "")
            )
        if self.problems:
            self.say("\n  ".join(["Failed or doubtful:", *self.problems]))
