"""What the tests of tools, files and responses send."""

import json

from serving import NAME

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
PARAMETERS = {
    "type": "object",
    "properties": {"unit": {"enum": ["kg", "lb"]}, "paid": {"type": "boolean"}},
    "required": ["unit", "paid"],
}
FUNCTION = {"name": "weigh", "description": "Weighs a parcel.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
NO_REASONING = {"<think>": -100}
# The penalty wears the letter's lead down, so the reasoning is some of that letter and then ends.
SHORT_REASONING = {"<think>": 100, "q": 50, "</think>": 40}


def greedy(bias, biases, **fields):
    common = {"model": NAME, "temperature": 0, "max_tokens": 200, "frequency_penalty": 2}
    return common | {"logit_bias": bias(biases)} | fields


def refusal(server, path, body, status=400):
    reply = server.http.post(
        path, content=json.dumps(body), headers={"Content-Type": "application/json"}
    )
    assert reply.status_code == status, reply.text
    message = reply.json()["error"]["message"]
    assert len(message) < 400
    return message


def prompt_of(server, messages, **fields):
    body = {"messages": messages, "max_tokens": 1, "return_prompt_text": True} | fields
    return server.http.post(CHAT, json=body).raise_for_status().json()["prompt_text"]
