"""The whole engine on CUDA, against the float32 reference."""

import gc
import math
import weakref
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from fake_cuda import gpus
from forced import FORCED, assert_near, logprobs, start
from lorgnette import SamplingParams
from lorgnette.models import idefics3
from lorgnette.sampling_params import StructuredOutputsParams
from tiny import picture

EXACT = {"dtype": "float32", "enable_prefix_caching": False, "mm_processor_cache_gb": 0}
ON_GPU = EXACT | {"device": "cuda"}


@pytest.fixture(scope="module")
def exact(tiny_vlm):
    # It captures nothing, or a stale buffer could mislead both sides alike.
    return start(tiny_vlm, **EXACT, enforce_eager=True)


@pytest.fixture(scope="module")
def mixed(every_form):
    small = [picture(50, 20, 1)]
    return [
        (None, small),
        *((lora, [] if index % 2 else small) for index, lora in enumerate(every_form)),
    ]


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        ("float32", 1e-4),
        pytest.param("float16", 0.01, marks=pytest.mark.slow_without_gpu),
        pytest.param("auto", 0.05, marks=pytest.mark.slow_without_gpu),
    ],
)
def test_a_mixed_batch(gpu, tiny_vlm, exact, mixed, dtype, tolerance):
    llm = start(tiny_vlm, device="cuda", dtype=dtype)
    assert dtype.replace("auto", "bfloat16") in llm._engine.description
    assert_near(logprobs(llm, mixed), logprobs(exact, mixed), tolerance)


@pytest.mark.skipif(
    torch.cuda.is_available(), reason="the interpreter is for machines without a GPU"
)
@pytest.mark.slow
def test_static_buffers_run_eagerly_in_the_interpreter_alone(tiny_vlm, exact, mixed):
    llm = start(tiny_vlm, **ON_GPU)
    assert "interpreter" in llm._engine.description
    for asked in mixed[:4], mixed[1:4]:  # both in the buffers for four rows
        assert_near(logprobs(llm, asked), logprobs(exact, asked), 1e-4)
    assert len(llm._engine._executor._captures) == 2  # with that of the first step


@pytest.mark.slow_without_gpu
def test_graphs_stay_right_as_adapters_and_batches_change(gpu, tiny_vlm, exact, every_form):
    llm = start(tiny_vlm, **ON_GPU, max_loras=3)
    a, b, c, d = every_form[:4]
    captured = []
    for loras in [None, a, b, c], [c, None, a], [b, d, a], [a], [None], [d, a, b]:
        asked = [(lora, []) for lora in loras]
        assert_near(logprobs(llm, asked), logprobs(exact, asked), 1e-4)
        llm._engine._executor._ops._cached_table.cache_clear()  # a graph must keep its own
        captured.append(len(llm._engine._executor._captures))
    # The step at the start has already captured the graph for one row of the base model.
    assert captured == [2, 2, 3, 4, 4, 4]
    assert gpu is None or (gpu.captures, gpu.replays) == (4, 13)


def test_enforce_eager_captures_nothing(gpu, tiny_lm):
    llm = start(tiny_lm, **ON_GPU, enforce_eager=True)
    assert_near(logprobs(llm, [(None, [])]), logprobs(start(tiny_lm, **EXACT), [(None, [])]), 1e-4)
    assert not llm._engine._executor._captures


@pytest.mark.slow_without_gpu
def test_a_graph_does_not_keep_an_evicted_adapter(gpu, tiny_vlm, every_form):
    llm = start(tiny_vlm, **ON_GPU, max_loras=1, max_cpu_loras=1)
    held = []
    for lora in every_form[:2]:
        logprobs(llm, [(lora, []), (None, [])])
        held.append(weakref.ref(next(iter(llm._engine.adapters.held))))
    gc.collect()
    assert [bool(adapter()) for adapter in held] == [False, True]


def record_passes(monkeypatch, tiles_per_pass, tiles_that_fit=math.inf):
    """Returns a list that receives the number of tiles in each pass of the tower."""
    passes = []
    encode = idefics3._Vision.encode

    def record_and_encode(vision, tiles, routing):
        passes.append(len(tiles))
        if len(tiles) > tiles_that_fit:
            raise torch.OutOfMemoryError
        return encode(vision, tiles, routing)

    monkeypatch.setattr(
        "lorgnette.engine.working_memory._MAX_PIXELS_PER_PASS", tiles_per_pass * 64 * 64
    )
    monkeypatch.setattr(idefics3._Vision, "encode", record_and_encode)
    return passes


@pytest.mark.parametrize(
    ("room", "passes"),
    [pytest.param(100, [6, 3], marks=pytest.mark.slow_without_gpu), (4, [4, 3, 2])],
)
def test_tiles_of_one_adapter_are_encoded_together(
    gpu, tiny_vlm, exact, every_form, monkeypatch, room, passes
):
    asked = [
        (lora, [picture(50, 20, seed)]) for seed, lora in enumerate([None, every_form[0], None])
    ]
    expected = logprobs(exact, asked)
    seen = record_passes(monkeypatch, tiles_per_pass=room)
    llm = start(tiny_vlm, **ON_GPU)
    assert_near(logprobs(llm, asked), expected, 1e-4)
    assert seen == passes
    assert llm._engine.metrics()["mm_cache_hits"] == 0


