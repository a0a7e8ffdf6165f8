"""`LLMEngine` and beam search, held to the answers of `LLM.generate` on a tiny random model."""

import importlib
import itertools
import tracemalloc

import numpy as np
import pytest

import lorgnette
from lorgnette import LLM, LoRARequest, SamplingParams
from lorgnette.engine.engine import Engine
from lorgnette.exceptions import VLLMValidationError
from lorgnette.sampling_params import BeamSearchParams, RequestOutputKind, StructuredOutputsParams
from tiny import picture

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_vlm):
    return LLM(tiny_vlm, max_num_seqs=4, max_loras=1, max_cpu_loras=2, speculation=False)


@pytest.fixture
def engine(llm):
    return llm.llm_engine


def with_image(image):
    return {"prompt": "<image>What?", "multi_modal_data": {"image": image}}


def step_to_the_end(engine):
    """Returns each request's outputs, by its id."""
    outputs = {}
    while engine.has_unfinished_requests():
        for output in engine.step():
            outputs.setdefault(output.request_id, []).append(output)
    return outputs


def test_stepping_gives_the_answers_of_generate(llm, engine, every_form):
    loras = [None, *every_form[:2]]
    images = [np.array(picture(60, 40, seed)) for seed in range(3)]
    expected = llm.generate(list(map(with_image, images)), GREEDY, lora_request=loras)

    reused = images[0].copy()
    for index, lora in enumerate(loras):
        reused[:] = images[index]
        engine.add_request(str(index), with_image(reused), GREEDY, 5.0, lora)
    assert engine.get_num_unfinished_requests() == 3
    outputs = step_to_the_end(engine)
    for index, wanted in enumerate(expected):
        stream = outputs[str(index)]
        assert [len(output.outputs[0].token_ids) for output in stream] == [1, 2, 3, 4, 5, 6]
        assert [output.finished for output in stream] == [False] * 5 + [True]
        for name in ("outputs", "prompt", "prompt_token_ids", "lora_request"):
            assert getattr(stream[-1], name) == getattr(wanted, name)
        assert stream[-1].metrics.arrival_time == 5
    assert engine.step() == []


def test_output_kinds(engine):
    for kind in (RequestOutputKind.DELTA, RequestOutputKind.FINAL_ONLY):
        params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, output_kind=kind)
        engine.add_request(kind.name, "Hi", params)
    outputs = step_to_the_end(engine)
    (final,) = outputs["FINAL_ONLY"]
    deltas = [output.outputs[0].token_ids for output in outputs["DELTA"]]
    assert deltas == [[token] for token in final.outputs[0].token_ids]


def test_refused_and_aborted_requests_leave_the_others_alone(llm, engine):
    for request_id in ("a", "ab", "c"):
        engine.add_request(request_id, "Hi", GREEDY)
    with pytest.raises(VLLMValidationError, match="'a' has not finished"):
        engine.add_request("a", "Hi", GREEDY)
    with pytest.raises(VLLMValidationError, match="maximum context length is 1024 tokens"):
        engine.add_request("long", [5] * engine.model_config.max_model_len, GREEDY)
    with pytest.raises(VLLMValidationError, match="unfinished requests"):
        llm.generate("Hi", GREEDY)
    engine.abort_request("ab")
    engine.step()
    assert not engine.reset_prefix_cache()
    engine.abort_request(["c", "unknown"])
    assert step_to_the_end(engine).keys() == {"a"}


def test_an_interrupted_step_leaves_the_engine_usable(llm, engine, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (expected,) = llm.generate("Hi", GREEDY)
    engine.add_request("a", "Hi", GREEDY)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "_accept", interrupt)
        engine.step()
    engine.add_request("a", "Hi", GREEDY)
    assert step_to_the_end(engine)["a"][-1].outputs == expected.outputs


def test_adapters_are_listed_pinned_and_removed_by_id(engine, every_form, tmp_path, caplog):
    pinned, *others = every_form
    assert engine.add_lora(pinned)
    assert engine.pin_lora(1)
    for lora in others:
        engine.add_lora(lora)
    assert engine.list_loras() == {1, 3, 4}
    caplog.clear()
    engine.add_lora(pinned)
    assert "Loaded adapter" not in caplog.text

    assert engine.remove_lora(1)
    assert not engine.remove_lora(1)
    with pytest.raises(ValueError, match="No adapter has the id 1"):
        engine.pin_lora(1)
    with pytest.raises(ValueError, match="adapter_config"):
        engine.add_lora(LoRARequest("empty", 9, tmp_path))
    assert engine.list_loras() == {3, 4}
    engine.add_lora(pinned)
    assert "Loaded adapter" in caplog.text


