"""The parent's side: starts the engine process, hands its outputs to coroutines, and notices when it fails."""

import asyncio
import itertools
import logging
import queue
import shutil
import tempfile
import threading
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lorgnette.core.errors import EngineError
from lorgnette.core.limits import Limits
from lorgnette.core.options import EngineArgs
from lorgnette.core.outputs import RequestOutput
from lorgnette.engine.request import Request
from lorgnette.process.messages import Abort, Load, Ready, Report, failed
from lorgnette.system.channel import cause_of_death, spawn

log = logging.getLogger(__name__)


class _Inbox:
    """Joins what its reader has not yet taken, so that a slow reader delays nobody and costs one answer's memory."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._held: RequestOutput | Exception | None = None
        self._filled = asyncio.Event()

    def put(self, item: RequestOutput | Exception) -> None:
        if isinstance(self._held, RequestOutput):
            if self._held.finished:  # a whole answer stands, whatever becomes of the engine
                return
            if isinstance(item, RequestOutput):
                item = self._held.joined(item)
        self._held = item
        self._filled.set()

    async def get(self) -> RequestOutput:
        await self._filled.wait()
        self._filled.clear()
        item, self._held = self._held, None
        if not isinstance(item, RequestOutput):
            raise item or EngineError()
        return item


class EngineClient:
    def __init__(self, args: EngineArgs) -> None:
        """Returns at once, while the model loads. `wait` must follow."""
        self.scratch = Path(tempfile.mkdtemp(prefix="lorgnette-"))
        self.failure: EngineError | None = None
        self.report = Report()  # the latest
        self._patience = Limits.of(args.limits).step_seconds
        self._ids = map(str, itertools.count())  # a caller's own may repeat
        self._inboxes: dict[str, _Inbox] = {}
        self._loads: dict[str, Future[bytes]] = {}
        self._lock = (
            threading.Lock()
        )  # so that nobody starts to wait after the failure has been announced
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=job, daemon=True) for job in (self._receive, self._send)
        ]
        self.process, self._channel = spawn("lorgnette.process.worker", self.scratch)
        self._channel.send(args)

    def wait(self) -> Ready:
        try:
            answer = self._channel.receive()
        except (EOFError, OSError):
            raise EngineError(f"The engine {cause_of_death(self.process)}") from None
        if not isinstance(answer, Ready):
            raise answer
        self._channel.connection.settimeout(self._patience)
        for thread in self._threads:
            thread.start()
        return answer

    async def generate(self, request: Request) -> AsyncGenerator[RequestOutput, None]:
        """Yields what is new, until the request ends. Leaving early aborts it. `request.id` is only echoed."""
        key, inbox = next(self._ids), _Inbox()
        with self._lock:
            self.check()
            self._inboxes[key] = inbox
        self._outbox.put(replace(request, id=key))
        name, text, ids = request.id, request.prompt.text, request.prompt.token_ids
        del request  # and its pixels
        finished = False
        try:
            while not finished:
                output = await inbox.get()
                finished = output.finished
                yield replace(output, request_id=name, prompt=text, prompt_token_ids=ids)
        finally:
            del self._inboxes[key]
            if not finished:
                self._outbox.put(Abort(key))

    def load(self, folders: Sequence[Path], *, afresh: bool = False) -> "Future[bytes]":
        """The adapter's vision digest, or an InputError."""
        token, future = next(self._ids), Future[bytes]()
        future.set_running_or_notify_cancel()
        with self._lock:
            self.check()
            self._loads[token] = future
        self._outbox.put(Load(token, tuple(folders), afresh))
        return future

    def check(self) -> None:
        if self.failure:
            raise EngineError(str(self.failure))

    def close(self) -> None:
        self._fail("has been shut down. Start another.")
        self.process.wait()
        for thread in self._threads:
            if thread.ident not in (None, threading.get_ident()):
                thread.join()
        self._channel.close()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _send(self) -> None:
        with suppress(OSError):  # the receiving thread meets the same fault, and names it
            while (message := self._outbox.get()) is not None:
                try:
                    self._channel.send(message)
                except OSError:
                    raise
                except Exception:  # in pickling, so the channel is still sound
                    log.exception("A request could not be sent to the engine.")
                    if isinstance(message, Request):
                        self._hand_out(failed(message))
                    else:
                        self._fail("cannot be reached. See the log, then restart it.")
                del message

    def _receive(self) -> None:
        try:
            while isinstance(report := self._channel.receive(), Report):
                self._deliver(report)
            self._fail(str(report).removeprefix("The engine "))
        except TimeoutError:
            self._fail(
                f"made no progress for {self._patience:g} s. Restart it, or raise limits.step_seconds."
            )
        except Exception:
            self._fail(cause_of_death(self.process))

    def _deliver(self, report: Report) -> None:
        self.report = replace(report, outputs=[], loaded={})
        for output in report.outputs:
            self._hand_out(output)
        for token, answer in report.loaded.items():
            if future := self._loads.pop(token, None):
                future.set_exception(answer) if isinstance(
                    answer, Exception
                ) else future.set_result(answer)

    def _hand_out(self, output: RequestOutput) -> None:
        if inbox := self._inboxes.get(output.request_id):
            _post(inbox, output)

    def _fail(self, cause: str) -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = EngineError(f"The engine {cause}")
        self.process.kill()
        self._outbox.put(None)
        for inbox in list(self._inboxes.values()):
            _post(inbox, EngineError(str(self.failure)))
        with suppress(KeyError):
            while True:
                self._loads.popitem()[1].set_exception(self.failure)


def _post(inbox: _Inbox, item: RequestOutput | Exception) -> None:
    with suppress(RuntimeError):  # its event loop has closed
        inbox.loop.call_soon_threadsafe(inbox.put, item)
