"""The settings that a trainer saved beside an adapter apply to its requests, and to no others."""

import asyncio
import json
import logging
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoProcessor

import tiny
from adapters import edit_json, make_adapter, rename_token
from engine_harness import EngineHarness
from lorgnette import LLM, AsyncLLMEngine, EngineArgs, LoRARequest, SamplingParams, convert
from lorgnette.cli.main import main
from lorgnette.core.prompt import Prompt
from lorgnette.core.request import AdapterVocabulary, Request
from lorgnette.documents.fingerprint import fingerprint
from lorgnette.documents.options import ConvertOptions, engine_args
from lorgnette.inputs.frontend import Frontend
from lorgnette.inputs.raw_request import RawRequest
from lorgnette.process.tokenizer_slots import TokenizerReceiver, TokenizerSender
from lorgnette.sampling_params import StructuredOutputsParams
from mock_hub import MockHub
from oracle import Oracle, conversation

TEXT = "what is in the picture?"
IMAGE = tiny.picture(150, 100)
LOOK = conversation(TEXT, [IMAGE])
HELLO = conversation("Hello")
GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=0)
ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": 64}}
TERSE = tiny.TEMPLATE.replace("assistant:", "briefly:")
SPARE_TOKEN = "<row_6_col_6>"  # The tiny model's images never have that many tiles.


@pytest.fixture(scope="module")
def trained(tiny_vlm, tmp_path_factory):
    """A folder with an adapter alone, and PEFT's model. Its tower is the base model's."""
    folder = tmp_path_factory.mktemp("bare")
    model = make_adapter(Oracle(tiny_vlm).model, folder, target_modules=r".*text_model.*_proj")
    return folder, model


@pytest.fixture(scope="module")
def llm(tiny_vlm):
    return LLM(tiny_vlm, dtype="float32")


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "tuned")


@pytest.fixture
def lora(folder):
    return LoRARequest("tuned", 1, folder)


def save_processor(model, folder, template=None, **image_settings):
    processor = AutoProcessor.from_pretrained(model, **image_settings)
    processor.chat_template = template or processor.chat_template
    processor.save_pretrained(folder)
    return processor


def ask(llm, messages, lora, params=GREEDY, **options):
    (output,) = llm.chat(messages, params, use_tqdm=False, lora_request=lora, **options)
    return output


def image_tokens(llm, output):
    return output.prompt_token_ids.count(llm.get_tokenizer().convert_tokens_to_ids("<image>"))


def assert_answers_as(output, oracle):
    inputs = oracle.inputs(TEXT, [IMAGE])
    tokens, logits = oracle.answer(inputs, GREEDY.max_tokens)
    answer = output.outputs[0]
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
    assert answer.token_ids == tokens
    logprobs = [row[token].logprob for row, token in zip(answer.logprobs, tokens, strict=True)]
    expected = logits.log_softmax(1).max(1).values
    torch.testing.assert_close(torch.tensor(logprobs), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    "settings",
    [
        ONE_TILE,
        {"image_mean": [0.2, 0.4, 0.7], "image_std": [0.3, 0.6, 0.2]},
        {"resample": 0},
        {"template": TERSE},
    ],
    ids=["one tile", "normalization", "resampling", "template"],
)
def test_the_folder_alone_gives_pefts_answer_beside_other_requests(
    tiny_vlm, llm, trained, folder, lora, settings
):
    """The bare adapter has the same weights, so only the settings keep their caches apart."""
    save_processor(tiny_vlm, folder, **settings)
    loras = [None, LoRARequest("bare", 2, trained[0]), lora]
    ask(llm, LOOK, loras[1])
    base, bare, tuned = llm.chat([LOOK] * 3, GREEDY, use_tqdm=False, lora_request=loras)

    oracle = Oracle(tiny_vlm)
    assert_answers_as(base, oracle)
    oracle.model = trained[1]
    assert_answers_as(bare, oracle)
    oracle.processor = AutoProcessor.from_pretrained(folder)
    assert_answers_as(tuned, oracle)
    assert tuned.outputs[0].logprobs != bare.outputs[0].logprobs
    assert image_tokens(llm, base) == 20
    assert image_tokens(llm, tuned) == (4 if settings is ONE_TILE else 20)


