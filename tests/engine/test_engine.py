import itertools
from dataclasses import replace

import pytest
import torch
from PIL import Image

from engine_harness import EngineHarness
from lorgnette import EngineArgs, SamplingParams
from tiny import picture

GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)


def ask(harness, name, *images, text="what is this?", params=GREEDY):
    parts = [{"type": "image_pil", "image_pil": image} for image in images]
    parts.append({"type": "text", "text": text})
    return harness.chat_request(name, [{"role": "user", "content": parts}], params)


def tokens(harness, *requests):
    return {
        output.request_id: output.outputs[0].token_ids for output in harness.engine.run(requests)
    }


def assert_idle(engine):
    metrics = engine.metrics()
    assert metrics["num_requests_running"] == 0
    assert metrics["num_requests_waiting"] == 0
    assert metrics["kv_cache_usage_perc"] == 0


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.fixture
def harness(tiny_vlm):
    return EngineHarness(EngineArgs(tiny_vlm))


@pytest.mark.parametrize("steps", [0, 1, 7, 15])
def test_abort_at_any_stage_frees_the_request_and_spares_one_with_the_same_image(harness, steps):
    engine = harness.engine
    image = picture(90, 90)
    expected = tokens(harness, ask(harness, "stays", image))["stays"]
    engine.reset_prefix_cache()
    engine.reset_mm_cache()
    engine.add(ask(harness, "leaves", image))
    engine.add(ask(harness, "stays", image))
    for _ in range(steps):
        engine.step()
    answer = engine.abort("leaves").outputs[0]
    assert (answer.finish_reason, answer.token_ids) == ("abort", expected[: len(answer.token_ids)])
    assert bool(answer.token_ids) == (steps == 15)
    assert engine.abort("leaves") is None
    assert tokens(harness) == {"stays": expected}
    assert_idle(engine)


