"""What a route is given, through FastAPI's dependencies."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing
from typing import Annotated, TypeVar

from fastapi import Depends, Request

from lorgnette.core.outputs import RequestOutput
from lorgnette.inputs.frontend import CheckedRequest
from lorgnette.inputs.media.scope import RequestScope
from lorgnette.server.load_report import FORMAT_HEADER, load_report_headers
from lorgnette.server.service import Service

T = TypeVar("T")

LONGEST_REQUEST_ID = 256


class RequestContext:
    """One HTTP request's use of the service.

    What is on `exit_stack` is freed when the response ends, or when the client leaves.
    """

    def __init__(
        self, service: Service, exit_stack: AsyncExitStack, request_id: str, load_format: str
    ) -> None:
        self.service = service
        self.request_id = request_id  # from the X-Request-Id header, or empty
        self.exit_stack = exit_stack
        self.file_pages = 0  # those of the files in its messages, so far
        # It holds the request's downloads, and stops them if the client leaves.
        self.media_scope = exit_stack.enter_context(RequestScope(service.client.scratch))
        self._arrival_time = time.time()
        self._load_format = load_format

    def load_report_headers(self) -> dict[str, str]:
        """Those that a load balancer asked for in the request."""
        return load_report_headers(self.service.metrics, self._load_format)

    async def run_blocking(self, function: Callable[[], T]) -> T:
        """Calls `function` on a thread, so that the event loop stays free."""
        return await self.service.runtime.run_blocking(function)

    def generate(
        self, request: CheckedRequest, request_id: str, *, streaming: bool
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields the engine's deltas."""
        deltas = self.service.runtime.generate(request, request_id, streaming=streaming)
        return self.tracked(request, deltas)

    async def tracked(
        self, request: CheckedRequest, deltas: AsyncGenerator[RequestOutput, None]
    ) -> AsyncGenerator[RequestOutput, None]:
        """Records the deltas in the metrics as they pass."""
        with self.service.metrics.requests.track(self._arrival_time, request.params) as tracker:
            async with aclosing(deltas):
                async for delta in deltas:
                    tracker.observe(delta)
                    yield delta


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _context(request: Request) -> AsyncIterator[RequestContext]:
    request_id = request.headers.get("x-request-id", "")
    if len(request_id) > LONGEST_REQUEST_ID:
        request_id = ""  # Each chunk would repeat it. A proxy may have set it, so it is no error.
    load_format = request.headers.get(FORMAT_HEADER, "")
    async with AsyncExitStack() as exit_stack:
        yield RequestContext(request.app.state.service, exit_stack, request_id, load_format)


ServiceDep = Annotated[Service, Depends(_service)]
ContextDep = Annotated[RequestContext, Depends(_context)]
