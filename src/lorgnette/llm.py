"""The Python API, which follows vLLM's."""

import itertools
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.notices import show_notices
from lorgnette.core.options import EngineArgs
from lorgnette.core.outputs import RequestOutput
from lorgnette.core.sampling import SamplingParams
from lorgnette.engine.engine import Engine, Request
from lorgnette.inputs import PromptType
from lorgnette.inputs.adapters import AdapterChooser
from lorgnette.inputs.chat import ChatOptions, read_template
from lorgnette.inputs.embeddings import ImageEmbeddings, check_adapter
from lorgnette.inputs.params import check_params, default_params, fit_context
from lorgnette.inputs.prompts import PlannedPrompt, PromptReader
from lorgnette.inputs.templates import Message
from lorgnette.inputs.tokenizer import Tokenizer
from lorgnette.models.registry import open_family

__all__ = ["LLM"]


class Runtime:
    """A loaded model and the checks in front of it, for `LLM` and the commands."""

    def __init__(self, args: EngineArgs) -> None:
        show_notices()
        self.family = open_family(args)
        self.reader = PromptReader(self.family, args)
        self.chooser = AdapterChooser(self.family, args)
        self.defaults = default_params(self.family, args)
        self.engine = Engine(self.family, args)  # last, so that a bad option is refused before the weights load
        self._max_logprobs = args.max_logprobs
        self.load_adapters(None, has_images=True)

    def load_adapters(self, request: LoRARequest | None, *, has_images: bool) -> tuple[tuple[Path, ...], bytes]:
        """Such a request's folders and vision digest. A bad adapter is refused now, before any work starts."""
        folders = self.chooser.choose(request, has_images=has_images)
        return folders, self.engine.adapters.load(folders).vision_digest

    def settle(self, params: SamplingParams | None, prompt: PlannedPrompt) -> SamplingParams:
        """The parameters that the engine, which trusts them, gets for this prompt."""
        checked = self.defaults if params is None else check_params(params, self.family, self._max_logprobs)
        return fit_context(checked, len(prompt.token_ids), self.engine.max_model_len, shrink=params is None)

    def chat_request(
        self, request_id: str, messages: Sequence[Message], params: SamplingParams, lora: LoRARequest | None = None
    ) -> Request:
        with _spool() as spool:
            planned = self.reader.chat(messages, ChatOptions(), {}, spool)
            params = self.settle(params, planned)
            folders = self.chooser.choose(lora, has_images=bool(planned.images))
            return Request(request_id, self.reader.cut(planned), params, folders, lora)


@dataclass(frozen=True)
class Metric:
    name: str
    value: float