def test_a_failing_step_leaves_the_engine_usable(harness, monkeypatch):
    request = ask(harness, "a", picture(90, 90))
    expected = tokens(harness, request)
    with monkeypatch.context() as patch:
        patch.setattr(harness.engine.scheduler.pool, "cache", raising(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            tokens(harness, ask(harness, "a", picture(90, 90, 1)))
    assert_idle(harness.engine)
    assert tokens(harness, request) == expected


def test_a_step_that_fails_after_the_layers_is_run_again_with_its_images(
    harness, monkeypatch, caplog
):
    def logprobs():
        params = replace(GREEDY, logprobs=1)
        requests = [ask(harness, str(i), picture(90, 90, i), params=params) for i in range(2)]
        outputs = harness.engine.run(requests)
        return {output.request_id: output.outputs[0].logprobs for output in outputs}

    expected = logprobs()
    harness.engine.reset_prefix_cache()
    decoder = harness.engine.model.decoder

    def fail_once(*_):
        monkeypatch.undo()
        raise MemoryError

    monkeypatch.setattr(decoder, "head", fail_once)
    assert logprobs() == expected
    assert "A step failed" in caplog.text
    # These answers come from the blocks that the second run left in the prefix cache.
    assert logprobs() == expected


def test_requests_are_taken_only_as_there_is_room(tiny_vlm):
    harness = EngineHarness(EngineArgs(tiny_vlm, max_num_seqs=3))
    taken = itertools.count()
    outputs = harness.engine.run(ask(harness, str(number)) for number in taken)
    next(outputs)
    assert next(taken) == 3
    outputs.close()
    assert_idle(harness.engine)


@pytest.mark.parametrize("cache", [0, 1])
def test_equal_tiles_are_encoded_once(tiny_vlm, cache):
    harness = EngineHarness(
        EngineArgs(tiny_vlm, mm_processor_cache_gb=cache, enable_prefix_caching=False)
    )
    blank = Image.new("RGB", (90, 90), "white")
    for _ in range(2):
        tokens(harness, ask(harness, "a", blank, params=replace(GREEDY, temperature=1, n=3)))
    metrics = harness.engine.metrics()
    assert metrics["mm_cache_queries"] - metrics["mm_cache_hits"] == (1 if cache else 2)


def test_a_cached_prefix_saves_the_encoding(tiny_vlm):
    harness = EngineHarness(EngineArgs(tiny_vlm, mm_processor_cache_gb=0))
    image = picture(90, 90)
    tokens(harness, ask(harness, "a", image, text="a long enough question?"))
    (output,) = harness.engine.run(
        [ask(harness, "b", image, text="a long enough question, again?")]
    )
    assert output.num_cached_tokens >= 48
    assert harness.engine.metrics()["mm_cache_queries"] == 5


def test_a_placeholder_that_the_model_writes_survives_preemption(tiny_vlm):
    results = []
    for room in {}, {"kv_cache_memory_bytes": 192 * 512}:
        harness = EngineHarness(EngineArgs(tiny_vlm, enable_prefix_caching=False, **room))
        allowed = [harness.family.checkpoint.token_id("<image>")]
        params = replace(GREEDY, max_tokens=60, allowed_token_ids=allowed, logprobs=1)
        outputs = harness.engine.run(
            [ask(harness, str(i), picture(90, 90, i), params=params) for i in range(2)]
        )
        outputs = list(outputs)
        results.append({output.request_id: output.outputs[0].logprobs for output in outputs})
    preemptions = sum(output.metrics.num_preemptions for output in outputs)
    assert harness.engine.metrics()["num_preemptions"] == preemptions > 0
    assert results[0] == results[1]


def test_nan_logits_fail_their_request_alone(harness):
    good = ask(harness, "good")
    bad = ask(harness, "bad", text="~")
    expected = tokens(harness, good)["good"]
    embeddings = harness.engine.model.decoder.embedding.base.weight
    embeddings[harness.family.checkpoint.token_id("~")] = torch.nan
    outputs = {output.request_id: output.outputs[0] for output in harness.engine.run([bad, good])}
    assert (outputs["bad"].finish_reason, outputs["good"].token_ids) == ("error", expected)


class Panic(BaseException):
    """Like the error for a panic in Rust, this is no Exception."""


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("models.idefics3._Vision.assemble", ZeroDivisionError),
        ("engine.sampling.cpu.compute_logprobs", ZeroDivisionError),
        ("engine.sampling.cpu.compute_logprobs", Panic),
    ],
)
def test_a_fault_in_the_encoder_or_sampler_fails_its_request_alone(
    harness, monkeypatch, caplog, target, error
):
    good = ask(harness, "good")
    bad = ask(harness, "bad", picture(9, 9), params=SamplingParams(n=2, logprobs=1))
    expected = tokens(harness, good)["good"]
    monkeypatch.setattr(f"lorgnette.{target}", raising(error))
    outputs = {output.request_id: output.outputs for output in harness.engine.run([bad, good])}
    assert [choice.finish_reason for choice in outputs["bad"]] == ["error", "error"]
    assert outputs["good"][0].token_ids == expected
    assert error.__name__ in caplog.text
    assert "A step failed" not in caplog.text
    assert_idle(harness.engine)


def test_the_cache_bounds_the_context_and_says_when_it_is_too_small(tiny_lm):
    assert (
        EngineHarness(EngineArgs(tiny_lm, kv_cache_memory_bytes=64 * 512)).engine.max_model_len
        == 64
    )
    with pytest.raises(
        ValueError, match=r"holds 64 tokens.*Raise it to 40960, or lower max_model_len"
    ):
        EngineHarness(EngineArgs(tiny_lm, kv_cache_memory_bytes=64 * 512, max_model_len=65))
    with pytest.raises(ValueError, match="exceeds this machine's memory"):
        EngineHarness(EngineArgs(tiny_lm, kv_cache_memory_bytes=10**15))
    with pytest.raises(ValueError, match="max_model_len=1025 exceeds the 1024 positions"):
        EngineHarness(EngineArgs(tiny_lm, max_model_len=1025))
