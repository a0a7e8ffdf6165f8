"""The bodies of requests. Their types are checked here, and their values where the Python API checks them."""

import logging
from dataclasses import fields, replace
from functools import lru_cache
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.sampling import (
    RepetitionDetectionParams,
    SamplingParams,
)
from lorgnette.core.structured_outputs import StructuredOutputsParams
from lorgnette.server.responses import HttpError, Json

log = logging.getLogger(__name__)
T = TypeVar("T")

_NO_TOOLS = "Ask for a JSON schema with response_format instead."
# Field: the values beside null that ask for nothing, and the remedy for any other.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "tools": (([],), _NO_TOOLS),
    "functions": (([],), _NO_TOOLS),
    "tool_choice": (("none", "auto"), _NO_TOOLS),
    "function_call": (("none", "auto"), _NO_TOOLS),
    "chat_template": ((), "Start the server with --chat-template."),
    "prompt_embeds": ((), "Send text or token ids."),
    "multi_modal_data": (({},), "Send images to /v1/chat/completions."),
    "best_of": ((1,), "Use n, and choose by logprobs."),
    "use_beam_search": ((False,), "Use n, and choose by logprobs."),
    "suffix": (("",), "Write the model's own fill-in markers in the prompt."),
    "truncate_prompt_tokens": ((), "Shorten the prompt; /tokenize counts it."),
    "priority": ((0,), "Requests start in the order that they come."),
    "modalities": ((["text"],), "The answer is always text."),
    "audio": ((), "The answer is always text."),
    "store": ((False,), "The server keeps no answers."),
    "documents": (([],), "Pass them in chat_template_kwargs."),
    "reasoning_effort": (("none",), "Pass the template's own variable in chat_template_kwargs."),
    "logits_processors": (([],), "Use logit_bias, allowed_token_ids or bad_words."),
    "structural_tag": ((), "Use a schema, a regex or a grammar."),
    **dict.fromkeys(
        (
            "web_search_options",
            "kv_transfer_params",
            "vllm_xargs",
            "extra_args",
            "media_io_kwargs",
            "lora_request",
        ),
        (({},), "Leave it out."),
    ),
}
_LONGEST_PREDICTION = 1 << 18  # characters, which the engine indexes between two steps
_HARMLESS = frozenset(
    {"user", "metadata", "parallel_tool_calls", "service_tier", "safety_identifier"}
)
_SAMPLING = frozenset(each.name for each in fields(SamplingParams))


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    def check_extras(self) -> None:
        """An unknown field passes, as in vLLM, since clients send those of other services. The log names it."""
        unknown = []
        for name, value in (self.model_extra or {}).items():
            defaults, remedy = _REFUSED.get(name, (None, ""))
            if value is not None and defaults is not None and value not in defaults:
                raise HttpError(400, f"{name} is not supported. {remedy}", name)
            if value is not None and defaults is None and name not in _HARMLESS:
                unknown.append(name)
        if unknown:
            _note_unknown(", ".join(map(checks.show, unknown[:8])))


@lru_cache(256)
def _note_unknown(names: str) -> None:
    log.warning(
        "Requests carry fields that lorgnette does not know, which have no effect: %s.", names
    )


class ModelBody(Body):
    model: str | None = None


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True)
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ResponseFormat(BaseModel):
    model_config = ConfigDict(strict=True)
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = None


class TextPart(BaseModel):
    model_config = ConfigDict(strict=True)
    type: Literal["text"]
    text: str


class Prediction(BaseModel):
    model_config = ConfigDict(strict=True)
    type: Literal["content"]
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        whole = (
            self.content
            if isinstance(self.content, str)
            else "".join(part.text for part in self.content)
        )
        return checks.text("prediction", whole, _LONGEST_PREDICTION)


