"""Checks the files, loads the model, answers every line, and sums up."""

import asyncio
import logging
import signal
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from http import HTTPStatus
from typing import IO, TYPE_CHECKING

from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.limits import Limits
from lorgnette.server.batch.dispatch import Dispatcher
from lorgnette.server.batch.files import check_output, open_input, open_output
from lorgnette.server.batch.lines import BatchRequest, parse_request, read_lines
from lorgnette.server.batch.options import BatchOptions
from lorgnette.server.batch.report import BatchReport
from lorgnette.server.batch.results import Result, answer
from lorgnette.server.hosts import check_allowed_hosts
from lorgnette.server.listener import check_certificate, listening
from lorgnette.server.run import raise_descriptor_limit
from lorgnette.server.settings import Settings

if TYPE_CHECKING:
    from lorgnette.server.service import Service

log = logging.getLogger(__name__)


def run_batch(options: BatchOptions, args: EngineArgs, settings: Settings) -> int:
    """Returns the exit status."""
    signal.signal(signal.SIGTERM, _act_as_ctrl_c)
    raise_descriptor_limit()
    limits = Limits.of(args.limits)
    check_output(options)
    with ExitStack() as stack:
        listener = None
        if options.enable_metrics:
            check_allowed_hosts(settings)
            check_certificate(settings)
            listener = stack.enter_context(listening(settings))
        input_file = stack.enter_context(open_input(options))
        total = sum(1 for _ in read_lines(input_file, limits))

        # These import torch, which takes seconds. A bad file is reported without that wait.
        from lorgnette.server.batch.metrics_server import serving_metrics
        from lorgnette.server.service import Service

        # uvicorn's access log goes to stdout, which may be the output.
        service = Service(args, replace(settings, disable_uvicorn_access_log=True))
        stack.callback(service.shutdown)
        if listener is not None:
            stack.enter_context(serving_metrics(service, listener))

        # An earlier output is replaced only now, when nothing can keep the batch from starting.
        output_file = stack.enter_context(open_output(options))
        report = BatchReport(total)
        stack.callback(report.summarize)
        requests = (parse_request(line, limits) for line in read_lines(input_file, limits))
        max_inflight = _max_inflight(options, service)
        # On Ctrl-C, this cancels the coroutine and then raises KeyboardInterrupt.
        asyncio.run(_answer_all(service, requests, output_file, report, max_inflight))
    return report.exit_status


def _act_as_ctrl_c(*_: object) -> None:
    # In a job that a script has put in the background, Ctrl-C is ignored.
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler):
        raise KeyboardInterrupt
    signal.raise_signal(signal.SIGINT)


def _max_inflight(options: BatchOptions, service: "Service") -> int:
    max_num_seqs = service.args.max_num_seqs
    # The guard would refuse further requests with 429.
    most = max_num_seqs + service.limits.waiting_requests
    if options.max_inflight is not None and options.max_inflight > most:
        log.warning("--max-inflight is lowered to %d, by limits.waiting_requests.", most)
    return min(options.max_inflight or 2 * max_num_seqs, most)


async def _answer_all(
    service: "Service",
    requests: Iterator[BatchRequest],
    output_file: IO[bytes],
    report: BatchReport,
    max_inflight: int,
) -> None:
    from lorgnette.server.app import build_app

    app = build_app(service)
    keys = service.settings.api_key

    async def answer_while_alive(request: BatchRequest) -> Result:
        result = await answer(app, request, keys[0] if keys else "")
        if result.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            service.client.check()  # A dead engine would fail every line that is left.
        return result

    def write(result: Result) -> None:
        output_file.write(result.content)
        output_file.flush()
        report.add(result)

    max_bytes = service.limits.waiting_bytes
    dispatcher = Dispatcher(
        answer_while_alive, write, max_inflight=max_inflight, max_bytes=max_bytes
    )
    await dispatcher.run(requests)
