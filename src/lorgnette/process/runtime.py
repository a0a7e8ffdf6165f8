"""A frontend in this process with its engine in a child, for `AsyncLLMEngine` and the server."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

from lorgnette.core.device_default import DeviceDefault, for_device
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.outputs import RequestOutput
from lorgnette.core.request import Request
from lorgnette.inputs.frontend import CheckedRequest, Frontend
from lorgnette.inputs.raw_request import RawRequest
from lorgnette.models.registry import pinned_args
from lorgnette.process.client import EngineClient
from lorgnette.system.concurrency import WeightedSemaphore
from lorgnette.system.cores import usable_cores
from lorgnette.system.worker import close_once

T = TypeVar("T")

_BLOCKING_THREADS = 256  # Most of them only wait for downloads.
# The image tokens of the requests whose tiles the engine holds. This is some sixty pages, and
# under 1 GB of pixels. It stands in for `Engine.has_room`, which another process cannot ask.
# A GPU reads more pages at once.
_IMAGE_TOKENS = DeviceDefault(1 << 16, on_gpu=1 << 18)


class AsyncRuntime:
    """Use it from one event loop at a time."""

    def __init__(self, args: EngineArgs, *, untrusted: bool = False) -> None:
        # The frontend comes first, so that a bad option is refused before the weights load.
        self.frontend = Frontend(args, untrusted=untrusted)
        self.client = EngineClient(pinned_args(args, self.frontend.family.checkpoint))
        self.close = close_once(self, partial(_close, self.client, self.frontend))
        self._blocking_threads = WeightedSemaphore(_BLOCKING_THREADS)
        # Cutting tiles keeps a core busy, and the engine needs the other half of them.
        self._cutting_threads = WeightedSemaphore(max(1, usable_cores() // 2))
        try:
            ready = self.client.wait_until_ready()
            self.client.load_adapter(self.frontend.default_adapters()).result()
        except BaseException:
            self.close()
            raise
        self.max_model_len = ready.max_model_len
        self.description = ready.description
        self.on_gpu = ready.on_gpu
        self.num_kv_blocks = ready.num_kv_blocks
        self._image_tokens = WeightedSemaphore(for_device(_IMAGE_TOKENS, gpu=self.on_gpu))

    async def run_blocking(self, function: Callable[[], T]) -> T:
        """Calls `function` on a thread, so that the event loop stays free."""
        return await self._blocking_threads.call_on_thread(partial(self._if_alive, function))

    async def prepare(self, requests: list[RawRequest]) -> list[CheckedRequest]:
        return await self.run_blocking(partial(self.frontend.prepare, requests, self.max_model_len))

    async def generate(
        self, checked: CheckedRequest, request_id: str, *, streaming: bool
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields deltas. Without `streaming` there is only one, which holds the whole answer."""
        async with self.built(checked, request_id) as request:
            outputs = self.client.generate(replace(request, streaming=streaming))
            del request  # Its pixels would otherwise stay in memory until the answer ends.
            async with aclosing(outputs):
                async for output in outputs:
                    yield output

    @asynccontextmanager
    async def built(self, checked: CheckedRequest, request_id: str) -> AsyncIterator[Request]:
        """Cuts the tiles once there is room for them, and holds that room until the block ends."""
        if not checked.prompt.images:
            yield checked.build(request_id)
            return
        async with self._image_tokens.hold_async(checked.image_tokens):
            build = partial(self._if_alive, partial(checked.build, request_id))
            yield await self._cutting_threads.call_on_thread(build)

    def _if_alive(self, function: Callable[[], T]) -> T:
        """The engine may have died while this call waited for a thread."""
        self.client.check()
        return function()


def _close(client: EngineClient, frontend: Frontend) -> None:
    client.close()
    frontend.close()
