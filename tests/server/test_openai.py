import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import jsonschema
import openai
import pytest

from examples.make_page import pdf, text
from lorgnette import LLM, SamplingParams, __version__
from lorgnette.cli.main import main
from lorgnette.lora.request import LoRARequest
from serving import NAME, Server, ask, make_adapters
from tiny import picture

pytestmark = pytest.mark.filterwarnings(
    "ignore:deprecated$"
)  # the client says so of /v1/completions

PICTURE = picture(100, 80)
HELLO, LOOK = ask("Hello"), ask("Look", PICTURE)
GREEDY = {"temperature": 0, "max_tokens": 12}
SEEDED = {"seed": 3, "n": 3, "top_p": 0.9, "frequency_penalty": 0.5, "max_tokens": 12}
CONTEXT = 128  # of the second server
SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["bill", "letter"]}, "paid": {"type": "boolean"}},
    "required": ["kind", "paid"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def adapters(tiny_vlm, tmp_path_factory):
    return make_adapters(tiny_vlm, tmp_path_factory.mktemp("adapters"), 2)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    PICTURE.save(folder / "a.png")
    (folder / "a.pdf").write_bytes(
        pdf(*(text(5, 10, word, size=30) for word in ("one", "two", "three")), size=(200, 40))
    )
    return folder


@pytest.fixture(scope="module")
def site(files):
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=files)
    ) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


@pytest.fixture(scope="module")
def server(tiny_vlm, adapters, files):
    flags = [
        "--served-model-name", NAME, "alias", "--lora-modules", f"a={adapters[0]}", f"b={adapters[1]}",
        "--allowed-media-domains", "127.0.0.1", "--allowed-local-media-path", files, "--enable-prompt-tokens-details",
        "--allow-runtime-lora-updating", "--limits.adapters", 3, "--limits.prompts", 3,
    ]  # fmt: skip
    with Server(tiny_vlm, *flags, key="secret", env={"HF_HUB_OFFLINE": "1"}) as server:
        yield server
        server.settle()


@pytest.fixture(scope="module")
def second(tiny_vlm, adapters):
    """Allows nothing, and has defaults of its own."""
    flags = [
        "--default-mm-loras.image", adapters[0], "--max-model-len", CONTEXT,
        "--override-generation-config", '{"temperature": 0, "max_new_tokens": 20}',
    ]  # fmt: skip
    with Server(
        tiny_vlm, *flags, env={"VLLM_LORA_RESOLVER_CACHE_DIR": str(adapters[0].parent)}
    ) as server:
        yield server
        server.settle()


@pytest.fixture(scope="module")
def llm(tiny_vlm):
    return LLM(tiny_vlm)


@pytest.fixture(scope="module")
def loras(adapters):
    return {
        NAME: None,
        "a": LoRARequest("a", 1, str(adapters[0])),
        "b": LoRARequest("b", 2, str(adapters[1])),
    }


@pytest.fixture(scope="module")
def answers(llm, loras):
    """To LOOK, by model."""
    outputs = llm.chat([LOOK] * 3, SamplingParams(**GREEDY), lora_request=list(loras.values()))
    texts = [each.outputs[0].text for each in outputs]
    assert len(set(texts)) == 3
    return dict(zip(loras, texts, strict=True))


def chat(server, messages=HELLO, model=NAME, stream=False, **fields):
    return server.openai.chat.completions.create(
        model=model, messages=messages, stream=stream, extra_body=fields
    )


def complete(server, prompt="Hello", model=NAME, stream=False, **fields):
    return server.openai.completions.create(
        model=model, prompt=prompt, stream=stream, extra_body=fields
    )


def said(server, messages=LOOK, model=NAME, **fields):
    return chat(server, messages, model, **GREEDY | fields).choices[0].message.content


@pytest.mark.parametrize("options", [GREEDY, SEEDED])
@pytest.mark.parametrize("model", [NAME, "a", "b"])
def test_chat_equals_the_python_api(server, llm, loras, model, options):
    (expected,) = llm.chat(LOOK, SamplingParams(**options), lora_request=loras[model])
    reply = chat(server, LOOK, model, return_token_ids=True, **options)
    assert (reply.object, reply.model, reply.prompt_token_ids) == (
        "chat.completion",
        model,
        expected.prompt_token_ids,
    )
    assert [
        (c.index, c.message.role, c.message.content, c.token_ids, c.finish_reason)
        for c in reply.choices
    ] == [
        (each.index, "assistant", each.text, each.token_ids, each.finish_reason)
        for each in expected.outputs
    ]
    read, written = (
        len(expected.prompt_token_ids),
        sum(len(each.token_ids) for each in expected.outputs),
    )
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (
        read,
        written,
        read + written,
    )


