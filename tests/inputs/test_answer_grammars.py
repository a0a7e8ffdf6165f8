"""Which answers a grammar lets through, with reasoning and tool calls around its form."""

import json
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import Field, TypeAdapter

from lorgnette import EngineArgs, SamplingParams
from lorgnette.core.answer_markers import REASONING_PARSERS, Reasoning
from lorgnette.core.grammar import GrammarVocabulary
from lorgnette.inputs.frontend import Frontend
from lorgnette.inputs.reasoning import reasoning_after
from lorgnette.sampling_params import StructuredOutputsParams
from lorgnette.server.settings import Settings
from lorgnette.server.tools.protocol import NamedToolChoice, Tool
from lorgnette.server.tools.use import tool_use
from tiny import END, make_tokenizer, save_lm

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
THINK = REASONING_PARSERS["qwen3"]
# Both tools call their own, different part "Item".
PAY = {
    "properties": {"item": {"$ref": "#/$defs/Item"}, "default": {"$ref": "#/$defs/Item"}},
    "required": ["item"],
    "$defs": {"Item": {"type": "integer"}},
}
TREE = {
    "$id": "https://example.com/tree",
    "properties": {"item": {"$ref": "#/$defs/Item"}, "child": {"$ref": "#"}},
    "$defs": {"Item": {"enum": ["leaf"]}},
}


class Judge:
    def __init__(self, model):
        self.frontend = Frontend(EngineArgs(model))
        self.tokenizer = self.frontend.family.checkpoint.tokenizer
        self._vocabulary = GrammarVocabulary(self.frontend.family.vocabulary_spec())

    def grammar(self, form=None, reasoning=None, tools=None):
        """Returns a function that says whether texts, each tokenized alone, are a whole answer."""
        params = SamplingParams(structured_outputs=form and StructuredOutputsParams(**form))
        grammar = self.frontend.grammars.compile(params, reasoning, tools)
        start = self._vocabulary.constraint(grammar)

        def allows(*texts):
            constraint = start.copy()
            tokens = [token for text in (*texts, END) for token in self.tokenizer.encode(text).ids]
            return all(
                constraint.allowed()[token] and constraint.consume(token) for token in tokens
            )

        return allows


