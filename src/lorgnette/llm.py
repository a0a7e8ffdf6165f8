"""The Python API, which follows vLLM's."""

import itertools
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.notices import show_notices
from lorgnette.core.options import EngineArgs
from lorgnette.core.outputs import RequestOutput
from lorgnette.core.sampling import SamplingParams
from lorgnette.engine.engine import Engine, Request
from lorgnette.inputs import PromptType
from lorgnette.inputs.chat import ChatOptions, read_template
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
        self.defaults = default_params(self.family, args)
        self.engine = Engine(self.family, args)  # last, so that a bad option is refused before the weights load
        self._max_logprobs = args.max_logprobs

    def settle(self, params: SamplingParams | None, prompt: PlannedPrompt) -> SamplingParams:
        """The parameters that the engine, which trusts them, gets for this prompt."""
        checked = self.defaults if params is None else check_params(params, self.family, self._max_logprobs)
        return fit_context(checked, len(prompt.token_ids), self.engine.max_model_len, shrink=params is None)

    def chat_request(self, request_id: str, messages: Sequence[Message], params: SamplingParams) -> Request:
        with _spool() as spool:
            planned = self.reader.chat(messages, ChatOptions(), {}, spool)
            params = self.settle(params, planned)
            return Request(request_id, self.reader.cut(planned), params)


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
        lora_request: Any = None,
        priority: int | Sequence[int] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continues raw prompts. Returns one output for each, in their order."""
        _refuse_unsupported(lora_request, priority)
        batch = [prompts] if isinstance(prompts, str | Mapping) else checks.items("prompts", prompts)
        if batch and hasattr(batch[0], "__index__") and not getattr(batch[0], "shape", ()):
            batch = [batch]  # one prompt, as ids
        options = checks.mapping("mm_processor_kwargs", mm_processor_kwargs)
        reader = self._runtime.reader
        return self._run(batch, lambda prompt, spool: reader.raw(prompt, options, spool), sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: Any = None,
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
        _refuse_unsupported(lora_request, priority)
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
        return self._run(batch, lambda each, spool: reader.chat(each, chat, options, spool), sampling_params, use_tqdm)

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
        self, batch: list[Any], plan: Callable[[Any, Path], PlannedPrompt], params: Any, show_progress: bool
    ) -> list[RequestOutput]:
        runtime = self._runtime
        params = params if isinstance(params, list | tuple) else [params] * len(batch)
        if len(params) != len(batch):
            raise InputError(
                f"sampling_params has {len(params)} items for {len(batch)} prompts. Give one, or one each."
            )
        with _spool() as spool:
            jobs = []
            for index, (prompt, asked) in enumerate(zip(batch, params, strict=True)):
                try:
                    planned = plan(prompt, spool)
                    jobs.append((planned, runtime.settle(asked, planned)))
                except InputError as error:
                    raise InputError(f"Prompt {index + 1}: {error}" if len(batch) > 1 else str(error)) from None

            finished = {}
            with self._lock, _progress_bar(len(jobs), show_progress) as advance:
                ids = list(itertools.islice(self._request_ids, len(jobs)))
                requests = (
                    Request(request_id, runtime.reader.cut(planned), settled)
                    for request_id, (planned, settled) in zip(ids, jobs, strict=True)
                )
                outputs = runtime.engine.run(requests)
                with closing(outputs):  # so that Ctrl-C frees the engine at once
                    for output in outputs:
                        finished[output.request_id] = output
                        advance()
        return [finished[request_id] for request_id in ids]


def _refuse_unsupported(lora_request: Any, priority: Any) -> None:
    if any(each is not None for each in (lora_request if isinstance(lora_request, list | tuple) else [lora_request])):
        raise InputError("lora_request is not supported. Merge the adapter with PEFT's merge_and_unload and load that.")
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