def test_a_requests_own_settings_win(tiny_vlm, llm, folder, lora):
    save_processor(tiny_vlm, folder, TERSE, do_image_splitting=False)
    options = {"mm_processor_kwargs": {"do_image_splitting": True}, "chat_template": tiny.TEMPLATE}
    assert ask(llm, LOOK, lora, **options).prompt_token_ids == ask(llm, LOOK, None).prompt_token_ids


def test_the_engines_options_win(tiny_vlm, folder, lora, caplog):
    save_processor(tiny_vlm, folder, TERSE, do_image_splitting=False)
    rename_token(folder, SPARE_TOKEN, "Hello")
    edit_json(folder / "generation_config.json", max_new_tokens=2, eos_token_id=list(range(128)))
    options = {
        "mm_processor_kwargs": {"do_image_splitting": True},
        "chat_template": tiny.TEMPLATE,
        "tokenizer": str(tiny_vlm),
        "override_generation_config": {"max_new_tokens": 5},
        "hf_overrides": {"eos_token_id": 0},
    }
    frontend = Frontend(EngineArgs(tiny_vlm, **options))
    assert frontend.reader_for(lora, has_images=True) is frontend.reader
    for option in options:
        assert f"the option {option} wins" in caplog.text


def test_the_default_adapters_settings_apply_only_to_requests_with_images(tiny_vlm, llm, folder):
    save_processor(tiny_vlm, folder, TERSE, **ONE_TILE)
    with_default = LLM(tiny_vlm, default_mm_loras={"image": str(folder)})
    look, hello = with_default.chat([LOOK, HELLO], GREEDY, use_tqdm=False)
    assert look.prompt.endswith("briefly:")
    assert hello.prompt.endswith("assistant:")
    raw = {"prompt": "<image>", "multi_modal_data": {"image": IMAGE}}
    (output,) = with_default.generate(raw, GREEDY, use_tqdm=False)
    assert image_tokens(llm, look) == image_tokens(llm, output) == 4
    with pytest.raises(ValueError, match="as lists"):
        ask(with_default, [{"role": "user", "content": iter(["Hello"])}], None)


def test_embeddings_are_made_with_the_adapters_settings(tiny_vlm, llm, folder, lora):
    save_processor(tiny_vlm, folder, **ONE_TILE)
    own = llm.encode_images(IMAGE, lora_request=lora)
    assert len(own[0].tensor) == 4
    answer = ask(llm, conversation(TEXT, own), lora).outputs[0]
    assert answer.token_ids == ask(llm, LOOK, lora).outputs[0].token_ids
    with pytest.raises(ValueError, match="other image processor settings"):
        ask(llm, conversation(TEXT, llm.encode_images(IMAGE)), lora)


def test_tools_need_a_place_in_the_adapters_template(llm, folder, lora):
    tools = [{"name": "add"}]
    (folder / "chat_template.jinja").write_text("{{ tools[0].name }}" + tiny.TEMPLATE)
    assert ask(llm, HELLO, lora, tools=tools).prompt.startswith("add")
    with pytest.raises(ValueError, match="no place for tools"):
        ask(llm, HELLO, None, tools=tools)


def test_the_generation_config_gives_defaults_and_stop_tokens(llm, folder, lora):
    tokens = ask(llm, HELLO, lora).outputs[0].token_ids
    edit_json(folder / "generation_config.json", do_sample=False, max_new_tokens=3)
    assert ask(llm, HELLO, lora, params=None).outputs[0].token_ids == tokens[:3]
    assert ask(llm, HELLO, lora).outputs[0].token_ids == tokens

    edit_json(folder / "generation_config.json", eos_token_id=[tokens[0]])
    forced = SamplingParams(max_tokens=3, allowed_token_ids=tokens[:1])
    tuned, base = llm.chat([HELLO] * 2, forced, use_tqdm=False, lora_request=[lora, None])
    assert (tuned.outputs[0].token_ids, tuned.outputs[0].finish_reason) == (tokens[:1], "stop")
    assert base.outputs[0].finish_reason == "length"
    choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["\n"]))
    assert ask(llm, HELLO, lora, choice).outputs[0].token_ids[-1] == tokens[0]


