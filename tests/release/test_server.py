"""The released routes, request fields, metrics, flags and environment variables of `serve`."""

import base64
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

DEADLINE = 180  # seconds, against a hang
FLAGS = """
    --host 127.0.0.1 --port 0 --api-key first second --served-model-name base alias
    --allowed-origins https://site.example --enable-request-id-headers
    --enable-prompt-tokens-details --uvicorn-log-level info --disable-uvicorn-access-log
    --allow-runtime-lora-updating --device cpu --dtype auto --seed 1 --max-model-len 250
    --max-num-seqs 4 --max-num-batched-tokens 128 --kv-cache-memory-bytes 8M --enable-prefix-caching
    --mm-processor-cache-gb 0.01 --enforce-eager --speculation --max-logprobs 5 --max-loras 2
    --speculative-config '{"method": "ngram"}' --max-cpu-loras 4 --max-lora-rank 8
    --use-shipped-lora --generation-config vllm --override-generation-config '{"top_k": 5}'
    --default-chat-template-kwargs '{"tone": "plain"}' --hf-overrides '{"use_cache": false}'
    --mm-processor-kwargs '{"do_image_splitting": false}' --limit-mm-per-prompt.image 2
    --allowed-media-domains images.example --limits.choices 3
"""
METRICS = """
    vllm:num_requests_running vllm:num_requests_waiting vllm:kv_cache_usage_perc
    vllm:lora_requests_info vllm:prompt_tokens_total vllm:generation_tokens_total
    vllm:request_success_total vllm:num_preemptions_total vllm:prefix_cache_queries_total
    vllm:prefix_cache_hits_total vllm:mm_cache_queries_total vllm:mm_cache_hits_total
    vllm:spec_decode_num_draft_tokens_total vllm:spec_decode_num_accepted_tokens_total
    vllm:time_to_first_token_seconds_bucket vllm:inter_token_latency_seconds_bucket
    vllm:e2e_request_latency_seconds_bucket vllm:request_queue_time_seconds_bucket
    vllm:request_prefill_time_seconds_bucket vllm:request_decode_time_seconds_bucket
    lorgnette:http_requests_open lorgnette:images_in_use lorgnette:adapters_in_use
    lorgnette:requests_started_total lorgnette:requests_ended_total lorgnette:encode_seconds_total
    lorgnette:prefill_seconds_total lorgnette:decode_seconds_total
"""
# One value for each field that both generating routes take.
SAMPLING = {
    "n": 2,
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 10,
    "min_p": 0.01,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "repetition_penalty": 1.1,
    "seed": 1,
    "max_tokens": 3,
    "min_tokens": 3,
    "stop": ["never"],
    "stop_token_ids": [5],
    "ignore_eos": True,
    "include_stop_str_in_output": True,
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "detokenize": True,
    "prompt_logprobs": 1,
    "logit_bias": {"70": 1.0},
    "allowed_token_ids": [70, 71, 72],
    "bad_words": ["zebra"],
    "repetition_detection": {"max_pattern_size": 4, "min_pattern_size": 1, "min_count": 9},
    "prediction": {"type": "content", "content": "ggg"},
    "echo": False,
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
    "request_id": "mine",
    "cache_salt": "salt",
    "add_special_tokens": False,
}
HELLO = [{"role": "user", "content": "Hello"}]


@contextmanager
def serving(*words, **environment):
    """Yields the address that the log names. The server must then end on SIGTERM with status 0."""
    command = [sys.executable, "-m", "lorgnette", "serve", *map(str, words)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stderr=log, env=environment)
        try:
            deadline = time.monotonic() + DEADLINE
            while not (started := re.search(r"Serving .* at (\S+) ", Path(log.name).read_text())):
                assert process.poll() is None, Path(log.name).read_text()
                assert time.monotonic() < deadline
                time.sleep(0.05)
            yield started[1]
            process.terminate()
            assert process.wait(DEADLINE) == 0
        finally:
            process.kill()
            process.wait()


def client(url, key, **options):
    headers = {"Authorization": f"Bearer {key}"}
    return httpx.Client(base_url=url, headers=headers, timeout=DEADLINE, trust_env=False, **options)