@pytest.fixture(scope="module", params=[MARKERS, []], ids=["tokens", "text"])
def judge(request, tmp_path_factory):
    """In one vocabulary each marker is a token, and in the other it is spelled out."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = make_tokenizer(request.param)
    save_lm(folder, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    judge = Judge(folder)
    yield judge
    judge.frontend.close()


def tools(choice, parser=None, strict=None, has_form=False, parallel=True):
    declared = [
        Tool(function={"name": "pay", "parameters": PAY, "strict": strict}),
        Tool(function={"name": "tree", "parameters": TREE}),
        Tool(function={"name": "stop"}),
    ]
    use = tool_use(declared, choice, Settings(tool_call_parser=parser), parallel=parallel)
    return use.grammar(has_form=has_form)


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def marked(text):
    return f"<tool_call>\n{text}\n</tool_call>"


@pytest.mark.parametrize(
    "form", [{"choice": ["yes"]}, {"regex": "ye+s"}, {"grammar": 'root ::= "yes" # a comment'}]
)
def test_a_form_holds_only_after_the_reasoning(judge, form):
    may_reason = judge.grammar(form, Reasoning(THINK, has_started=False))
    assert may_reason("yes")
    assert may_reason("<think>\nno < é\n</think>\n\nyes")
    assert not may_reason("<think>no</think>no")
    assert not may_reason("<think>yes")
    is_reasoning = judge.grammar(form, Reasoning(THINK, has_started=True))
    assert is_reasoning("no</think>yes")
    assert not is_reasoning("yes")


def test_reasoning_cannot_spell_out_its_own_end(judge):
    allows = judge.grammar({"choice": ["yes"]}, Reasoning(THINK, has_started=True))
    assert allows("a </think b", "</think>yes")
    assert not allows("a </thi", "nk> b", "</think>yes")


def test_required_calls_keep_to_their_own_schemas(judge):
    allows = judge.grammar(tools=tools("required"))
    tree = call("tree", child={"item": "leaf"})
    assert allows(f"[{call('pay', item=1, default=2)}, {tree}, {call('stop')}]")
    for wrong in (
        call("pay", item="leaf"),
        call("pay"),
        call("pay", item=1, more=2),
        call("tree", child={"item": 1}),
        call("stop", item=1),
        call("other"),
        "",
    ):
        assert not allows(f"[{wrong}]"), wrong
    only_one = judge.grammar(tools=tools("required", parallel=False))
    assert only_one(f"[{tree}]")
    assert not only_one(f"[{tree}, {tree}]")


def test_required_calls_take_the_models_own_form(judge):
    stop = marked(call("stop"))
    allows = judge.grammar(None, Reasoning(THINK, False), tools("required", "hermes"))
    assert allows(f"<think>Hm.</think>\n{stop}\n{stop}")
    assert not allows("No.")
    assert not allows(marked(call("pay")))
    only_one = judge.grammar(tools=tools("required", "hermes", parallel=False))
    assert only_one(stop)
    assert not only_one(stop + stop)


def test_a_named_tool_is_its_arguments(judge):
    allows = judge.grammar(tools=tools(NamedToolChoice(function={"name": "pay"})))
    assert allows('{"item": 3}')
    assert not allows("3")
    assert not allows("{}")


def test_a_strict_tool_is_held_to_its_schema_among_free_text(judge):
    assert tools("auto", "hermes") is None
    allows = judge.grammar(tools=tools("auto", "hermes", strict=True))
    assert allows("No call.")
    assert allows(f"First {marked(call('pay', item=1))} then {marked(call('tree', any=1))}.")
    assert not allows(f"First {marked(call('pay', item='one'))}")


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", marked(call("stop"))),
        ("granite", f"<tool_call>[{call('stop')}]"),
        ("qwen3_xml", marked("<function=stop>\n</function>")),
    ],
)
def test_beside_a_form_the_model_may_still_call(judge, parser, text):
    allows = judge.grammar({"json_object": True}, tools=tools("auto", parser, has_form=True))
    assert allows(text)
    assert allows('{"a": 1}')
    assert not allows("Text")


@pytest.mark.parametrize(
    ("ending", "bounds", "longest"),
    [
        (r"\d*\.?\d*$", {}, "1234567.1234567"),
        (r"\d*\.?\d{0,2}0*$", {"decimal_places": 2}, "1234567.25"),
        (r"(?:\d{0,3}|(?=[\d.]{1,4}0*$)\d*\.\d*0*$)", {"max_digits": 3}, "1.25"),
        (
            r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
            {"max_digits": 5, "decimal_places": 2},
            "123.25",
        ),
    ],
)
def test_pydantics_decimal_patterns(judge, ending, bounds, longest):
    pattern = r"^(?!^[-+.]*$)[+-]?0*" + ending
    allows = judge.grammar({"json": {"type": "string", "pattern": pattern}})
    field = TypeAdapter(Annotated[Decimal, Field(**bounds)])
    for text in (longest, "-5", "0.5", "120"):
        assert allows(json.dumps(text))
        assert field.validate_python(text) == Decimal(text)
    for text in ("", "-", ".", "1e5"):
        assert not allows(json.dumps(text))
    assert allows(json.dumps(longest + "7")) == (not bounds)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("<|turn|>user:<think><|end|><|turn|>assistant:", Reasoning(THINK, has_started=False)),
        ("<|turn|>assistant:<think>\n", Reasoning(THINK, has_started=True)),
        ("<|turn|>assistant:<think>\n\n</think>\n\n", None),
    ],
)
def test_only_the_answers_turn_says_where_reasoning_stands(judge, prompt, expected):
    tokens = judge.tokenizer.encode(prompt).ids
    assert reasoning_after(tokens, "qwen3", judge.tokenizer) == expected
    assert reasoning_after(tokens, "", judge.tokenizer) is None