class LLM:
    """A model, from a hub id or a folder. The keywords are those of `EngineArgs`."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._runtime = Runtime(EngineArgs(model, **options))
        self._request_ids = map(str, itertools.count())
        self._lock = threading.Lock()  # the engine runs on the caller's thread, so callers take turns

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
        _refuse_priority(priority)
        batch = [prompts] if isinstance(prompts, str | Mapping) else checks.items("prompts", prompts)
        if batch and hasattr(batch[0], "__index__") and not getattr(batch[0], "shape", ()):
            batch = [batch]  # one prompt, as ids
        options = checks.mapping("mm_processor_kwargs", mm_processor_kwargs)
        reader = self._runtime.reader
        return self._run(
            batch, lambda prompt, spool: reader.raw(prompt, options, spool), sampling_params, lora_request, use_tqdm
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
        _refuse_priority(priority)
        batch = checks.items("messages", messages)
        if not batch or not isinstance(batch[0], list | tuple):
            batch = [batch]
        template = read_template(chat_template)
        variables = checks.mapping("chat_template_kwargs", chat_template_kwargs)
        if tools:
            if "tools" not in self.get_tokenizer().template(template):
                raise InputError("The chat template has no place for tools. Describe them in a message instead.")
            variables["tools"] = checks.items("tools", tools)
        chat = ChatOptions(
            template, chat_template_content_format, add_generation_prompt, continue_final_message, variables
        )
        options = checks.mapping("mm_processor_kwargs", mm_processor_kwargs)
        reader = self._runtime.reader
        return self._run(
            batch, lambda each, spool: reader.chat(each, chat, options, spool), sampling_params, lora_request, use_tqdm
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
        with self._lock, _spool() as spool:
            planned = runtime.reader.images(
                list(images) if isinstance(images, list | tuple) else [images], options, spool
            )
            if _checked_lora(lora_request) and lora_request and lora_request.load_inplace:
                runtime.engine.adapters.forget(runtime.chooser.folder(lora_request.path, afresh=True))
            adapter = runtime.engine.adapters.load(runtime.chooser.choose(lora_request, has_images=True))
            for *_, source in planned.images:
                check_adapter(source, adapter.vision_digest)
            return [
                ImageEmbeddings(runtime.engine.encode(image, adapter), image.plan, adapter.vision_digest)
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
        return [Metric(f"vllm:{name}", value) for name, value in self._runtime.engine.metrics().items()]

    def _run(
        self, batch: list[Any], plan: Callable[[Any, Path], PlannedPrompt], params: Any, loras: Any, show_progress: bool
    ) -> list[RequestOutput]:
        runtime = self._runtime
        params, loras = _one_each("sampling_params", params, len(batch)), _one_each("lora_request", loras, len(batch))
        with self._lock, _spool() as spool:
            for lora in {lora for lora in loras if isinstance(lora, LoRARequest) and lora.load_inplace}:
                runtime.engine.adapters.forget(runtime.chooser.folder(lora.path, afresh=True))
            jobs, load = [], cache(runtime.load_adapters)
            for index, (prompt, asked, lora) in enumerate(zip(batch, params, loras, strict=True)):
                try:
                    planned = plan(prompt, spool)
                    folders, vision_digest = load(_checked_lora(lora), has_images=bool(planned.images))
                    for *_, source in planned.images:
                        check_adapter(source, vision_digest)
                    jobs.append((planned, runtime.settle(asked, planned), folders))
                except InputError as error:
                    raise InputError(f"Prompt {index + 1}: {error}" if len(batch) > 1 else str(error)) from None

            finished = {}
            with _progress_bar(len(jobs), show_progress) as advance:
                ids = list(itertools.islice(self._request_ids, len(jobs)))
                requests = (
                    Request(request_id, runtime.reader.cut(planned), settled, folders, lora)
                    for request_id, (planned, settled, folders), lora in zip(ids, jobs, loras, strict=True)
                )
                outputs = runtime.engine.run(requests)
                with closing(outputs):  # so that Ctrl-C frees the engine at once
                    for output in outputs:
                        finished[output.request_id] = output
                        advance()
        return [finished[request_id] for request_id in ids]


def _checked_lora(lora: object) -> LoRARequest | None:
    if lora is not None and not isinstance(lora, LoRARequest):
        raise InputError(f"lora_request must be a LoRARequest or None, got {checks.show(lora)}.")
    return lora


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise InputError(f"{name} has {len(value)} items for {count} prompts. Give one, or one each.")
    return value


def _refuse_priority(priority: Any) -> None:
    if any(priority if isinstance(priority, list | tuple) else [priority]):
        raise InputError("priority is not supported. Requests start in the order given, so put urgent ones first.")


@contextmanager
def _spool() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="lorgnette-") as folder:
        yield Path(folder)


@contextmanager
def _progress_bar(total: int, shown: bool) -> Iterator[Callable[[], None]]:
    """Redraws as requests finish: a refresh thread would contend with the engine for the GIL."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False, disable=not shown
    ) as bar:
        task = bar.add_task("Prompts", total=total)
        yield lambda: bar.update(task, advance=1, refresh=True)
