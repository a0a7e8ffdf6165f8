"""Requests that are generated from /openapi.json, valid and invalid."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode

from serving import DEADLINE, NAME, Server

GOOD_BODIES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
    "/v1/completions": {"prompt": "Hi"},
    "/tokenize": {"prompt": "Hi"},
}
ADAPTER_ROUTES = ["/v1/load_lora_adapter", "/v1/unload_lora_adapter"]
ROUTES = [*GOOD_BODIES, "/detokenize", "/v1/convert", *ADAPTER_ROUTES]


@pytest.fixture(scope="module")
def server(tiny_vlm):
    # Generated values must reach no other host. So the hub is off, adapters cannot be loaded, and
    # media may come only from a name that cannot exist.
    flags = ["--max-model-len=64", "--limits.choices=4", "--allowed-media-domains=nowhere.invalid"]
    env = {"HF_HUB_OFFLINE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "0"}
    with Server(tiny_vlm, *flags, env=env) as server:
        yield server
        server.settle()


@pytest.fixture(scope="module")
def schema(server):
    document = server.http.get("/openapi.json").json()
    post_routes = {path for path, methods in document["paths"].items() if "post" in methods}
    assert post_routes == set(ROUTES)
    return schemathesis.openapi.from_dict(document)


@pytest.mark.parametrize("mode", GenerationMode)
@pytest.mark.parametrize("route", ROUTES)
def test_no_generated_request_is_a_server_error(server, schema, route, mode):
    def check(response):
        assert response.status_code < 500, server.log[-3000:]
        assert "InternalServerError" not in response.text, server.log[-3000:]  # in a stream
        if response.status_code >= 400:
            assert response.json()["error"]["code"] == response.status_code

    @settings(
        max_examples=3 if route in ADAPTER_ROUTES else 15,
        deadline=None,
        derandomize=True,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(schema[route]["POST"].as_strategy(generation_mode=mode))
    def fuzz(case):
        check(case.call(base_url=server.url, timeout=DEADLINE))
        # A random body is refused at its first bad field, so each field also goes alone into a
        # good request.
        if route in GOOD_BODIES and isinstance(case.body, dict):
            for name, value in case.body.items():
                case.body = GOOD_BODIES[route] | {"model": NAME, "max_tokens": 2, name: value}
                check(case.call(base_url=server.url, timeout=DEADLINE))

    fuzz()
