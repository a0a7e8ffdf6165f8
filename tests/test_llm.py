"""The Python API as a vLLM script calls it, on tiny random models."""

import json

import numpy as np
import pytest
from PIL import Image

from lorgnette import LLM, EngineArgs, SamplingParams, TextPrompt, TokensPrompt
from lorgnette.inputs.prompts import PromptReader

CONTEXT = 256
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
WHOLE = {"do_image_splitting": False}
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 90, 3), np.uint8))
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm(tiny_vlm):
    args = EngineArgs(
        tiny_vlm, max_model_len=CONTEXT, max_num_seqs=2, mm_processor_kwargs=WHOLE, swap_space=4
    )
    return LLM.from_engine_args(args)


def tokens(outputs):
    return [output.outputs[0].token_ids for output in outputs]


def with_image(image):
    return {"prompt": "<image>What?", "multi_modal_data": {"image": image}}


def test_every_form_of_a_prompt_gives_the_same_answer(llm):
    ids = llm.get_tokenizer().encode("Hello")
    forms = [
        "Hello",
        ids,
        np.array(ids),
        TextPrompt(prompt="Hello"),
        TokensPrompt(prompt_token_ids=ids),
    ]
    outputs = llm.generate(forms, GREEDY)
    for form in forms:
        outputs += llm.generate(form, GREEDY)
    assert tokens(outputs) == tokens(outputs[:1]) * 10
    assert len({output.request_id for output in outputs}) == 10
    first = outputs[0]
    assert first.prompt == "Hello"
    assert first.prompt_token_ids == ids
    assert first.finished
    assert llm.generate([]) == []


def test_outputs_keep_the_order_of_the_prompts(llm):
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (9, 1, 4)]
    outputs = llm.generate(["a", "b", "c"], params, lora_request=[None] * 3, priority=[0] * 3)
    assert [output.prompt for output in outputs] == ["a", "b", "c"]
    assert [len(ids) for ids in tokens(outputs)] == [9, 1, 4]


def test_chat_is_generate_on_the_rendered_template(llm):
    parts = [{"type": "image", "image": PHOTO}, {"type": "text", "text": "What?"}]
    messages = [{"role": "user", "content": parts}]
    text = llm.get_tokenizer().apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    raw = llm.generate({"prompt": text, "multi_modal_data": {"image": np.asarray(PHOTO)}}, GREEDY)
    both = llm.chat([messages, HELLO], GREEDY)
    assert both[0].prompt_token_ids == raw[0].prompt_token_ids
    assert tokens(both) == tokens(raw) + tokens(llm.chat(HELLO, GREEDY))


def test_seeded_choices_differ_and_repeat(llm):
    params = SamplingParams(
        n=3, seed=5, max_tokens=8, logprobs=2, prompt_logprobs=1, ignore_eos=True
    )
    first, second = llm.generate(["Hello", "Hello"], params)
    choices = [tuple(choice.token_ids) for choice in first.outputs]
    assert choices == [tuple(choice.token_ids) for choice in second.outputs]
    assert len(set(choices)) == 3
    for token, logprobs in zip(choices[2], first.outputs[2].logprobs, strict=True):
        assert token in logprobs
    assert len(first.prompt_logprobs) == len(first.prompt_token_ids)


def test_a_lower_priority_starts_first(llm):
    outputs = llm.generate(["a", "b", "c"], GREEDY, priority=[2, 1, -1])
    assert [output.prompt for output in outputs] == ["a", "b", "c"]
    assert outputs[0].metrics.first_token_time > outputs[2].metrics.finished_time


def test_by_default_a_model_that_reads_pages_is_greedy_for_any_number_of_answers(llm):
    (expected,) = tokens(llm.generate("Hello", SamplingParams(temperature=0)))
    assert tokens(llm.generate("Hello")) == [expected]
    params = llm.get_default_sampling_params()
    params.n = 3
    (output,) = llm.generate("Hello", params)
    assert [choice.token_ids for choice in output.outputs] == [expected] * 3


def test_named_tokens_get_the_logprobs_that_they_have_among_the_likeliest(llm):
    def answer(**options):
        params = SamplingParams(temperature=0, max_tokens=1, **options)
        return llm.generate("Hello", params)[0].outputs[0]

    (likeliest,) = answer(logprobs=20).logprobs
    first, *_, last = likeliest
    named = answer(logprob_token_ids=[last])
    assert named.logprobs == [{first: likeliest[first], last: likeliest[last]}]
    assert named.cumulative_logprob == likeliest[first].logprob


def test_a_dead_end_of_the_requests_own_making_says_so(llm):
    params = SamplingParams(allowed_token_ids=[70], bad_words=["ggg"])
    (answer,) = llm.generate("a", params)[0].outputs
    assert answer.text == "gg"
    assert (answer.finish_reason, answer.stop_reason) == ("error", "no_token_allowed")


def test_the_context_can_be_filled_exactly(llm):
    for max_tokens in (3, None):
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        (output,) = llm.generate([5] * (CONTEXT - 3), params)
        assert len(output.outputs[0].token_ids) == 3
        assert output.outputs[0].finish_reason == "length"


