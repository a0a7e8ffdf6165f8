"""The JSON body of each route.

Types are checked here, and values where the Python API checks them. The names and docstrings of
the models would show in /openapi.json, which is why comments describe them.
"""

import dataclasses
import json
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from lorgnette.core import checks
from lorgnette.core.beam_params import LARGEST_LENGTH_PENALTY
from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.core.option import declared_options
from lorgnette.core.request import LONGEST_EXPECTED_TEXT
from lorgnette.core.sampling import GreedyByDefault, RepetitionDetectionParams, SamplingParams
from lorgnette.core.structured_outputs import StructuredOutputsParams
from lorgnette.server.fields import (
    Body,
    FailFastList,
    ModelBody,
    SamplingBody,
    check_item_count,
    warn_once_of_no_effect,
)
from lorgnette.server.responses import Json
from lorgnette.server.settings import Settings
from lorgnette.server.tools.protocol import (
    NamedToolChoice,
    Tool,
    ToolMode,
    check_choice_type,
    check_only_functions,
)
from lorgnette.server.tools.use import ToolUse, tool_use

_MAX_PREDICTION_PARTS = 1 << 14
_LONGEST_NAME = 256
_LONGEST_PATH = 4096
_BEAM_SEARCH_FIELDS = (
    "allowed_token_ids",
    "ignore_eos",
    "include_stop_str_in_output",
    "logprobs",
    "max_tokens",
    "n",
    "skip_special_tokens",
    "temperature",
)


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True)

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ResponseFormat(BaseModel):
    model_config = ConfigDict(strict=True)

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: Json | None = None
    structures: FailFastList[Json] | None = None
    triggers: FailFastList[str] | None = None

    def structured_outputs(self) -> Json:
        """The same request, as arguments of `StructuredOutputsParams`."""
        if self.type != "structural_tag" and (self.structures or self.triggers):
            warn_once_of_no_effect("structures or triggers, but not the type structural_tag")
        if self.type != "json_schema" and (self.json_schema or {}).get("schema"):
            warn_once_of_no_effect("a format's schema, but not the type json_schema")
        if self.type == "text":
            return {}
        if self.type == "json_object":
            return {"json_object": True}
        if self.type == "structural_tag":
            tag = {"structures": self.structures, "triggers": self.triggers}
            return {"structural_tag": json.dumps(tag)}
        schema = (self.json_schema or {}).get("schema")
        if not isinstance(schema, dict):
            raise InputError(
                "response_format.json_schema.schema must be a JSON schema.", "response_format"
            )
        return {"json": schema}


class TextPart(BaseModel):
    model_config = ConfigDict(strict=True)

    type: Literal["text"]
    text: str


class Prediction(BaseModel):
    model_config = ConfigDict(strict=True)

    type: Literal["content"]
    content: str | FailFastList[TextPart]

    @field_validator("content", mode="before")
    @classmethod
    def _check_part_count(cls, content: object) -> object:
        check_item_count("prediction", content, _MAX_PREDICTION_PARTS)
        return content

    def text(self) -> str:
        if isinstance(self.content, str):
            text = self.content
        else:
            text = "".join(part.text for part in self.content)
        return checks.text("prediction", text, LONGEST_EXPECTED_TEXT)