@pytest.fixture(scope="module")
def http(model, adapter, scan):
    paths = [
        "--lora-modules",
        f"tuned={adapter}",
        "--lora-resolver-cache-dir",
        Path(adapter).parent,
        "--allowed-local-media-path",
        scan.parent,
    ]
    with serving(model, *shlex.split(FLAGS), *paths) as url, client(url, "second") as http:
        yield http


def post(http, route, **body):
    reply = http.post(route, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def events(reply):
    *data, last = [line.removeprefix("data: ") for line in reply.text.splitlines() if line]
    assert last == "[DONE]"
    return [json.loads(each) for each in data]


@pytest.mark.parametrize(
    "route",
    ["/", "/health", "/ping", "/version", "/metrics", "/openapi.json", "/v1/models"],
)
def test_every_get_route_answers_and_all_but_health_need_the_key(http, route):
    reply = http.get(route)
    assert reply.status_code == 200
    assert reply.headers["x-request-id"]
    without_key = http.get(route, headers={"Authorization": ""})
    assert without_key.status_code == (200 if route == "/health" else 401)


def test_models_and_version(http):
    cards = http.get("/v1/models").json()["data"]
    assert [card["id"] for card in cards][:3] == ["base", "alias", "tuned"]
    assert cards[2].keys() >= {"object", "created", "owned_by", "root", "parent", "max_model_len"}
    assert (cards[2]["parent"], cards[2]["max_model_len"]) == ("base", 250)
    assert http.get("/version").json()["version"]


def test_metrics_keep_their_names_and_labels(http):
    text = http.get("/metrics").text
    assert set(METRICS.split()) <= set(re.findall(r"^([\w:]+)\{", text, re.MULTILINE))
    assert 'vllm:num_requests_running{engine="0",model_name="base"}' in text


def test_chat_takes_every_field(http, scan):
    inline = "data:image/png;base64," + base64.b64encode(scan.read_bytes()).decode()
    images = [{"type": "image_url", "image_url": {"url": url}} for url in (inline, scan.as_uri())]
    reply = post(
        http,
        "/v1/chat/completions",
        model="tuned",
        messages=[{"role": "user", "content": [*images, {"type": "text", "text": "What?"}]}],
        max_completion_tokens=3,
        logprobs=True,
        top_logprobs=2,
        add_generation_prompt=True,
        continue_final_message=False,
        chat_template_kwargs={"tone": "dry"},
        mm_processor_kwargs={"do_image_splitting": False},
        **SAMPLING,
    )
    assert (reply["id"], reply["object"]) == ("chatcmpl-mine", "chat.completion")
    assert reply.keys() >= {"created", "model", "prompt_token_ids", "prompt_logprobs"}
    assert reply["usage"]["completion_tokens"] == 6
    assert reply["usage"].keys() >= {"prompt_tokens", "total_tokens", "prompt_tokens_details"}
    choice = reply["choices"][1]
    assert (choice["index"], choice["finish_reason"], choice["stop_reason"]) == (1, "length", None)
    assert choice["message"]["role"] == "assistant"
    assert len(choice["message"]["content"]) == 3
    assert set(choice["token_ids"]) <= {70, 71, 72}
    scored = choice["logprobs"]["content"][0]
    assert scored.keys() >= {"token", "logprob", "bytes", "top_logprobs"}
    assert scored["token"].startswith("token_id:")


def test_completions_take_every_field(http):
    reply = post(http, "/v1/completions", model="alias", prompt=["a", "b"], logprobs=1, **SAMPLING)
    assert (reply["id"], reply["object"]) == ("cmpl-mine", "text_completion")
    assert [len(choice["text"]) for choice in reply["choices"]] == [3, 3, 3, 3]
    logprobs = reply["choices"][0]["logprobs"]
    assert logprobs.keys() >= {"tokens", "token_logprobs", "top_logprobs", "text_offset"}


def test_a_stream_ends_with_its_usage(http):
    body = {"messages": HELLO, "max_tokens": 3, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    chunks = events(http.post("/v1/chat/completions", json=body))
    assert chunks[0]["object"] == "chat.completion.chunk"
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert (chunks[-1]["choices"], chunks[-1]["usage"]["completion_tokens"]) == ([], 3)


@pytest.mark.parametrize(
    "constraint",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}},
        {"structured_outputs": {"regex": "7"}},
        {"guided_json": {"const": 7}, "guided_whitespace_pattern": " ?"},
        {"guided_regex": "7"},
        {"guided_choice": ["7"]},
        {"guided_grammar": 'start: "7"'},
    ],
)
def test_each_way_to_constrain_an_answer(http, constraint):
    reply = post(http, "/v1/chat/completions", messages=HELLO, **constraint)
    assert reply["choices"][0]["message"]["content"].strip() == "7"


