"""Gets each page's transcript: from the record if it is there, and otherwise from the model."""

from collections.abc import Callable, Sequence

from lorgnette.documents.pipeline import PageResults, PageTask
from lorgnette.documents.record import Record
from lorgnette.documents.sources.source import Source
from lorgnette.documents.transcript import Transcript


class Transcripts:
    """Pages finish in any order, and wait in the record until they are asked for.

    Files with the same content are read once.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        record: Record,
        fingerprint: str,
        read_pages: Callable[[list[PageTask]], PageResults],
    ) -> None:
        """`read_pages` is called only when a page is missing, so a finished job loads no model."""
        self._sources = sources
        self._record = record
        self._fingerprint = fingerprint
        self._read_pages = read_pages
        self._results: PageResults | None = None
        self._changed: set[Source] = set()  # files that were saved again while the job ran
        self.unread = len(self._unread_tasks())  # distinct pages that the model has yet to read
        distinct_pages = {source.digest: len(source.pages) for source in sources}
        self.resumed = sum(distinct_pages.values()) - self.unread  # by an earlier run
        self.read = 0  # in this run

    def get(self, source: Source, number: int) -> Transcript:
        """Runs the model until this page is in the record. That is what drives a conversion."""
        while (transcript := self._recorded(source, number)) is None:
            self._record_next_result()
        return transcript

    def close(self) -> None:
        if self._results is not None:
            self._results.close()

    def _record_next_result(self) -> None:
        if self._results is None:
            self._results = self._read_pages(self._unread_tasks())
        result = next(self._results, None)
        if result is None:
            # A file that changed was to stand in for its copies, so now one of those is read.
            self._results = None
            return
        source, number = result.task
        key = self._key(source)
        if result.transcript.failed and source.has_changed():
            self._changed.add(source)
            key = self._key_of_failure(source)
        self._record.put_page(key, number, result.transcript)
        self.read += 1
        self.unread = max(0, self.unread - 1)

    def _recorded(self, source: Source, number: int) -> Transcript | None:
        transcript = self._record.get_page(self._key(source), number)
        if transcript is None and source in self._changed:
            return self._record.get_page(self._key_of_failure(source), number)
        return transcript

    def _unread_tasks(self) -> list[PageTask]:
        first_with_content: dict[str, Source] = {}
        for source in self._sources:
            if source not in self._changed:
                first_with_content.setdefault(source.digest, source)
        tasks = []
        for source in first_with_content.values():
            for number in source.pages:
                if not self._record.has_page(self._key(source), number):
                    tasks.append(PageTask(source, number))
        return tasks

    def _key(self, source: Source) -> str:
        return f"{self._fingerprint}:{source.digest}"

    def _key_of_failure(self, source: Source) -> str:
        """The failure of a file that changed must not be given to its unchanged copies."""
        return f"{self._key(source)}:{source.path!a}"
