"""The text by which a model sets its reasoning and its tool calls apart from its answer.

The keys are the values of vLLM's --reasoning-parser and --tool-call-parser.
"""

from typing import Literal, NamedTuple


class ReasoningMarkers(NamedTuple):
    start: str
    end: str


_THINK = ReasoningMarkers("<think>", "</think>")

REASONING_PARSERS = {
    "deepseek_r1": _THINK,
    "granite": ReasoningMarkers("Here is my thought process:", "Here is my response:"),
    "qwen3": _THINK,
}


class ToolCallFormat(NamedTuple):
    starts: tuple[str, ...]  # Any of these opens a call. With none, the answer is the call.
    end: str = ""  # Without one, the calls go on to the answer's end.
    # "json" is an object with a name and arguments, or a list of them. "xml" has a tag for each.
    syntax: Literal["json", "xml"] = "json"


_HERMES = ToolCallFormat(("<tool_call>",), "</tool_call>")
_QWEN_XML = ToolCallFormat(("<tool_call>",), "</tool_call>", "xml")

TOOL_CALL_PARSERS = {
    "granite": ToolCallFormat(("<|tool_call|>", "<tool_call>")),
    "granite4": _HERMES,
    "hermes": _HERMES,
    "internlm": ToolCallFormat(("<|action_start|><|plugin|>",), "<|action_end|>"),
    "llama3_json": ToolCallFormat(()),
    "qwen3_coder": _QWEN_XML,
    "qwen3_xml": _QWEN_XML,
}
