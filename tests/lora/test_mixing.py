"""Requests with different adapters in one batch, on the native path."""

import gc
import shutil
import weakref

import pytest

from adapters import make_adapter
from engine_harness import EngineHarness
from lorgnette import LLM, EngineArgs, LoRARequest, SamplingParams
from lorgnette.cli.main import main
from oracle import Oracle, conversation
from tiny import picture

PARAMS = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True, logprobs=1)
NO_CACHES = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
CONFIGS = {
    "tower": {"target_modules": r".*vision_model.*(_proj|fc\d|patch_embedding)"},
    "connector": {"target_modules": ["modality_projection.proj"], "r": 20},
    "decoder": {"target_modules": r".*text_model.*[qv]_proj"},
    "all": {"target_modules": "all-linear", "use_dora": True},
    "odd": {
        "target_modules": ["embed_tokens", "up_proj"],
        "modules_to_save": ["lm_head", "input_layernorm"],
    },
}
IMAGES = [[], [picture(90, 90, 1)], [picture(200, 30, 2), picture(90, 90, 1), picture(50, 120, 3)]]


@pytest.fixture(scope="module")
def folders(tiny_vlm, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    model = Oracle(tiny_vlm).model
    for seed, (name, config) in enumerate(CONFIGS.items()):
        make_adapter(model, root / name, seed, **config)
    return {name: root / name for name in CONFIGS}


def lora_request(folders, name):
    if name is None:
        return None
    return LoRARequest("one name for all", 1, folders[name])


def answers(llm, folders, cases):
    """The logprobs for each case, which is an adapter's name and an index into IMAGES."""
    loras = [lora_request(folders, name) for name, _ in cases]
    chats = [conversation("what is in the picture?", IMAGES[images]) for _, images in cases]
    outputs = llm.chat(chats, PARAMS, use_tqdm=False, lora_request=loras)
    assert [output.lora_request for output in outputs] == loras
    return {case: output.outputs[0].logprobs for case, output in zip(cases, outputs, strict=True)}


@pytest.fixture(scope="module")
def solo(tiny_vlm, folders):
    llm = LLM(tiny_vlm, enforce_eager=True, **NO_CACHES)
    cases = [(name, images) for images in (1, 0, 2) for name in (None, *CONFIGS)]
    by_case = {case: answers(llm, folders, [case])[case] for case in cases}
    assert len({str(by_case[name, 1]) for name in (None, *CONFIGS)}) == 6
    assert by_case["tower", 0] == by_case[None, 0]
    assert by_case["decoder", 0] != by_case[None, 0]
    return by_case


def count(llm, name):
    return next(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")


@pytest.mark.parametrize(
    "options",
    [
        {"enable_lora": True, "enable_tower_connector_lora": True},
        {"max_loras": 2, "max_cpu_loras": 2},
        {"mm_processor_cache_gb": 0, "max_num_batched_tokens": 23},
        {"kv_cache_memory_bytes": 256 * 512},
    ],
)
def test_each_request_gets_its_solo_answer(tiny_vlm, folders, solo, options):
    llm = LLM(tiny_vlm, **options)
    assert answers(llm, folders, list(solo)) == solo
    assert (count(llm, "num_preemptions") > 0) == ("kv_cache_memory_bytes" in options)


def test_new_weights_behind_a_name_never_meet_old_cache_entries(tiny_vlm, folders, solo, tmp_path):
    llm = LLM(tiny_vlm)
    for name in "tower", "connector", "decoder", "tower":
        shutil.copytree(folders[name], tmp_path, dirs_exist_ok=True)
        assert answers(llm, {"x": tmp_path}, [("x", 1)])["x", 1] == solo[name, 1]


def test_decoder_adapters_share_encoded_images(tiny_vlm, folders):
    llm = LLM(tiny_vlm)
    for name, encoded in (None, 5), ("decoder", 5), ("odd", 5), ("tower", 10):
        answers(llm, folders, [(name, 1)])
        assert count(llm, "mm_cache_queries") - count(llm, "mm_cache_hits") == encoded


def test_the_default_applies_to_images_unless_an_adapter_is_named(tiny_vlm, folders, solo, caplog):
    llm = LLM(tiny_vlm, default_mm_loras={"image": folders["all"]})
    assert "12 in the tower, 1 in the connector, 14 in the language model" in caplog.text
    by_case = answers(llm, folders, [(None, 1), (None, 0), ("tower", 1)])
    assert list(by_case.values()) == [solo["all", 1], solo[None, 0], solo["tower", 1]]


def test_requests_run_on_while_an_adapter_loads_and_keep_the_weights_they_came_with(
    tiny_vlm, folders, solo, tmp_path, monkeypatch
):
    monkeypatch.setattr("lorgnette.lora.store._SLICE_SECONDS", 0)  # a module a step
    harness = EngineHarness(EngineArgs(tiny_vlm))
    chat = conversation("what is in the picture?")
    lora = LoRARequest("x", 1, shutil.copytree(folders["all"], tmp_path / "x"))
    for name, adapter in ("adapted", lora), ("leaves", lora), ("base", None):
        harness.engine.add(harness.chat_request(name, chat, PARAMS, adapter))
    shutil.rmtree(lora.path)
    assert harness.engine.abort("leaves").outputs[0].finish_reason == "abort"
    outputs = harness.engine.run([])
    assert next(outputs).outputs[0].logprobs == solo[None, 0]
    assert len(harness.engine.adapters) == 0
    assert next(outputs).outputs[0].logprobs == solo["all", 0]


def test_an_adapter_that_fails_to_load_fails_its_request_alone(tiny_vlm, tmp_path):
    harness = EngineHarness(EngineArgs(tiny_vlm))
    loras = {"bad": LoRARequest("x", 1, tmp_path), "good": None}
    requests = [
        harness.chat_request(name, conversation("a"), PARAMS, loras[name]) for name in loras
    ]
    outputs = harness.engine.run(requests)
    assert [output.outputs[0].finish_reason for output in outputs] == ["error", "length"]


def test_tokens_that_only_the_adapter_knows_are_refused_until_its_tokenizer_is_used(
    tiny_vlm, folders, tmp_path
):
    lora = LoRARequest("x", 1, shutil.copytree(folders["tower"], tmp_path / "x"))
    tokenizer = Oracle(tiny_vlm).processor.tokenizer
    tokenizer.add_tokens(["<total>"])
    tokenizer.save_pretrained(lora.path)
    with pytest.raises(ValueError, match=r"'<total>'.*tokenizer="):
        LLM(tiny_vlm).generate("a", lora_request=lora)
    assert LLM(tiny_vlm, tokenizer=lora.path).generate("a", lora_request=lora)[0].finished


def test_the_least_recently_used_adapter_is_freed(tiny_vlm, folders):
    llm = LLM(tiny_vlm, max_loras=1, max_cpu_loras=2)
    store = llm._engine.adapters
    held = {}
    for name in "tower", "decoder", "tower", "all":
        answers(llm, folders, [(name, 0)])
        held.setdefault(name, weakref.ref(store.load([folders[name]])))
    gc.collect()
    assert [name for name, adapter in held.items() if adapter()] == ["tower", "all"]


def test_an_adapter_counts_as_in_use_once_at_every_stage(tiny_vlm, folders):
    harness = EngineHarness(EngineArgs(tiny_vlm))
    engine = harness.engine
    messages = [{"role": "user", "content": "Hello"}]
    engine.add(harness.chat_request("a", messages, PARAMS, lora_request(folders, "decoder")))
    while engine.busy:
        assert engine.metrics()["adapters_in_use"] == 1
        engine.step()
    assert engine.metrics()["adapters_in_use"] == 0


def test_convert_takes_an_adapter(tiny_vlm, folders, tmp_path, capfdbinary):
    picture(90, 90).save(tmp_path / "page.png")
    printed = []
    for flags in [], ["--lora", str(folders["tower"])]:
        main(["convert", str(tmp_path / "page.png"), "--model", str(tiny_vlm), *flags])
        printed.append(capfdbinary.readouterr().out)
    assert all(printed) and printed[0] != printed[1]
