"""A job's progress on stderr: a bar on a terminal, and otherwise a line for each item."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Self, TextIO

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

from lorgnette.system.notices import printable

_REFRESHES_PER_SECOND = 2  # Each one takes the GIL from the engine.

# Returns how many requests the model has answered in this run, and how many it has yet to answer.
CountRequests = Callable[[], tuple[int, int]]


class ProgressBar:
    def __init__(self, title: str, total: int, count: CountRequests, batch_size: int) -> None:
        self._total = total
        self._finished = 0
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._bar = Progress(
            SpinnerColumn(),
            title,
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            _TimeLeftColumn(count, batch_size),
            console=self._console,
            disable=not self._console.is_terminal,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=_REFRESHES_PER_SECOND,
        )
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def show(self, stdout: TextIO, content: bytes) -> None:
        """Clears the bar while it writes, since stdout may be the same terminal."""
        self._stop()
        stdout.buffer.write(content)
        stdout.buffer.flush()
        self._bar.start()

    def advance(self, place: str, problems: Sequence[str] = ()) -> None:
        self._finished += 1
        self._bar.advance(self._task)
        if self._bar.disable or problems:
            self.say(f"[{self._finished}/{self._total}] {': '.join([place, *problems])}")

    def say(self, line: str) -> None:
        self._console.print(printable(line))

    def list_problems(self, problems: Sequence[str]) -> None:
        if problems:
            self.say("Failed or doubtful:")
        for problem in problems:
            self.say(f"  {problem}")

    def _stop(self) -> None:
        if not self._bar.disable:  # A disabled bar would still print an empty line.
            self._bar.stop()


class _TimeLeftColumn(ProgressColumn):
    """rich's own estimate would count resumed pages, which take no time."""

    def __init__(self, count: CountRequests, batch_size: int) -> None:
        super().__init__()
        self._count = count
        self._batch_size = batch_size

    def render(self, task: Task) -> Text:
        answered, unanswered = self._count()
        if answered == 0:
            return Text("")
        # The requests in the batch are half done, on average.
        half_done = min(self._batch_size, unanswered) / 2
        seconds_each = (task.elapsed or 0) / (answered + half_done)
        seconds_left = seconds_each * (unanswered - half_done)
        return Text(f"about {timedelta(seconds=round(seconds_left))} left", "progress.remaining")
