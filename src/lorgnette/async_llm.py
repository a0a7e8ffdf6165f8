"""The engine for asyncio programs, under vLLM's name."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, Self

from lorgnette.core import checks
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.output_buffer import OutputBuffer
from lorgnette.core.outputs import RequestOutput
from lorgnette.core.sampling import SamplingParams
from lorgnette.inputs import PromptType
from lorgnette.inputs.frontend import checked_lora, refuse_priority
from lorgnette.inputs.media.scope import RequestScope
from lorgnette.inputs.prompts import PlannedPrompt
from lorgnette.inputs.raw_request import RawRequest
from lorgnette.inputs.templates import Message
from lorgnette.inputs.tokenizer import Tokenizer
from lorgnette.process.runtime import AsyncRuntime

__all__ = ["AsyncLLMEngine"]

_PlanPrompt = Callable[[RequestScope, LoRARequest | None], PlannedPrompt]


class AsyncLLMEngine:
    """Runs the model in a child process. Call it from one event loop at a time."""

    def __init__(self, engine_args: EngineArgs) -> None:
        self._runtime = AsyncRuntime(engine_args)
        self._frontend = self._runtime.frontend
        self._request_ids: dict[asyncio.Task[None], str] = {}  # by the task that runs each

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        # Scripts set options after construction, so they are checked anew.
        return cls(EngineArgs(**vars(engine_args)))

    def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Continues a raw prompt. `output_kind` says what each output holds.

        Closing the iterator early aborts the request.
        """
        refuse_priority(priority)
        plan = partial(self._frontend.plan_raw, prompt, {})
        return self._outputs(plan, sampling_params, request_id, lora_request)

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
        chat_options = self._frontend.chat_options(variables=chat_template_kwargs)
        image_options = checks.mapping("mm_processor_kwargs", mm_processor_kwargs)
        plan = partial(self._frontend.plan_chat, messages, chat_options, image_options)
        return self._outputs(plan, sampling_params, request_id, lora_request)

    async def abort(self, request_id: str | Sequence[str]) -> None:
        """Ends each such request's iteration with an output whose finish_reason is "abort"."""
        aborted_ids = [request_id] if isinstance(request_id, str) else request_id
        for task, running_id in self._request_ids.items():
            if running_id in aborted_ids:
                task.cancel()

    def get_tokenizer(self, lora_request: LoRARequest | None = None) -> Tokenizer:
        """With an adapter, it has the tokens and the chat template of that adapter's requests."""
        return self._frontend.reader_for(checked_lora(lora_request), has_images=False).tokenizer

    async def check_health(self) -> None:
        """Raises EngineError if the engine process is dead or stuck."""
        self._runtime.client.check()

    @property
    def errored(self) -> bool:
        return self._runtime.client.failure is not None

    def shutdown(self) -> None:
        self._runtime.close()

    async def _outputs(
        self,
        plan: _PlanPrompt,
        params: SamplingParams | None,
        request_id: str,
        lora: LoRARequest | None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Turns a request's deltas into the outputs that `output_kind` asks for."""
        if not isinstance(params, SamplingParams | None):
            raise InputError(
                f"sampling_params must be a SamplingParams, got {checks.show(params)}."
            )
        checks.text("request_id", request_id)
        buffer = OutputBuffer(request_id, params or self._frontend.defaults.params, lora)
        changed = asyncio.Event()

        def deliver(delta: RequestOutput) -> None:
            buffer.add(delta)
            changed.set()

        # The request runs in a task of its own, so that `abort` stops the work even while the
        # caller is not reading.
        task = asyncio.create_task(self._run(plan, params, request_id, lora, deliver))
        task.add_done_callback(lambda _: changed.set())
        self._request_ids[task] = request_id
        try:
            while True:
                output = buffer.take()
                if output is not None:
                    yield output
                elif buffer.finished:
                    return
                elif task.done():
                    if not task.cancelled():
                        task.result()  # This raises what ended the task early.
                    buffer.abort()
                else:
                    changed.clear()
                    await changed.wait()
        finally:
            del self._request_ids[task]
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def _run(
        self,
        plan: _PlanPrompt,
        params: SamplingParams | None,
        request_id: str,
        lora: LoRARequest | None,
        deliver: Callable[[RequestOutput], None],
    ) -> None:
        runtime = self._runtime
        with RequestScope(runtime.client.scratch) as scope:
            raw = RawRequest(partial(plan, scope, lora), params, lora)
            (request,) = await runtime.prepare([raw])
            vision_digest = b""
            if request.adapters:
                afresh = lora is not None and lora.load_inplace
                loading = runtime.client.load_adapter(request.adapters, afresh=afresh)
                vision_digest = await asyncio.wrap_future(loading)
            request.check_embeddings(vision_digest)
            async with aclosing(runtime.generate(request, request_id, streaming=True)) as deltas:
                async for delta in deltas:
                    deliver(delta)
