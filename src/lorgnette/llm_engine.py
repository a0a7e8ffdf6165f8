"""The engine for a program that has its own loop, under vLLM's name."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from lorgnette.adapter_ids import AdapterIds
from lorgnette.core import checks
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.option import Unsupported
from lorgnette.core.output_buffer import OutputBuffer
from lorgnette.core.outputs import RequestOutput
from lorgnette.core.sampling import SamplingParams
from lorgnette.inputs import PromptType
from lorgnette.inputs.frontend import Frontend, checked_lora, refuse_priority
from lorgnette.inputs.media.scope import RequestScope
from lorgnette.inputs.raw_request import RawRequest
from lorgnette.inputs.tokenizer import Tokenizer
from lorgnette.runtime import Runtime

__all__ = ["LLMEngine"]

TOKENIZATION_KWARGS = Unsupported(
    "Encode the text with get_tokenizer(), and pass its ids as the prompt.", ({},)
)


@dataclass(frozen=True)
class ModelConfig:
    """The part of vLLM's class that scripts read."""

    model: str
    max_model_len: int


@dataclass(frozen=True)
class Metric:
    name: str
    value: float


class LLMEngine:
    """Runs the model on the caller's thread, one `step` at a time.

    `runtime`, `adapter_ids` and `lock` are internal. `LLM` shares them.
    """

    def __init__(self, engine_args: EngineArgs) -> None:
        self._frontend = Frontend(engine_args)
        self.runtime = Runtime(self._frontend)
        self.adapter_ids = AdapterIds(self.runtime)
        self.lock = threading.Lock()  # Only one call may use the engine at a time.
        self.model_config = ModelConfig(engine_args.model, self.runtime.max_model_len)
        self._engine = self.runtime.engine
        self._buffers: dict[str, OutputBuffer] = {}  # for each unfinished request, by its id

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        # Scripts set options after construction, so they are checked anew.
        return cls(EngineArgs(**vars(engine_args)))

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | None,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        *,
        priority: int = 0,
    ) -> str:
        """Checks a request and queues it. Returns its id.

        Its tiles are cut at once, because the caller may change or close an image afterwards.
        """
        checks.text("request_id", request_id)
        if arrival_time is not None:
            arrival_time = checks.number("arrival_time", arrival_time)
        TOKENIZATION_KWARGS.check("tokenization_kwargs", tokenization_kwargs)
        refuse_priority(priority)
        with self.lock, RequestScope() as scope:
            if request_id in self._buffers:
                raise InputError(
                    f"Request {checks.show(request_id)} has not finished. "
                    "Give each request its own id."
                )
            plan = partial(self._frontend.plan_raw, prompt, {}, scope, lora_request)
            (request,) = self.runtime.prepare([RawRequest(plan, params, lora_request)])
            self.adapter_ids.load_for([request])
            self._engine.add(request.build(request_id), arrival_time)
            self._buffers[request_id] = OutputBuffer(request_id, request.params, lora_request)
        return request_id

    def step(self) -> list[RequestOutput]:
        """Does one piece of work. Returns an output for each request that has something new.

        An interrupted step drops all the unfinished requests, and the engine stays usable.
        """
        with self.lock:
            try:
                return self._step()
            except BaseException:
                self._engine.drop_all_requests()
                self._buffers.clear()
                raise

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """The requests give no more outputs. One that has finished already is passed over."""
        if isinstance(request_ids, str):
            request_ids = [request_ids]
        with self.lock:
            for request_id in checks.items("request_ids", request_ids):
                checks.text("each of request_ids", request_id)
                self._buffers.pop(request_id, None)
                self._engine.abort(request_id)

    def has_unfinished_requests(self) -> bool:
        return bool(self._buffers)

    def get_num_unfinished_requests(self) -> int:
        return len(self._buffers)

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Loads an adapter ahead of its first request."""
        lora = checked_lora(lora_request)
        if lora is None:
            raise InputError("add_lora needs a LoRARequest, got None.")
        with self.lock:
            self.adapter_ids.add(lora)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        """Frees an adapter, and returns whether the id was known."""
        with self.lock:
            return self.adapter_ids.remove(checks.integer("lora_id", lora_id))

    def pin_lora(self, lora_id: int) -> bool:
        """Keeps an adapter in memory until `remove_lora`."""
        with self.lock:
            self.adapter_ids.pin(checks.integer("lora_id", lora_id))
        return True

    def list_loras(self) -> set[int]:
        return self.adapter_ids.ids()

    def get_tokenizer(self, lora_request: LoRARequest | None = None) -> Tokenizer:
        """With an adapter, it has the tokens and the chat template of that adapter's requests."""
        return self._frontend.reader_for(checked_lora(lora_request), has_images=False).tokenizer

    def reset_prefix_cache(self) -> bool:
        """Does nothing and returns False while requests hold blocks of the cache."""
        with self.lock:
            if self._engine.busy:
                return False
            self._engine.reset_prefix_cache()
        return True

    def reset_mm_cache(self) -> None:
        with self.lock:
            self._engine.reset_mm_cache()

    def get_metrics(self) -> list[Metric]:
        return [Metric(f"vllm:{name}", value) for name, value in self._engine.metrics().items()]

    def _step(self) -> list[RequestOutput]:
        outputs = []
        for delta in self._engine.step() + self._engine.deltas(of_all=True):
            buffer = self._buffers[delta.request_id]
            buffer.add(delta)
            output = buffer.take()
            if output is not None:
                outputs.append(output)
            if buffer.finished:
                del self._buffers[delta.request_id]
        return outputs
