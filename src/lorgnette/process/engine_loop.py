"""The engine process, which `client.py` starts: take messages, step, send an update, repeat."""

import logging
import queue
import time
from typing import NoReturn

from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import CheckpointError, EngineError, InputError
from lorgnette.core.limits import Limits
from lorgnette.core.request import Request
from lorgnette.engine.engine import Engine
from lorgnette.lora.store import AdapterHandle
from lorgnette.models.registry import open_family
from lorgnette.process.messages import Abort, EngineUpdate, LoadAdapter, Ready, failed_output
from lorgnette.process.tokenizer_slots import SlottedRequest, TokenizerReceiver
from lorgnette.system.child import Parent
from lorgnette.system.notices import show_notices

log = logging.getLogger(__name__)

# Each update wakes the parent, which takes a core from the kernels. So streams are sent only this
# often, which is too short a wait for a reader to notice.
_STREAM_SECONDS = 0.025
_LONGEST_HEARTBEAT_SECONDS = 0.5


def main(parent: Parent) -> None:
    args: EngineArgs = parent.receive()
    show_notices()
    try:
        engine = Engine(open_family(args), args, interactive=True)
    except (InputError, CheckpointError, EngineError, OSError, MemoryError) as error:
        parent.send(error)
        parent.wait_for_end()
    num_kv_blocks = engine.scheduler.pool.num_blocks
    parent.send(Ready(engine.max_model_len, engine.description, engine.on_gpu, num_kv_blocks))
    # The parent takes a silence of step_seconds for a stuck engine.
    heartbeat = min(_LONGEST_HEARTBEAT_SECONDS, Limits.of(args.limits).step_seconds / 4)
    try:
        _EngineLoop(engine, parent, heartbeat).run()
    except EngineError as error:
        parent.send(error)
        parent.wait_for_end()


class _EngineLoop:
    def __init__(self, engine: Engine, parent: Parent, heartbeat: float) -> None:
        self._engine = engine
        self._parent = parent
        self._heartbeat = heartbeat
        self._loading: dict[str, AdapterHandle] = {}  # by call_id
        self._update = EngineUpdate()
        self._sent_at = 0.0
        self._tokenizers = TokenizerReceiver()

    def run(self) -> NoReturn:
        while True:
            self._take_messages()
            self._update.outputs += self._engine.step()
            self._collect_loaded_adapters()
            self._send_update_if_due()

    def _take_messages(self) -> None:
        """Handles all that have arrived. An idle engine waits for one until the next heartbeat."""
        idle = not self._engine.busy and not self._loading
        timeout = self._heartbeat if idle else 0
        while True:
            try:
                message = self._parent.receive(timeout)
            except queue.Empty:
                return
            timeout = 0
            match message:
                case Request():
                    self._add(message)
                case SlottedRequest():
                    self._add(self._tokenizers.restore(message))
                case LoadAdapter():
                    self._load_adapter(message)
                case Abort():
                    self._abort(message)

    def _add(self, request: Request) -> None:
        try:
            self._engine.add(request)
        except Exception:  # Its adapter's files may have been removed since it was checked.
            log.exception("Request %s failed.", request.id)
            self._update.outputs.append(failed_output(request))

    def _load_adapter(self, message: LoadAdapter) -> None:
        try:
            if message.afresh:
                self._engine.adapters.forget(message.folders[-1])
            self._loading[message.call_id] = self._engine.adapters.claim(message.folders)
        except OSError as error:
            refusal = InputError(f"Cannot read the adapter ({error.strerror}).")
            self._update.loaded[message.call_id] = refusal

    def _abort(self, message: Abort) -> None:
        output = self._engine.abort(message.request_id)
        if output is not None:
            self._update.outputs.append(output)

    def _collect_loaded_adapters(self) -> None:
        for call_id, handle in list(self._loading.items()):
            if handle.adapter:
                self._update.loaded[call_id] = handle.adapter.vision_digest
            elif handle.error:
                self._update.loaded[call_id] = handle.error
            else:
                continue
            del self._loading[call_id]

    def _send_update_if_due(self) -> None:
        update = self._update
        silence = time.monotonic() - self._sent_at
        if silence >= _STREAM_SECONDS:
            update.outputs += self._engine.deltas()
        has_results = update.outputs or update.loaded
        if self._engine.busy and not has_results and silence < self._heartbeat:
            return
        update.metrics = self._engine.metrics()
        update.step_tokens = self._engine.step_tokens
        update.running_adapters, update.waiting_adapters = self._engine.adapter_names()
        update.time = time.time()
        self._parent.send(update)
        self._update = EngineUpdate()
        self._sent_at = time.monotonic()