def test_a_wide_beam_finds_what_trying_everything_finds(llm, every_form):
    prompt = with_image(picture(60, 40))
    lora = every_form[0]
    allowed = [40, 50, 60]
    params = BeamSearchParams(beam_width=9, max_tokens=2, allowed_token_ids=allowed)
    (found,) = llm.beam_search([prompt], params, lora)

    prompt_ids = llm.get_tokenizer().encode(prompt["prompt"])
    answers = list(itertools.product(allowed, repeat=2))
    continued = [prompt | {"prompt_token_ids": [*prompt_ids, *answer]} for answer in answers]
    scoring = SamplingParams(max_tokens=1, prompt_logprobs=0)
    scores = {}
    for output in llm.generate(continued, scoring, lora_request=lora):
        last_two = zip(output.prompt_token_ids[-2:], output.prompt_logprobs[-2:], strict=True)
        scores[tuple(output.prompt_token_ids)] = sum(row[token].logprob for token, row in last_two)

    best_first = sorted(scores, key=scores.get, reverse=True)
    assert [tuple(beam.tokens) for beam in found.sequences] == best_first
    for beam in found.sequences:
        assert beam.cum_logprob == pytest.approx(scores[tuple(beam.tokens)])
        assert beam.text.endswith("What?" + llm.get_tokenizer().decode(beam.tokens[-2:]))
        assert beam.finish_reason == "length"


def test_one_beam_is_greedy(llm):
    prompts = ["Hi", "Other", with_image(picture(60, 40))]
    params = BeamSearchParams(1, GREEDY.max_tokens, ignore_eos=True)
    found = llm.beam_search(prompts, params, concurrency_limit=2)
    for output, wanted in zip(found, llm.generate(prompts, GREEDY), strict=True):
        (beam,) = output.sequences
        assert beam.tokens == wanted.prompt_token_ids + wanted.outputs[0].token_ids


@pytest.mark.parametrize(("length_penalty", "length"), [(0, 1), (8, 4)])
def test_the_length_penalty_decides_between_ended_and_long_beams(llm, length_penalty, length):
    end = llm.get_tokenizer().eos_token_id
    params = BeamSearchParams(2, 4, length_penalty=length_penalty, allowed_token_ids=[40, end])
    best = llm.beam_search(["Hi"], params)[0].sequences[0]
    assert len(best.logprobs) == length
    if length == 1:
        assert (best.text, best.tokens[-1], best.finish_reason) == ("Hi", end, "stop")


def test_a_search_ends_once_no_beam_is_ahead(llm, monkeypatch):
    steps = []
    run = Engine.run
    monkeypatch.setattr(Engine, "run", lambda *arguments: steps.append(1) or run(*arguments))
    end = llm.get_tokenizer().eos_token_id
    params = BeamSearchParams(2, 500, length_penalty=0, allowed_token_ids=[40, end])
    beams = llm.beam_search(["Hi"], params)[0].sequences
    assert [beam.finish_reason for beam in beams] == ["stop", "stop"]
    assert len(steps) < 20


def test_a_search_that_fills_the_context_ends_there(llm):
    context = llm.llm_engine.model_config.max_model_len
    prompts = [[5] * (context - 2), [6] * (context - 4)]
    found = llm.beam_search(prompts, BeamSearchParams(2, context, ignore_eos=True))
    beams = [beam for output in found for beam in output.sequences]
    assert [(len(beam.tokens), beam.finish_reason) for beam in beams] == [(context, "length")] * 4


def test_only_the_beams_that_are_kept_copy_the_prompt(llm):
    prompt = [5] * 1000
    width = 48
    tracemalloc.start()
    try:
        llm.beam_search([prompt], BeamSearchParams(width, 2, ignore_eos=True))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    bytes_of_a_copy_for_each_candidate = width * 2 * width * len(prompt) * 8
    assert peak < bytes_of_a_copy_for_each_candidate / 4


def test_a_bad_search_is_refused(llm):
    with pytest.raises(ValueError, match="structured_outputs"):
        BeamSearchParams(2, 4, structured_outputs=StructuredOutputsParams(regex="a"))
    for params, words in [
        (BeamSearchParams(129, 4), "limits.choices"),
        (BeamSearchParams(2, 2000), "maximum context length"),
        (BeamSearchParams(2, 4, allowed_token_ids=[5] * 257), "allowed_token_ids"),
        (GREEDY, "must be a BeamSearchParams"),
    ]:
        with pytest.raises(ValueError, match=words):
            llm.beam_search(["Hi"], params)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("arg_utils", "AsyncEngineArgs"),
        ("llm_engine", "LLMEngine"),
        ("async_llm_engine", "AsyncLLMEngine"),
    ],
)
def test_classes_are_also_where_vllm_has_them(module, name):
    found = getattr(importlib.import_module(f"lorgnette.engine.{module}"), name)
    assert found is getattr(lorgnette, name)