def test_a_prediction_saves_steps_and_changes_nothing(server):
    options = {"seed": 1, "max_tokens": 100, "guided_regex": "[a-z]{200}"}
    text = chat(server, **options).choices[0].message.content
    for content in text, [{"type": "text", "text": text[:30]}, {"type": "text", "text": text[30:]}]:
        before = server.metrics()["vllm:spec_decode_num_accepted_tokens_total"]
        reply = chat(server, prediction={"type": "content", "content": content}, **options)
        assert reply.choices[0].message.content == text
        assert server.metrics()["vllm:spec_decode_num_accepted_tokens_total"] > before + 50
    with pytest.raises(openai.BadRequestError, match="prediction has"):
        chat(server, prediction={"type": "content", "content": "x" * (2**18 + 1)})


@pytest.mark.parametrize("options", [GREEDY, SEEDED])
@pytest.mark.parametrize("prompt", [["One", "Two", "Three"], [[5, 6], [7]]])
def test_several_prompts_equal_the_python_api(server, llm, loras, prompt, options):
    expected = llm.generate(prompt, SamplingParams(**options), lora_request=loras["a"])
    reply = complete(server, prompt, "a", **options)
    texts = [each.text for output in expected for each in output.outputs]
    assert [(each.index, each.text) for each in reply.choices] == list(enumerate(texts))
    assert reply.usage.prompt_tokens == sum(len(each.prompt_token_ids) for each in expected)
    assert complete(server, prompt[0], "a", **options).choices[0].text == texts[0]


def test_seeds(server):
    one, same, other, *unseeded = (
        said(server, temperature=1, seed=seed) for seed in (1, 1, 2, None, None)
    )
    assert one == same
    assert len({one, other, *unseeded}) == 4


def test_image_urls_need_their_flags(server, second, answers, site, files):
    for url in f"{site}/a.png", (files / "a.png").as_uri():
        assert said(server, ask("Look", url)) == answers[NAME]
        with pytest.raises(openai.BadRequestError, match=r"allowed.(local.)?media"):
            said(second, ask("Look", url))
    with pytest.raises(openai.BadRequestError, match="404"):
        said(server, ask("Look", f"{site}/missing.png"))