def test_the_tokenizers_end_token_stops_an_answer(llm, folder, lora):
    edit_json(folder / "tokenizer_config.json", eos_token="<|turn|>")
    turn = llm.get_tokenizer().convert_tokens_to_ids("<|turn|>")
    forced = SamplingParams(max_tokens=3, allowed_token_ids=[turn])
    assert ask(llm, HELLO, lora, forced).outputs[0].token_ids == [turn]
    assert llm.get_tokenizer(lora).eos_token_id == turn


def test_the_tokenizer_encodes_decodes_and_spells_bad_words(tiny_vlm, llm, folder, lora):
    save_processor(tiny_vlm, folder)
    total = rename_token(folder, SPARE_TOKEN, "TOTAL")
    forced = SamplingParams(max_tokens=2, allowed_token_ids=[total], logprobs=0)
    tuned, base = llm.generate(["TOTAL"] * 2, forced, use_tqdm=False, lora_request=[lora, None])
    assert (tuned.prompt_token_ids, tuned.outputs[0].text) == ([total], "TOTALTOTAL")
    assert tuned.outputs[0].logprobs[0][total].decoded_token == "TOTAL"
    assert (len(base.prompt_token_ids), base.outputs[0].text) == (5, "")

    banned = SamplingParams(max_tokens=1, logit_bias={total: 100}, bad_words=["TOTAL"])
    tuned, base = llm.generate(["a"] * 2, banned, use_tqdm=False, lora_request=[lora, None])
    assert tuned.outputs[0].token_ids != [total]
    assert base.outputs[0].token_ids == [total]

    form = StructuredOutputsParams(choice=["TOTAL"])
    choice = SamplingParams(temperature=0, logit_bias={total: 100}, structured_outputs=form)
    tuned, base = llm.generate(["a"] * 2, choice, use_tqdm=False, lora_request=[lora, None])
    assert tuned.outputs[0].text == base.outputs[0].text == "TOTAL"
    assert total not in base.outputs[0].token_ids


def test_drafts_are_spelled_by_the_adapters_tokenizer(tiny_vlm, folder, lora):
    save_processor(tiny_vlm, folder)
    total = rename_token(folder, SPARE_TOKEN, "TOTAL")
    harness = EngineHarness(EngineArgs(tiny_vlm))
    request = harness.chat_request("a", HELLO, GREEDY, lora)
    drafter = harness.engine._speculation._create_drafter(request)
    assert drafter._vocabulary.encode_word("TOTAL") == (total,)


def test_other_rules_of_the_tokenizer_count(tiny_vlm, llm, folder, lora):
    save_processor(tiny_vlm, folder)
    rule = {"type": "Replace", "pattern": {"String": "colour"}, "content": "color"}
    edit_json(folder / "tokenizer.json", normalizer=rule)
    assert llm.get_tokenizer(lora).encode("colour") == llm.get_tokenizer().encode("color")


def test_settings_that_were_only_saved_again_differ_in_nothing(tiny_vlm, llm, folder, lora, caplog):
    processor = save_processor(tiny_vlm, folder)
    # A processor's class adds its special tokens, also those that the model has no row for.
    processor.tokenizer.add_special_tokens({"extra_special_tokens": ["<video>"]})
    processor.tokenizer.pad_token = tiny.END
    processor.tokenizer.save_pretrained(folder)
    decoder = {
        "type": "Sequence",
        "decoders": [json.loads(processor.tokenizer.backend_tokenizer.to_str())["decoder"]],
    }
    edit_json(folder / "tokenizer.json", decoder=decoder, post_processor=None)
    # These are the files, and the spellings, of an older release.
    (folder / "processor_config.json").unlink()
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "chat_template.json", chat_template=tiny.TEMPLATE + "\n")
    edit_json(
        folder / "preprocessor_config.json",
        image_processor_type="Idefics3ImageProcessorFast",
        size={"longest_edge": 128, "shortest_edge": None},
        image_mean=0.5,
        rescale_factor=0.003921569,
        do_center_crop=None,
        default_to_square=True,
    )
    shutil.copy(tiny_vlm / "generation_config.json", folder)
    edit_json(folder / "generation_config.json", transformers_version="4.0", num_beams=1)
    with caplog.at_level(logging.INFO, "lorgnette"):
        assert llm.get_tokenizer(lora) is llm.get_tokenizer()
    assert not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["docling", "smolvlm", "smollm"])
