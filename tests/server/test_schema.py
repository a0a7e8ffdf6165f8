"""Requests that are generated from /openapi.json, valid and invalid."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode

from serving import DEADLINE, NAME, Server

FUNCTION = {"name": "f", "parameters": {"properties": {"a": {"type": "boolean"}}}}
MESSAGES = [{"role": "user", "content": "Hi"}]
GOOD_BODIES = {
    "/v1/chat/completions": {"messages": MESSAGES, "tools": [{"function": FUNCTION}]},
    "/v1/chat/completions/batch": {"messages": [MESSAGES, MESSAGES]},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi", "tools": [{"type": "function"} | FUNCTION]},
    "/invocations": {"prompt": "Hi"},
    "/tokenize": {"prompt": "Hi"},
}
ADAPTER_ROUTES = ["/v1/load_lora_adapter", "/v1/unload_lora_adapter"]
POST_ROUTES = [*GOOD_BODIES, "/detokenize", "/v1/convert", *ADAPTER_ROUTES]
CASES = [("POST", route, mode) for route in POST_ROUTES for mode in GenerationMode]
CASES.append(("GET", "/v1/models/{name}", GenerationMode.POSITIVE))  # Any text is a valid name.


@pytest.fixture(scope="module")
def server(tiny_vlm):
    # Generated values must reach no other host. So the hub is off, adapters cannot be loaded, and
    # media may come only from a name that cannot exist.
    flags = ["--max-model-len=400", "--limits.choices=4", "--allowed-media-domains=nowhere.invalid"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"]
    flags += ["--trust-request-chat-template", "--enable-tokenizer-info-endpoint"]
    flags += ["--enable-prompt-embeds"]
    env = {"HF_HUB_OFFLINE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "0"}
    with Server(tiny_vlm, *flags, env=env) as server:
        yield server
        server.settle()


@pytest.fixture(scope="module")
def schema(server):
    return schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())


def test_the_other_routes_take_nothing_and_answer(server):
    for path, methods in server.http.get("/openapi.json").json()["paths"].items():
        for method, operation in methods.items():
            if (method.upper(), path) not in [case[:2] for case in CASES]:
                assert not operation.keys() & {"parameters", "requestBody"}, path
                assert server.http.request(method, path).status_code == 200, path


@pytest.mark.parametrize("cases", [8, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("method", "route", "mode"), CASES)
def test_no_generated_request_is_a_server_error(server, schema, method, route, mode, cases):
    def check(response):
        assert response.status_code < 500, server.log[-3000:]
        # A stream tells of a failure in its last event.
        assert "InternalServerError" not in response.text, server.log[-3000:]
        assert "response.failed" not in response.text, server.log[-3000:]
        if response.status_code >= 400:
            assert response.json()["error"]["code"] == response.status_code

    @seed(0)
    @settings(
        max_examples=cases,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(schema[route][method].as_strategy(generation_mode=mode))
    def fuzz(case):
        check(case.call(base_url=server.url, timeout=DEADLINE))
        # A random body is refused at its first bad field, so each field also goes alone into a
        # good request.
        if route in GOOD_BODIES and isinstance(case.body, dict):
            for name, value in case.body.items():
                case.body = GOOD_BODIES[route] | {"model": NAME, "max_tokens": 2, name: value}
                check(case.call(base_url=server.url, timeout=DEADLINE))

    fuzz()
    assert server.http.get("/health").status_code == 200