def test_tokenize_and_detokenize(http):
    reply = post(http, "/tokenize", prompt="ab", return_token_strs=True)
    assert (reply["count"], reply["max_model_len"], reply["token_strs"]) == (2, 250, ["a", "b"])
    assert post(http, "/detokenize", tokens=reply["tokens"]) == {"prompt": "ab"}
    assert post(http, "/tokenize", messages=HELLO)["count"] > 5


def test_adapters_are_loaded_unloaded_and_found(http, adapter):
    def status(model):
        return http.post("/v1/completions", json={"model": model, "prompt": "a"}).status_code

    body = {"lora_name": "new", "lora_path": adapter, "load_inplace": True}
    assert http.post("/v1/load_lora_adapter", json=body).status_code == 200
    assert status("new") == 200
    assert http.post("/v1/unload_lora_adapter", json={"lora_name": "new"}).status_code == 200
    assert status("new") == 404
    assert status(Path(adapter).name) == 200


def test_errors_have_openais_form(http):
    reply = http.post("/v1/completions", json={"prompt": "a", "n": 4})
    assert reply.status_code == 400
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
    assert "limits.choices" in reply.json()["error"]["message"]


def test_convert_whole_and_streamed(http, scan):
    files = {"file": (scan.parent / "guide.pdf").read_bytes()}
    form = {"model": "tuned", "pages": "1", "prompt": "Read.", "password": "x", "headers": "true"}
    whole = http.post("/v1/convert", files=files, data=form).json()
    (page,) = whole["pages"]
    assert whole["model"] == "tuned"
    assert page["markdown"] in whole["markdown"]
    assert page.keys() >= {"page", "problems", "rotation", "markdown", "blocks"}

    form |= {"stream": "true", "preview": "true"}
    first, image, *rest = events(http.post("/v1/convert", files=files, data=form))
    assert first.items() >= {"type": "document", "model": "tuned", "pages": [1]}.items()
    assert (image["type"], image["page"], image["url"][:11]) == ("image", 1, "data:image/")
    for event in rest[:-1]:
        assert (event["type"], event["page"], type(event["markdown"])) == ("partial", 1, str)
    assert rest[-1].items() >= ({"type": "page"} | page).items()


def test_a_config_file_a_unix_socket_and_the_environment(model, adapter):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long for a socket's path
        config = Path(folder, "config.yaml")
        config.write_text(
            f"model: {model}\nuds: {folder}/socket\nroot-path: /llm\nmax_model_len: 100\n"
            "served-model-name: [one, two]\nrevision: null\nenforce-eager: true\n"
            "limits: {choices: 2}\n"
        )
        environment = {
            "VLLM_API_KEY": "key",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            "VLLM_LORA_RESOLVER_CACHE_DIR": str(Path(adapter).parent),
        }
        with (
            serving("--config", config, "--max-model-len", 200, **environment) as path,
            client("http://server", "key", transport=httpx.HTTPTransport(uds=path)) as http,
        ):
            assert http.get("/v1/models", headers={"Authorization": ""}).status_code == 401
            cards = http.get("/v1/models").json()["data"]
            assert [card["id"] for card in cards] == ["one", "two"]
            assert cards[0]["max_model_len"] == 200
            assert post(http, "/v1/completions", model="adapter", prompt="a")["model"] == "adapter"
            body = {"lora_name": "adapter"}
            assert http.post("/v1/unload_lora_adapter", json=body).status_code == 200


def test_the_flags_for_https_and_ray_are_known(command, model):
    result = command("serve", model, "--ssl-certfile", "none", "--ssl-keyfile", "none", "--ray")
    assert result.status == 2
    assert "Cannot load --ssl-certfile" in result.stderr
    assert "replicas are run by Ray" in command("serve", model, "--replicas", 2).stderr