def test_the_default_of_max_tokens_yields_to_the_context(llm):
    (output,) = llm.generate([5] * (CONTEXT - 1))
    assert len(output.outputs[0].token_ids) == 1


@pytest.mark.parametrize(
    ("prompt", "params", "words"),
    [
        ([5] * CONTEXT, {"max_tokens": None}, "no room"),
        (
            [5] * (CONTEXT - 3),
            {"max_tokens": 4},
            f"maximum context length is {CONTEXT} tokens.*{CONTEXT - 3} tokens.*max_tokens of 4",
        ),
        ("a", {"max_tokens": None, "min_tokens": CONTEXT}, "min_tokens"),
        ("a", {"logit_bias": {10**6: 1}}, "logit_bias"),
        ("a", {"stop_token_ids": [10**6]}, "stop_token_ids"),
        ("a", {"allowed_token_ids": [10**6]}, "allowed_token_ids"),
        (
            "a",
            {"allowed_token_ids": [7], "stop_token_ids": [7], "min_tokens": 1},
            "only stop tokens",
        ),
        ("a", {"allowed_token_ids": [70], "bad_words": ["g"]}, "bans every token"),
        ("a", {"logprob_token_ids": [10**6]}, "logprob_token_ids"),
        ("a", {"logprob_token_ids": [1] * 257}, "the limit is 256"),
        ("a", {"logprobs": 21}, "max_logprobs allows 20"),
        ("a", {"prompt_logprobs": -1}, "max_logprobs allows 20"),
        (with_image(b"junk"), {}, "Image 1"),
    ],
)
def test_a_bad_prompt_stops_the_call_before_any_starts(llm, prompt, params, words):
    before = llm.get_metrics()
    with pytest.raises(ValueError, match=f"Prompt 9: .*{words}"):
        llm.generate(["good"] * 8 + [prompt], [GREEDY] * 8 + [SamplingParams(**params)])
    assert llm.get_metrics() == before
    llm.generate("good", GREEDY)
    assert llm.get_metrics() != before


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lora_request": object()}, "lora_request"),
        ({"priority": [1, 2]}, "priority"),
        ({"tokenization_kwargs": {"truncation": True}}, "tokenization_kwargs"),
        ({"sampling_params": [GREEDY] * 2}, "2 items for 1"),
        ({"sampling_params": {"temperature": 0}}, "must be a SamplingParams"),
        ({"continue_final_message": True}, "add_generation_prompt=False"),
        ({"tools": [{"type": "function"}]}, "no place for tools"),
        ({"chat_template": "absent.jinja"}, "neither Jinja nor"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"chat_template_content_format": "xml"}, "content_format"),
    ],
)
def test_bad_arguments(llm, options, words):
    with pytest.raises(ValueError, match=words):
        llm.chat(HELLO, **options)


def generation_metrics(llm):
    return [metric for metric in llm.get_metrics() if "generation_tokens" in metric.name]


def test_tiles_are_cut_as_the_engine_asks_and_an_interrupt_leaves_it_usable(llm, monkeypatch):
    expected = tokens(llm.generate(with_image(PHOTO), GREEDY))
    before = generation_metrics(llm)
    cut = PromptReader.cut

    def cut_until_the_engine_has_worked(reader, planned):
        if generation_metrics(llm) != before:
            raise KeyboardInterrupt
        return cut(reader, planned)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PromptReader, "cut", cut_until_the_engine_has_worked)
        llm.generate([with_image(PHOTO)] * 100, GREEDY)
    assert tokens(llm.generate(with_image(PHOTO), GREEDY)) == expected


def test_the_prefix_cache_heeds_salts_and_resets(llm):
    def is_cached(**extra):
        (output,) = llm.generate({"prompt_token_ids": [6, 7] * 70, **extra}, GREEDY)
        return output.num_cached_tokens > 0

    assert not is_cached()
    assert is_cached()
    assert not is_cached(cache_salt="other")
    llm.reset_mm_cache()
    assert llm.reset_prefix_cache()
    assert not is_cached()


def test_defaults_and_templates_come_from_the_options(tiny_lm, tmp_path):
    config = {"temperature": 0.5, "max_new_tokens": 9}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    template = "{{ a }}{{ b }}{{ tools[0].name }}{{ messages[0].content }}"
    (tmp_path / "chat.jinja").write_text(template)
    llm = LLM(
        tiny_lm,
        generation_config=tmp_path,
        override_generation_config={"max_new_tokens": 1},
        chat_template=tmp_path / "chat.jinja",
        default_chat_template_kwargs={"a": "x", "b": "x"},
    )
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.5, max_tokens=1)
    (output,) = llm.chat(HELLO, tools=[{"name": "z"}], chat_template_kwargs={"b": "y"})
    assert output.prompt == "xyzHello"
    assert len(output.outputs[0].token_ids) == 1
    with pytest.raises(ValueError, match="text only"):
        llm.generate(with_image(PHOTO))


def test_progress_goes_to_stderr_unless_turned_off(llm, capsys):
    llm.generate("a", GREEDY, use_tqdm=False)
    assert capsys.readouterr() == ("", "")
    llm.generate("a", GREEDY)
    out, err = capsys.readouterr()
    assert not out
    assert "1/1" in err
