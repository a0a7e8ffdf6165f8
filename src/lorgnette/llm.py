"""The Python API, which follows vLLM's."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from lorgnette import beam_search
from lorgnette.beam_search import BeamSearchOutput
from lorgnette.core import checks
from lorgnette.core.beam_params import BeamSearchParams
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.outputs import RequestOutput
from lorgnette.core.sampling import SamplingParams
from lorgnette.inputs import PromptType
from lorgnette.inputs.embeddings import ImageEmbeddings, check_adapter
from lorgnette.inputs.frontend import CheckedRequest, ResolvedAdapters, checked_lora
from lorgnette.inputs.media.scope import RequestScope
from lorgnette.inputs.prompts import PlannedPrompt
from lorgnette.inputs.raw_request import RawRequest
from lorgnette.inputs.templates import Message, read_template
from lorgnette.inputs.tokenizer import Tokenizer
from lorgnette.llm_engine import TOKENIZATION_KWARGS, LLMEngine, Metric

__all__ = ["LLM"]

# It reads one prompt when it is called, so that an error can say which prompt is bad.
_Planner = Callable[[LoRARequest | None, ResolvedAdapters], PlannedPrompt]


class LLM:
    """A model, from a hub id or a folder. The keywords are those of `EngineArgs`."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self.llm_engine = LLMEngine(EngineArgs(model, **options))
        self._runtime = self.llm_engine.runtime
        self._frontend = self._runtime.frontend
        self._engine = self._runtime.engine
        self._request_ids = map(str, itertools.count())

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continues raw prompts. Returns one output for each, in their order."""
        TOKENIZATION_KWARGS.check("tokenization_kwargs", tokenization_kwargs)
        batch = _prompt_batch(prompts)
        options = checks.mapping("mm_processor_kwargs", mm_processor_kwargs)
        with RequestScope() as scope:
            plan_raw = self._frontend.plan_raw
            planners = [partial(plan_raw, prompt, options, scope) for prompt in batch]
            return self._run(planners, sampling_params, lora_request, priority, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or a list of them. Returns one output for each, in order."""
        TOKENIZATION_KWARGS.check("tokenization_kwargs", tokenization_kwargs)
        conversations = checks.items("messages", messages)
        if not conversations or not isinstance(conversations[0], list | tuple):
            conversations = [conversations]
        chat_options = self._frontend.chat_options(
            template=read_template(chat_template),
            content_format=chat_template_content_format,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            variables=chat_template_kwargs,
        )
        image_options = checks.mapping("mm_processor_kwargs", mm_processor_kwargs)
        with RequestScope() as scope:
            plan_chat = self._frontend.plan_chat
            planners = [
                partial(plan_chat, conversation, chat_options, image_options, scope)
                for conversation in conversations
            ]
            return self._run(planners, sampling_params, lora_request, priority, use_tqdm)

    def beam_search(
        self,
        prompts: Sequence[PromptType],
        params: BeamSearchParams,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
    ) -> list[BeamSearchOutput]:
        """Finds the likeliest continuations of raw prompts. Returns one output for each."""
        params = beam_search.checked_params(params, self._frontend.limits)
        if concurrency_limit is not None:
            concurrency_limit = checks.integer("concurrency_limit", concurrency_limit, 1)
        batch = _prompt_batch(prompts)
        with RequestScope() as scope, self._idle_engine():
            planners = [partial(self._frontend.plan_raw, prompt, {}, scope) for prompt in batch]
            requests = self._prepare(planners, beam_search.as_sampling_params(params), lora_request)
            with _progress_bar(len(requests), use_tqdm) as advance:
                return beam_search.search(
                    self._engine, requests, params, concurrency_limit, advance
                )

    def encode_images(
        self,
        images: Any,
        *,
        lora_request: LoRARequest | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ImageEmbeddings]:
        """Runs the tower and connector on one prompt's images.

        Each result can stand in for its image in a later prompt.
        """
        frontend = self._frontend
        sources = list(images) if isinstance(images, list | tuple) else [images]
        options = checks.mapping("mm_processor_kwargs", mm_processor_kwargs)
        with self._idle_engine(), RequestScope() as scope:
            lora = checked_lora(lora_request)
            if lora and lora.load_inplace:
                self._engine.adapters.forget(frontend.refresh(lora))
            folders, reader = frontend.resolve(lora, has_images=True)
            planned = reader.plan_images(sources, options, scope)
            adapter = self._engine.adapters.load(folders)
            for _, _, source in planned.images:
                check_adapter(source, adapter.vision_digest)
            changes = reader.family.checkpoint.changes.image_processor
            embeddings = []
            for image in reader.cut(planned).images:
                rows = self._engine.encode(image, adapter)
                embeddings.append(ImageEmbeddings(rows, image.plan, adapter.vision_digest, changes))
            return embeddings

    def get_tokenizer(self, lora_request: LoRARequest | None = None) -> Tokenizer:
        """With an adapter, it has the tokens and the chat template of that adapter's requests."""
        return self.llm_engine.get_tokenizer(lora_request)

    def get_default_sampling_params(self) -> SamplingParams:
        return self._frontend.defaults.params.clone()

    def reset_prefix_cache(self) -> bool:
        return self.llm_engine.reset_prefix_cache()

    def reset_mm_cache(self) -> None:
        self.llm_engine.reset_mm_cache()

    def get_metrics(self) -> list[Metric]:
        return self.llm_engine.get_metrics()

    @contextmanager
    def _idle_engine(self) -> Iterator[None]:
        """Holds the engine for a whole call, which takes every output as its own."""
        with self.llm_engine.lock:
            if self.llm_engine.has_unfinished_requests():
                raise InputError(
                    "llm_engine has unfinished requests. Step it until they end, or abort them."
                )
            yield

    def _run(
        self,
        planners: Sequence[_Planner],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None,
        priority: int | Sequence[int] | None,
        show_progress: bool,
    ) -> list[RequestOutput]:
        order = _starting_order(priority, len(planners))
        with self._idle_engine():
            requests = self._prepare(planners, sampling_params, lora_request)
            request_ids = [next(self._request_ids) for _ in requests]
            # This is lazy, so a request's tiles are cut only when the engine has room for it.
            outputs = self._engine.run(requests[index].build(request_ids[index]) for index in order)
            finished = {}
            # Closing the outputs frees the engine at once after Ctrl-C.
            with _progress_bar(len(requests), show_progress) as advance, closing(outputs):
                for output in outputs:
                    finished[output.request_id] = output
                    advance()
        return [finished[request_id] for request_id in request_ids]

    def _prepare(
        self,
        planners: Sequence[_Planner],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None,
    ) -> list[CheckedRequest]:
        """Checks a call's prompts and loads their adapters, before any of them starts."""
        params = _one_for_each("sampling_params", sampling_params, len(planners))
        loras = _one_for_each("lora_request", lora_request, len(planners))
        resolved: ResolvedAdapters = {}
        raw_requests = [
            RawRequest(partial(planner, lora, resolved), its_params, lora)
            for planner, its_params, lora in zip(planners, params, loras, strict=True)
        ]
        requests = self._runtime.prepare(raw_requests)
        self.llm_engine.adapter_ids.load_for(requests)
        return requests


