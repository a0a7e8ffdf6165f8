"""Drafts change how many steps an answer takes, and nothing else."""

import random
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import Mock

import pytest

from engine_harness import EngineHarness
from examples.make_page import pdf, text
from lorgnette import EngineArgs, SamplingParams, convert
from lorgnette.engine.drafts.drafter import Drafter
from lorgnette.engine.drafts.vocabulary import DraftVocabulary
from lorgnette.engine.engine import Engine
from lorgnette.engine.sampling import cpu
from lorgnette.sampling_params import StructuredOutputsParams
from oracle import conversation
from tiny import make_tokenizer, picture

# This gives text that survives decoding, which random bytes would not.
LETTERS = StructuredOutputsParams(regex="([a-z]{3,9} ){60}")
STYLES = [
    {"temperature": 0, "logprobs": 2},
    {"seed": 1, "n": 3, "prompt_logprobs": 1},
    {"seed": 2, "repetition_penalty": 1.5, "max_tokens": 37},
    {"seed": 3, "max_tokens": None},
]


class Run(NamedTuple):
    answers: list  # each request's choices and prompt logprobs
    metrics: dict

    @property
    def texts(self):
        return [choices[0].text for choices, _ in self.answers]


def run(model, drafts=None, **options):
    harness = EngineHarness(EngineArgs(model, max_model_len=160, **options))
    requests = []
    for index, style in enumerate(STYLES):
        params = SamplingParams(**{"max_tokens": 100, "structured_outputs": LETTERS} | style)
        request = harness.chat_request(
            str(index), conversation("Read.", [picture(60, 60, index)]), params
        )
        requests.append(replace(request, expected_text=drafts[index] if drafts else ""))
    outputs = sorted(harness.engine.run(requests), key=lambda output: output.request_id)
    assert harness.engine.metrics()["kv_cache_usage_perc"] == 0
    answers = [(output.outputs, output.prompt_logprobs) for output in outputs]
    return Run(answers, harness.engine.metrics())


@pytest.fixture(scope="module")
def plain(tiny_vlm):
    result = run(tiny_vlm, speculation=False)
    assert result.metrics["spec_decode_num_draft_tokens"] == 0
    return result


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"enforce_eager": True},
        {"max_num_batched_tokens": 20},
        {"kv_cache_memory_bytes": 256 * 512},
    ],
    ids=["captured", "eager", "small steps", "preempted"],
)
def test_right_drafts_change_nothing(tiny_vlm, plain, options):
    answers, metrics = run(tiny_vlm, plain.texts, **options)
    assert answers == plain.answers
    assert metrics["spec_decode_num_accepted_tokens"] > 100
    assert (metrics["num_preemptions"] > 0) == ("kv_cache_memory_bytes" in options)


@pytest.mark.parametrize("fault", ["scrambled", "another's", "every other word", "not text"])
def test_wrong_drafts_change_nothing_and_are_soon_dropped(tiny_vlm, plain, fault):
    texts = plain.texts
    drafts = {
        "scrambled": ["".join(random.Random(0).sample(answer, len(answer))) for answer in texts],
        "another's": texts[1:] + texts[:1],
        "every other word": [" xx ".join(answer.split()[::2]) for answer in texts],
        "not text": ["<image><|end|> \ufffd\0 " * 50] * 4,
    }[fault]
    answers, metrics = run(tiny_vlm, drafts)
    assert answers == plain.answers
    wasted = metrics["spec_decode_num_draft_tokens"] - metrics["spec_decode_num_accepted_tokens"]
    assert wasted < 0.3 * metrics["generation_tokens"]


def test_the_cpu_samples_no_row_of_a_rejected_draft(tiny_vlm, plain, monkeypatch):
    drafts = [" xx ".join(answer.split()[::2]) for answer in plain.texts]
    draw = Mock(wraps=cpu._draw)
    monkeypatch.setattr(cpu, "_draw", draw)
    _, metrics = run(tiny_vlm, drafts)
    assert metrics["spec_decode_num_draft_tokens"] > metrics["spec_decode_num_accepted_tokens"]
    assert draw.call_count == metrics["generation_tokens"]


def test_a_stop_string_inside_a_draft_ends_the_answer_there_and_the_cache_stays_true(tiny_vlm):
    harness = EngineHarness(EngineArgs(tiny_vlm))
    letters = make_tokenizer().encode("abcdefgh")
    params = SamplingParams(seed=0, max_tokens=200, allowed_token_ids=letters)
    request = harness.chat_request("a", conversation("Read.", []), params)

    def answer(request):
        return next(harness.engine.run([request])).outputs[0].text

    whole = answer(request)
    stopped = replace(request, params=replace(params, stop=whole[90:100]), expected_text=whole)
    assert answer(stopped) == whole[:90]
    assert harness.engine.metrics()["spec_decode_num_accepted_tokens"] > 50
    assert answer(replace(request, expected_text=whole[:50] + whole[:49:-1])) == whole


def test_a_fault_in_drafting_fails_nobody(tiny_vlm, plain, monkeypatch):
    monkeypatch.setattr(Drafter, "draft", lambda *_: 1 / 0)
    assert run(tiny_vlm, plain.texts).answers == plain.answers


def test_the_drafter_finds_its_place_again_after_markup_and_a_skipped_passage():
    tokenizer = make_tokenizer().backend_tokenizer
    first = "Lenses bend light toward a focus."
    skipped = "Page 7 of 12"
    last = "Opticians give strength in dioptres."
    drafter = Drafter(DraftVocabulary(tokenizer, 1000), [], f"{first} {skipped} {last}", 1, 20)
    for token in tokenizer.encode(f"<text>{first}</text><text><loc_12>{last[:14]}").ids:
        drafter.accept(token)
    assert drafter.draft(12, 0.01) == tokenizer.encode(last[14:]).ids[:12]


def test_vllms_speculative_config_bounds_the_drafts(tiny_vlm, plain):
    config = {
        "method": "ngram",
        "num_speculative_tokens": 1,
        "prompt_lookup_min": 2,
        "prompt_lookup_max": 4,
    }
    answers, metrics = run(tiny_vlm, plain.texts, speculative_config=config)
    assert answers == plain.answers
    assert 0 < metrics["spec_decode_num_accepted_tokens"] <= metrics["generation_tokens"] / 2
    for bad in ({"num_speculative_tokens": 0}, {"prompt_lookup_min": 5, "prompt_lookup_max": 2}):
        with pytest.raises(ValueError, match="speculative_config"):
            EngineArgs(tiny_vlm, speculative_config=bad)


def test_a_pdfs_text_layer_is_its_pages_draft(tiny_vlm, tmp_path, monkeypatch):
    drafts = []
    add = Engine.add

    def record_and_add(engine, request):
        drafts.append(request.expected_text)
        add(engine, request)

    monkeypatch.setattr(Engine, "add", record_and_add)
    (tmp_path / "a.pdf").write_bytes(pdf(text(50, 700, "Two lines") + text(50, 680, "of text")))
    list(convert(tmp_path / "a.pdf", model=tiny_vlm, max_model_len=128))
    assert set(drafts) == {"Two lines of text"}
