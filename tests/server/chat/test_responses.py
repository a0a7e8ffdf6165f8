"""/v1/responses, held to the types of OpenAI's own client."""

import json
from typing import Literal

import httpx
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from server.chat.bodies import (
    FUNCTION,
    NO_REASONING,
    RESPONSES,
    SHORT_REASONING,
    TOOLS,
    greedy,
    refusal,
)
from server.clients import PICTURE, chat
from serving import ask, data_url

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
FLAT_TOOLS = [{"type": "function"} | FUNCTION]


def respond(server, body):
    """Returns the response, which a stream must end with too, and that stream's events."""
    response = Response.model_validate(server.http.post(RESPONSES, json=body).json())
    stream = server.http.post(RESPONSES, json=body | {"stream": True}).text
    events = []
    for block in stream.strip().split("\n\n"):
        name, data = block.split("\n")
        events.append(EVENT.validate_json(data.removeprefix("data: ")))
        assert name == f"event: {events[-1].type}"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == f"response.{response.status}"
    assert without_ids(events[-1].response.output) == without_ids(response.output)
    return response, events


def without_ids(items):
    return [item.model_dump(exclude={"id", "call_id"}) for item in items]


def test_a_response_equals_the_chat_that_it_stands_for(server, bias):
    image = {"type": "input_image", "image_url": data_url(PICTURE), "detail": "auto"}
    items = [{"role": "user", "content": [image, {"type": "input_text", "text": "Look"}]}]
    fields = greedy(bias, NO_REASONING | {"<|end|>": -100}, max_tokens=None, top_logprobs=2)
    response, events = respond(
        server, fields | {"input": items, "instructions": "Be brief.", "max_output_tokens": 9}
    )
    messages = [{"role": "system", "content": "Be brief."}, *ask("Look", PICTURE)]
    expected = chat(server, messages, **fields | {"max_tokens": 9, "logprobs": True})

    assert response.output_text == expected.choices[0].message.content
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.usage.total_tokens == expected.usage.total_tokens
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == response.output_text
    logprobs = [each.model_dump() for each in response.output[0].content[0].logprobs]
    assert logprobs == expected.choices[0].logprobs.model_dump()["content"]


def test_reasoning_and_then_a_call(server, bias):
    choice = {"type": "function", "name": "weigh"}
    body = greedy(bias, SHORT_REASONING, input="Hello", tools=FLAT_TOOLS, tool_choice=choice)
    response, events = respond(server, body)
    reasoning, call = response.output
    assert json.loads(call.arguments).keys() == {"unit", "paid"}
    markers = 2
    reasoning_tokens = response.usage.output_tokens_details.reasoning_tokens
    assert reasoning_tokens == len(reasoning.content[0].text) + markers
    steps = [event.type.removeprefix("response.") for event in events]
    assert [step for step in steps if not step.endswith(".delta")] == [
        "created",
        "in_progress",
        "output_item.added",
        "content_part.added",
        "reasoning_text.done",
        "content_part.done",
        "output_item.done",
        "output_item.added",
        "function_call_arguments.done",
        "output_item.done",
        "completed",
    ]

    # What it gave can be sent back, and means the same as in a chat.
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "3"}
    items = [{"role": "user", "content": "Hello"}, *response.output, result]
    again = server.openai.responses.create(input=items, tools=FLAT_TOOLS, max_output_tokens=1)
    function = {"name": "weigh", "arguments": call.arguments}
    messages = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "tool_calls": [{"id": call.call_id, "function": function}]},
        {"role": "tool", "content": "3"},
    ]
    counted = server.http.post("/tokenize", json={"messages": messages, "tools": TOOLS})
    assert again.usage.input_tokens == counted.json()["count"]


def test_the_client_parses_a_typed_object(server, bias):
    class Parcel(pydantic.BaseModel):
        unit: Literal["kg", "lb"]

    fields = greedy(bias, NO_REASONING)
    with server.openai.responses.stream(
        model=fields["model"], input="Hello", text_format=Parcel, extra_body=fields
    ) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Parcel)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"store": True}, "stores no responses"),
        ({"previous_response_id": "resp_1"}, "stores no responses"),
        ({"conversation": "conv_1"}, "stores no responses"),
        ({"background": True}, "stores no responses"),
        ({"prompt": {"id": "1"}}, "stores no prompts"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0]: The server stores no"),
        ({"input": [{"type": "web_search_call"}]}, "not supported"),
        ({"input": [{"role": "user"}]}, "input[0]: content"),
        ({"input": [{"role": ["user"], "content": ""}]}, "input[0]: role"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "arguments"),
        ({"input": []}, "input is empty"),
        ({"tools": [{"type": "web_search"}]}, "no tool of type 'web_search'"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"response_format": {"type": "json_object"}}, "text.format"),
        ({"guided_choice": ["a"]}, "/v1/chat/completions"),
        ({"text": {"format": {"type": "text", "a": float("nan")}}}, "NaN"),
        ({"n": 2}, "one answer"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes(server, fields, words):
    assert words in refusal(server, RESPONSES, {"input": "Hello", "max_tokens": 1} | fields)


def test_nothing_is_stored_and_the_key_is_asked_for(server):
    reply = server.http.get(f"{RESPONSES}/resp_1")
    assert reply.status_code == 404
    assert "stores no responses" in reply.text
    reply = httpx.post(server.url + RESPONSES, json={"input": "Hello"}, trust_env=False)
    assert reply.status_code == 401
