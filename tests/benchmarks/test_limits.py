import copy

import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import dummy_models, limits, model_sizes
from benchmarks.job import Answer, Run
from benchmarks.pages import noise
from lorgnette import LLM, EngineArgs
from lorgnette.inputs.frontend import Frontend

PEAKS = {"int8": 1000, "float32": 100, "memory": 10}


def test_shares_count_only_the_work_that_was_done():
    counts = {
        "tile_operations": 500,
        "layer_weights": 50,
        "head_weights": 50,
        "key_operations": 10,
        "key_bytes": 1,
        "mm_cache_queries": 5,
        "mm_cache_hits": 1,
        "decode_steps": 10,
        "spec_decode_num_draft_tokens": 0,
        "spec_decode_num_accepted_tokens": 0,
    }
    answer = Answer(prompt_tokens=15, prompt_ids=None, token_ids=[0] * 11, text="", cached_tokens=5)
    # Prefill's 10 new rows take 1,000 operations, and its 100 attending pairs as many again.
    stages = {"encode": 4, "prefill": 4, "decode": 120}
    run = Run(
        description="",
        load_seconds=0,
        seconds=0,
        stages=stages,
        peak_bytes=0,
        answers=[],
        passes=[answer],
        counts=counts,
    )
    assert limits.shares(run, PEAKS) == pytest.approx({"encode": 0.5, "prefill": 0.5, "decode": 1})


def assert_counts_as_torch_does(folder, size):
    llm = LLM(folder, dtype="float32", device="cpu", load_format="dummy")
    # The counter sees into attention only where that is made of plain products.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        llm.encode_images(noise(size))
    metrics = {metric.name: metric.value for metric in llm.get_metrics()}
    tiles = metrics["vllm:mm_cache_queries"] - metrics["vllm:mm_cache_hits"]
    family = Frontend(EngineArgs(folder)).family
    assert tiles * model_sizes.tile_operations(family, size) == counter.get_total_flops() > 0


def test_idefics3s_encoding_is_counted_as_torch_counts_it(tiny_vlm):
    assert_counts_as_torch_does(tiny_vlm, (90, 50))


@pytest.mark.parametrize("name", ["LightOnOCR-1B", "H2OVL-Mississippi-800M"])
def test_a_shapes_encoding_is_counted_as_torch_counts_it(name, monkeypatch, tmp_path):
    config = copy.deepcopy(dummy_models.CONFIGS[name])
    small = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    config["vision_config"] |= small | {"hidden_size": 32}
    decoder = config.get("text_config") or config["llm_config"]
    decoder |= small | {"hidden_size": 64, "num_key_value_heads": 2, "vocab_size": 512}
    monkeypatch.setitem(dummy_models.CONFIGS, name, config)
    assert_counts_as_torch_does(dummy_models.save(name, tmp_path), (190, 100))