def test_published_processors_that_were_saved_again_differ_in_nothing(name, request, folder, lora):
    model = request.getfixturevalue(name)
    AutoProcessor.from_pretrained(model).save_pretrained(folder)
    frontend = Frontend(EngineArgs(model))
    assert frontend.reader_for(lora, has_images=False) is frontend.reader


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("preprocessor_config.json", {"do_normalize": False}, "do_normalize"),
        ("preprocessor_config.json", {"do_center_crop": True}, "do_center_crop"),
        ("preprocessor_config.json", {"max_image_size": {"longest_edge": 32}}, "max_image_size"),
        ("preprocessor_config.json", {"size": {"longest_edge": 10**6}}, "size"),
        ("preprocessor_config.json", {"size": {"shortest_edge": 128}}, "size"),
        ("preprocessor_config.json", {"do_image_splitting": "no"}, "do_image_splitting"),
        ("preprocessor_config.json", {"image_std": [1, 0, 1]}, "image_std"),
        ("preprocessor_config.json", {"image_mean": [1, 0]}, "image_mean"),
        ("preprocessor_config.json", {"resample": 9}, "resample"),
        ("preprocessor_config.json", "{", "preprocessor_config.json"),
        ("processor_config.json", {"image_seq_len": 9}, "image_seq_len"),
        ("processor_config.json", {"image_processor": [1]}, "image_processor"),
        ("generation_config.json", {"temperature": -1}, "temperature"),
        ("generation_config.json", {"eos_token_id": 10**6}, "eos_token_id"),
        ("tokenizer_config.json", {"eos_token": "<none>"}, "eos_token"),
        ("tokenizer_config.json", {"chat_template": [1]}, "chat template"),
        ("added_tokens.json", {"<total>": 5}, "<total>"),
        ("chat_template.jinja", "{% if %}", "chat template"),
        ("tokenizer.json", "{}", "tokenizer.json"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(llm, folder, lora, file, content, named):
    (folder / file).write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(ValueError, match=f"Adapter tuned is refused.*{named}"):
        ask(llm, HELLO, lora)


def test_another_models_tokenizer_is_refused(tiny_vlm, llm, folder, lora):
    tokenizer = json.loads((tiny_vlm / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    edit_json(folder / "tokenizer.json", **tokenizer)
    with pytest.raises(ValueError, match="belongs to another model"):
        ask(llm, HELLO, lora)


def test_new_files_take_effect_with_the_next_call(llm, folder, lora):
    counts = [image_tokens(llm, ask(llm, LOOK, lora))]
    edit_json(folder / "preprocessor_config.json", **ONE_TILE)
    counts.append(image_tokens(llm, ask(llm, LOOK, lora)))
    (folder / "preprocessor_config.json").unlink()
    counts.append(image_tokens(llm, ask(llm, LOOK, lora)))
    assert counts == [20, 4, 20]


def test_a_call_keeps_to_one_checkpoint_of_a_run(llm, trained, tmp_path):
    first = shutil.copytree(trained[0], tmp_path / "checkpoint-1")
    edit_json(first / "preprocessor_config.json", **ONE_TILE)
    expected = ask(llm, LOOK, LoRARequest("first", 1, first))

    def parts_read_while_the_trainer_saves():
        # It has no settings, and weights that would be refused.
        second = shutil.copytree(trained[0], tmp_path / "checkpoint-2")
        edit_json(second / "adapter_config.json", peft_type="IA3")
        yield from LOOK[0]["content"]

    chats = [[{"role": "user", "content": parts_read_while_the_trainer_saves()}], LOOK]
    run = LoRARequest("run", 2, tmp_path)
    for output in llm.chat(chats, GREEDY, use_tqdm=False, lora_request=run):
        assert output.prompt_token_ids == expected.prompt_token_ids
        assert output.outputs[0].token_ids == expected.outputs[0].token_ids
    with pytest.raises(ValueError, match="IA3"):
        ask(llm, LOOK, run)


def test_greedy_decoding_applies_unless_the_file_is_a_copy(tiny_vlm, folder, lora, tmp_path):
    model = shutil.copytree(tiny_vlm, tmp_path / "model")
    edit_json(model / "generation_config.json", do_sample=False)
    frontend = Frontend(EngineArgs(model))
    shutil.copy(model / "generation_config.json", folder)
    assert frontend.reader_for(lora, has_images=False) is frontend.reader
    edit_json(folder / "generation_config.json", max_new_tokens=4)
    family = frontend.reader_for(lora, has_images=False).family
    # Several seeded choices ask for random draws only where nobody has chosen a temperature.
    assert replace(frontend.defaults.params, n=2, seed=1).temperature == 1
    with pytest.raises(ValueError, match="n must be 1"):
        replace(frontend.defaults.of_adapter(family).params, n=2, seed=1)


@pytest.mark.parametrize("written", ["<think>", "{{ bos_token }}"])
def test_a_templates_token_that_has_no_embedding_is_refused(tiny_vlm, llm, folder, lora, written):
    tokenizer = AutoProcessor.from_pretrained(tiny_vlm).tokenizer
    tokenizer.add_special_tokens({"bos_token": "<think>"})
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TERSE)
    assert ask(llm, HELLO, lora).prompt.endswith("briefly:")
    (folder / "chat_template.jinja").write_text(TERSE + written)
    with pytest.raises(ValueError, match="template uses the new token '<think>'"):
        ask(llm, HELLO, lora)


def test_image_settings_that_the_model_lacks_get_a_warning(llm, folder, lora, caplog):
    defaults = {"do_flip_channel_order": False, "crop_size": 224}
    edit_json(folder / "preprocessor_config.json", max_pixels=9, do_pan_and_scan=True, **defaults)
    assert llm.get_tokenizer(lora) is llm.get_tokenizer()
    pixels, scan = caplog.messages
    assert "'max_pixels' to 9" in pixels
    assert "'do_pan_and_scan' to true" in scan


def test_more_tiles_than_the_models_are_bounded_by_the_context(tiny_vlm, folder, lora):
    frontend = Frontend(EngineArgs(tiny_vlm), untrusted=True)
    raw = RawRequest(lambda: frontend.plan_own_chat(LOOK, lora), None, lora)
    edit_json(folder / "preprocessor_config.json", size={"longest_edge": 256})
    (request,) = frontend.prepare([raw], max_model_len=1000)
    assert len(request.prompt.images[0].plan.embedded) == (4 * 3 + 1) * 4
    with pytest.raises(ValueError, match="maximum context length is 80"):
        frontend.prepare([raw], max_model_len=80)


def test_a_hub_adapters_settings_are_downloaded_with_it(
    tiny_vlm, llm, folder, tmp_path, monkeypatch
):
    save_processor(tiny_vlm, folder, TERSE, **ONE_TILE)
    with MockHub(tmp_path / "cache", monkeypatch) as mock:
        mock.push(folder)
        output = ask(llm, LOOK, LoRARequest("tuned", 1, "acme/reader"))
    assert image_tokens(llm, output) == 4
    assert output.prompt.endswith("briefly:")


def test_the_caches_are_bounded(tiny_vlm, folder, lora):
    frontend = Frontend(EngineArgs(tiny_vlm, max_loras=1, max_cpu_loras=2))
    for number in range(4):
        shutil.copy(tiny_vlm / "tokenizer.json", folder)
        rename_token(folder, SPARE_TOKEN, f"<{number}>")
        tokenizer = frontend.reader_for(lora, has_images=False).tokenizer
        assert len(tokenizer.encode(f"<{number}>")) == 1
    cache = frontend._adapter_readers
    assert len(cache._readers) == len(cache._settings._tokenizers._known) == 2


def test_a_tokenizer_goes_to_the_engine_once_while_it_keeps_its_slot():
    sent = []
    sender = TokenizerSender(sent.append, num_slots=2)
    receiver = TokenizerReceiver()
    for tokenizer in "abacab":
        vocabulary = AdapterVocabulary(frozenset(), frozenset(), tokenizer)
        sender.send(Request("a", Prompt([1]), GREEDY, vocabulary=vocabulary))
        assert receiver.restore(sent[-1]).vocabulary == vocabulary
    assert [message.tokenizer for message in sent] == ["a", "b", None, "c", None, "b"]
    assert {message.slot for message in sent} == {0, 1}


def test_inspect_and_the_log_say_what_differs(tiny_vlm, llm, folder, lora, capsys, caplog):
    save_processor(tiny_vlm, folder, TERSE, do_image_splitting=False)
    rename_token(folder, SPARE_TOKEN, "TOTAL")
    assert main(["inspect", str(tiny_vlm), "--lora", str(folder)]) == 0
    printed = capsys.readouterr().out
    ask(llm, HELLO, lora)
    ask(llm, HELLO, lora)
    for words in "do_image_splitting false (the model's: true)", "chat template", "'TOTAL'":
        assert words in printed
        assert caplog.text.count(words) == 1

    edit_json(folder / "generation_config.json", num_beams=4)
    assert main(["inspect", str(tiny_vlm), "--lora", str(folder)]) == 0
    assert "num_beams" in capsys.readouterr().out
    ask(llm, HELLO, lora)
    assert "num_beams to 4, which is not supported" in caplog.text

    edit_json(folder / "preprocessor_config.json", do_normalize=False)
    (folder / "processor_config.json").unlink()
    assert main(["inspect", str(tiny_vlm), "--lora", str(folder)]) == 1
    assert "do_normalize" in capsys.readouterr().out


def test_convert_takes_the_settings_and_notes_them_in_its_fingerprint(
    tiny_vlm, folder, tmp_path, monkeypatch
):
    IMAGE.save(tmp_path / "page.png")

    def converted(**options):
        (page,) = convert(
            tmp_path / "page.png", model=tiny_vlm, lora=folder, max_model_len=120, **options
        )
        return page.markdown

    def job_fingerprint():
        args = engine_args(tiny_vlm, folder)
        return fingerprint(Frontend(args), args, ConvertOptions())

    by_hand = converted(mm_processor_kwargs=ONE_TILE)
    assert converted() != by_hand
    before = job_fingerprint()
    edit_json(folder / "preprocessor_config.json", **ONE_TILE)
    assert converted() == by_hand
    assert job_fingerprint() != before

    # A job that was stored while such settings had no effect must be read again.
    with_settings = job_fingerprint()
    monkeypatch.setattr(Frontend, "reader_for", lambda self, *_, **__: self.reader)
    assert job_fingerprint() != with_settings


@pytest.mark.slow
def test_the_async_engine_answers_as_the_llm(tiny_vlm, llm, folder, lora):
    save_processor(tiny_vlm, folder, TERSE, **ONE_TILE)
    total = rename_token(folder, SPARE_TOKEN, "TOTAL")
    forced = SamplingParams(max_tokens=2, allowed_token_ids=[total])
    engine = AsyncLLMEngine(EngineArgs(tiny_vlm, dtype="float32"))

    async def last(outputs):
        return [output async for output in outputs][-1]

    try:
        look = asyncio.run(last(engine.chat(LOOK, GREEDY, "a", lora_request=lora)))
        raw = asyncio.run(last(engine.generate("TOTAL", forced, "b", lora_request=lora)))
    finally:
        engine.shutdown()
    expected = ask(llm, LOOK, lora)
    assert look.prompt_token_ids == expected.prompt_token_ids
    assert look.outputs[0].token_ids == expected.outputs[0].token_ids
    assert (raw.prompt_token_ids, raw.outputs[0].text) == ([total], "TOTALTOTAL")
