"""The shared decoder against transformers, and the hooks that it offers to layers above."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine_harness import EngineHarness
from lorgnette import EngineArgs
from lorgnette.core.batch import Batch, BlockTables, DeepstackImage, Routing
from lorgnette.core.prompt import Prompt
from lorgnette.models.registry import open_family
from lorgnette.models.weights import load_model
from lorgnette.ops.native import Native
from lorgnette.ops.reference import Reference
from tiny import save_lm

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CAPS = {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 20.0}
GAIN = {"embedding_multiplier": 4.0}
IDS = [7 * i % 250 for i in range(70)]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        (
            "llama",
            {"tie_word_embeddings": True, "head_dim": 72, "attention_bias": True, "mlp_bias": True},
        ),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
        ("mistral", {"sliding_window": 20}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 32}),
        ("gemma2", {"head_dim": 32, "sliding_window": 20, "query_pre_attn_scalar": 90, **CAPS}),
        (
            "granite",
            {
                "attention_multiplier": 0.1,
                "residual_multiplier": 0.5,
                "logits_scaling": 3.0,
                **GAIN,
            },
        ),
        (
            "granitemoehybrid",
            {
                "layer_types": ["attention", "attention"],
                "position_embedding_type": "rope",
                "num_local_experts": 0,
                "shared_intermediate_size": 160,
                "attention_multiplier": 0.1,
                "mamba_n_heads": 8,
                "use_cache": False,
            },
        ),
    ],
)
def test_logits_match_transformers(tmp_path, kind, changes):
    save_lm(tmp_path, kind, **changes)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    with torch.no_grad():
        expected = model(torch.tensor([IDS]))

    def score(dtype):
        harness = EngineHarness(EngineArgs(tmp_path, dtype=dtype, max_num_batched_tokens=30))
        return harness.engine.score(Prompt(IDS[:1]), IDS[1:])

    exact = score("float32")
    native = score("auto")
    torch.testing.assert_close(exact, expected.logits[0, :-1], rtol=1e-4, atol=1e-4)
    assert (native - exact).norm() / exact.norm() < 0.05


@pytest.mark.parametrize("ops", [Reference, Native])
def test_features_are_added_before_their_layer_and_each_branch_is_reduced(tiny_lm, ops):
    ops = ops()
    layers = load_model(open_family(EngineArgs(tiny_lm)), ops).decoder.layers
    caches = [ops.kv_cache(1, 2, 24) for _ in layers.by_number]
    block_tables = BlockTables(
        starts=torch.tensor([0, 5], dtype=torch.int32),
        lengths=torch.tensor([5], dtype=torch.int32),
        tables=torch.tensor([[0]], dtype=torch.int32),
    )
    batch = Batch(
        torch.randn(5, 96), torch.ones(5, 12), torch.zeros(5, 12), block_tables, Routing()
    )
    rows = torch.tensor([1, 3])
    added = torch.randn(2, 96)

    first, second = layers.by_number.values()
    between = first(batch.embeddings, batch, caches[0], None)
    between[rows] += added
    expected = second(between, batch, caches[1], None)
    with_image = replace(batch, deepstack=[DeepstackImage(rows, {1: added})])
    assert torch.equal(layers(with_image, caches), expected)

    assert torch.equal(layers(batch, caches, all_reduce=torch.clone), layers(batch, caches))
    assert torch.equal(layers(batch, caches, all_reduce=torch.zeros_like), batch.embeddings)
