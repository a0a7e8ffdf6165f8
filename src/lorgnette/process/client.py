"""The parent's side of the engine process: it sends requests, and hands outputs to coroutines."""

import asyncio
import itertools
import logging
import queue
import threading
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from lorgnette.core import checks
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import EngineError
from lorgnette.core.limits import Limits
from lorgnette.core.outputs import RequestOutput
from lorgnette.core.request import Request
from lorgnette.process.messages import Abort, EngineUpdate, LoadAdapter, Ready, failed_output
from lorgnette.process.scratch import ScratchFolder
from lorgnette.process.tokenizer_slots import TokenizerSender
from lorgnette.system.channel import Codec
from lorgnette.system.worker import Worker, WorkerError, WorkerTimeoutError

log = logging.getLogger(__name__)

_UNREACHABLE = "The engine cannot be reached. See the log, then restart it."


class _OutputCollector:
    """Holds one request's deltas until its coroutine takes them.

    They are joined rather than queued, so a slow reader delays nobody and costs only the memory of
    its answer.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._held: RequestOutput | Exception | None = None
        self._filled = asyncio.Event()

    def put(self, item: RequestOutput | Exception) -> None:
        """May be called from any thread."""
        with suppress(RuntimeError):  # The reader's event loop has closed.
            self._loop.call_soon_threadsafe(self._hold, item)

    async def get(self) -> RequestOutput:
        await self._filled.wait()
        self._filled.clear()
        item = self._held
        self._held = None
        if isinstance(item, Exception):
            raise item
        return cast(RequestOutput, item)  # `_filled` is set only while something is held.

    def _hold(self, item: RequestOutput | Exception) -> None:
        if isinstance(self._held, Exception):
            return  # A delta that was still on its way must not hide the engine's end.
        if isinstance(self._held, RequestOutput):
            if self._held.finished:
                return  # A whole answer stands, whatever becomes of the engine afterwards.
            if isinstance(item, RequestOutput):
                item = self._held.joined(item)
        self._held = item
        self._filled.set()


class EngineClient:
    """Starts the engine process, which loads the model during `wait_until_ready`."""

    def __init__(self, args: EngineArgs) -> None:
        self.scratch_folder = ScratchFolder()
        self.failure: EngineError | None = None
        self.latest_update = EngineUpdate()
        self._args = args
        self._timeout = Limits.of(args.limits).step_seconds
        self._ids = map(str, itertools.count())
        self._collectors: dict[str, _OutputCollector] = {}
        self._adapter_calls: dict[str, Future[bytes]] = {}
        # This keeps a caller from starting to wait just after the failure was announced.
        self._lock = threading.Lock()
        self._outbox: queue.SimpleQueue[Request | LoadAdapter | Abort | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._receive_updates, daemon=True),
            threading.Thread(target=self._send_messages, daemon=True),
        ]
        self.worker = Worker("lorgnette.process.engine_loop", Codec.PICKLE, self.scratch)

    @property
    def scratch(self) -> Path:
        """The folder for temporary files, which exists until `close`."""
        return self.scratch_folder.ensure()

    def wait_until_ready(self) -> Ready:
        """Raises the error that kept the model from loading, if there was one."""
        try:
            self.worker.send(self._args)
            reply = self.worker.receive()
        except WorkerError as error:
            raise EngineError(f"The engine {error}") from None
        if not isinstance(reply, Ready):
            raise reply
        for thread in self._threads:
            thread.start()
        return reply

    async def generate(self, request: Request) -> AsyncGenerator[RequestOutput, None]:
        """Yields deltas until the request ends. Closing the iterator early aborts the request."""
        # The engine's log names a request by this. A caller's own id may repeat, hence the number.
        engine_id = f"{checks.show(request.id)} ({next(self._ids)})"
        collector = _OutputCollector()
        with self._lock:
            self.check()
            self._collectors[engine_id] = collector
        self._outbox.put(replace(request, id=engine_id))
        callers_id = request.id
        prompt = request.prompt.text
        prompt_ids = request.prompt.token_ids
        del request  # Its pixels would otherwise stay in memory until the answer ends.
        finished = False
        try:
            while not finished:
                output = await collector.get()
                finished = output.finished
                yield replace(
                    output, request_id=callers_id, prompt=prompt, prompt_token_ids=prompt_ids
                )
        finally:
            del self._collectors[engine_id]
            if not finished:
                self._outbox.put(Abort(engine_id))

    def load_adapter(self, folders: Sequence[Path], *, afresh: bool = False) -> Future[bytes]:
        """The future gives the adapter's vision digest, or raises InputError for a bad adapter."""
        call_id = next(self._ids)
        future: Future[bytes] = Future()
        future.set_running_or_notify_cancel()  # It then cannot be cancelled before we answer it.
        with self._lock:
            self.check()
            self._adapter_calls[call_id] = future
        self._outbox.put(LoadAdapter(call_id, tuple(folders), afresh))
        return future

    def check(self) -> None:
        """Raises EngineError if the engine is dead, stuck or shut down."""
        if self.failure:
            raise EngineError(str(self.failure))

    def close(self) -> None:
        self._fail("The engine has been shut down. Start another.")
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()
        self.worker.close()
        self.scratch_folder.remove()

    def _send_messages(self) -> None:
        requests = TokenizerSender(self.worker.send, self._args.max_cpu_loras)
        while (message := self._outbox.get()) is not None:
            try:
                if isinstance(message, Request):
                    requests.send(message)
                else:
                    self.worker.send(message)
            except WorkerError:
                return  # The receiving thread meets the same fault, and reports it.
            except Exception:  # Pickling failed, so nothing was sent and the channel is intact.
                log.exception("A request could not be sent to the engine.")
                if isinstance(message, Request):
                    self._deliver(failed_output(message))
                else:
                    self._fail(_UNREACHABLE)
            del message  # Its pixels would otherwise stay in memory until the next one comes.

    def _receive_updates(self) -> None:
        try:
            while isinstance(message := self.worker.receive(self._timeout), EngineUpdate):
                self._apply(message)
            # Anything else is the EngineError with which the engine gave up.
            self._fail(str(message))
        except WorkerTimeoutError:
            remedy = "Restart it, or raise limits.step_seconds."
            self._fail(f"The engine made no progress for {self._timeout:g} s. {remedy}")
        except WorkerError as error:
            self._fail(f"The engine {error}")
        except Exception:
            log.exception("An update from the engine could not be read.")
            self._fail(_UNREACHABLE)

    def _apply(self, update: EngineUpdate) -> None:
        self.latest_update = replace(update, outputs=[], loaded={})
        for output in update.outputs:
            self._deliver(output)
        for call_id, result in update.loaded.items():
            future = self._adapter_calls.pop(call_id, None)
            if future is None:
                continue
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)

    def _deliver(self, output: RequestOutput) -> None:
        collector = self._collectors.get(output.request_id)
        if collector is not None:
            collector.put(output)

    def _fail(self, message: str) -> None:
        """Ends the engine and tells everyone who waits. Only the first message is kept."""
        with self._lock:
            if self.failure:
                return
            self.failure = EngineError(message)
        self.worker.kill()
        self._outbox.put(None)
        for collector in list(self._collectors.values()):
            collector.put(EngineError(str(self.failure)))
        for call_id in list(self._adapter_calls):
            future = self._adapter_calls.pop(call_id, None)
            if future is not None:
                future.set_exception(self.failure)