def _starting_order(priority: int | Sequence[int] | None, count: int) -> list[int]:
    """Returns the prompts' indices. As in vLLM, a lower priority comes first."""
    priorities = []
    for value in _one_for_each("priority", priority, count):
        priorities.append(0 if value is None else checks.integer("priority", value))
    return sorted(range(count), key=priorities.__getitem__)


def _prompt_batch(prompts: object) -> list[Any]:
    """Tells one prompt from a list of them. A list of integers is one prompt, given as ids."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    batch = checks.items("prompts", prompts)
    # A tensor's scalars count as integers. Its rows have __index__ too, but they have a shape.
    if batch and hasattr(batch[0], "__index__") and not getattr(batch[0], "shape", ()):
        return [batch]
    return batch


def _one_for_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise InputError(
            f"{name} has {len(value)} items for {count} prompts. Give one, or one each."
        )
    return value


@contextmanager
def _progress_bar(total: int, shown: bool) -> Iterator[Callable[[], None]]:
    """Yields a function that advances the bar by one."""
    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        auto_refresh=False,  # A thread that refreshes it would take the GIL from the engine.
        redirect_stdout=False,
        disable=not shown,
    )
    with bar:
        task = bar.add_task("Prompts", total=total)
        yield lambda: bar.update(task, advance=1, refresh=True)
