"""Tool calls and reasoning in a chat, through OpenAI's own client."""

import json

import jsonschema
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from server.chat.bodies import (
    CHAT,
    FUNCTION,
    NO_REASONING,
    PARAMETERS,
    SHORT_REASONING,
    TOOLS,
    greedy,
    prompt_of,
    refusal,
)
from server.clients import HELLO, LOOK, chat

NAMED = {"type": "function", "function": {"name": "weigh"}}
CALL = {"id": "1", "type": "function", "function": {"name": "weigh", "arguments": '{"unit":"kg"}'}}
HISTORY = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": "Weigh it."},
    {"role": "assistant", "content": None, "tool_calls": [CALL, CALL], "reasoning": "Hm."},
    {"role": "tool", "tool_call_id": "1", "content": "3<|end|>"},
    {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "4"}]},
]


def answer(server, messages, fields):
    """Returns the choice, which a stream must add up to as well."""
    (whole,) = chat(server, messages, **fields).choices
    state = ChatCompletionStreamState()
    for chunk in chat(server, messages, stream=True, **fields):
        assert len(chunk.choices[0].delta.tool_calls or ()) <= 1
        state.handle_chunk(chunk)
    (streamed,) = state.current_completion_snapshot.choices
    assert streamed.finish_reason == whole.finish_reason
    assert (streamed.message.content or None) == (whole.message.content or None)
    assert getattr(streamed.message, "reasoning", None) == whole.message.reasoning
    assert calls(streamed) == calls(whole)
    return whole


def calls(choice):
    functions = [call.function for call in choice.message.tool_calls or ()]
    return [(function.name, function.arguments) for function in functions]


def test_a_named_tool_is_called_after_the_reasoning(server, bias):
    fields = greedy(bias, SHORT_REASONING, tools=TOOLS, tool_choice=NAMED)
    choice = answer(server, LOOK, fields | {"response_format": {"type": "json_object"}})
    ((name, arguments),) = calls(choice)
    assert (name, choice.finish_reason, choice.message.content) == ("weigh", "stop", None)
    jsonschema.validate(json.loads(arguments), PARAMETERS)
    assert set(choice.message.reasoning) == {"q"}


def test_required_gives_several_calls_or_one(server, bias):
    # The start of a call outweighs the end token until the penalty has worn it down.
    biases = NO_REASONING | {"<tool_call>": 60, "<|end|>": 53}
    fields = greedy(bias, biases, tools=TOOLS, tool_choice="required", max_tokens=600)
    choice = answer(server, HELLO, fields)
    assert choice.finish_reason == "tool_calls"
    assert len({call.id for call in choice.message.tool_calls}) > 1
    for _, arguments in calls(choice):
        jsonschema.validate(json.loads(arguments), PARAMETERS)
    assert len(calls(answer(server, HELLO, fields | {"parallel_tool_calls": False}))) == 1


def test_auto_leaves_the_choice_to_the_model(server, bias):
    strict = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    calling = greedy(bias, NO_REASONING | {"<tool_call>": 100, "<|end|>": 90}, tools=strict)
    choice = answer(server, HELLO, calling | {"max_tokens": 600, "parallel_tool_calls": False})
    assert (choice.finish_reason, len(calls(choice))) == ("tool_calls", 1)

    choice = answer(server, HELLO, greedy(bias, {"z": 100}, tools=TOOLS, max_tokens=3))
    assert (choice.finish_reason, choice.message.content, calls(choice)) == ("length", "zzz", [])


def test_reasoning_is_free_of_the_form_and_can_be_left_out(server, bias):
    fields = greedy(bias, SHORT_REASONING, structured_outputs={"choice": ["yes"]})
    message = answer(server, HELLO, fields).message
    assert (set(message.reasoning), message.content) == ({"q"}, "yes")
    message = answer(server, HELLO, fields | {"include_reasoning": False}).message
    assert (message.reasoning, message.content) == (None, "yes")
    message = answer(server, HELLO, fields | {"max_tokens": 3}).message
    assert (message.reasoning, message.content) == ("qq", None)
    assert (
        chat(server, **fields | {"max_tokens": 3}).usage.completion_tokens_details.reasoning_tokens
        == 3
    )


@pytest.mark.parametrize("budget", [0, 3])
def test_a_budget_ends_the_reasoning_and_leaves_the_rest_free(server, bias, budget):
    biases = {"<think>": 100, "q": 90, "<tool_call>": 87, "</think>": -100}
    fields = greedy(bias, biases, thinking_token_budget=budget, max_tokens=budget + 5)
    message = answer(server, HELLO, fields).message
    assert (message.reasoning or "") == "q" * budget
    assert "<tool_call>" in message.content


def test_a_batch_answers_each_conversation(server, bias):
    fields = greedy(bias, NO_REASONING, max_tokens=6)
    alone = [chat(server, messages, **fields) for messages in (HELLO, LOOK)]
    batch = server.http.post(f"{CHAT}/batch", json=fields | {"messages": [HELLO, LOOK]}).json()
    texts = [choice["message"]["content"] for choice in batch["choices"]]
    assert texts == [reply.choices[0].message.content for reply in alone]
    assert batch["usage"]["total_tokens"] == sum(reply.usage.total_tokens for reply in alone)
    assert "Prompt 2" in refusal(server, f"{CHAT}/batch", {"messages": [HELLO, []]})
    assert "stream" in refusal(server, f"{CHAT}/batch", {"messages": [HELLO], "stream": True})


