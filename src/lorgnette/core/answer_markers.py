"""The text by which a model sets its reasoning and its tool calls apart from its answer.

The keys are the values of vLLM's --reasoning-parser and --tool-call-parser.
"""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class ReasoningMarkers:
    start: str
    end: str


_THINK = ReasoningMarkers("<think>", "</think>")

REASONING_PARSERS = {
    "deepseek_r1": _THINK,
    "granite": ReasoningMarkers("Here is my thought process:", "Here is my response:"),
    "qwen3": _THINK,
}


@dataclass(frozen=True)
class ToolCallFormat:
    starts: tuple[str, ...] = ()  # Any of these opens a call. With none, the answer is the call.
    end: str = ""  # Without one, the calls go on to the answer's end.
    arguments_key: str = "arguments"
    in_list: bool = False  # whether one JSON list holds all the calls
    is_xml: bool = False  # whether a tag holds each argument, in place of JSON

    @property
    def is_marked_json(self) -> bool:
        """Whether a grammar can hold such calls to a schema."""
        return bool(self.starts) and not self.is_xml

    def write(self, name: str, arguments: object) -> str:
        """Writes one call, for a chat template that cannot. Every parser also reads this JSON."""
        text = json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
        if self.in_list:
            text = f"[{text}]"
        start = self.starts[0] if self.starts else ""
        return start + text + self.end


_HERMES = ToolCallFormat(("<tool_call>",), "</tool_call>")
_QWEN_XML = ToolCallFormat(("<tool_call>",), "</tool_call>", is_xml=True)

TOOL_CALL_PARSERS = {
    "granite": ToolCallFormat(("<|tool_call|>", "<tool_call>"), in_list=True),
    "granite4": _HERMES,
    "hermes": _HERMES,
    "internlm": ToolCallFormat(("<|action_start|><|plugin|>",), "<|action_end|>", "parameters"),
    "llama3_json": ToolCallFormat(arguments_key="parameters"),
    "qwen3_coder": _QWEN_XML,
    "qwen3_xml": _QWEN_XML,
}


@dataclass(frozen=True)
class Reasoning:
    """Says that an answer may start with reasoning."""

    markers: ReasoningMarkers
    has_started: bool  # whether the prompt has written the start marker already
    budget: int | None = None  # the most tokens between the markers


@dataclass(frozen=True)
class ToolGrammar:
    """What an answer's tool calls are held to."""

    schema: str  # JSON Schema, as text
    # With a format, `schema` describes what stands between its markers. Without one, it describes
    # the whole answer, and the fields below do not apply.
    format: ToolCallFormat | None = None
    is_required: bool = False  # whether the answer is calls alone, or the model decides
    parallel: bool = True