class Generation(ModelBody):
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    detokenize: bool | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    repetition_detection: Json | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: Json | None = None
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    prediction: Prediction | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    request_id: str | None = Field(None, max_length=256)
    cache_salt: str | None = None
    add_special_tokens: bool | None = None

    def _params(self, defaults: SamplingParams, **settled: Any) -> SamplingParams:
        if self.stream_options and not self.stream:
            raise HttpError(400, "stream_options needs stream to be true.", "stream_options")
        if self.prompt_logprobs is not None and self.stream:
            raise HttpError(
                400, "prompt_logprobs is not given in a stream. Turn stream off.", "prompt_logprobs"
            )
        given = {
            name: value
            for name, value in vars(self).items()
            if name in _SAMPLING and value is not None
        }
        given["structured_outputs"] = self._constraint()
        if self.repetition_detection is not None:
            given["repetition_detection"] = _built(
                RepetitionDetectionParams, "repetition_detection", given
            )
        return replace(defaults, **given | settled)

    def _constraint(self) -> StructuredOutputsParams | None:
        form = self.response_format or ResponseFormat(type="text")
        schema = (form.json_schema or {}).get("schema")
        if form.type == "json_schema" and not isinstance(schema, dict):
            raise HttpError(
                400, "response_format.json_schema.schema must be a JSON schema.", "response_format"
            )
        sources: list[Json] = [
            self.structured_outputs or {},
            {
                name.removeprefix("guided_"): value
                for name, value in vars(self).items()
                if name.startswith("guided_")
            },
            {"text": {}, "json_object": {"json_object": True}, "json_schema": {"json": schema}}[
                form.type
            ],  # type: ignore[list-item]
        ]
        pairs = [
            (name, value)
            for source in sources
            for name, value in source.items()
            if value is not None
        ]
        if len(dict(pairs)) < len(pairs):
            raise InputError(
                "Constrain the answer in one way: response_format, structured_outputs or guided_*."
            )
        merged = {"structured_outputs": dict(pairs)}
        return _built(StructuredOutputsParams, "structured_outputs", merged) if pairs else None


def _built(kind: type[T], name: str, given: Json) -> T:
    return kind(**checks.mapping(name, given[name], [each.name for each in fields(kind)]))  # type: ignore[arg-type]


class Conversation(ModelBody):
    add_generation_prompt: bool | None = None  # None is true, unless the final message is continued
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None
    mm_processor_kwargs: Json | None = None


class ChatBody(Generation, Conversation):
    messages: list[Json] = Field(examples=[[{"role": "user", "content": "Hello"}]])
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def params(self, defaults: SamplingParams) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise HttpError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        most = self.max_tokens
        if self.max_completion_tokens is not None:
            most = checks.integer("max_completion_tokens", self.max_completion_tokens, 1)
        top = checks.integer("top_logprobs", self.top_logprobs or 0, -1) if self.logprobs else None
        return self._params(defaults, max_tokens=most, logprobs=top)


class CompletionBody(Generation):
    prompt: str | list[str] | list[int] | list[list[int]]
    logprobs: int | None = None

    @property
    def prompts(self) -> list[Any]:
        several = (
            isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        )
        return list(self.prompt) if several else [self.prompt]

    @property
    def only_echo(self) -> bool:
        """How evaluation harnesses score a text."""
        return bool(self.echo) and self.max_tokens == 0

    def params(self, defaults: SamplingParams) -> SamplingParams:
        scored = (
            self.logprobs if self.echo and self.prompt_logprobs is None else self.prompt_logprobs
        )
        return self._params(
            defaults, max_tokens=1 if self.only_echo else self.max_tokens, prompt_logprobs=scored
        )


class TokenizeBody(Conversation):
    prompt: str | None = None
    messages: list[Json] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(ModelBody):
    tokens: list[int]


class UnloadBody(Body):
    lora_name: str = Field(min_length=1, max_length=256)
    lora_int_id: int | None = None  # a label, which vLLM's clients may send


class LoadBody(UnloadBody):
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool | None = None
