"""How an answer's text is taken apart, whole and in deltas of every size."""

import json

import pytest

from lorgnette.core.answer_markers import REASONING_PARSERS, Reasoning
from lorgnette.core.outputs import CompletionOutput
from lorgnette.server.parsing.answer import AnswerParser
from lorgnette.server.parsing.pieces import ArgumentsText, CallStart, ContentText, ReasoningText
from lorgnette.server.settings import Settings
from lorgnette.server.tools.protocol import NamedToolChoice, Tool
from lorgnette.server.tools.use import tool_use

PROPERTIES = {
    "iban": {"type": "string"},
    "total": {"type": "number"},
    "paid": {"type": "boolean"},
    "lines": {"type": "array"},
    "rate": {"$ref": "#/$defs/Rate"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
TOOLS = [
    Tool(
        function={
            "name": "pay",
            "parameters": {"properties": PROPERTIES, "$defs": {"Rate": {"enum": ["1.10"]}}},
        }
    ),
    Tool(function={"name": "stop"}),
]
PAY = '{"name": "pay", "arguments": {"total": 5}}'
STOP = '{"name": "stop", "arguments": {}}'
EXACT_ARGUMENTS = r'{"note":"a \" </tool_call>","total":12345678901234567.80}'
EXACT = f'{{"name": "pay", "arguments": {EXACT_ARGUMENTS}}}'
PAID = ("pay", '{"total": 5}')
STOPPED = ("stop", "{}")


def parse(text, choice="auto", parser="hermes", reasoning=None, parallel=True):
    """Returns the reasoning, the content and the calls, which must not depend on the deltas."""
    use = tool_use(TOOLS, choice, Settings(tool_call_parser=parser), parallel=parallel)
    results = []
    for size in (len(text), 1, 2, 3, 7):
        answer_parser = AnswerParser(use, reasoning, str, include_reasoning=True)
        pieces = []
        for start in range(0, len(text), size):
            pieces += answer_parser.read(CompletionOutput(0, text[start : start + size], []))
        pieces += answer_parser.read(CompletionOutput(0, "", [], finish_reason="stop"))
        results.append(joined(pieces))
    assert all(result == results[0] for result in results), results
    return results[0]


def joined(pieces):
    reasoning = "".join(piece.text for piece in pieces if isinstance(piece, ReasoningText))
    content = "".join(piece.text for piece in pieces if isinstance(piece, ContentText))
    calls = []
    for piece in pieces:
        if isinstance(piece, CallStart):
            calls.append((piece.name, ""))
        elif isinstance(piece, ArgumentsText):
            name, arguments = calls.pop()
            calls.append((name, arguments + piece.text))
    return reasoning, content, calls


@pytest.mark.parametrize(
    ("parser", "text", "content", "calls"),
    [
        ("hermes", f"<tool_call>\n{PAY}\n</tool_call>\n", "", [PAID]),
        (
            "hermes",
            f"Let me see.\n<tool_call>{PAY}</tool_call>\n<tool_call>{STOP}</tool_call> Done.",
            "Let me see. Done.",
            [PAID, STOPPED],
        ),
        ("hermes", f"<tool_call>{PAY}", "", [PAID]),
        ("hermes", '<tool_call>{"name": "stop"}</tool_call>', "", [STOPPED]),
        ("hermes", '<tool_call>{"name": "other"}</tool_call>', "", [("other", "{}")]),
        (
            "granite4",
            r'<tool_call>{"name": "pay", "arguments": "{\"total\": 5}"}</tool_call>',
            "",
            [PAID],
        ),
        (
            "hermes",
            '<tool_call>{"name": "pay", "arguments": {"note": "Zürich\n8001"}}</tool_call>',
            "",
            [("pay", r'{"note": "Zürich\n8001"}')],
        ),
        ("hermes", f"<tool_call>{EXACT}</tool_call>", "", [("pay", EXACT_ARGUMENTS)]),
        ("granite", f"<|tool_call|>[{PAY}, {STOP}]", "", [PAID, STOPPED]),
        ("granite", f"Sure. <tool_call> [{PAY}]", "Sure.", [PAID]),
        (
            "internlm",
            'Well.<|action_start|><|plugin|>\n{"name": "pay", "parameters": {"total": 5}}'
            "<|action_end|>",
            "Well.",
            [PAID],
        ),
        ("llama3_json", f" {PAY}; {STOP}", "", [PAID, STOPPED]),
        ("llama3_json", '<|python_tag|>{"name": "pay", "parameters": {"total": 5}}', "", [PAID]),
    ],
)
def test_each_form_of_call(parser, text, content, calls):
    assert parse(text, parser=parser) == ("", content, calls)


def test_the_schema_gives_xml_its_types():
    values = {"iban": "00123", "total": "1.5", "paid": "True", "lines": "[1]", "note": "None"}
    values["rate"] = "1.10"
    inside = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    text = f"<tool_call>\n<function=pay>\n{inside}</function>\n</tool_call>"
    _, content, [(name, arguments)] = parse(text, parser="qwen3_xml")
    assert (content, name) == ("", "pay")
    expected = {"iban": "00123", "total": 1.5, "paid": True, "lines": [1], "note": None}
    assert json.loads(arguments) == expected | {"rate": "1.10"}


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", "  a < b, and <tool is no call \n"),
        ("hermes", 'Cut short: <tool_call>{"name": "pay", "arguments": {"tot'),
        ("hermes", "Broken: <tool_call>{name: pay}</tool_call> and on"),
        ("hermes", '<tool_call>{"name": "pay", "total": 5}</tool_call>'),
        ("hermes", '<tool_call>{"name": "pay", "arguments": {"total": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "pay", "arguments": [5]}</tool_call>'),
        ("hermes", "<tool_call>" + "[" * 2000),
        ("hermes", "<tool_call></tool_call>"),
        ("qwen3_xml", "<tool_call><function=pay><parameter=total>5</function></tool_call>"),
        ("llama3_json", '{"name": "Alice", "arguments": {}}'),
        ("llama3_json", '{"name": "pay"}'),
        ("llama3_json", f"The call would be {PAY}."),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_no_whole_call_stays_in_the_content(parser, text):
    assert parse(text, parser=parser) == ("", text, [])


def test_without_parallel_calls_only_the_first_is_made():
    text = f"<tool_call>{PAY}</tool_call><tool_call>{STOP}</tool_call>"
    assert parse(text, parallel=False) == ("", "", [PAID])


def test_forced_calls_keep_their_arguments_as_written():
    arguments = r'{"note": "}] \" \\", "lines": [{"total": 12.50}]}'
    call = f'{{\n "name": "pay", "arguments": {arguments} }}'
    expected = ("", "", [("pay", arguments), STOPPED])
    assert parse(f"[{call}, {STOP}]", "required", parser=None) == expected
    marked = f"<tool_call>\n{call}\n</tool_call>\n<tool_call>{STOP}</tool_call>"
    assert parse(marked, "required") == expected
    named = NamedToolChoice(function={"name": "pay"})
    assert parse(arguments, named) == ("", "", [("pay", arguments)])


@pytest.mark.parametrize(
    ("text", "has_started", "reasoning", "content"),
    [
        ("<think>\nA < B.\n\nSo.\n</think>\n\nYes. ", False, "A < B.\n\nSo.", "Yes. "),
        ("Hm.\n</think>\n\nYes.", True, "Hm.", "Yes."),
        ("\n<think>Cut short </th", False, "Cut short </th", ""),
        ("<think>\n\n</think>\n\nYes.", False, "", "Yes."),
        (" The tag <think> is text.", False, "", " The tag <think> is text."),
        ("<thi", False, "", "<thi"),
    ],
)
def test_reasoning_is_set_apart(text, has_started, reasoning, content):
    state = Reasoning(REASONING_PARSERS["qwen3"], has_started)
    assert parse(text, "none", reasoning=state) == (reasoning, content, [])


def test_a_call_inside_reasoning_is_not_made():
    thought = f"I could <tool_call>{STOP}</tool_call>"
    text = f"<think>{thought}</think><tool_call>{PAY}</tool_call>"
    state = Reasoning(REASONING_PARSERS["qwen3"], has_started=False)
    assert parse(text, reasoning=state) == (thought, "", [PAID])
