"""The JSON body of /v1/responses, and the chat that it stands for."""

from functools import cached_property
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.option import Unsupported, declared_options
from lorgnette.core.sampling import SamplingParams
from lorgnette.server.fields import FailFastList, SamplingBody
from lorgnette.server.protocol import ChatBody, ResponseFormat
from lorgnette.server.responses import Json, encode_json
from lorgnette.server.responses_api.items import to_messages
from lorgnette.server.tools.protocol import (
    Function,
    FunctionName,
    NamedToolChoice,
    Tool,
    ToolMode,
    check_choice_type,
    check_only_functions,
)

STORES_NOTHING = "The server stores no responses. Send the whole conversation in input each time."

_REFUSED_FIELDS = {
    "background": Unsupported(STORES_NOTHING, (False,)),
    "context_management": Unsupported("Shorten the input yourself.", ([],)),
    "conversation": Unsupported(STORES_NOTHING),
    "enable_response_messages": Unsupported("Use /tokenize to see the prompt.", (False,)),
    "max_completion_tokens": Unsupported("Use max_output_tokens."),
    "previous_input_messages": Unsupported("Put them in input."),
    "previous_response_id": Unsupported(STORES_NOTHING),
    "prompt": Unsupported("The server stores no prompts. Send instructions and input."),
    "response_format": Unsupported("Use text.format."),
    "store": Unsupported(STORES_NOTHING, (False,)),
}
_ONLY_IN_CHAT = Unsupported("It is for /v1/chat/completions.", (False,))
_FIELDS_AS_IN_CHAT = (
    *(name for name in declared_options(SamplingParams) if name != "logprobs"),
    "cache_salt",
    "chat_template_kwargs",
    "include_reasoning",
    "mm_processor_kwargs",
    "model",
    "parallel_tool_calls",
    "stream",
    "structured_outputs",
    "thinking_token_budget",
    "top_logprobs",
)
_LOGPROBS = "message.output_text.logprobs"
_LONGEST_NAME = 256


class FunctionTool(Function):
    type: Literal["function"]


class NamedFunction(FunctionName):
    type: Literal["function"]


class TextFormat(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = Field(None, alias="schema")  # pydantic has taken the name "schema".


class TextOptions(BaseModel):
    model_config = ConfigDict(strict=True)

    format: TextFormat | None = None


class ReasoningOptions(BaseModel):
    model_config = ConfigDict(strict=True)

    effort: str | None = Field(None, max_length=_LONGEST_NAME)


# `SamplingBody` brings the options of `SamplingParams`.
class ResponsesBody(SamplingBody):
    input: str | FailFastList[Json] = Field(examples=["Hello"])
    instructions: str | None = None
    max_output_tokens: int | None = None
    stream: bool | None = None
    text: TextOptions | None = None
    structured_outputs: Json | None = None
    tools: FailFastList[FunctionTool] | None = None
    tool_choice: ToolMode | NamedFunction | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningOptions | None = None
    include_reasoning: bool | None = None
    thinking_token_budget: int | None = None
    include: FailFastList[str] | None = None
    top_logprobs: int | None = None
    metadata: dict[str, str] | None = Field(None, max_length=64, fail_fast=True)
    truncation: Literal["auto", "disabled"] | None = None  # Either way, too long an input is a 400.
    stream_options: Json | None = None  # Its one option concerns padding that we never add.
    max_tool_calls: int | None = None  # It limits only built-in tools, and there are none.
    request_id: str | None = Field(None, max_length=_LONGEST_NAME)
    cache_salt: str | None = None
    chat_template_kwargs: Json | None = None
    mm_processor_kwargs: Json | None = None

    _check_tools = field_validator("tools", mode="before")(check_only_functions)
    _check_choice = field_validator("tool_choice", mode="before")(check_choice_type)

    def check_extra_fields(self) -> None:
        extra = self.model_extra or {}
        for name, refusal in _REFUSED_FIELDS.items():
            refusal.check(name, extra.pop(name, None))
        for name in extra.keys() & ChatBody.model_fields.keys():
            _ONLY_IN_CHAT.check(name, extra.pop(name))
        super().check_extra_fields()

    @cached_property
    def echoed_fields(self) -> Json:
        """Those that a response repeats as they were given."""
        names = {"text", "tools", "tool_choice", "reasoning"}
        try:
            fields = self.model_dump(include=names, by_alias=True, exclude_none=True)
            encode_json(fields)
        except (ValueError, RecursionError):
            raise InputError(
                "tools or text holds NaN or Infinity, or is nested too deeply. Correct it."
            ) from None
        return fields

    def to_chat(self) -> ChatBody:
        """This needs a thread, because the input can be long."""
        if self.n not in (None, 1):
            raise InputError("A response has one answer. Use /v1/chat/completions for n.", "n")
        if self.prompt_logprobs is not None:
            raise InputError(
                "A response has no prompt_logprobs. Use /v1/chat/completions.", "prompt_logprobs"
            )
        _ = self.echoed_fields  # This refuses now what could not be written after the answer.
        fields = {name: getattr(self, name) for name in _FIELDS_AS_IN_CHAT}
        if self.max_output_tokens is not None:
            fields["max_tokens"] = checks.integer("max_output_tokens", self.max_output_tokens, 1)
        if self.reasoning:
            fields["reasoning_effort"] = self.reasoning.effort
        if isinstance(self.tool_choice, NamedFunction):
            fields["tool_choice"] = NamedToolChoice(function=self.tool_choice)
        else:
            fields["tool_choice"] = self.tool_choice
        # The types have been checked already.
        return ChatBody.model_construct(
            messages=to_messages(self.input, self.instructions),
            tools=[Tool(function=function) for function in self.tools or ()],
            response_format=self._response_format(),
            logprobs=_LOGPROBS in (self.include or ()) or bool(self.top_logprobs),
            **fields,
        )

    def _response_format(self) -> ResponseFormat | None:
        form = self.text.format if self.text else None
        if form is None:
            return None
        if form.type == "json_schema" and form.json_schema is None:
            raise InputError("text.format.schema must be a JSON schema.", "text")
        return ResponseFormat(type=form.type, json_schema={"schema": form.json_schema})
