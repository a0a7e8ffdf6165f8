"""Reads the pages of many files in one batch, on an engine in this process."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import TYPE_CHECKING

from lorgnette.documents.pdf import PdfReader
from lorgnette.documents.reading import Reading, advance, failure, read_page
from lorgnette.documents.sources import Source
from lorgnette.documents.transcript import Transcript

if TYPE_CHECKING:
    from lorgnette.core.outputs import RequestOutput
    from lorgnette.runtime import Runtime

Task = tuple[Source, int]  # a page's number


def transcribe(
    runtime: "Runtime", tasks: Iterable[Task | None], pdfs: PdfReader, prompt: str = ""
) -> Iterator[tuple[Task, Transcript]]:
    """Yields every page once, as it finishes. A page is rendered only when the engine has a seat for it.

    Among `tasks`, None says that there is none for now. It ends the batch only if nothing is running.
    """
    engine, pending, ids = runtime.engine, iter(tasks), map(str, count())
    running: dict[str, tuple[Task, Reading]] = {}
    while True:
        ready: list[tuple[Task, Reading, RequestOutput | None]] = []
        if running:
            ready += [(*running.pop(output.request_id), output) for output in engine.step()]
        if len(running) + len(ready) < engine.scheduler.limits.sequences and (
            task := next(pending, None)
        ):
            ready.append((task, read_page(runtime.frontend, *task, pdfs, prompt=prompt), None))
        if not (ready or running):
            return
        for task, reading, output in ready:
            if isinstance(step := advance(reading, output), Transcript):
                yield task, step
                continue
            try:
                engine.add(runtime.prepare([step])[0].build(name := next(ids)))
            except Exception as error:
                yield task, failure(runtime.frontend, error)
            else:
                running[name] = task, reading