def test_chat_logprobs(server, llm):
    expected = llm.chat(HELLO, SamplingParams(**GREEDY, logprobs=3))[0].outputs[0]
    rows = chat(server, **GREEDY, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    for row, token, wanted in zip(rows, expected.token_ids, expected.logprobs, strict=True):
        assert row.logprob == wanted[token].logprob
        assert [each.logprob for each in row.top_logprobs] == sorted(
            (e.logprob for e in wanted.values()), reverse=True
        )
    rows = chat(server, guided_choice=["镜🙂"], logprobs=True).choices[0].logprobs.content
    assert b"".join(bytes(row.bytes) for row in rows).startswith("镜🙂".encode())
    assert not any(row.top_logprobs for row in rows)


def test_echo_scores_the_prompt(server, llm):
    (expected,) = llm.generate("the cat", SamplingParams(**GREEDY, prompt_logprobs=1))
    ids = expected.prompt_token_ids
    scores = [
        row and row[token].logprob for token, row in zip(ids, expected.prompt_logprobs, strict=True)
    ]
    for prompt in "the cat", ids:
        reply = complete(server, prompt, echo=True, max_tokens=0, logprobs=1)
        (choice,) = reply.choices
        assert (choice.text, choice.logprobs.token_logprobs, reply.usage.completion_tokens) == (
            "the cat",
            scores,
            0,
        )
        assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (
            ["the", *" cat"],
            [0, 3, 4, 5, 6],
        )
    whole = complete(server, "the cat", echo=True, logprobs=1, **GREEDY).choices[0]
    parts = [
        each.choices[0]
        for each in complete(server, "the cat", stream=True, echo=True, logprobs=1, **GREEDY)
    ]
    assert (
        "".join(each.text for each in parts) == whole.text == "the cat" + expected.outputs[0].text
    )
    for name in "token_logprobs", "text_offset":
        assert [value for each in parts for value in getattr(each.logprobs, name)] == getattr(
            whole.logprobs, name
        )
    begun, options = (
        [*HELLO, {"role": "assistant", "content": "Well"}],
        {"continue_final_message": True},
    )
    assert said(server, begun, echo=True, **options) == "Well" + said(server, begun, **options)


def test_cached_tokens(server, second):
    replies = [chat(server, ask("long " * 30), max_tokens=1, cache_salt=salt) for salt in "xxy"]
    cached = [each.usage.prompt_tokens_details.cached_tokens for each in replies]
    assert cached[0] == cached[2] == 0 < cached[1] < replies[1].usage.prompt_tokens
    assert chat(second).usage.prompt_tokens_details is None


def test_defaults_of_max_tokens(server, second, llm):
    def written(call, *arguments, **fields):
        return call(*arguments, ignore_eos=True, **fields).usage.completion_tokens

    assert chat(server, ask("x" * 950), ignore_eos=True).usage.total_tokens == 1024
    assert written(complete, server, [5] * 1000, max_tokens=None) == 24
    assert written(complete, server) == 16
    assert written(chat, server, max_tokens=9, max_completion_tokens=3) == 3
    assert written(chat, second) == written(complete, second) == 20
    assert written(complete, second, [5] * (CONTEXT - 4)) == 4
    assert (
        complete(second).choices[0].text
        == llm.generate("Hello", SamplingParams(temperature=0, max_tokens=20))[0].outputs[0].text
    )
    with pytest.raises(openai.BadRequestError, match="max_model_len"):
        complete(second, [5] * (CONTEXT - 4), max_tokens=5)


@pytest.mark.parametrize(
    ("call", "fields", "message"),
    [
        (complete, {"prompt": ["a"] * 4}, "limits.prompts"),
        (complete, {"prompt": [[5], [10**6]]}, "Prompt 2"),
        (complete, {"prompt": []}, "(?i)prompt"),
        (complete, {"best_of": 2}, "best_of"),
        (chat, {"temperature": "hot"}, "temperature"),
        (chat, {"tools": [{"type": "function"}]}, "tools"),
        (chat, {"top_logprobs": 2}, "top_logprobs"),
        (chat, {"logprobs": True, "top_logprobs": 21}, "max_logprobs"),
        (chat, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (chat, {"guided_regex": "a", "guided_choice": ["a"]}, "one"),
        (chat, {"response_format": {"type": "json_schema"}}, "schema"),
        (chat, {"guided_regex": "(", "stream": True}, "regex"),
    ],
)
def test_refusals(server, call, fields, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        call(server, **fields)
    assert caught.value.response.json()["error"]["code"] == 400
    assert caught.value.type == "BadRequestError"


def test_models(server, answers, tiny_vlm, adapters):
    assert [
        (each.id, each.root, each.parent, each.max_model_len)
        for each in server.openai.models.list()
    ] == [
        (NAME, str(tiny_vlm), None, 1024),
        ("alias", str(tiny_vlm), None, 1024),
        ("a", str(adapters[0]), NAME, 1024),
        ("b", str(adapters[1]), NAME, 1024),
    ]
    assert said(server, model="alias", unheard_of=1) == said(server, model=None) == answers[NAME]
    with pytest.raises(openai.NotFoundError, match="alias"):
        said(server, model="c")


def test_tokens_health_and_version(server, llm):
    post = partial(server.openai.post, cast_to=object)
    ids = llm.get_tokenizer().encode(words := "the 镜<|end|>")
    reply = post(f"{server.url}/tokenize", body={"prompt": words})
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (ids, len(ids), 1024)
    assert post(f"{server.url}/detokenize", body={"tokens": ids}) == {"prompt": words}
    expected = llm.chat(LOOK, SamplingParams(max_tokens=1))[0].prompt_token_ids
    assert post(f"{server.url}/tokenize", body={"messages": LOOK})["tokens"] == expected
    for route, body in (
        ("tokenize", {}),
        ("detokenize", {"tokens": [-1]}),
        ("detokenize", {"tokens": [10**6]}),
    ):
        assert server.http.post(route, json=body).status_code == 400
    assert [server.http.get(route).status_code for route in ("/health", "/ping")] == [200, 200]
    assert server.http.get("/version").json() == {"version": __version__}


def test_metrics(server):
    server.settle()
    before = server.metrics()
    usage = chat(server, LOOK, n=2, max_tokens=5, ignore_eos=True).usage
    server.settle()
    grown = {
        name.removeprefix("vllm:"): value - before.get(name, 0)
        for name, value in server.metrics().items()
    }
    assert [
        grown[f"{name}_total"] for name in ("prompt_tokens", "generation_tokens", "request_success")
    ] == [
        usage.prompt_tokens,
        10,
        2,
    ]
    for name in (
        "time_to_first_token",
        "e2e_request_latency",
        "request_queue_time",
        "request_prefill_time",
        "request_decode_time",
    ):
        assert grown[f"{name}_seconds_count"] == 1
        assert grown[f"{name}_seconds_sum"] > 0
    assert grown["prefix_cache_queries_total"] > 0
    page = server.http.get("/metrics").text
    for name in (
        "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "num_preemptions_total",
        "prefix_cache_hits_total", "mm_cache_queries_total", "mm_cache_hits_total", "inter_token_latency_seconds_count",
        "spec_decode_num_draft_tokens_total", "spec_decode_num_accepted_tokens_total",
    ):  # fmt: skip
        assert f'\nvllm:{name}{{engine="0",model_name="{NAME}"}} ' in page
    assert 'finished_reason="length"' in page
    assert (
        'vllm:lora_requests_info{max_lora="8",running_lora_adapters="",waiting_lora_adapters=""}'
        in page
    )


def test_default_adapter_and_resolver_folder(second, llm, answers, adapters):
    assert said(second) == answers["a"]
    assert said(second, HELLO) == llm.chat(HELLO, SamplingParams(**GREEDY))[0].outputs[0].text
    assert said(second, model=adapters[1].name) == answers["b"]
    assert [each.id for each in second.openai.models.list()] == [NAME, adapters[1].name]
    for name in "missing", str(adapters[0]), f"../{adapters[0].parent.name}/{adapters[0].name}":
        with pytest.raises(openai.NotFoundError):
            said(second, model=name)
    body = {"lora_name": "c", "lora_path": str(adapters[0])}
    assert second.http.post("/v1/load_lora_adapter", json=body).status_code == 404


def test_load_replace_and_unload(server, answers, adapters, tmp_path):
    def load(name, path, **more):
        return server.http.post(
            "/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path), **more}
        )

    def unload(name):
        return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name})

    folder = shutil.copytree(adapters[0], tmp_path / "trained")
    (folder / "config.json").write_text("{}")  # some trainers save one beside the adapter
    assert [load("c", tmp_path / "missing").status_code, load("c", tmp_path).status_code] == [
        404,
        400,
    ]
    assert load("c", folder).text == "Success: LoRA adapter 'c' added successfully."
    shutil.copytree(adapters[1], folder, dirs_exist_ok=True)
    assert said(server, model="c") == answers["a"]
    for name, message in ("c", "load_inplace"), ("alias", "base model"), ("d", "limits.adapters"):
        reply = load(name, folder)
        assert (reply.status_code, message in reply.text) == (400, True)
    assert load("c", folder, load_inplace=True).status_code == 200
    assert said(server, model="c") == answers["b"]
    (folder / "adapter_model.safetensors").write_bytes(b"cut")
    reply = load("c", folder, load_inplace=True)
    assert (reply.status_code, str(server.scratch) in reply.text) == (400, False)
    assert said(server, model="c") == answers["b"]
    assert unload("c").text == "Success: LoRA adapter 'c' removed successfully."
    assert [unload("c").status_code, unload(NAME).status_code] == [404, 400]
    with pytest.raises(openai.NotFoundError):
        said(server, model="c")


def test_constrained_and_free_requests_share_a_batch(server, answers):
    def valid(answer):
        return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(answer))

    forms = [
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": SCHEMA},
                }
            },
            valid,
        ),
        ({"guided_json": json.dumps(SCHEMA)}, valid),
        ({"structured_outputs": {"json": SCHEMA}}, valid),
        ({"response_format": {"type": "json_object"}, "max_tokens": 4}, re.compile(r"\s*\{").match),
        ({"guided_regex": r"[0-9]{3}-[a-f]{2}"}, re.compile(r"[0-9]{3}-[a-f]{2}").fullmatch),
        ({"guided_choice": ["yes", "no"]}, {"yes", "no"}.__contains__),
        ({"guided_grammar": 'root ::= "a" ("b" | "c")'}, {"ab", "ac"}.__contains__),
    ]
    cases = [
        (model, {"max_tokens": None} | fields, check)
        for fields, check in forms
        for model in answers
    ]
    for place, (model, answer) in enumerate(answers.items()):
        cases.insert(7 * place, (model, {}, answer.__eq__))
    with ThreadPoolExecutor(len(cases)) as pool:
        results = pool.map(lambda case: said(server, model=case[0], **case[1]), cases)
    for (model, fields, check), result in zip(cases, results, strict=True):
        assert check(result), (model, fields, result)


