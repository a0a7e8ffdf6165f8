"""Everything between a caller and an engine that needs no weights: prompts, parameters and adapters, checked."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.options import EngineArgs
from lorgnette.core.sampling import SamplingParams
from lorgnette.engine.completion import Watch
from lorgnette.engine.request import Request
from lorgnette.inputs.adapters import AdapterChooser
from lorgnette.inputs.chat import ChatOptions
from lorgnette.inputs.media.scope import RequestScope
from lorgnette.inputs.params import check_params, default_params, fit_context
from lorgnette.inputs.prompts import PlannedPrompt, PromptReader
from lorgnette.inputs.structured import GrammarCompiler
from lorgnette.inputs.templates import Message
from lorgnette.models.registry import open_family
from lorgnette.system.notices import show_notices


class CheckedRequest:
    """A checked request whose images are not yet cut, so that it costs little to keep waiting."""

    def __init__(
        self,
        front: "Frontend",
        prompt: PlannedPrompt,
        params: SamplingParams | None,
        lora: LoRARequest | None,
        *,
        shrink: bool = False,
    ) -> None:
        """With `shrink`, max_tokens is only a default, which gives way to the context."""
        checked = (
            front.defaults
            if params is None
            else check_params(params, front.family, *front.param_limits)
        )
        self.params = fit_context(
            checked, len(prompt.token_ids), front.max_model_len, shrink=shrink or params is None
        )
        self.grammar = front.grammars.compile(self.params)
        self.adapters: tuple[Path, ...] = front.chooser.choose(
            checked_lora(lora), has_images=bool(prompt.images)
        )
        self.prompt, self.lora, self._reader = prompt, lora, front.reader
        self.watch: Watch | None = None
        self.draft = ""

    def request(self, request_id: str) -> Request:
        prompt = self._reader.cut(self.prompt)
        return Request(
            request_id,
            prompt,
            self.params,
            self.adapters,
            self.lora,
            self.grammar,
            watch=self.watch,
            draft=self.draft,
        )


class Frontend:
    """A subclass starts the engine last, so that a bad option is refused before the weights load."""

    max_model_len: int  # which the engine knows

    def __init__(self, args: EngineArgs, *, remote: bool = False) -> None:
        """`remote` callers are strangers, who may not read this machine's files or network."""
        show_notices()
        self.limits = Limits.of(args.limits)
        self.family = open_family(args)
        self.reader = PromptReader(self.family, args, remote=remote)
        self._own_reader = PromptReader(self.family, args) if remote else self.reader
        self.chooser = AdapterChooser(self.family, args)
        self.defaults = default_params(self.family, args)
        self.configured_max_tokens = default_params(self.family, args, max_tokens=None).max_tokens
        self.grammars = GrammarCompiler(self.family, self.limits)
        self.param_limits = args.max_logprobs, self.limits

    def chat_options(
        self, *options: Any, tools: Any = None, variables: Mapping[str, Any] | None = None
    ) -> ChatOptions:
        """`options` are the first fields of `ChatOptions`, from the template on."""
        variables = checks.mapping("chat_template_kwargs", variables)
        if tools:
            if "tools" not in self.reader.tokenizer.template(options[0]):
                raise InputError(
                    "The chat template has no place for tools. Describe them in a message instead."
                )
            variables["tools"] = checks.items("tools", tools)
        return ChatOptions(*options, variables=variables)  # type: ignore[misc]

    def chat_job(
        self, messages: Sequence[Message], params: SamplingParams, lora: LoRARequest | None = None
    ) -> CheckedRequest:
        """For messages that we wrote ourselves, whose images need no download."""
        return CheckedRequest(
            self,
            self._own_reader.chat(messages, ChatOptions(), {}, RequestScope()),
            params,
            lora,
            shrink=True,
        )

    def chat_request(
        self,
        request_id: str,
        messages: Sequence[Message],
        params: SamplingParams,
        lora: LoRARequest | None = None,
    ) -> Request:
        return self.chat_job(messages, params, lora).request(request_id)


def checked_lora(lora: object) -> LoRARequest | None:
    if lora is not None and not isinstance(lora, LoRARequest):
        raise InputError(f"lora_request must be a LoRARequest or None, got {checks.show(lora)}.")
    return lora


def refuse_priority(priority: Any) -> None:
    if any(priority if isinstance(priority, list | tuple) else [priority]):
        raise InputError(
            "priority is not supported. Requests start in the order given, so put urgent ones first."
        )
