"""A conversion's progress and summary on stderr: a bar on a terminal, or a line for each page."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    SpinnerColumn,
    Task,
    TimeElapsedColumn,
)
from rich.text import Text

from lorgnette.documents.job import Conversion
from lorgnette.documents.options import PathLike
from lorgnette.documents.page import Page
from lorgnette.system.notices import printable

_REFRESHES_PER_SECOND = 2  # Each one takes the GIL from the engine.


class ProgressReport:
    def __init__(self, conversion: Conversion, batch_pages: int) -> None:
        self.problems: list[str] = []
        self._conversion = conversion
        self._total_pages = sum(len(source.pages) for source in conversion.sources)
        self._finished_pages = 0
        self._clean_pages = 0
        self._began = time.perf_counter()
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._bar = Progress(
            SpinnerColumn(),
            "Reading pages",
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            _TimeLeftColumn(conversion, batch_pages),
            console=self._console,
            disable=not self._console.is_terminal,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=_REFRESHES_PER_SECOND,
        )
        self._task = self._bar.add_task("", total=self._total_pages)
        # Bad files are named at once, while stopping to mend a typo costs nothing.
        for source in conversion.sources:
            if source.error is not None:
                self.problems.append(f"{source.path}: {source.error}")
                self._say(f"lorgnette: {self.problems[-1]}")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_bar()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Clears the bar for a while, since stdout may be the same terminal."""
        self._stop_bar()
        yield
        self._bar.start()

    def add(self, page: Page) -> None:
        if page.number is None:
            return  # It stands for a bad file, which has been named already.
        place = f"{page.source}, page {page.number}"
        self._finished_pages += 1
        if not page.problems:
            self._clean_pages += 1
        self.problems += [f"{place}: {problem}" for problem in page.problems]
        self._bar.advance(self._task)
        if self._bar.disable or page.problems:
            line = ": ".join([place, *page.problems])
            self._say(f"[{self._finished_pages}/{self._total_pages}] {line}")

    def summarize(self, folder: PathLike | None) -> None:
        transcripts = self._conversion.transcripts
        if transcripts is not None:
            pages = "page" if self._total_pages == 1 else "pages"
            summary = f"Converted {self._clean_pages} of {self._total_pages} {pages}"
            if folder is not None:
                summary += f" into {folder}"
            summary += f" in {time.perf_counter() - self._began:.1f} s"
            if self._conversion.computed_on:
                summary += f" on the {self._conversion.computed_on}"
            summary += "."
            if transcripts.resumed:
                summary += f" An earlier run had finished {transcripts.resumed}."
            left_out = self._conversion.left_out_notice("--{}")
            self._say(f"{summary} {left_out}".rstrip())
        if self.problems:
            self._say("Failed or doubtful:")
            for problem in self.problems:
                self._say(f"  {problem}")

    def _stop_bar(self) -> None:
        if not self._bar.disable:  # A disabled bar would still print an empty line.
            self._bar.stop()

    def _say(self, line: str) -> None:
        self._console.print(printable(line))


class _TimeLeftColumn(ProgressColumn):
    """rich's own estimate would count resumed pages, which take no time."""

    def __init__(self, conversion: Conversion, batch_pages: int) -> None:
        super().__init__()
        self._conversion = conversion
        self._batch_pages = batch_pages

    def render(self, task: Task) -> Text:
        transcripts = self._conversion.transcripts
        if transcripts is None or transcripts.read == 0:
            return Text("")
        # The pages in the batch are half done, on average.
        half_done = min(self._batch_pages, transcripts.unread) / 2
        seconds_per_page = (task.elapsed or 0) / (transcripts.read + half_done)
        seconds_left = seconds_per_page * (transcripts.unread - half_done)
        return Text(f"about {timedelta(seconds=round(seconds_left))} left", "progress.remaining")