def streamed(call, server, **fields):
    """The plain reply's choices and texts, once the stream is known to agree with them."""
    whole = call(server, **fields)
    *chunks, last = call(server, stream=True, stream_options={"include_usage": True}, **fields)
    assert (last.choices, last.usage.completion_tokens) == ([], whole.usage.completion_tokens)
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert {(each.id, each.object) for each in chunks} == {
        (last.id, "chat.completion.chunk" if call is chat else "text_completion")
    }
    results = []
    for choice in whole.choices:
        parts = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        joined = "".join(each.delta.content if call is chat else each.text for each in parts)
        assert joined == (choice.message.content if call is chat else choice.text)
        assert [each.finish_reason for each in parts] == [None] * (len(parts) - 1) + [
            choice.finish_reason
        ]
        assert parts[-1].stop_reason == choice.stop_reason
        assert call is complete or parts[0].delta.role == "assistant"
        results.append((joined, choice.finish_reason, choice.stop_reason))
    return results


@pytest.mark.parametrize("call", [chat, complete])
def test_streams_split_no_character(server, call):
    words = "镜头 👩‍🔬 é\u2028。" * 3
    assert (
        streamed(call, server, guided_choice=[words], n=2, max_tokens=200)
        == [(words, "stop", None)] * 2
    )


