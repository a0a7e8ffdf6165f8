"""Every route uses the settings in the folder of the adapter that it is asked for."""

import io
import shutil

import pytest
from transformers import AutoProcessor

import tiny
from adapters import edit_json, rename_token
from lorgnette import LoRARequest, SamplingParams
from serving import NAME, Server, ask

pytestmark = pytest.mark.slow

IMAGE = tiny.picture(150, 100)
LOOK = ask("What is this?", IMAGE)


@pytest.fixture(scope="module")
def server(tiny_vlm):
    with Server(tiny_vlm, "--allow-runtime-lora-updating", "--max-model-len", 200) as server:
        yield server


def post(server, route, **body):
    response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def load(server, name, folder):
    body = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}
    return server.http.post("/v1/load_lora_adapter", json=body)


def test_the_private_copy_keeps_its_settings_on_every_route(
    server, tiny_vlm, llm, adapters, tmp_path
):
    folder = shutil.copytree(adapters[0], tmp_path / "tuned")
    processor = AutoProcessor.from_pretrained(tiny_vlm, do_image_splitting=False)
    processor.chat_template = tiny.TEMPLATE.replace("assistant:", "briefly:")
    processor.save_pretrained(folder)
    total = rename_token(folder, "<row_6_col_6>", "TOTAL")
    edit_json(folder / "generation_config.json", temperature=0, max_new_tokens=5)
    (expected,) = llm.chat(LOOK, lora_request=LoRARequest("tuned", 1, folder))
    assert load(server, "tuned", folder).status_code == 200
    assert "brings its own settings" in server.log
    shutil.rmtree(folder)

    chat = post(server, "/v1/chat/completions", model="tuned", messages=LOOK, return_token_ids=True)
    assert chat["prompt_token_ids"] == expected.prompt_token_ids
    assert chat["choices"][0]["token_ids"] == expected.outputs[0].token_ids
    assert chat["usage"]["completion_tokens"] == 5
    tokens = post(server, "/tokenize", model="tuned", messages=LOOK)["tokens"]
    assert tokens == expected.prompt_token_ids
    base_tokens = post(server, "/tokenize", model=NAME, messages=LOOK)["tokens"]
    assert base_tokens == llm.chat(LOOK, SamplingParams(max_tokens=1))[0].prompt_token_ids
    tiled = {"do_image_splitting": True}
    own = post(server, "/tokenize", model="tuned", messages=LOOK, mm_processor_kwargs=tiled)
    assert own["count"] == len(base_tokens) + len("briefly") - len("assistant")

    assert post(server, "/tokenize", model="tuned", prompt="TOTAL")["tokens"] == [total]
    assert post(server, "/detokenize", model="tuned", tokens=[total])["prompt"] == "TOTAL"
    forced = {"prompt": ["a", "b"], "allowed_token_ids": [total], "max_tokens": 2, "logprobs": 0}
    for choice in post(server, "/v1/completions", model="tuned", **forced)["choices"]:
        assert choice["text"] == "TOTALTOTAL"
        assert choice["logprobs"]["tokens"] == ["TOTAL", "TOTAL"]
    server.settle()


def test_convert_reads_pages_with_the_adapters_settings(server, adapters, tmp_path):
    file = io.BytesIO()
    IMAGE.save(file, "PNG")

    def markdown():
        response = server.http.post(
            "/v1/convert", data={"model": "pages"}, files={"file": ("a.png", file.getvalue())}
        )
        return response.raise_for_status().json()["markdown"]

    folder = shutil.copytree(adapters[0], tmp_path / "pages")
    load(server, "pages", folder).raise_for_status()
    with_all_tiles = markdown()
    edit_json(folder / "preprocessor_config.json", do_image_splitting=False)
    assert markdown() == with_all_tiles
    load(server, "pages", folder).raise_for_status()
    assert markdown() != with_all_tiles


def test_bad_settings_are_refused_at_loading(server, adapters, tmp_path):
    folder = shutil.copytree(adapters[0], tmp_path / "bad")
    edit_json(folder / "preprocessor_config.json", do_normalize=False)
    response = load(server, "bad", folder)
    assert response.status_code == 400
    assert "do_normalize" in response.text
    assert "bad" not in server.http.get("/v1/models").text.replace(str(tmp_path), "")


def test_the_resolver_finds_a_run_folder(tiny_vlm, llm, adapters, tmp_path):
    checkpoint = shutil.copytree(adapters[0], tmp_path / "run" / "checkpoint-5")
    (tmp_path / "unsaved" / "checkpoint-1").mkdir(parents=True)
    greedy = {"temperature": 0, "max_tokens": 4}
    lora = LoRARequest("run", 1, checkpoint)
    (expected,) = llm.chat(LOOK, SamplingParams(**greedy), lora_request=lora)
    with Server(tiny_vlm, env={"VLLM_LORA_RESOLVER_CACHE_DIR": str(tmp_path)}) as server:
        chat = post(server, "/v1/chat/completions", model="run", messages=LOOK, **greedy)
        missing = server.http.post("/v1/completions", json={"model": "unsaved", "prompt": "a"})
    assert chat["choices"][0]["message"]["content"] == expected.outputs[0].text
    assert missing.status_code == 404
    assert str(tmp_path) not in missing.text
