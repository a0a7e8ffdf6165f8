"""Earlier tool calls and their results, in the form that chat templates take, or else as text.

A template that knows no tools would leave them out without a word.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from lorgnette.core import checks
from lorgnette.core.answer_markers import ToolCallFormat
from lorgnette.core.errors import InputError
from lorgnette.inputs.messages import CheckedMessage
from lorgnette.inputs.sizes import CharacterBudget
from lorgnette.inputs.templates import render

_PROBE_NAME = "probe_function"
_PROBE_RESULT = "probe result"


def with_checked_calls(
    name: str, message: CheckedMessage, budget: CharacterBudget
) -> CheckedMessage:
    """OpenAI sends a call's arguments as JSON text, but templates expect an object."""
    fields = dict(message.fields)
    given = fields.pop("tool_calls", None)
    # Some templates test only whether the key is there, so an empty list is left out.
    calls = budget.items(f"{name}.tool_calls", given or [])
    if calls:
        fields["tool_calls"] = [
            _checked_call(f"{name}.tool_calls[{index}]", call, budget)
            for index, call in enumerate(calls)
        ]
    if calls and message.role != "assistant":
        raise InputError(f"{name} has tool_calls, which only the assistant makes. Change its role.")
    return replace(message, fields=fields)


def _checked_call(name: str, given: object, budget: CharacterBudget) -> dict[str, Any]:
    budget.require_room_for(given)
    call = checks.mapping(name, given)
    budget.require_room_for(call.get("function"))
    # As in transformers, a call may also be the function itself.
    function = checks.mapping(f"{name}.function", call.get("function", call))
    checks.text(f"{name}.function.name", function.get("name"))
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        budget.spend(len(arguments))
        arguments = _parsed(arguments)
    function["arguments"] = arguments
    if "function" not in call:
        return function
    return call | {"function": function}


def _parsed(arguments: str) -> object:
    """A call that was cut short comes back as it was written, with the error as its result."""
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def as_the_template_takes(
    messages: Sequence[CheckedMessage],
    template: str,
    variables: Mapping[str, Any],
    call_format: ToolCallFormat,
    *,
    as_parts: bool,
) -> list[CheckedMessage]:
    """Turns the calls and results that the template would not write into ordinary text."""
    if not any(message.role == "tool" or "tool_calls" in message.fields for message in messages):
        return list(messages)
    probe = _probe(template, variables, as_parts=as_parts)
    writes_calls = _PROBE_NAME in probe
    converted = []
    for message in _with_results_in_order(messages):
        # A template may take only an object as arguments, which a call that was cut short lacks.
        are_objects = all(isinstance(each["arguments"], Mapping) for each in _functions(message))
        if writes_calls and are_objects:
            converted.append(message)
        else:
            converted.append(_with_calls_as_text(message, call_format))
    if _PROBE_RESULT not in probe:
        return _with_results_from_the_user(converted)
    return converted


def _functions(message: CheckedMessage) -> list[dict[str, Any]]:
    return [call.get("function", call) for call in message.fields.get("tool_calls", ())]


def _with_results_in_order(messages: Sequence[CheckedMessage]) -> list[CheckedMessage]:
    """Few templates write a call's id, so a model matches results to calls by their order."""
    ordered: list[CheckedMessage] = []
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if are_results and ordered:
            _sort_by_call(run, ordered[-1].fields.get("tool_calls", []))
        ordered += run
    return ordered


def _sort_by_call(results: list[CheckedMessage], calls: list[dict[str, Any]]) -> None:
    """A result whose id matches no call goes last."""
    places = {
        call["id"]: place for place, call in enumerate(calls) if isinstance(call.get("id"), str)
    }

    def place_of(result: CheckedMessage) -> int:
        call_id = result.fields.get("tool_call_id")
        return places.get(call_id, len(calls)) if isinstance(call_id, str) else len(calls)

    results.sort(key=place_of)


def _probe(template: str, variables: Mapping[str, Any], *, as_parts: bool) -> str:
    """What the template writes for one call and its result."""

    def content(text: str) -> object:
        return [{"type": "text", "text": text}] if as_parts else text

    call_id = "123456789"  # Mistral's templates insist on nine characters.
    call = {"id": call_id, "type": "function", "function": {"name": _PROBE_NAME, "arguments": {}}}
    messages: list[dict[str, object]] = [
        {"role": "user", "content": content("Hello")},
        {"role": "assistant", "content": content(""), "tool_calls": [call]},
        {"role": "tool", "content": content(_PROBE_RESULT), "tool_call_id": call_id},
    ]
    try:
        return render(template, messages, variables, max_characters=1 << 24)
    except InputError:
        return ""


def _with_calls_as_text(message: CheckedMessage, call_format: ToolCallFormat) -> CheckedMessage:
    functions = _functions(message)
    if not functions:
        return message
    fields = dict(message.fields)
    del fields["tool_calls"]
    try:
        lines = [call_format.write(each["name"], each["arguments"]) for each in functions]
    except (TypeError, ValueError) as error:
        raise InputError(f"A tool call's arguments are not JSON: {error}.") from None
    text = checks.text("A tool call", "\n".join(lines))
    return replace(message, fields=fields).with_text(text)


def _with_results_from_the_user(messages: Sequence[CheckedMessage]) -> list[CheckedMessage]:
    """Results that follow each other share a message, since a template may insist on turns."""
    converted: list[CheckedMessage] = []
    follows_result = False
    for message in messages:
        if message.role != "tool":
            converted.append(message)
        elif follows_result:
            converted[-1].parts.extend(["\n", *message.parts])
        else:
            parts = ["The tools gave:\n", *message.parts]
            converted.append(CheckedMessage("user", parts, False, {"role": "user"}))
        follows_result = message.role == "tool"
    return converted
