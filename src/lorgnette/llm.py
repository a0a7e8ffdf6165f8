"""The Python API, which follows vLLM's."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.options import EngineArgs
from lorgnette.core.outputs import RequestOutput
from lorgnette.core.sampling import SamplingParams
from lorgnette.engine.engine import Engine
from lorgnette.inputs import PromptType
from lorgnette.inputs.chat import read_template
from lorgnette.inputs.embeddings import ImageEmbeddings, check_adapter
from lorgnette.inputs.frontend import CheckedRequest, Frontend, checked_lora, refuse_priority
from lorgnette.inputs.media.scope import RequestScope
from lorgnette.inputs.prompts import PlannedPrompt
from lorgnette.inputs.templates import Message
from lorgnette.inputs.tokenizer import Tokenizer

__all__ = ["LLM"]


class Runtime(Frontend):
    """A frontend with its engine in this process, for `LLM` and the commands."""

    def __init__(self, args: EngineArgs) -> None:
        super().__init__(args)
        self.engine = Engine(self.family, args)
        self.max_model_len = self.engine.max_model_len
        self.engine.adapters.load(self.chooser.choose(None, has_images=True))


@dataclass(frozen=True)
class Metric:
    name: str
    value: float


class LLM:
    """A model, from a hub id or a folder. The keywords are those of `EngineArgs`."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._runtime = Runtime(EngineArgs(model, **options))
        self._request_ids = map(str, itertools.count())
        self._lock = (
            threading.Lock()
        )  # the engine runs on the caller's thread, so callers take turns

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
        batch = (
            [prompts] if isinstance(prompts, str | Mapping) else checks.items("prompts", prompts)
        )
        if batch and hasattr(batch[0], "__index__") and not getattr(batch[0], "shape", ()):
            batch = [batch]  # one prompt, as ids
        options = checks.mapping("mm_processor_kwargs", mm_processor_kwargs)
        reader = self._runtime.reader
        return self._run(
            batch,
            lambda prompt, scope: reader.raw(prompt, options, scope),
            sampling_params,
            lora_request,
            use_tqdm,
        )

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
        """Answers one conversation or a list of them. Returns one output for each, in their order."""
        refuse_priority(priority)
        batch = checks.items("messages", messages)
        if not batch or not isinstance(batch[0], list | tuple):
            batch = [batch]
        chat = self._runtime.chat_options(
            *(read_template(chat_template), chat_template_content_format),
            *(add_generation_prompt, continue_final_message),
            tools=tools,
            variables=chat_template_kwargs,
        )
        options = checks.mapping("mm_processor_kwargs", mm_processor_kwargs)
        reader = self._runtime.reader
        return self._run(
            batch,
            lambda each, scope: reader.chat(each, chat, options, scope),
            sampling_params,
            lora_request,
            use_tqdm,
        )

    def encode_images(
        self,
        images: Any,
        *,
        lora_request: LoRARequest | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ImageEmbeddings]:
        """Runs the tower and connector on one prompt's images. Each result can stand in for its image later."""
        runtime, options = self._runtime, checks.mapping("mm_processor_kwargs", mm_processor_kwargs)
        with self._lock, RequestScope() as scope:
            planned = runtime.reader.images(
                list(images) if isinstance(images, list | tuple) else [images], options, scope
            )
            if checked_lora(lora_request) and lora_request and lora_request.load_inplace:
                runtime.engine.adapters.forget(
                    runtime.chooser.folder(lora_request.path, afresh=True)
                )
            adapter = runtime.engine.adapters.load(
                runtime.chooser.choose(lora_request, has_images=True)
            )
            for *_, source in planned.images:
                check_adapter(source, adapter.vision_digest)
            return [
                ImageEmbeddings(
                    runtime.engine.encode(image, adapter), image.plan, adapter.vision_digest
                )
                for image in runtime.reader.cut(planned).images
            ]

    def get_tokenizer(self) -> Tokenizer:
        return self._runtime.reader.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        return self._runtime.defaults.clone()

    def reset_prefix_cache(self) -> bool:
        with self._lock:
            self._runtime.engine.reset_prefix_cache()
        return True

    def reset_mm_cache(self) -> None:
        with self._lock:
            self._runtime.engine.reset_mm_cache()

    def get_metrics(self) -> list[Metric]:
        return [
            Metric(f"vllm:{name}", value) for name, value in self._runtime.engine.metrics().items()
        ]

    def _run(
        self,
        batch: list[Any],
        plan: Callable[[Any, RequestScope], PlannedPrompt],
        params: Any,
        loras: Any,
        show_progress: bool,
    ) -> list[RequestOutput]:
        runtime = self._runtime
        params, loras = (
            _one_each("sampling_params", params, len(batch)),
            _one_each("lora_request", loras, len(batch)),
        )
        with self._lock, RequestScope() as scope:
            for lora in {
                lora for lora in loras if isinstance(lora, LoRARequest) and lora.load_inplace
            }:
                runtime.engine.adapters.forget(runtime.chooser.folder(lora.path, afresh=True))
            jobs = []
            # A bad adapter is refused now, before any work starts.
            vision_digest = cache(
                lambda folders: runtime.engine.adapters.load(folders).vision_digest
            )
            for index, (prompt, asked, lora) in enumerate(zip(batch, params, loras, strict=True)):
                try:
                    jobs.append(job := CheckedRequest(runtime, plan(prompt, scope), asked, lora))
                    digest = vision_digest(job.adapters)
                    for *_, source in job.prompt.images:
                        check_adapter(source, digest)
                except InputError as error:
                    raise InputError(
                        f"Prompt {index + 1}: {error}" if len(batch) > 1 else str(error)
                    ) from None

            finished = {}
            with _progress_bar(len(jobs), show_progress) as advance:
                ids = list(itertools.islice(self._request_ids, len(jobs)))
                outputs = runtime.engine.run(map(CheckedRequest.request, jobs, ids))
                with closing(outputs):  # so that Ctrl-C frees the engine at once
                    for output in outputs:
                        finished[output.request_id] = output
                        advance()
        return [finished[request_id] for request_id in ids]


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise InputError(
            f"{name} has {len(value)} items for {count} prompts. Give one, or one each."
        )
    return value


@contextmanager
def _progress_bar(total: int, shown: bool) -> Iterator[Callable[[], None]]:
    """Redraws as requests finish: a refresh thread would contend with the engine for the GIL."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns,
        console=Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
        disable=not shown,
    ) as bar:
        task = bar.add_task("Prompts", total=total)
        yield lambda: bar.update(task, advance=1, refresh=True)
