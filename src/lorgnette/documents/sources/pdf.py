"""Reads PDFs through child processes, since pdfium is not thread-safe and can crash or hang."""

import queue
from pathlib import Path
from typing import Any, Self

from PIL import Image

from lorgnette.core.errors import InputError, OptionError
from lorgnette.core.limits import Limits
from lorgnette.documents.elements import Box, Span
from lorgnette.documents.sources.contents import Bookmark, Contents
from lorgnette.documents.sources.text_layer import FormField, Note, TextLayer, Word
from lorgnette.system.channel import PAYLOAD
from lorgnette.system.worker import Json, RestartingWorker, WorkerError, WorkerTimeoutError


class PdfReader:
    """Pages count from 0. A failure raises InputError, and costs only that call.

    Up to `processes` threads are served at once, and further ones wait.
    """

    def __init__(
        self, timeout: float = Limits.render_seconds, password: str = "", processes: int = 1
    ) -> None:
        self.timeout = timeout
        self._password = password
        self._closed = False
        module = "lorgnette.documents.sources.pdf_worker"
        self.workers = [RestartingWorker(module) for _ in range(processes)]
        # This is a stack, so that a process is started only when the others are busy.
        self._idle: queue.LifoQueue[RestartingWorker] = queue.LifoQueue()
        for worker in self.workers:
            self._idle.put(worker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Ends the processes, which also fails the calls that other threads are making."""
        self._closed = True
        for worker in self.workers:
            worker.close()

    def count_pages(self, path: Path) -> int:
        return int(self._call(path, {"want": "count"})["count"])

    def text_layer(self, path: Path, index: int) -> TextLayer:
        reply = self._call(path, {"want": "text_layer", "index": index})
        return TextLayer(
            words=list(map(_word, reply["words"])),
            graphics=Image.frombytes("L", tuple(reply["size"]), reply[PAYLOAD]),
            text=reply["text"],
            rotation=reply["rotation"],
            fields=[
                FormField(name, value, Box(*box), *rest)
                for name, value, box, *rest in reply["fields"]
            ],
            problems=reply["problems"],
            notes=[Note(kind, text, Box(*box), icon) for kind, text, box, icon in reply["notes"]],
        )

    def contents(self, path: Path) -> Contents:
        reply = self._call(path, {"want": "contents"})
        return Contents([Bookmark(*fields) for fields in reply["bookmarks"]], reply["attachments"])

    def pinned_files(self, path: Path, index: int) -> list[str]:
        """The names of the attachments that are pinned to a page."""
        return list(self._call(path, {"want": "pinned_files", "index": index})["names"])

    def attachment(self, path: Path, index: int | None, position: int) -> bytes:
        """One of those that are pinned to the page at `index`, or with None, to no page."""
        reply = self._call(path, {"want": "attachment", "index": index, "position": position})
        return bytes(reply.get(PAYLOAD, b""))

    def render(self, path: Path, index: int, long_side: int | None = None) -> Image.Image:
        """`pdfium_scale.py` chooses the size. An ordinary page gets `long_side`, if given."""
        reply = self._call(path, {"want": "pixels", "index": index, "long_side": long_side})
        size = (reply["width"], reply["height"])
        return Image.frombytes("RGB", size, reply[PAYLOAD], "raw", "RGB", reply["stride"])

    def _call(self, path: Path, request: Json) -> Json:
        request |= {"path": str(path.absolute()), "password": self._password}
        worker = self._idle.get()
        try:
            reply = worker.call(request, self.timeout)
        except WorkerError as error:
            if self._closed:
                raise InputError("the conversion was stopped") from None
            cause = "crashed"
            if isinstance(error, WorkerTimeoutError):
                cause = f"took more than {self.timeout:g} s"
            raise InputError(
                f"the PDF renderer {cause} on it. Export it again, or as an image"
            ) from None
        finally:
            self._idle.put(worker)
        if reply.get("locked") and self._password:
            raise OptionError("the password does not open this PDF. Check {option}", "password")
        if reply.get("locked"):
            raise OptionError(
                "the PDF is locked with a password. Give it with {option}", "password"
            )
        if "error" in reply:
            raise InputError(reply["error"])
        return reply


def _word(fields: list[Any]) -> Word:
    """JSON has made a list of each tuple."""
    word = Word(*fields)
    return word._replace(box=Box(*word.box), spans=tuple(Span(*span) for span in word.spans))