@pytest.mark.parametrize("call", [chat, complete])
@pytest.mark.parametrize("included", [False, True])
def test_stop_strings_across_tokens(server, llm, call, included):
    # Drawn from their bytes, these characters come whole now and then.
    fields = {
        "allowed_token_ids": llm.get_tokenizer().encode("中a"),
        "temperature": 2,
        "seed": 1,
        "max_tokens": 500,
    }
    ((whole, *_),) = streamed(call, server, **fields)
    stop = re.search(r".中.", whole[1:])[0]
    end = whole.index(stop) + included * len(stop)
    fields |= {"stop": ["never", stop], "include_stop_str_in_output": included}
    assert streamed(call, server, **fields) == [(whole[:end], "stop", stop)]


def convert(server, content, **fields):
    return server.http.post("/v1/convert", files={"file": ("upload.bin", content)}, data=fields)


@pytest.mark.parametrize(("name", "model", "pages"), [("a.pdf", NAME, [1, 3]), ("a.png", "a", [1])])
def test_convert_equals_the_command(server, tiny_vlm, loras, files, capsys, name, model, pages):
    fields, content = (
        {"model": model, "pages": ",".join(map(str, pages))},
        (files / name).read_bytes(),
    )
    lora = ["--lora", loras[model].path] if loras[model] else []
    main(
        ["convert", str(files / name), "--model", str(tiny_vlm), "--pages", fields["pages"], *lora]
    )
    whole = convert(server, content, **fields).json()
    assert whole["markdown"] == capsys.readouterr().out
    assert [each["page"] for each in whole["pages"] if each["markdown"]] == pages
    *lines, done, _ = convert(server, content, stream=True, preview=True, **fields).text.split(
        "\n\n"
    )
    first, *events = (json.loads(line.removeprefix("data: ")) for line in lines)
    assert (first, done) == ({"type": "document", "model": model, "pages": pages}, "data: [DONE]")
    page_events = [each for each in events if each["type"] == "page"]
    pieces = [event.pop("markdown_with_problems") for event in page_events]
    assert "\n\n".join(pieces) + "\n" == whole["markdown"]
    assert all(event.pop("html").startswith("<") for event in page_events)
    assert page_events == [{"type": "page"} | each for each in whole["pages"]]
    assert sorted(each["page"] for each in events if each["type"] == "image") == pages


def test_convert_names_what_is_wrong_and_no_path(server, files):
    good = (files / "a.pdf").read_bytes()
    for content, fields, status, message in [
        (b"", {}, 400, "empty"),
        (b"words", {}, 400, "file"),
        (good[:60], {"stream": True}, 400, "PDF"),
        (good, {"pages": "4"}, 400, "no page 4"),
        (good, {"pages": "x"}, 400, "pages"),
        (good, {"format": "html"}, 400, "format"),
        (good, {"model": "c"}, 404, "does not exist"),
        ((files / "a.png").read_bytes()[:-900], {}, 200, "<!-- lorgnette: page 1"),
    ]:
        reply = convert(server, content, **fields)
        assert (reply.status_code, message in reply.text) == (status, True), reply.text
        assert str(server.scratch) not in reply.text
        assert "--" not in reply.text.replace("<!--", "").replace("-->", "")
