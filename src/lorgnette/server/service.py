"""What the routes share: the engine as strangers may use it, its adapters and its metrics."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing
from typing import Annotated, TypeVar

from fastapi import Depends, Request

from lorgnette.core.errors import InputError
from lorgnette.core.options import EngineArgs
from lorgnette.core.outputs import RequestOutput
from lorgnette.inputs.frontend import CheckedRequest
from lorgnette.inputs.media.scope import RequestScope
from lorgnette.process.runtime import AsyncRuntime
from lorgnette.server.adapters import Registry
from lorgnette.server.metrics import Metrics
from lorgnette.server.responses import HttpError
from lorgnette.server.settings import Settings
from lorgnette.system.concurrency import WeightedSemaphore

T = TypeVar("T")
_DOCUMENTS = 8  # converted at once, each with a PDF renderer of its own
_CONSTRAINED = 32  # requests that may wait for the grammar compiler, so that slow schemas leave threads for the others


class Service:
    def __init__(self, args: EngineArgs, settings: Settings) -> None:
        self.args = args
        self.settings = settings
        self.runtime = AsyncRuntime(args, untrusted=True)
        self.front = self.runtime.frontend
        self.client = self.runtime.client
        self.names = settings.served_model_name or [args.model]
        self.started = int(time.time())
        self.draining = False
        self.documents, self.constrained = (
            WeightedSemaphore(_DOCUMENTS),
            WeightedSemaphore(_CONSTRAINED),
        )
        self.metrics = Metrics(self.client, self.names[0], args.max_loras)
        try:
            self.adapters = Registry(
                self.front, self.client, self.names, settings.lora_resolver_cache_dir
            )
            for name, path in settings.lora_modules.items():
                self.adapters.add(name, path)
        except BaseException as error:
            self.shutdown()
            raise InputError(error.message) if isinstance(error, HttpError) else error from None

    def shutdown(self) -> None:
        self.runtime.close()

    def explain(self, error: Exception) -> HttpError:
        """An error as a client may see it, without this machine's paths."""
        known = HttpError.of(error)
        error.__traceback__ = None  # a cycle, in which the body and a refused adapter's copy would await the collector
        places = {str(self.client.scratch): "", self.settings.lora_resolver_cache_dir or "": ""}
        places |= {
            name or "": self.names[0]
            for name in (self.args.model, self.args.tokenizer)
            if name not in self.names
        }
        for place, shown in places.items():
            if "/" in place:
                known.message = known.message.replace(place, shown)
        return known


class Call:
    """One HTTP request's use of the service. What it holds is freed when its response ends, or its client leaves."""

    def __init__(self, service: Service, stack: AsyncExitStack) -> None:
        self.service, self.stack = service, stack
        self.scope = stack.enter_context(RequestScope(service.client.scratch))
        self.arrived = time.time()

    async def plan(self, function: Callable[[], T]) -> T:
        return await self.service.runtime.run_blocking(function)

    async def run(
        self, job: CheckedRequest, name: str, *, streaming: bool
    ) -> AsyncGenerator[RequestOutput, None]:
        """What is new each time."""
        metrics, previous, unfinished = self.service.metrics, None, job.params.n
        metrics.open["jobs"] += 1
        try:
            async with aclosing(
                self.service.runtime.generate(job, name, streaming=streaming)
            ) as outputs:
                async for output in outputs:
                    metrics.observe(output, self.arrived, previous, now := time.time())
                    previous = now
                    for reason in filter(None, (each.finish_reason for each in output.outputs)):
                        metrics.count_end(reason)
                        unfinished -= 1
                    yield output
        finally:
            metrics.open["jobs"] -= 1
            for _ in range(unfinished):
                metrics.count_end("abort")


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _call(request: Request) -> AsyncIterator[Call]:
    async with AsyncExitStack() as stack:
        yield Call(request.app.state.service, stack)


TheService = Annotated[Service, Depends(_service)]
ThisCall = Annotated[Call, Depends(_call)]
