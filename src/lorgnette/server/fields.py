"""What all JSON bodies share: the limits on their fields, and what becomes of unknown ones.

A body is validated on the event loop, where every other client waits for it. So the limits here
are coarse ones that keep validation cheap. The `Frontend` applies finer ones later, on a thread.
"""

import logging
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.option import (
    Choice,
    Integer,
    Kind,
    ListOf,
    Number,
    Switch,
    Text,
    Unsupported,
    declared_options,
)
from lorgnette.core.sampling import SamplingParams

log = logging.getLogger(__name__)

T = TypeVar("T")
# By default, pydantic describes every wrong item of a collection, which takes seconds and
# gigabytes for millions of them. These two stop at the first.
FailFastList = Annotated[list[T], Field(fail_fast=True)]
FailFastDict = Annotated[dict[str, T], Field(fail_fast=True)]

MAX_FIELDS = 1024
MAX_ITEMS = 1 << 20  # in one field's list or object, which is more than any vocabulary has
_MAX_LOGGED_NAMES = 8

_USE_TOOLS = "Send tools and tool_choice to /v1/chat/completions."
_FOR_CHAT = "It is for /v1/chat/completions."
_USE_N = "Use n, and choose by logprobs."
_ALWAYS_TEXT = "The answer is always text."
_LEAVE_OUT = Unsupported("Leave it out.", ({},))

# Each is refused on the routes whose body does not declare it.
REFUSED_FIELDS = {
    "audio": Unsupported(_ALWAYS_TEXT),
    "best_of": Unsupported(_USE_N, (1,)),
    "chat_template": Unsupported(_FOR_CHAT),
    "documents": Unsupported(_FOR_CHAT, ([],)),
    "extra_args": _LEAVE_OUT,
    "function_call": Unsupported(_USE_TOOLS, ("none", "auto")),
    "functions": Unsupported(_USE_TOOLS, ([],)),
    "kv_transfer_params": _LEAVE_OUT,
    "logits_processors": Unsupported("Use logit_bias, allowed_token_ids or bad_words.", ([],)),
    "lora_request": _LEAVE_OUT,
    "media_io_kwargs": _LEAVE_OUT,
    "modalities": Unsupported(_ALWAYS_TEXT, (["text"],)),
    "multi_modal_data": Unsupported("Send images to /v1/chat/completions.", ({},)),
    "priority": Unsupported("Requests start in the order that they come.", (0,)),
    "prompt_embeds": Unsupported("In a chat, send a content part of that type."),
    "reasoning_effort": Unsupported(_FOR_CHAT, ("none",)),
    "store": Unsupported("The server keeps no answers.", (False,)),
    "structural_tag": Unsupported("Put it in response_format or structured_outputs."),
    "suffix": Unsupported("Write the model's own fill-in markers in the prompt.", ("",)),
    "thinking_token_budget": Unsupported(_FOR_CHAT, (-1,)),
    "tool_choice": Unsupported(_USE_TOOLS, ("none", "auto")),
    "tools": Unsupported(_USE_TOOLS, ([],)),
    "truncate_prompt_tokens": Unsupported("Shorten the prompt; /tokenize counts it."),
    "use_beam_search": Unsupported(_FOR_CHAT, (False,)),
    "vllm_xargs": _LEAVE_OUT,
    "web_search_options": _LEAVE_OUT,
}
# These fields of OpenAI's and vLLM's have nothing to act on here, so they pass without a warning.
_HARMLESS_FIELDS = {
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "session_id",
    "stream_interval",
    "user",
    "verbosity",
}


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _check_sizes(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given  # pydantic refuses it.
        if len(given) > MAX_FIELDS:
            raise InputError(
                f"The body has {len(given):,} fields; the limit is {MAX_FIELDS:,}. Send fewer."
            )
        for name in cls.model_fields:
            check_item_count(name, given.get(name), MAX_ITEMS)
        return given

    def check_extra_fields(self) -> None:
        """Refuses the fields that we know but cannot honour, and logs those that we do not know.

        As in vLLM, an unknown field passes, because clients send those of other services.
        """
        unknown = []
        for name, value in (self.model_extra or {}).items():
            if name in REFUSED_FIELDS:
                REFUSED_FIELDS[name].check(name, value)
            elif value is not None and name not in _HARMLESS_FIELDS:
                unknown.append(name)
        if unknown:
            names = ", ".join(map(checks.show, unknown[:_MAX_LOGGED_NAMES]))
            warn_once_of_no_effect(f"fields that lorgnette does not know: {names}")


def check_item_count(name: str, value: object, limit: int) -> None:
    """A value that is neither a list nor an object passes."""
    if isinstance(value, list | dict) and len(value) > limit:
        raise InputError(
            f"{name} has {len(value):,} items; the limit is {limit:,}. Send fewer.", name
        )


@lru_cache(256)
def warn_once_of_no_effect(what: str) -> None:
    log.warning("Requests carry %s. That has no effect.", what)


class ModelBody(Body):
    # This needs no limit: it is only looked up, and an error shortens it.
    model: str | None = None


_SCALAR_TYPES: dict[type[Kind], type] = {
    Integer: int,
    Number: float,
    Switch: bool,
    Text: str,
    Choice: str,
}
# The `Kind` of these options does not tell their form in JSON.
_SPECIAL_TYPES = {"stop": str | FailFastList[str], "logit_bias": FailFastDict[float]}


def _json_type(name: str, kind: Kind) -> Any:
    """Gives only the type. `SamplingParams` checks the range, in the Python API's words."""
    if name in _SPECIAL_TYPES:
        return _SPECIAL_TYPES[name]
    if isinstance(kind, ListOf):
        item_type = _json_type(name, kind.item)
        return FailFastList[item_type]  # type: ignore[valid-type]
    return _SCALAR_TYPES[type(kind)]


def _sampling_fields() -> dict[str, Any]:
    """Each field is a type and a default, as `create_model` takes it."""
    fields = {}
    for name, declared in declared_options(SamplingParams).items():
        # Each route declares its own logprobs, which is a switch in chat and a count otherwise.
        if name != "logprobs":
            fields[name] = (_json_type(name, declared.kind) | None, None)
    return fields


if TYPE_CHECKING:
    # A type checker cannot follow `create_model`, so it is shown the fields that we read by name.
    class SamplingBody(ModelBody):
        n: int | None
        max_tokens: int | None
        logprob_token_ids: list[int] | None
        prompt_logprobs: int | None
else:
    SamplingBody = create_model("SamplingBody", __base__=ModelBody, **_sampling_fields())