def test_a_pass_that_runs_out_of_memory_fails_no_request(gpu, tiny_vlm, exact, monkeypatch):
    asked = [(None, [picture(50, 20, seed)]) for seed in range(4)]
    expected = logprobs(exact, asked)
    seen = record_passes(monkeypatch, tiles_per_pass=12, tiles_that_fit=6)
    assert_near(logprobs(start(tiny_vlm, **ON_GPU), asked), expected, 1e-4)
    assert seen == [12, 1, 1, 1, 6, 3]


def test_embeddings_come_back_to_the_cpu_and_stand_for_their_image(gpu, tiny_vlm, exact):
    llm = start(tiny_vlm, **ON_GPU)
    image = picture(50, 20)
    (embeddings,) = llm.encode_images([image])
    assert embeddings.tensor.device.type == "cpu"
    assert_near(logprobs(llm, [(None, [embeddings])]), logprobs(exact, [(None, [image])]), 1e-4)


def texts_and_ranks(output):
    """Returns what must be equal on both devices, which the logprobs' last digits need not be."""
    steps = output.prompt_logprobs[1:] if output.prompt_logprobs else []
    for choice in output.outputs:
        steps += choice.logprobs or []
    ranks = [[(token, entry.rank) for token, entry in step.items()] for step in steps]
    return [choice.text for choice in output.outputs], ranks


def test_sampling_with_drafts_grammars_and_prompt_logprobs(gpu, tiny_lm):
    few = {"allowed_token_ids": [64, 65], "max_tokens": 12, "seed": 3, "logprobs": 2}
    params = [
        SamplingParams(temperature=0, logit_bias={64: 100}, max_tokens=12),
        SamplingParams(temperature=1, frequency_penalty=0.3, repetition_penalty=1.2, n=2, **few),
        SamplingParams(
            seed=1,
            max_tokens=12,
            structured_outputs=StructuredOutputsParams(regex="(ab){3}[0-9]{2}"),
        ),
        SamplingParams(top_p=0.8, top_k=20, seed=2, max_tokens=2, prompt_logprobs=1),
    ]
    llm = start(tiny_lm, **ON_GPU, speculative_config={"num_speculative_tokens": 4})
    prompts = ["aaaaaaaa", "abababba", "abababab", "the end"]
    if find_spec("llguidance") is None:  # `make test-gpu` does not require it.
        del prompts[2], params[2]
    actual = llm.generate(prompts, params, use_tqdm=False)
    expected = start(tiny_lm, **EXACT).generate(prompts, params, use_tqdm=False)
    assert list(map(texts_and_ranks, actual)) == list(map(texts_and_ranks, expected))
    metrics = llm._engine.metrics()
    assert 0 < metrics["spec_decode_num_accepted_tokens"] < metrics["spec_decode_num_draft_tokens"]


def test_logits_stay_on_the_device(fake_cuda, tiny_lm):
    llm = start(tiny_lm, **ON_GPU)
    fake_cuda.returned.clear()
    llm.generate(
        ["a", "b"],
        SamplingParams(top_p=0.9, repetition_penalty=1.1, max_tokens=3, logprobs=2),
        use_tqdm=False,
    )
    # Each row returns the id, logprob and rank of its token and of the two likeliest.
    assert max(fake_cuda.returned) == 2 * 9


def test_nan_fails_its_request_alone(gpu, tiny_lm):
    llm = start(tiny_lm, **ON_GPU)
    embeddings = llm._engine.model.decoder.embedding.base.weight
    embeddings[llm._frontend.family.checkpoint.token_id("~")] = torch.nan
    outputs = llm.generate(["~", "a"], replace(FORCED, logprobs=None), use_tqdm=False)
    assert [output.outputs[0].finish_reason for output in outputs] == ["error", "length"]


def test_a_panic_in_planning_one_row_fails_its_request_alone(gpu, tiny_lm, monkeypatch):
    class Panic(BaseException):
        """Like the error for a panic in Rust, this is no Exception."""

    def panic(*_):
        raise Panic

    monkeypatch.setattr("lorgnette.engine.sampling.bad_words.BadWordTrie.banned_after", panic)
    good = replace(FORCED, logprobs=None)
    bad = replace(good, bad_words=["x"])
    outputs = start(tiny_lm, **ON_GPU).generate(["a", "b"], [bad, good], use_tqdm=False)
    assert [output.outputs[0].finish_reason for output in outputs] == ["error", "length"]


@pytest.mark.slow_without_gpu
def test_a_second_gpu(tiny_vlm, exact, mixed):
    with gpus(2):
        assert_near(
            logprobs(start(tiny_vlm, **EXACT, device="cuda:1"), mixed[1:3]),
            logprobs(exact, mixed[1:3]),
            1e-4,
        )
        with pytest.raises(ValueError, match=r"GPUs up to cuda:99, but torch sees \d"):
            start(tiny_vlm, device="cuda:98", tensor_parallel_size=2)
