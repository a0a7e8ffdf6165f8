"""A conversion's progress and summary on stderr."""

import time

from lorgnette.cli.progress import ProgressBar
from lorgnette.documents.job import Conversion
from lorgnette.documents.options import PathLike
from lorgnette.documents.page import Page


class ProgressReport(ProgressBar):
    def __init__(self, conversion: Conversion, batch_pages: int) -> None:
        self.problems: list[str] = []
        self._conversion = conversion
        self._total_pages = sum(len(source.pages) for source in conversion.sources)
        self._clean_pages = 0
        self._began = time.perf_counter()
        super().__init__("Reading pages", self._total_pages, self._count_requests, batch_pages)
        # Bad files are named at once, while stopping to mend a typo costs nothing.
        for source in conversion.sources:
            if source.error is not None:
                self.problems.append(f"{source.path}: {source.error}")
                self.say(f"lorgnette: {self.problems[-1]}")

    def add(self, page: Page) -> None:
        if page.number is None:
            return  # It stands for a bad file, which has been named already.
        place = f"{page.source}, page {page.number}"
        if not page.problems:
            self._clean_pages += 1
        self.problems += [f"{place}: {problem}" for problem in page.problems]
        self.advance(place, page.problems)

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
            self.say(f"{summary} {left_out}".rstrip())
        self.list_problems(self.problems)

    def _count_requests(self) -> tuple[int, int]:
        transcripts = self._conversion.transcripts
        if transcripts is None:
            return 0, 0
        return transcripts.read, transcripts.unread