def test_a_template_without_tools_is_told_of_them_in_text(server):
    prompt = prompt_of(server, HISTORY, tools=TOOLS)
    call = '<tool_call>{"name": "weigh", "arguments": {"unit": "kg"}}</tool_call>'
    assert prompt.startswith("<|turn|>system:Be brief.<|end|>\n<|turn|>user:Weigh it.\n\nYou may")
    assert json.dumps(FUNCTION) in prompt
    assert f"<|turn|>assistant:{call}\n{call}<|end|>" in prompt
    assert prompt.endswith("<|turn|>tool:4<|end|>\n<|turn|>assistant:")

    two_roles = (
        "{% for m in messages if m.role in ('user', 'assistant') %}[{{ m.content }}]{% endfor %}"
    )
    prompt = prompt_of(server, HISTORY, chat_template=two_roles)
    assert "3<|end|>" in prompt.split("[The tools gave:")[1]
    assert prompt.endswith("4]")


@pytest.mark.parametrize("choice", [NAMED, "required"])
def test_our_description_of_a_tool_drops_only_titles_that_repeat_a_name(server, choice):
    properties = {
        "net_weight": {"type": "number", "title": "Net Weight"},
        "title": {"type": "string", "title": "As printed"},
    }
    parameters = {"properties": properties, "$defs": {"Part": {"properties": properties}}}
    tools = [{"function": {"name": "weigh", "parameters": parameters}}]
    prompt = prompt_of(server, HELLO, tools=tools, tool_choice=choice)
    assert prompt.count(json.dumps(properties | {"net_weight": {"type": "number"}})) == 2
    assert "Net Weight" not in prompt


def test_a_template_with_tools_gets_them_as_objects(server):
    template = (
        "{{ tools[0].function.name }} {{ enable_thinking }}{% for m in messages %}|{{ m.role }}:"
        "{{ m.content }}{{ m.reasoning_content }}{% for c in m.tool_calls %}"
        " {{ c.function.name }}={{ c.function.arguments.unit }}{% endfor %}{% endfor %}"
    )
    fields = {"tools": TOOLS, "chat_template": template}
    assert prompt_of(server, HISTORY, reasoning_effort="minimal", **fields) == (
        "weigh False|system:Be brief.|user:Weigh it.|assistant:Hm. weigh=kg weigh=kg"
        "|tool:3<|end|>|tool:4"
    )
    # A tool's result is text, whatever it holds.
    body = {"messages": HISTORY, "return_token_strs": True} | fields
    assert "<|end|>" not in server.http.post("/tokenize", json=body).json()["token_strs"]


def test_results_follow_the_order_of_their_calls(server):
    cut_short = {"id": "2", "function": {"name": "weigh", "arguments": '{"un'}}
    messages = [
        {"role": "system", "content": "A"},
        {"role": "developer", "content": "B"},
        {"role": "assistant", "tool_calls": [CALL, cut_short]},
        {"role": "tool", "tool_call_id": "2", "content": "second"},
        {"role": "tool", "tool_call_id": "1", "content": "first"},
    ]
    template = (
        "{% for m in messages %}|{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
        "{{ c.function.arguments | items | list }}{% endfor %}{% endfor %}"
    )
    _, system, calls, *results = prompt_of(server, messages, chat_template=template).split("|")
    assert (system, results) == ("A\n\nB", ["first", "second"])
    assert calls.count("<tool_call>") == 2


def test_the_operator_can_limit_tokenizing(server):
    assert server.http.post("/tokenize", json={"prompt": "a" * 900}).json()["count"] == 900
    assert "--max-tokenize-tokens" in refusal(server, "/tokenize", {"prompt": "a" * 901})


def with_parameters(parameters):
    return {"tools": [{"function": {"name": "weigh", "parameters": parameters}}]}


def nested(depth):
    return {"properties": {"a": nested(depth - 1)}} if depth else {}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [], "tool_choice": "required"}, "`tools` must be set"),
        ({"tool_choice": {"function": {"name": "x" * 200}}}, "does not match"),
        ({"tool_choice": {"function": {"name": "x" * 9999}}}, "at most 256"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": TOOLS * 3}, "limits.tools"),
        ({"tools": [{"type": "web_search"}]}, "no tool of type 'web_search'"),
        ({"structured_outputs": {"json_object": True}}, "another form"),
        ({"stop": "kg"}, "could break the call"),
        ({"tool_choice": {"type": "allowed_tools"}}, "Send only the tools"),
        (with_parameters({"properties": {"a": {"uniqueItems": True}}}), "Remove that"),
        (with_parameters({"oneOf": [{}, {"required": ["a"]}]}), "Write anyOf"),
        ({"detokenize": False}, "detokenize"),
        (with_parameters({"type": "string"}), '"type": "object"'),
        (with_parameters({"properties": {"a": {"$ref": "#/x"}}}), "tools cannot be enforced"),
        (with_parameters(nested(40)), "limits.schema_depth"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool_calls[0].function.name"),
        ({"messages": [{"role": "user", "content": "", "tool_calls": [CALL]}]}, "its role"),
        ({"chat_template": "{% if"}, "not valid Jinja"),
        ({"mm_processor_kwargs": {"do_image_splitting": False}}, "--no-trust-request-mm-kwargs"),
        ({"documents": [{"text": "a"}]}, "no place for documents"),
        ({"reasoning_effort": "high"}, "cannot switch reasoning on"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes(server, fields, words):
    body = {"messages": HELLO, "tools": TOOLS, "tool_choice": "required", "max_tokens": 1}
    assert words in refusal(server, CHAT, body | fields)
