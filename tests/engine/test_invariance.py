"""On the default path a request's tokens and logprobs depend on nothing but the request."""

import pytest

from lorgnette import LLM, SamplingParams
from lorgnette.ops.native import usable_levels
from tiny import picture

NO_CACHES = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}


def jobs():
    a = picture(100, 100, 1)
    b = picture(100, 100, 2)
    c = picture(300, 40, 3)
    prompts = [
        ("the start " * 9, []),
        ("<image>what is in the picture?", [a]),
        ("<image>what is in the picture?", [b]),
        ("<image>what is in the other one?", [a]),
        ("first <image> then <image> and <image>.", [c, a, c]),
        ("the start " * 20, []),
        ("x", []),
    ]
    styles = [
        {"temperature": 0},
        {"seed": 5, "top_p": 0.9, "n": 2},
        {"seed": 6, "repetition_penalty": 1.3},
    ]
    batch = []
    for index, (text, images) in enumerate(prompts):
        style = styles[index % 3]
        params = SamplingParams(max_tokens=40 + 3 * index, ignore_eos=True, logprobs=2, **style)
        batch.append(({"prompt": text, "multi_modal_data": {"image": images}}, params))
    return batch


def answers(llm, batch):
    prompts = [prompt for prompt, _ in batch]
    params = [params for _, params in batch]
    results = []
    for output in llm.generate(prompts, params, use_tqdm=False):
        results.append([(choice.token_ids, choice.logprobs) for choice in output.outputs])
    return results


def count(llm, name):
    return next(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")


@pytest.fixture(
    scope="module", params=[level for level in usable_levels() if "emulated" not in level]
)
def alone(request, tiny_vlm):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LORGNETTE_CPU_LEVEL", request.param)
        llm = LLM(tiny_vlm, enforce_eager=True, **NO_CACHES)
        solo = [answers(llm, [job])[0] for job in jobs()]
        # All nine answers differ, so that a mix-up would show.
        assert len({tuple(token_ids) for answer in solo for token_ids, _ in answer}) == 9
        yield solo


def test_in_a_batch(tiny_vlm, alone):
    assert answers(LLM(tiny_vlm), jobs()) == alone


@pytest.mark.parametrize("budget", [1, 7, 33])
def test_in_chunks(tiny_vlm, alone, budget):
    assert answers(LLM(tiny_vlm, max_num_batched_tokens=budget, **NO_CACHES), jobs()) == alone


@pytest.mark.parametrize(
    ("off", "hits"), [("mm_processor_cache_gb", "prefix"), ("enable_prefix_caching", "mm")]
)
def test_from_a_cache(tiny_vlm, alone, off, hits):
    llm = LLM(tiny_vlm, **{off: NO_CACHES[off]})
    answers(llm, jobs())
    before = count(llm, f"{hits}_cache_hits")
    assert answers(llm, jobs()) == alone
    assert count(llm, f"{hits}_cache_hits") > before + 10


@pytest.mark.parametrize("caches", [{}, NO_CACHES])
def test_preempted(tiny_vlm, alone, caches):
    llm = LLM(tiny_vlm, kv_cache_memory_bytes=256 * 512, max_num_batched_tokens=50, **caches)
    assert answers(llm, jobs()) == alone
    assert count(llm, "num_preemptions") > 0
    assert count(llm, "kv_cache_usage_perc") == 0


@pytest.mark.slow
def test_with_real_weights(smolvlm):
    options = {"mm_processor_kwargs": {"do_image_splitting": False}, "max_model_len": 160}
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, logprobs=1)
    text = "User:<image>Describe it.\nAssistant:"
    prompts = [
        {"prompt": text, "multi_modal_data": {"image": picture(99, 80, 0)}},
        {"prompt": text, "multi_modal_data": {"image": picture(99, 80, 1)}},
        "Once upon a time",
    ]
    batch = [(prompt, params) for prompt in prompts]
    llm = LLM(smolvlm, **options, **NO_CACHES)
    solo = [answers(llm, [job])[0] for job in batch]
    squeezed = LLM(smolvlm, **options, kv_cache_memory_bytes=192 * 23040, max_num_batched_tokens=37)
    assert answers(squeezed, batch) == solo
    assert count(squeezed, "num_preemptions") > 0
