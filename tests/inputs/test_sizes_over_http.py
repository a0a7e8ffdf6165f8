"""A huge value in any field that the server reads gets a short refusal."""

import pytest

from lorgnette.server.fields import MAX_ITEMS, REFUSED_FIELDS
from lorgnette.server.protocol import ChatBody, DetokenizeBody, TokenizeBody
from serving import Server

pytestmark = pytest.mark.slow

LONG_TEXT = "a" * (2 * MAX_ITEMS)
HUGE_VALUES = {
    "text": LONG_TEXT,
    "text in a list": [LONG_TEXT],
    "key": {LONG_TEXT: 1},
    "text in an object": {"a": LONG_TEXT},
    "list": [1] * (MAX_ITEMS + 1),
}
LONGEST_ERROR = 600
HELLO = {"role": "user", "content": "Hello"}
CHAT = {"messages": [HELLO], "max_tokens": 1}
# The other fields of a completion are those of a chat.
COMPLETION_FIELDS = ["prompt", "logprobs"]


@pytest.fixture(scope="module")
def server(tiny_vlm):
    with Server(tiny_vlm, env={"HF_HUB_OFFLINE": "1"}) as server:
        yield server
        server.settle()


def is_short_refusal(response):
    return response.status_code in (400, 404) and len(response.content) < LONGEST_ERROR


@pytest.mark.parametrize(
    ("route", "body", "fields"),
    [
        ("/v1/chat/completions", CHAT, [*ChatBody.model_fields, *REFUSED_FIELDS]),
        ("/v1/completions", {"prompt": "a"}, COMPLETION_FIELDS),
        ("/tokenize", {"messages": [HELLO]}, TokenizeBody.model_fields),
        ("/detokenize", {"tokens": [1]}, DetokenizeBody.model_fields),
    ],
    ids=["chat", "completions", "tokenize", "detokenize"],
)
def test_every_field_has_a_limit(server, route, body, fields):
    assert server.http.post(route, json=body).status_code == 200
    not_refused = []
    for field in fields:
        for form, value in HUGE_VALUES.items():
            response = server.http.post(route, json=body | {field: value})
            if not is_short_refusal(response):
                not_refused.append((field, form, response.status_code))
    assert not_refused == []


def with_message(**fields):
    return {"messages": [HELLO | fields]}


def places_inside_fields(value):
    """Returns fields that hold `value`, by the name of its place."""
    return {
        "role": with_message(role=value),
        "name": with_message(name=value),
        "content": with_message(content=value),
        "type": with_message(content=[{"type": value}]),
        "text": with_message(content=[{"text": value}]),
        "url": with_message(content=[{"image_url": {"url": value}}]),
        "size": {"mm_processor_kwargs": {"size": value}},
        "json": {"structured_outputs": {"json": value}},
        "regex": {"structured_outputs": {"regex": value}},
        "choice": {"structured_outputs": {"choice": value}},
        "whitespace": {"structured_outputs": {"json_object": True, "whitespace_pattern": value}},
        "schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}},
        "prediction": {"prediction": {"type": "content", "content": value}},
        "min_count": {"repetition_detection": {"min_count": value}},
    }


@pytest.mark.parametrize("form", HUGE_VALUES)
def test_what_a_field_holds_has_a_limit(server, form):
    not_refused = []
    for place, fields in places_inside_fields(HUGE_VALUES[form]).items():
        response = server.http.post("/v1/chat/completions", json=CHAT | fields)
        if not is_short_refusal(response):
            not_refused.append((place, response.status_code))
    assert not_refused == []