# What chat and completions share. `SamplingBody` brings the options of `SamplingParams`.
class GenerationBody(SamplingBody):
    repetition_detection: Json | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: Json | None = None
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_choice: FailFastList[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    prediction: Prediction | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    request_id: str | None = Field(None, max_length=_LONGEST_NAME)
    cache_salt: str | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = Field(
        None, ge=-LARGEST_LENGTH_PENALTY, le=LARGEST_LENGTH_PENALTY
    )

    def _sampling_params(
        self,
        defaults: SamplingParams,
        *,
        max_tokens: int | None,
        logprobs: int | None,
        prompt_logprobs: int | None,
    ) -> SamplingParams:
        """The keywords are the options that the two routes spell differently."""
        if self.stream_options and not self.stream:
            raise InputError("stream_options needs stream to be true.", "stream_options")
        if self.prompt_logprobs is not None and self.stream:
            raise InputError(
                "prompt_logprobs is not given in a stream. Turn stream off.", "prompt_logprobs"
            )
        changes: Json = {}
        for name in declared_options(SamplingParams):
            value = getattr(self, name)
            if value is not None:
                changes[name] = value
        changes["max_tokens"] = max_tokens
        # The chosen tokens take the place of the likeliest, whatever their count.
        changes["logprobs"] = None if self.logprob_token_ids else logprobs
        changes["prompt_logprobs"] = prompt_logprobs
        changes["structured_outputs"] = self._structured_outputs()
        changes["repetition_detection"] = self._repetition_detection()
        if self.use_beam_search:
            return _for_beam_search(changes)
        if self.length_penalty not in (None, 1):
            warn_once_of_no_effect("length_penalty without use_beam_search")
        return dataclasses.replace(defaults, **changes)

    def _structured_outputs(self) -> StructuredOutputsParams | None:
        """Merges the three ways in which a request can ask for a form."""
        guided = {
            "json": self.guided_json,
            "regex": self.guided_regex,
            "choice": self.guided_choice,
            "grammar": self.guided_grammar,
            "whitespace_pattern": self.guided_whitespace_pattern,
        }
        sources: list[Json] = [self.structured_outputs or {}, guided]
        if self.response_format:
            sources.append(self.response_format.structured_outputs())
        merged: Json = {}
        for source in sources:
            given = {name: value for name, value in source.items() if value is not None}
            if not merged.keys().isdisjoint(given):
                raise InputError(
                    "Constrain the answer in one way: "
                    "response_format, structured_outputs or guided_*."
                )
            merged |= given
        if not merged:
            return None
        _check_keys("structured_outputs", merged, StructuredOutputsParams)
        return StructuredOutputsParams(**merged)

    def _repetition_detection(self) -> RepetitionDetectionParams | None:
        if self.repetition_detection is None:
            return None
        _check_keys("repetition_detection", self.repetition_detection, RepetitionDetectionParams)
        return RepetitionDetectionParams(**self.repetition_detection)


def _for_beam_search(given: Json) -> SamplingParams:
    """The generation config's values are for sampling, so they do not apply."""
    neutral = SamplingParams()
    for name, value in given.items():
        if name not in _BEAM_SEARCH_FIELDS and value not in (None, getattr(neutral, name)):
            raise InputError(f"use_beam_search cannot honour {name}. Leave one out.", name)
    if given["logprobs"] == -1:
        raise InputError("use_beam_search cannot give all logprobs. Name a count.", "logprobs")
    # Beams differ at a temperature of 0 too, which only this value of it allows for.
    given["temperature"] = given.get("temperature") or GreedyByDefault()
    return SamplingParams(**given)


def _check_keys(name: str, given: Json, params_class: type) -> None:
    checks.mapping(name, given, [field.name for field in dataclasses.fields(params_class)])


# What chat and tokenize share: how messages become a prompt.
class ConversationBody(ModelBody):
    add_generation_prompt: bool | None = None  # None is true, unless the last message is continued.
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None
    mm_processor_kwargs: Json | None = None
    chat_template: str | None = None
    documents: FailFastList[Json] | None = None
    reasoning_effort: str | None = Field(None, max_length=_LONGEST_NAME)
    tools: FailFastList[Tool] | None = None
    tool_choice: ToolMode | NamedToolChoice | None = None
    parallel_tool_calls: bool | None = None

    _check_tools = field_validator("tools", mode="before")(check_only_functions)
    _check_choice = field_validator("tool_choice", mode="before")(check_choice_type)

    @property
    def asks_for_json(self) -> bool:
        return False

    def tool_use(self, settings: Settings, limits: Limits) -> ToolUse:
        tools = self.tools or []
        if len(tools) > limits.tools:
            raise InputError(
                f"tools has {len(tools)} items; limits.tools is {limits.tools}. Send fewer.",
                "tools",
            )
        parallel = self.parallel_tool_calls is not False
        return tool_use(tools, self.tool_choice, settings, parallel=parallel)


class ChatBody(GenerationBody, ConversationBody):
    messages: FailFastList[Json] = Field(examples=[[{"role": "user", "content": "Hello"}]])
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    include_reasoning: bool | None = None
    thinking_token_budget: int | None = None
    return_prompt_text: bool | None = None

    @property
    def asks_for_json(self) -> bool:
        form = self._structured_outputs()
        return form is not None and form.kind in ("json", "json_object")

    def to_sampling_params(self, defaults: SamplingParams) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.logprob_token_ids and not self.logprobs:
            raise InputError("logprob_token_ids needs logprobs to be true.", "logprob_token_ids")
        max_tokens = self.max_tokens
        if self.max_completion_tokens is not None:
            max_tokens = checks.integer("max_completion_tokens", self.max_completion_tokens, 1)
        logprobs = None
        if self.logprobs:
            logprobs = checks.integer("top_logprobs", self.top_logprobs or 0, -1)
        return self._sampling_params(
            defaults, max_tokens=max_tokens, logprobs=logprobs, prompt_logprobs=self.prompt_logprobs
        )


class BatchChatBody(ChatBody):
    messages: FailFastList[FailFastList[Json]]  # type: ignore[assignment]


class CompletionBody(GenerationBody):
    prompt: str | FailFastList[str] | FailFastList[int] | FailFastList[FailFastList[int]] | None = (
        None
    )
    prompt_embeds: str | FailFastList[str] | None = None
    logprobs: int | None = None

    def prompts(self) -> list[Json]:
        """Each is as `LLM.generate` takes it. As in vLLM, those given as embeddings come first."""
        embeddings = self.prompt_embeds or []
        if isinstance(embeddings, str):
            embeddings = [embeddings]
        if embeddings and self.echo:
            raise InputError("prompt_embeds has no text to echo. Leave one out.", "echo")
        prompts: list[Json] = [{"prompt_embeds": each} for each in embeddings]
        if embeddings and not self.prompt:
            return prompts  # OpenAI's client insists on a prompt, so an empty one means none.
        if self.prompt is None:
            raise InputError(
                "Either prompt or prompt_embeds must be provided and non-empty.", "prompt"
            )
        given: Sequence[object] = self.prompt
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            given = [self.prompt]
        for prompt in given:
            key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
            prompts.append({key: prompt})
        return prompts

    @property
    def echo_only(self) -> bool:
        """This is how evaluation harnesses score a text."""
        return bool(self.echo) and self.max_tokens == 0

    def to_sampling_params(self, defaults: SamplingParams) -> SamplingParams:
        if self.logprob_token_ids and self.logprobs is None:
            raise InputError("logprob_token_ids needs logprobs to be set.", "logprob_token_ids")
        max_tokens = self.max_tokens
        if self.echo_only:
            max_tokens = 1  # The engine writes at least one token, which the route then drops.
        prompt_logprobs = self.prompt_logprobs
        if self.echo and prompt_logprobs is None:
            prompt_logprobs = self.logprobs
        return self._sampling_params(
            defaults, max_tokens=max_tokens, logprobs=self.logprobs, prompt_logprobs=prompt_logprobs
        )


class TokenizeBody(ConversationBody):
    prompt: str | None = None
    messages: FailFastList[Json] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(ModelBody):
    tokens: FailFastList[int]


class UnloadBody(Body):
    lora_name: str = Field(min_length=1, max_length=_LONGEST_NAME)
    lora_int_id: int | None = None  # vLLM's clients may send this, which is only a label.


class LoadBody(UnloadBody):
    lora_path: str = Field(min_length=1, max_length=_LONGEST_PATH)
    load_inplace: bool | None = None
