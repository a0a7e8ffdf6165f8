import itertools
from dataclasses import replace

import pytest
import torch
from PIL import Image

from lorgnette import EngineArgs, SamplingParams
from runtimes import Runtime
from tiny import picture

GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)


def ask(runtime, name, *images, text="what is this?", params=GREEDY):
    parts = [{"type": "image_pil", "image_pil": image} for image in images]
    parts.append({"type": "text", "text": text})
    return runtime.chat_request(name, [{"role": "user", "content": parts}], params)


def tokens(runtime, *requests):
    return {
        output.request_id: output.outputs[0].token_ids for output in runtime.engine.run(requests)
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
def runtime(tiny_vlm):
    return Runtime(EngineArgs(tiny_vlm))


@pytest.mark.parametrize("steps", [0, 1, 7, 15])
def test_abort_at_any_stage_frees_the_request_and_spares_one_with_the_same_image(runtime, steps):
    engine = runtime.engine
    image = picture(90, 90)
    expected = tokens(runtime, ask(runtime, "stays", image))["stays"]
    engine.reset_prefix_cache()
    engine.reset_mm_cache()
    engine.add(ask(runtime, "leaves", image))
    engine.add(ask(runtime, "stays", image))
    for _ in range(steps):
        engine.step()
    answer = engine.abort("leaves").outputs[0]
    assert (answer.finish_reason, answer.token_ids) == ("abort", expected[: len(answer.token_ids)])
    assert bool(answer.token_ids) == (steps == 15)
    assert engine.abort("leaves") is None
    assert tokens(runtime) == {"stays": expected}
    assert_idle(engine)


def test_a_failing_step_leaves_the_engine_usable(runtime, monkeypatch):
    request = ask(runtime, "a", picture(90, 90))
    expected = tokens(runtime, request)
    with monkeypatch.context() as patch:
        patch.setattr(runtime.engine.scheduler.pool, "cache", raising(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            tokens(runtime, ask(runtime, "a", picture(90, 90, 1)))
    assert_idle(runtime.engine)
    assert tokens(runtime, request) == expected


def test_requests_are_taken_only_as_there_is_room(tiny_vlm):
    runtime = Runtime(EngineArgs(tiny_vlm, max_num_seqs=3))
    taken = itertools.count()
    outputs = runtime.engine.run(ask(runtime, str(number)) for number in taken)
    next(outputs)
    assert next(taken) == 3
    outputs.close()
    assert_idle(runtime.engine)


@pytest.mark.parametrize("cache", [0, 1])
def test_equal_tiles_are_encoded_once(tiny_vlm, cache):
    runtime = Runtime(
        EngineArgs(tiny_vlm, mm_processor_cache_gb=cache, enable_prefix_caching=False)
    )
    blank = Image.new("RGB", (90, 90), "white")
    for _ in range(2):
        tokens(runtime, ask(runtime, "a", blank, params=replace(GREEDY, temperature=1, n=3)))
    metrics = runtime.engine.metrics()
    assert metrics["mm_cache_queries"] - metrics["mm_cache_hits"] == (1 if cache else 2)


def test_a_cached_prefix_saves_the_encoding(tiny_vlm):
    runtime = Runtime(EngineArgs(tiny_vlm, mm_processor_cache_gb=0))
    image = picture(90, 90)
    tokens(runtime, ask(runtime, "a", image, text="a long enough question?"))
    (output,) = runtime.engine.run(
        [ask(runtime, "b", image, text="a long enough question, again?")]
    )
    assert output.num_cached_tokens >= 48
    assert runtime.engine.metrics()["mm_cache_queries"] == 5


def test_a_placeholder_that_the_model_writes_survives_preemption(tiny_vlm):
    results = []
    for room in {}, {"kv_cache_memory_bytes": 192 * 512}:
        runtime = Runtime(EngineArgs(tiny_vlm, enable_prefix_caching=False, **room))
        allowed = [runtime.family.checkpoint.token_id("<image>")]
        params = replace(GREEDY, max_tokens=60, allowed_token_ids=allowed, logprobs=1)
        outputs = runtime.engine.run(
            [ask(runtime, str(i), picture(90, 90, i), params=params) for i in range(2)]
        )
        results.append({output.request_id: output.outputs[0].logprobs for output in outputs})
    assert runtime.engine.metrics()["num_preemptions"] > 0
    assert results[0] == results[1]


def test_nan_logits_fail_their_request_alone(runtime):
    good = ask(runtime, "good")
    bad = ask(runtime, "bad", text="~")
    expected = tokens(runtime, good)["good"]
    embeddings = runtime.engine.model.decoder.embedding.base.weight
    embeddings[runtime.family.checkpoint.token_id("~")] = torch.nan
    outputs = {output.request_id: output.outputs[0] for output in runtime.engine.run([bad, good])}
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
    runtime, monkeypatch, caplog, target, error
):
    good = ask(runtime, "good")
    bad = ask(runtime, "bad", picture(9, 9), params=SamplingParams(n=2, logprobs=1))
    expected = tokens(runtime, good)["good"]
    monkeypatch.setattr(f"lorgnette.{target}", raising(error))
    outputs = {output.request_id: output.outputs for output in runtime.engine.run([bad, good])}
    assert [choice.finish_reason for choice in outputs["bad"]] == ["error", "error"]
    assert outputs["good"][0].token_ids == expected
    assert error.__name__ in caplog.text
    assert "A step failed" not in caplog.text
    assert_idle(runtime.engine)


def test_the_cache_bounds_the_context_and_says_when_it_is_too_small(tiny_lm):
    assert Runtime(EngineArgs(tiny_lm, kv_cache_memory_bytes=64 * 512)).engine.max_model_len == 64
    with pytest.raises(
        ValueError, match=r"holds 64 tokens.*Raise it to 40960, or lower max_model_len"
    ):
        Runtime(EngineArgs(tiny_lm, kv_cache_memory_bytes=64 * 512, max_model_len=65))
    with pytest.raises(ValueError, match="exceeds this machine's memory"):
        Runtime(EngineArgs(tiny_lm, kv_cache_memory_bytes=10**15))
    with pytest.raises(ValueError, match="max_model_len=1025 exceeds the 1024 positions"):
        Runtime(EngineArgs(tiny_lm, max_model_len=1025))
