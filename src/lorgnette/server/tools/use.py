"""What a request's `tools`, `tool_choice` and `parallel_tool_calls` ask of the model."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

from lorgnette.core import checks
from lorgnette.core.answer_markers import TOOL_CALL_PARSERS, ToolCallFormat, ToolGrammar
from lorgnette.core.errors import InputError
from lorgnette.server.responses import Json
from lorgnette.server.settings import Settings
from lorgnette.server.tools.protocol import Function, NamedToolChoice, Tool, ToolMode
from lorgnette.server.tools.schemas import arguments_schema, calls_schema, without_repeated_names

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ToolUse:
    mode: Literal["none", "auto", "required", "named"]
    shown: Sequence[Function]  # those that the prompt describes
    callable: Sequence[Function]  # exactly one if it was named
    parallel: bool
    format: ToolCallFormat  # how the model writes its calls, unless the request named one

    def for_template(self) -> list[Json]:
        return [
            {"type": "function", "function": function.as_the_model_sees_it()}
            for function in self.shown
        ]

    def description(self) -> str:
        """Tells of the tools where the chat template cannot."""
        if self.mode == "named":
            arguments = _described(self.callable[0])
            return f"Answer with the arguments for this function, as JSON:\n{arguments}"
        listing = "\n".join(map(_described, self.shown))
        if self.mode == "none":
            return f"These functions exist, but do not call them now:\n{listing}"
        example = self.format.write("NAME", {"ARGUMENT": "VALUE"})
        verb = "must" if self.mode == "required" else "may"
        return f"You {verb} call these functions:\n{listing}\nTo call one, write: {example}"

    def grammar(self, *, has_form: bool) -> ToolGrammar | None:
        """`has_form` says that the request also asks for structured output."""
        if self.mode == "none":
            return None
        if self.mode == "auto":
            return self._grammar_of_free_calls(has_form=has_form)
        if has_form:
            raise InputError(
                "tool_choice makes the whole answer a tool call, so it cannot have another form. "
                'Leave out structured_outputs, or set tool_choice to "auto".',
                "tool_choice",
            )
        if self.mode == "named":
            return ToolGrammar(_as_json(arguments_schema(self.callable[0])))
        if not self.format.starts:
            return ToolGrammar(self._calls_schema())
        return ToolGrammar(
            self._calls_schema(), self.format, is_required=True, parallel=self.parallel
        )

    def _grammar_of_free_calls(self, *, has_form: bool) -> ToolGrammar | None:
        if has_form and not self.format.starts:
            raise InputError(
                "This --tool-call-parser cannot tell a call from structured output. "
                'Set tool_choice to "none" or "required", or leave out response_format.',
                "tool_choice",
            )
        is_strict = any(function.strict for function in self.callable)
        if is_strict and not self.format.is_marked_json:
            _warn_once_of_unenforced_strictness()
            is_strict = False
        if not is_strict and not has_form:
            return None
        return ToolGrammar(self._calls_schema(), self.format, parallel=self.parallel)

    def _calls_schema(self) -> str:
        schema = calls_schema(
            self.callable,
            arguments_key=self.format.arguments_key,
            in_list=self.format.in_list,
            parallel=self.parallel,
            only_strict=self.mode == "auto",
        )
        return _as_json(schema)


def tool_use(
    tools: Sequence[Tool],
    choice: ToolMode | NamedToolChoice | None,
    settings: Settings,
    *,
    parallel: bool,
) -> ToolUse:
    functions = [tool.function for tool in tools]
    by_name = {function.name: function for function in functions}
    if len(by_name) < len(functions):
        raise InputError("Two of tools have the same name. Rename one.", "tools")
    if not functions and choice not in (None, "none", "auto"):
        raise InputError("When using `tool_choice`, `tools` must be set.", "tool_choice")
    call_format = TOOL_CALL_PARSERS.get(settings.tool_call_parser or "", ToolCallFormat())

    if isinstance(choice, NamedToolChoice):
        name = choice.function.name
        if name not in by_name:
            raise InputError(
                f"tool_choice names {checks.show(name)}, which does not match any of the "
                "specified `tools`. Name one of them.",
                "tool_choice",
            )
        return ToolUse("named", functions, [by_name[name]], parallel, call_format)
    if choice == "required" and not call_format.is_marked_json:
        # A model makes better calls in its own form, but any model can be held to this one.
        call_format = ToolCallFormat(in_list=True)
    if functions and choice != "none":
        return ToolUse(choice or "auto", functions, functions, parallel, call_format)
    shown = [] if settings.exclude_tools_when_tool_choice_none else functions
    return ToolUse("none", shown, [], parallel, call_format)


def _described(function: Function) -> str:
    described = function.as_the_model_sees_it()
    if function.parameters:
        described["parameters"] = without_repeated_names(function.parameters)
    return _as_json(described)


def _as_json(value: Json) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise InputError("tools holds NaN or Infinity, which JSON lacks.", "tools") from None
    return checks.text("tools", text)


@cache
def _warn_once_of_unenforced_strictness() -> None:
    log.warning(
        'With this --tool-call-parser, "strict" tools are not held to their schema when '
        'tool_choice is "auto". Name the tool, or use "required".'
    )
