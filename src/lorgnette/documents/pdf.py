"""PDFs, read through a worker process: pdfium is not thread-safe, and a bad page can crash or hang it."""

import json
import math
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self, cast

from PIL import Image

from lorgnette.core.errors import InputError
from lorgnette.documents.witness import Layer

DPI = 144
MAX_SIDE = 2048  # pixels; the model scales a larger page down to this anyway, and a poster would take gigabytes


class PdfReader:
    """Pages count from 0. A failure raises InputError, and the next call gets a fresh worker if it needs one."""

    def __init__(self, time_limit: float = 120, password: str = "") -> None:
        self.time_limit, self._password = time_limit, password
        self.worker: subprocess.Popen[bytes] | None = None
        self._turn, self._left = threading.Lock(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Also fails the calls of other threads, which take turns."""
        self._left = True
        if worker := self.worker:
            worker.kill()
        with self._turn:
            self.close()

    def count(self, path: Path) -> int:
        return int(self._ask(path, want="count")[0]["count"])

    def text(self, path: Path, index: int) -> str:
        """The page's text layer; empty for a scan."""
        return str(self._ask(path, want="text", index=index)[0]["text"])

    def layer(self, path: Path, index: int) -> Layer:
        reply = self._ask(path, want="layer", index=index)[0]
        return Layer(
            reply["pieces"], reply["turn"], [(name, value) for name, value in reply["fields"]]
        )

    def render(self, path: Path, index: int, long_side: int | None = None) -> Image.Image:
        dpi = math.inf if long_side else DPI
        reply, pixels = self._ask(
            path, want="pixels", index=index, dpi=dpi, max_side=long_side or MAX_SIDE
        )
        return Image.frombytes("RGB", tuple(reply["size"]), pixels, "raw", "RGB", reply["stride"])

    def close(self) -> None:
        worker, self.worker = self.worker, None
        if worker is not None:
            with suppress(BrokenPipeError), worker:
                worker.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        if self.worker is None or self.worker.poll() is not None:
            self.close()
            # Not multiprocessing, which would run the user's script again in the child. -P keeps this folder's
            # modules from shadowing others, and a session of its own leaves Ctrl-C to the parent.
            command = [sys.executable, "-P", str(Path(__file__).with_name("pdf_worker.py"))]
            self.worker = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        return self.worker

    def _ask(self, path: Path, **request: Any) -> tuple[dict[str, Any], bytes]:
        with self._turn:
            if self._left:
                raise InputError("the conversion was stopped")
            return self._exchange(self._start(), path, request)

    def _exchange(
        self, worker: subprocess.Popen[bytes], path: Path, request: dict[str, Any]
    ) -> tuple[dict[str, Any], bytes]:
        requests, replies = cast(IO[bytes], worker.stdin), cast(IO[bytes], worker.stdout)
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            worker.kill()  # which ends the read below

        timer = threading.Timer(self.time_limit, expire)
        timer.start()
        try:
            request |= {"path": str(path.absolute()), "password": self._password}
            requests.write(json.dumps(request).encode() + b"\n")
            requests.flush()
            reply = json.loads(replies.readline())
            pixels = replies.read(reply["bytes"])
            if len(pixels) < reply["bytes"]:
                raise EOFError
        except (OSError, EOFError, json.JSONDecodeError):
            self.close()
            cause = f"took more than {self.time_limit:g} s" if expired.is_set() else "crashed"
            raise InputError(
                f"the PDF renderer {cause} on it. Export it again, or as an image"
            ) from None
        except BaseException:
            self.close()  # or the unread reply would answer the next request
            raise
        finally:
            timer.cancel()
            timer.join()
        if expired.is_set():
            self.close()
        if "error" in reply:
            raise InputError(reply["error"])
        return reply, pixels
