"""The engine for asyncio programs, under vLLM's name."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from functools import partial
from typing import Any, Self

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.options import EngineArgs
from lorgnette.core.outputs import CompletionOutput, RequestOutput
from lorgnette.core.sampling import RequestOutputKind, SamplingParams
from lorgnette.inputs import PromptType
from lorgnette.inputs.embeddings import check_adapter
from lorgnette.inputs.frontend import CheckedRequest, Frontend, refuse_priority
from lorgnette.inputs.media.scope import RequestScope
from lorgnette.inputs.prompts import PlannedPrompt
from lorgnette.inputs.templates import Message
from lorgnette.inputs.tokenizer import Tokenizer
from lorgnette.process.client import EngineClient
from lorgnette.system.channel import closer
from lorgnette.system.concurrency import Gate, in_thread
from lorgnette.system.cores import usable_cores

__all__ = ["AsyncLLMEngine"]

_PLANNERS = 256  # threads, which mostly wait for downloads
_IMAGE_TOKENS = (
    1 << 16
)  # of requests whose tiles the engine holds: some sixty pages, and under 1 GB of pixels


class AsyncLLMEngine:
    """Runs the model in a child process. Call it from one event loop at a time."""

    _remote = False

    def __init__(self, engine_args: EngineArgs) -> None:
        self._front = Frontend(engine_args, remote=self._remote)
        self._client = EngineClient(engine_args)
        self._close = closer(self, partial(_close, self._client, self._front))
        self._planners, self._tiles = Gate(_PLANNERS), Gate(_IMAGE_TOKENS)
        self._cutters = Gate(max(1, usable_cores() // 2))
        self._reading: dict[asyncio.Task[None], str] = {}
        try:
            self._ready = self._client.wait()
            self._front.max_model_len = self._ready.max_model_len
            self._client.load(self._front.chooser.choose(None, has_images=True)).result()
        except BaseException:
            self._close()
            raise

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args)

    def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Continues a raw prompt. `output_kind` says what each output holds. Leaving early aborts the request."""
        refuse_priority(priority)
        reader = self._front.reader
        return self._answer(
            lambda scope: reader.raw(prompt, {}, scope), sampling_params, request_id, lora_request
        )

    def chat(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Like `generate`, for a conversation, in which the users' words stay text."""
        chat, reader = (
            self._front.chat_options(None, variables=chat_template_kwargs),
            self._front.reader,
        )
        options = checks.mapping("mm_processor_kwargs", mm_processor_kwargs)
        return self._answer(
            lambda scope: reader.chat(messages, chat, options, scope),
            sampling_params,
            request_id,
            lora_request,
        )

    async def abort(self, request_id: str | Sequence[str]) -> None:
        """Each such request's iteration ends with an output whose finish_reason is "abort"."""
        names = [request_id] if isinstance(request_id, str) else request_id
        for reading, name in self._reading.items():
            if name in names:
                reading.cancel()

    def get_tokenizer(self) -> Tokenizer:
        return self._front.reader.tokenizer

    async def check_health(self) -> None:
        """Raises EngineError if the engine process is dead or stuck."""
        self._client.check()

    @property
    def errored(self) -> bool:
        return self._client.failure is not None

    def shutdown(self) -> None:
        self._close()

    async def _plan(self, function: Callable[[], Any]) -> Any:
        async with self._planners.hold():
            self._client.check()
            return await in_thread(function)

    async def _run(
        self, job: CheckedRequest, request_id: str, *, streaming: bool
    ) -> AsyncGenerator[RequestOutput, None]:
        """What is new each time."""
        async with AsyncExitStack() as stack:
            if job.prompt.images:
                await stack.enter_async_context(
                    self._tiles.hold(sum(len(plan.tokens) for _, plan, _ in job.prompt.images))
                )
                async with self._cutters.hold():
                    self._client.check()
                    request = await in_thread(job.request, request_id)
            else:
                request = job.request(request_id)
            outputs = self._client.generate(replace(request, streaming=streaming))
            del request  # and its pixels
            async for output in await stack.enter_async_context(aclosing(outputs)):
                yield output

    async def _checked_run(
        self,
        plan: Callable[[RequestScope], PlannedPrompt],
        params: SamplingParams | None,
        name: str,
        lora: LoRARequest | None,
    ) -> AsyncGenerator[RequestOutput, None]:
        with RequestScope(self._client.scratch) as scope:
            if afresh := isinstance(lora, LoRARequest) and lora.load_inplace:
                await self._plan(
                    lambda: lora and self._front.chooser.folder(lora.path, afresh=True)
                )
            job: CheckedRequest = await self._plan(
                lambda: CheckedRequest(self._front, plan(scope), params, lora)
            )
            digest = (
                await asyncio.wrap_future(self._client.load(job.adapters, afresh=afresh))
                if job.adapters
                else b""
            )
            for *_, source in job.prompt.images:
                check_adapter(source, digest)
            async with aclosing(self._run(job, name, streaming=True)) as outputs:
                async for output in outputs:
                    yield output

    async def _answer(
        self,
        plan: Callable[[RequestScope], PlannedPrompt],
        params: SamplingParams | None,
        name: str,
        lora: LoRARequest | None,
    ) -> AsyncGenerator[RequestOutput, None]:
        if not isinstance(params, SamplingParams | None):
            raise InputError(
                f"sampling_params must be a SamplingParams, got {checks.show(params)}."
            )
        kind, choices = (asked := params or self._front.defaults).output_kind, asked.n
        checks.text("request_id", name)
        arrived = asyncio.Queue[RequestOutput | None]()

        async def read() -> None:
            async with aclosing(self._checked_run(plan, params, name, lora)) as outputs:
                async for output in outputs:
                    arrived.put_nowait(output)

        # A task of its own, so that an abort stops the work even while the caller is not reading.
        reading = asyncio.create_task(read())
        reading.add_done_callback(lambda _: arrived.put_nowait(None))
        self._reading[reading] = name
        whole = RequestOutput(name, None, [], None, [], False, lora_request=lora)
        try:
            while not whole.finished:
                if (new := await arrived.get()) is None:
                    if not reading.cancelled():
                        reading.result()
                    new = _aborted(whole, choices)
                whole = whole.joined(new)
                if kind is not RequestOutputKind.FINAL_ONLY or whole.finished:
                    yield new if kind is RequestOutputKind.DELTA else whole
        finally:
            del self._reading[reading]
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)


def _aborted(so_far: RequestOutput, choices: int) -> RequestOutput:
    ended = {each.index for each in so_far.outputs if each.finish_reason}
    rest = [
        CompletionOutput(index, "", [], finish_reason="abort")
        for index in range(choices)
        if index not in ended
    ]
    return replace(so_far, outputs=rest, finished=True)


def _close(client: EngineClient, front: Frontend) -> None:
    client.close()
    front.grammars.close()
