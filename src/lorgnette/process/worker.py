"""The engine process, which `client.py` starts. It lives as long as its channel."""

import logging
import queue
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from lorgnette.core.errors import CheckpointError, EngineError, InputError
from lorgnette.core.limits import Limits
from lorgnette.process.messages import Abort, Load, Ready, Report, failed
from lorgnette.system.channel import Channel, attach
from lorgnette.system.notices import show_notices

if TYPE_CHECKING:
    from lorgnette.engine.engine import Engine
    from lorgnette.lora.store import Ticket

log = logging.getLogger("lorgnette.process.worker")  # __name__ is "__main__"

# Each report wakes the parent, which takes a core from the kernels. No reader notices a wait this short.
_REPORT_SECONDS = 0.025


def serve(
    engine: "Engine", channel: Channel, inbox: "queue.SimpleQueue[Any]", heartbeat: float
) -> None:
    report, reported = Report(), 0.0
    loading: dict[str, Ticket] = {}
    while True:
        idle = not (engine.busy or loading)
        with suppress(queue.Empty):
            while True:
                message, idle = inbox.get(idle, heartbeat), False
                if isinstance(message, Abort):
                    report.outputs += filter(None, [engine.abort(message.request_id)])
                elif isinstance(message, Load):
                    try:
                        if message.afresh:
                            engine.adapters.forget(message.folders[-1])
                        loading[message.token] = engine.adapters.claim(message.folders)
                    except OSError as error:
                        report.loaded[message.token] = InputError(
                            f"Cannot read the adapter ({error.strerror})."
                        )
                else:
                    try:
                        engine.add(message)
                    except Exception:  # its adapter's files may be vanishing
                        log.exception("Request %s failed.", message.id)
                        report.outputs.append(failed(message))
        report.outputs += engine.step()
        report.loaded |= _settled(loading)
        waited = time.monotonic() - reported
        if waited >= _REPORT_SECONDS:
            report.outputs += engine.news()
        if report.outputs or report.loaded or not engine.busy or waited >= heartbeat:
            report.metrics, report.adapters, report.time = (
                engine.metrics(),
                engine.adapter_names(),
                time.time(),
            )
            channel.send(report)
            report, reported = Report(), time.monotonic()


def _settled(loading: dict[str, "Ticket"]) -> dict[str, bytes | Exception]:
    """Removes the tickets that have an answer, and returns the answers."""
    answers: dict[str, bytes | Exception] = {}
    for token, ticket in list(loading.items()):
        if ticket.adapter or ticket.error:
            answers[token] = (
                ticket.adapter.vision_digest if ticket.adapter else InputError(str(ticket.error))
            )
            del loading[token]
    return answers


def main() -> None:
    channel, inbox = attach()
    args = inbox.get()
    from lorgnette.engine.engine import Engine
    from lorgnette.models.registry import open_family

    show_notices()
    with suppress(ConnectionError):
        try:
            engine = Engine(open_family(args), args, interactive=True)
        except (InputError, CheckpointError, EngineError, OSError, MemoryError) as error:
            channel.send(error)
        else:
            channel.send(Ready(engine.max_model_len, engine.description))
            try:
                serve(
                    engine,
                    channel,
                    inbox,
                    heartbeat=min(0.5, Limits.of(args.limits).step_seconds / 4),
                )
            except EngineError as error:
                channel.send(error)
    threading.Event().wait()  # for the channel's end


if __name__ == "__main__":
    main()
