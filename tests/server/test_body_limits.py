"""Every string, list and object that a request can hold has a limit.

The fields come from /openapi.json, so a new one is tested as soon as a route declares it.
"""

import re
from typing import NamedTuple

import pytest
from pydantic import ValidationError

from lorgnette.server.fields import MAX_FIELDS
from lorgnette.server.protocol import CompletionBody
from serving import Server, ask, limit_flags

COMPLETIONS = "/v1/completions"
CONVERT = "/v1/convert"
GOOD_BODIES = {
    "/v1/chat/completions": {"messages": ask("Hi"), "max_tokens": 1},
    "/v1/chat/completions/batch": {"messages": [ask("Hi")], "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
    "/tokenize": {"messages": ask("Hi")},
    "/detokenize": {"tokens": [1]},
    "/v1/load_lora_adapter": {"lora_name": "a", "lora_path": "/nowhere"},
    "/v1/unload_lora_adapter": {"lora_name": "a"},
    CONVERT: {"file": "x"},
}
# What must come with a field, or it is refused for another reason than its size.
COMPANIONS = {
    "guided_whitespace_pattern": {"guided_json": {"type": "object"}},
    "prompt": {"messages": None},
}
# The type that an object must have, for such a member to be read.
TYPE_WITH = {"triggers": "structural_tag"}

# These have no limit of their own, because their size costs nothing once they are parsed. Only
# limits.body_bytes and limits.json_values bound them.
BOUNDED_BY_THE_BODY = {
    "model: string",  # It is only looked up.
    "file: string",  # It is copied to disk. Its pages have limits of their own.
    "include[]: string",  # It is only compared.
    # The text in each of these counts against the prompt's limit.
    "documents[]: object",
    "input[]: object",
    "messages[]: object",
    "messages[]: list",
    "messages[][]: object",
    "tools[].function.parameters: object",
    "response_format.json_schema: object",  # Only its schema is read, within limits.schema_bytes.
    # limits.schema_bytes bounds each of these, but by its bytes and not by its items.
    "response_format.structures: list",
    "response_format.structures[]: object",
    "response_format.triggers: list",
    "text.format.schema: object",
}
NAMES_A_LIMIT = re.compile("limit|at most|maximum size|max_model_len")


class Size(NamedTuple):
    characters: int
    items: int


MAX_ITEMS = 1 << 14  # in place of the server's own
PAST_ANY_FIELD = Size(characters=(1 << 20) + 1, items=MAX_ITEMS + 1)
PAST_THE_BODY = Size(characters=1 << 21, items=100_000)


class GrownField(NamedTuple):
    part: str  # what has grown, such as "prediction.content[].text: string"
    name: str
    value: object


class SchemaWalker:
    def __init__(self, openapi, size):
        self._openapi = openapi
        self._size = size

    def grown_fields(self, route):
        """Yields a value of a body's field, for each part of it that can grow."""
        (content,) = self._openapi["paths"][route]["post"]["requestBody"]["content"].values()
        for name, schema in self._resolve(content["schema"])["properties"].items():
            for part, value in self._grow(schema, name):
                yield GrownField(part, name, value)

    def _grow(self, schema, path):
        schema = self._resolve(schema)
        if "anyOf" in schema:
            for branch in schema["anyOf"]:
                yield from self._grow(branch, path)
        elif "const" in schema or "enum" in schema:
            return
        elif schema["type"] == "string":
            yield f"{path}: string", "x" * self._size.characters
        elif schema["type"] == "array":
            yield f"{path}: list", [self._smallest(schema["items"])] * self._size.items
            for part, item in self._grow(schema["items"], f"{path}[]"):
                yield part, [item]
        elif "properties" in schema:
            for key, member in schema["properties"].items():
                for part, value in self._grow(member, f"{path}.{key}"):
                    grown = self._smallest(schema) | {key: value}
                    if key in TYPE_WITH:
                        grown["type"] = TYPE_WITH[key]
                    yield part, grown
        elif schema["type"] == "object":
            yield f"{path}: object", dict.fromkeys(map(str, range(self._size.items)), 1)

    def _smallest(self, schema):
        """A value that the schema accepts."""
        schema = self._resolve(schema)
        if "anyOf" in schema:
            return self._smallest(schema["anyOf"][0])
        if "const" in schema:
            return schema["const"]
        if "enum" in schema:
            return schema["enum"][0]
        if schema["type"] == "object":
            required = schema.get("required", [])
            return {key: self._smallest(schema["properties"][key]) for key in required}
        return {"string": "x", "integer": 1, "array": []}[schema["type"]]

    def _resolve(self, schema):
        if "$ref" not in schema:
            return schema
        _, _, name = schema["$ref"].rpartition("/")
        return self._openapi["components"]["schemas"][name]


@pytest.fixture(scope="module")
def server(tiny_vlm):
    flags = limit_flags(body_bytes=PAST_THE_BODY.characters, json_values=PAST_THE_BODY.items)
    env = {"HF_HUB_OFFLINE": "1", "TEST_MAX_ITEMS": str(MAX_ITEMS)}
    flags += ["--allow-runtime-lora-updating", "--trust-request-chat-template"]
    flags += ["--enable-prompt-embeds", "--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    with Server(tiny_vlm, *flags, env=env, hooks="few_items") as server:
        yield server
        server.settle()
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def openapi(server):
    return server.http.get("/openapi.json").json()


def post(server, route, fields):
    body = GOOD_BODIES[route] | fields
    if route == CONVERT:
        file = body.pop("file").encode()
        return server.http.post(route, files={"file": file}, data=body)
    return server.http.post(route, json=body)


def test_every_route_with_a_body_is_walked(openapi):
    with_bodies = set()
    for path, methods in openapi["paths"].items():
        for method, operation in methods.items():
            if "requestBody" in operation:
                with_bodies.add((method, path))
    # The body of /invocations is that of a chat or of a completion.
    assert with_bodies == {("post", route) for route in [*GOOD_BODIES, "/invocations"]}


@pytest.mark.parametrize("route", GOOD_BODIES)
def test_each_field_has_a_limit_of_its_own(server, openapi, route):
    fields = list(SchemaWalker(openapi, PAST_ANY_FIELD).grown_fields(route))
    assert fields
    unlimited = {}
    for part, name, value in fields:
        if part not in BOUNDED_BY_THE_BODY:
            reply = post(server, route, {name: value} | COMPANIONS.get(name, {}))
            if reply.status_code != 400 or not NAMES_A_LIMIT.search(reply.text):
                unlimited[part] = reply.text[:200]
    assert not unlimited, "\n".join(f"{part}: {text}" for part, text in unlimited.items())


def test_the_bodys_limits_bound_the_other_fields(server, openapi):
    refused = set()
    for route in GOOD_BODIES:
        for part, name, value in SchemaWalker(openapi, PAST_THE_BODY).grown_fields(route):
            if part in BOUNDED_BY_THE_BODY:
                assert post(server, route, {name: value}).status_code == 413, (route, part)
                refused.add(part)
    assert refused == BOUNDED_BY_THE_BODY


def test_unknown_fields_count_too(server):
    room = MAX_FIELDS - len(GOOD_BODIES[COMPLETIONS])
    unknown = dict.fromkeys(map(str, range(room)))
    assert post(server, COMPLETIONS, unknown).status_code == 200
    refused = post(server, COMPLETIONS, unknown | {"one_more": None})
    assert refused.status_code == 400
    assert f"the limit is {MAX_FIELDS:,}" in refused.text


def test_a_number_with_too_many_digits_is_not_parsed(server):
    assert post(server, COMPLETIONS, {"user": 10**639}).status_code == 200
    refused = post(server, COMPLETIONS, {"user": 10**640})
    assert refused.status_code == 400
    assert "too many digits" in refused.text


def test_choices_cannot_multiply_a_prompt_without_limit(server):
    fields = {"prompt": [5] * 1000, "return_token_ids": True, "temperature": 1}
    most_choices = 1 + PAST_THE_BODY.items // 1000  # The first copy is free.
    assert post(server, COMPLETIONS, fields | {"n": most_choices}).status_code == 200
    refused = post(server, COMPLETIONS, fields | {"n": most_choices + 1})
    assert refused.status_code == 400
    assert "limits.json_values" in refused.text


@pytest.mark.parametrize(
    "fields", [{"stop_token_ids": ["a", "b"]}, {"logit_bias": {"1": "a", "2": "b"}}]
)
def test_validation_stops_at_the_first_wrong_item(fields):
    with pytest.raises(ValidationError) as caught:
        CompletionBody.model_validate(GOOD_BODIES[COMPLETIONS] | fields)
    assert caught.value.error_count() == 1
