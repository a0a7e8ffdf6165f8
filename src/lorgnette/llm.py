"""The Python API, which follows vLLM's."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from lorgnette.core import checks
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.outputs import RequestOutput
from lorgnette.core.sampling import SamplingParams
from lorgnette.inputs import PromptType
from lorgnette.inputs.embeddings import ImageEmbeddings, check_adapter
from lorgnette.inputs.frontend import (
    CheckedRequest,
    Frontend,
    ResolvedAdapters,
    checked_lora,
    numbered_errors,
    refuse_priority,
)
from lorgnette.inputs.media.scope import RequestScope
from lorgnette.inputs.prompts import PlannedPrompt
from lorgnette.inputs.raw_request import RawRequest
from lorgnette.inputs.templates import Message, read_template
from lorgnette.inputs.tokenizer import Tokenizer
from lorgnette.runtime import Runtime

__all__ = ["LLM"]


@dataclass(frozen=True)
class Metric:
    name: str
    value: float


class LLM:
    """A model, from a hub id or a folder. The keywords are those of `EngineArgs`."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._frontend = Frontend(EngineArgs(model, **options))
        self._runtime = Runtime(self._frontend)
        self._engine = self._runtime.engine
        self._request_ids = map(str, itertools.count())
        # The engine runs on the caller's thread, so only one call may use it at a time.
        self._lock = threading.Lock()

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
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continues raw prompts. Returns one output for each, in their order."""
        refuse_priority(priority)
        batch = _prompt_batch(prompts)
        options = checks.mapping("mm_processor_kwargs", mm_processor_kwargs)
        with RequestScope() as scope:
            plan_raw = self._frontend.plan_raw
            planners = [partial(plan_raw, prompt, options, scope) for prompt in batch]
            return self._run(planners, sampling_params, lora_request, use_tqdm)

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
    ) -> list[RequestOutput]:
        """Answers one conversation or a list of them. Returns one output for each, in order."""
        refuse_priority(priority)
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
            return self._run(planners, sampling_params, lora_request, use_tqdm)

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
        with self._lock, RequestScope() as scope:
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
        return self._frontend.reader_for(checked_lora(lora_request), has_images=False).tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        return self._frontend.defaults.params.clone()

    def reset_prefix_cache(self) -> bool:
        with self._lock:
            self._engine.reset_prefix_cache()
        return True

    def reset_mm_cache(self) -> None:
        with self._lock:
            self._engine.reset_mm_cache()

    def get_metrics(self) -> list[Metric]:
        return [Metric(f"vllm:{name}", value) for name, value in self._engine.metrics().items()]

    def _run(
        self,
        planners: Sequence[Callable[[LoRARequest | None, ResolvedAdapters], PlannedPrompt]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None,
        show_progress: bool,
    ) -> list[RequestOutput]:
        """Each planner reads one prompt when called, so that an error can say which one is bad."""
        params = _one_for_each("sampling_params", sampling_params, len(planners))
        loras = _one_for_each("lora_request", lora_request, len(planners))
        resolved: ResolvedAdapters = {}
        raw_requests = [
            RawRequest(partial(planner, lora, resolved), its_params, lora)
            for planner, its_params, lora in zip(planners, params, loras, strict=True)
        ]
        with self._lock:
            requests = self._runtime.prepare(raw_requests)
            self._load_adapters(requests)
            request_ids = [next(self._request_ids) for _ in requests]
            # The map is lazy, so a request's tiles are cut only when the engine has room for it.
            outputs = self._engine.run(map(CheckedRequest.build, requests, request_ids))
            finished = {}
            # Closing the outputs frees the engine at once after Ctrl-C.
            with _progress_bar(len(requests), show_progress) as advance, closing(outputs):
                for output in outputs:
                    finished[output.request_id] = output
                    advance()
        return [finished[request_id] for request_id in request_ids]

    def _load_adapters(self, requests: list[CheckedRequest]) -> None:
        """Loads each adapter once, so that a bad one is refused before any work starts."""
        for request in requests:
            if request.lora and request.lora.load_inplace:
                self._engine.adapters.forget(request.adapters[-1])
        vision_digests: dict[tuple[Path, ...], bytes] = {}
        for index, request in enumerate(requests):
            with numbered_errors(index, len(requests)):
                if request.adapters not in vision_digests:
                    adapter = self._engine.adapters.load(request.adapters)
                    vision_digests[request.adapters] = adapter.vision_digest
                request.check_embeddings(vision_digests[request.adapters])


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
