"""The routes beside generation, and the flags that change what a request may do."""

import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest
from prometheus_client.openmetrics import parser as openmetrics
from prometheus_client.parser import text_string_to_metric_families

from lorgnette import SamplingParams, __version__
from server.clients import GREEDY, HELLO, LOOK, PICTURE, chat, complete, said
from serving import NAME, Server, ask

# OpenAI's client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")

SHORT_CONTEXT = 128


@pytest.fixture(scope="module")
def media_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    PICTURE.save(folder / "a.png")
    return folder


@pytest.fixture(scope="module")
def site(media_folder):
    handler = partial(SimpleHTTPRequestHandler, directory=media_folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


@pytest.fixture(scope="module")
def server(tiny_vlm, adapters, media_folder):
    flags = ["--served-model-name", NAME, "alias"]
    flags += ["--lora-modules", f"a={adapters[0]}", f"b={adapters[1]}"]
    flags += ["--allowed-media-domains=127.0.0.1", f"--allowed-local-media-path={media_folder}"]
    flags += ["--allow-runtime-lora-updating", "--limits.adapters=3"]
    flags += ["--enable-tokenizer-info-endpoint", "--enable-per-request-metrics"]
    with Server(tiny_vlm, *flags, key="secret", env={"HF_HUB_OFFLINE": "1"}) as server:
        yield server
        server.settle()


@pytest.fixture(scope="module")
def strict(tiny_vlm, adapters):
    """A server that allows nothing, and has defaults of its own."""
    flags = ["--default-mm-loras.image", adapters[0], "--max-model-len", SHORT_CONTEXT]
    flags += ["--override-generation-config", '{"temperature": 0, "max_new_tokens": 20}']
    flags += ["--disable-fastapi-docs"]
    env = {"VLLM_LORA_RESOLVER_CACHE_DIR": str(adapters[0].parent)}
    with Server(tiny_vlm, *flags, env=env) as server:
        yield server
        server.settle()


def load(server, name, path, **fields):
    body = {"lora_name": name, "lora_path": str(path), **fields}
    return server.http.post("/v1/load_lora_adapter", json=body)


def unload(server, name):
    return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def test_image_urls_need_their_flags(server, strict, answers, site, media_folder):
    for url in f"{site}/a.png", (media_folder / "a.png").as_uri():
        assert said(server, ask("Look", url)) == answers[NAME]
        with pytest.raises(openai.BadRequestError, match=r"allowed.(local.)?media"):
            said(strict, ask("Look", url))
    with pytest.raises(openai.BadRequestError, match="404"):
        said(server, ask("Look", f"{site}/missing.png"))


def test_cached_tokens_need_their_flag(strict):
    assert chat(strict).usage.prompt_tokens_details is None


def test_the_generation_config_gives_the_defaults(strict, llm):
    assert chat(strict, ignore_eos=True).usage.completion_tokens == 20
    assert complete(strict, ignore_eos=True).usage.completion_tokens == 20
    (expected,) = llm.generate("Hello", SamplingParams(temperature=0, max_tokens=20))
    assert complete(strict).choices[0].text == expected.outputs[0].text


def test_only_a_default_max_tokens_shrinks_to_fit(strict):
    prompt = [5] * (SHORT_CONTEXT - 4)
    assert complete(strict, prompt, ignore_eos=True).usage.completion_tokens == 4
    with pytest.raises(openai.BadRequestError, match="maximum context length is 128"):
        complete(strict, prompt, max_tokens=5)


def test_models(server, answers, tiny_vlm, adapters):
    cards = server.openai.models.list()
    assert [(card.id, card.root, card.parent, card.max_model_len) for card in cards] == [
        (NAME, str(tiny_vlm), None, 1024),
        ("alias", str(tiny_vlm), None, 1024),
        ("a", str(adapters[0]), NAME, 1024),
        ("b", str(adapters[1]), NAME, 1024),
    ]
    assert said(server, model="alias", unheard_of=1) == answers[NAME]
    assert said(server, model=None) == answers[NAME]
    with pytest.raises(openai.NotFoundError, match="alias"):
        said(server, model="c")


def test_one_model(server, adapters):
    assert load(server, "org/c", adapters[0]).status_code == 200
    for card in server.http.get("/v1/models").json()["data"]:
        assert server.http.get(f"/v1/models/{card['id']}").json() == card
        assert card["permission"][0]["allow_sampling"] is True
    assert server.openai.models.retrieve("org/c").parent == NAME
    assert unload(server, "org/c").status_code == 200
    for name in "org/c", "":
        assert server.http.get(f"/v1/models/{name}").status_code == 404


def test_tokenizer_info(server, strict, llm):
    info = server.http.get("/tokenizer_info").json()
    tokenizer = llm.get_tokenizer()
    assert info["tokenizer_class"]
    assert info["eos_token"] == tokenizer.eos_token
    assert info["chat_template"] == tokenizer.chat_template
    refused = strict.http.get("/tokenizer_info")
    assert refused.status_code == 404
    assert "--enable-tokenizer-info-endpoint" in refused.text


def test_tokenize_and_detokenize(server, llm):
    def post(route, **body):
        return server.http.post(route, json=body)

    text = "the 镜<|end|>"
    ids = llm.get_tokenizer().encode(text)
    reply = post("/tokenize", prompt=text).json()
    assert reply["tokens"] == ids
    assert reply["count"] == len(ids)
    assert reply["max_model_len"] == 1024
    assert post("/detokenize", tokens=ids).json() == {"prompt": text}
    (expected,) = llm.chat(LOOK, SamplingParams(max_tokens=1))
    assert post("/tokenize", messages=LOOK).json()["tokens"] == expected.prompt_token_ids

    assert post("/tokenize").status_code == 400
    tool = {"type": "function", "function": {"name": "f"}}
    assert "send messages" in post("/tokenize", prompt=text, tools=[tool]).text
    unnamed = post("/tokenize", messages=LOOK, tools=[tool], tool_choice={"function": {}})
    assert "function.name: Field required" in unnamed.text
    assert post("/detokenize", tokens=[-1]).status_code == 400
    assert post("/detokenize", tokens=[10**6]).status_code == 400


def test_the_schema_can_be_turned_off(server, strict):
    assert server.http.get("/openapi.json").status_code == 200
    assert strict.http.get("/openapi.json").status_code == 404


def test_health_and_version(server):
    assert server.http.get("/health").status_code == 200
    assert server.http.get("/ping").status_code == 200
    assert server.http.get("/version").json() == {"version": __version__}


def test_metrics(server):
    server.settle()
    before = server.metrics()
    usage = chat(server, LOOK, n=2, max_tokens=5, ignore_eos=True).usage
    server.settle()
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert grown["vllm:prompt_tokens_total"] == usage.prompt_tokens
    assert grown["vllm:generation_tokens_total"] == 10
    assert grown["vllm:request_success_total"] == 2
    assert grown["vllm:prefix_cache_queries_total"] > 0
    for name in (
        "time_to_first_token",
        "e2e_request_latency",
        "request_queue_time",
        "request_prefill_time",
        "request_decode_time",
        "request_inference_time",
        "request_time_per_output_token",
    ):
        assert grown[f"vllm:{name}_seconds_count"] == 1
        assert grown[f"vllm:{name}_seconds_sum"] > 0
    decoding = grown["vllm:request_decode_time_seconds_sum"]
    assert grown["vllm:request_time_per_output_token_seconds_sum"] == pytest.approx(decoding / 4)
    for name, count, total in [
        ("prompt_tokens", 1, usage.prompt_tokens),
        ("generation_tokens", 2, 10),
        ("max_num_generation_tokens", 1, 5),
        ("params_max_tokens", 1, 5),
        ("params_n", 1, 2),
    ]:
        assert grown[f"vllm:request_{name}_count"] == count
        assert grown[f"vllm:request_{name}_sum"] == total

    page = server.http.get("/metrics").text
    for name in (
        "num_requests_running",
        "num_requests_waiting",
        "kv_cache_usage_perc",
        "num_preemptions_total",
        "prefix_cache_hits_total",
        "mm_cache_queries_total",
        "mm_cache_hits_total",
        "inter_token_latency_seconds_count",
        "spec_decode_num_draft_tokens_total",
        "spec_decode_num_accepted_tokens_total",
    ):
        assert f'\nvllm:{name}{{engine="0",model_name="{NAME}"}} ' in page
    assert 'finished_reason="length"' in page
    labels = 'max_lora="8",running_lora_adapters="",waiting_lora_adapters=""'
    assert f"vllm:lora_requests_info{{{labels}}}" in page


def test_metrics_of_steps_and_of_the_cache(server):
    server.settle()
    before = server.metrics()
    complete(server, [5, 6, 7], max_tokens=1)
    server.settle()
    grown = {name: value - before[name] for name, value in server.metrics().items()}
    assert grown["vllm:iteration_tokens_total_count"] == 1
    assert grown["vllm:iteration_tokens_total_sum"] == 4
    assert grown["vllm:request_num_preemptions_count"] == 1
    assert grown["vllm:request_num_preemptions_sum"] == 0

    families = text_string_to_metric_families(server.http.get("/metrics").text)
    (info,) = (each.samples[0].labels for each in families if each.name == "vllm:cache_config_info")
    tokens = int(info["num_gpu_blocks"]) * int(info["block_size"])
    assert int(info["kv_cache_size_tokens"]) == tokens
    assert float(info["kv_cache_max_concurrency"]) == tokens / 1024 >= 1


def test_a_response_with_one_choice_has_its_timings(server):
    timings = chat(server, LOOK, max_tokens=5, ignore_eos=True).metrics
    assert timings["mean_itl_ms"] == pytest.approx(timings["generation_time_ms"] / 4)
    busy_ms = timings["time_to_first_token_ms"] + timings["generation_time_ms"]
    assert timings["tokens_per_second"] == pytest.approx(5000 / busy_ms)
    assert timings["queue_time_ms"] > 0
    assert "metrics" not in chat(server, LOOK, max_tokens=1, n=2).model_extra

    body = {"input": "Hello", "max_output_tokens": 2}
    assert server.http.post("/v1/responses", json=body).json()["metrics"]["queue_time_ms"] > 0


def test_a_stream_has_its_timings_beside_its_usage(server):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *earlier, last = chat(
        server, HELLO, max_tokens=1, structured_outputs={"regex": "a+"}, **options
    )
    assert all("metrics" not in chunk.model_extra for chunk in earlier)
    assert last.metrics["time_to_first_content_token_ms"] == last.metrics["time_to_first_token_ms"]
    assert "mean_itl_ms" not in last.metrics


def test_a_load_balancer_gets_the_report_that_it_asks_for(server):
    def report(form):
        server.settle()
        headers = {"endpoint-load-metrics-format": form}
        reply = server.http.post("/v1/completions", json={"prompt": "Hello"}, headers=headers)
        assert reply.status_code == 200
        return reply.headers.get("endpoint-load-metrics")

    load = json.loads(report("JSON").removeprefix("JSON "))["named_metrics"]
    assert load.keys() == {"kv_cache_usage_perc", "num_requests_waiting"}
    assert load["num_requests_waiting"] == 0
    assert report("text").startswith("TEXT named_metrics.kv_cache_usage_perc=0.")
    assert report("BIN") is None


def test_metrics_come_in_the_format_asked_for(server):
    plain = server.http.get("/metrics")
    assert plain.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    asked = "application/openmetrics-text; version=1.0.0"
    reply = server.http.get("/metrics", headers={"Accept": asked})
    assert reply.headers["Content-Type"].startswith(asked)
    names = {family.name for family in openmetrics.text_string_to_metric_families(reply.text)}
    assert names > {"vllm:prompt_tokens", "vllm:request_prompt_tokens"}


def test_a_cleaner_of_tmpdir_breaks_nothing(server, answers, adapters, site, tmp_path):
    def clean():
        for folder in server.scratch.glob("lorgnette-*"):
            shutil.rmtree(folder, ignore_errors=True)

    original = shutil.copytree(adapters[1], tmp_path / "trained")
    clean()
    assert load(server, "c", original).status_code == 200
    shutil.rmtree(original)
    for _ in range(2):
        clean()
        assert said(server, model="c") == answers["b"]
    for file in server.scratch.rglob("*.safetensors"):
        file.unlink()
    assert said(server, model="c") == answers["b"]
    assert unload(server, "c").status_code == 200

    clean()
    assert said(server, ask("Look", f"{site}/a.png")) == answers[NAME]
    clean()
    refused = server.http.post("/v1/convert", files={"file": b"no page"})
    assert refused.status_code == 400  # The upload had to be saved for that.
    assert said(server, model="a") == answers["a"]


def test_default_adapter_and_resolver_folder(strict, llm, answers, adapters):
    assert said(strict) == answers["a"]
    (without_image,) = llm.chat(HELLO, SamplingParams(**GREEDY))
    assert said(strict, HELLO) == without_image.outputs[0].text
    assert said(strict, model=adapters[1].name) == answers["b"]
    assert [card.id for card in strict.openai.models.list()] == [NAME, adapters[1].name]
    for name in "missing", str(adapters[0]), f"../{adapters[0].parent.name}/{adapters[0].name}":
        with pytest.raises(openai.NotFoundError):
            said(strict, model=name)
    assert load(strict, "c", adapters[0]).status_code == 404


def test_load_replace_and_unload(server, answers, adapters, tmp_path):
    folder = shutil.copytree(adapters[0], tmp_path / "trained")
    (folder / "config.json").write_text("{}")  # Some trainers save one beside the adapter.
    assert load(server, "c", tmp_path / "missing").status_code == 404
    assert load(server, "c", tmp_path).status_code == 400
    assert load(server, "c", folder).text == "Success: LoRA adapter 'c' added successfully."

    shutil.copytree(adapters[1], folder, dirs_exist_ok=True)
    assert said(server, model="c") == answers["a"]
    for name, cause in [("c", "load_inplace"), ("alias", "base model"), ("d", "limits.adapters")]:
        refused = load(server, name, folder)
        assert refused.status_code == 400
        assert cause in refused.text
    assert load(server, "c", folder, load_inplace=True).status_code == 200
    assert said(server, model="c") == answers["b"]

    (folder / "adapter_model.safetensors").write_bytes(b"cut")
    refused = load(server, "c", folder, load_inplace=True)
    assert refused.status_code == 400
    assert str(server.scratch) not in refused.text
    assert said(server, model="c") == answers["b"]

    assert unload(server, "c").text == "Success: LoRA adapter 'c' removed successfully."
    assert unload(server, "c").status_code == 404
    assert unload(server, NAME).status_code == 400
    with pytest.raises(openai.NotFoundError):
        said(server, model="c")
