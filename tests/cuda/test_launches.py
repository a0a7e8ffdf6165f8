"""How many kernels a decoder layer launches, and how often a step makes the host wait."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from engine_harness import EngineHarness
from forced import FORCED, start
from lorgnette import SamplingParams
from lorgnette.checkpoints.dummy import DummyTensors
from lorgnette.core.adapter import NO_ADAPTER, Adapter, LowRank, WeightChange
from lorgnette.core.batch import Batch, BlockTables, Routing
from lorgnette.layers.decoder import DecoderLayer
from lorgnette.layers.decoder_config import DecoderConfig
from lorgnette.layers.loader import Loader
from lorgnette.layers.shard import Shard
from lorgnette.lora.sites import Sites, variants
from lorgnette.ops.choice import choose_ops
from oracle import conversation
from tiny import DECODER, picture

DOCLING = {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
# The count does not depend on the widths, so the other layers are narrow.
LAYERS = {
    "granite-docling": DOCLING,
    "qwen3": {"model_type": "qwen3"},
    "gemma2": {"model_type": "gemma2", "head_dim": 32},
    "granite": {"model_type": "granite", "residual_multiplier": 0.22},
    "qwen2": {"model_type": "qwen2"},
}


def adapter_of_every_projection(sites):
    changes = {}
    for site in sites.by_name.values():
        if site.kind == "linear":
            outputs, inputs = site.shape
            term = LowRank(torch.randn(4, inputs), torch.randn(outputs, 4))
            changes[site] = WeightChange(terms=[term])
    return Adapter(dict(variants(changes)), vision_digest=b"", decoder_digest=b"")


def launches_of_a_layer(fake_cuda, name, num_adapters=0):
    """Returns the kernels of a decoding step whose keys are split, which takes the most."""
    ops = choose_ops("cuda", "bfloat16")
    config = DecoderConfig.parse(DECODER | {"vocab_size": 16} | LAYERS[name])
    sites = Sites()
    layer = DecoderLayer(Loader(DummyTensors(), ops, sites), "model", 0, Shard(config))
    adapters = tuple(adapter_of_every_projection(sites) for _ in range(num_adapters))

    def on_gpu(values):
        return torch.tensor(values, dtype=torch.int32).to(ops.device)

    block_tables = BlockTables(on_gpu([0, 2]), on_gpu([2]), on_gpu([[0] * 128]))
    routing = Routing(adapters or (NO_ADAPTER,), on_gpu([0, max(0, num_adapters - 1)]))
    hidden_states = torch.randn(2, config.hidden_size).to(ops.device)
    angles = torch.zeros(2, config.head_dim // 2).to(ops.device)
    batch = Batch(hidden_states, angles, angles, block_tables, routing)
    cache = ops.kv_cache(1, config.num_kv_heads, config.head_dim)
    if adapters:  # A first pass also uploads the tables of their addresses.
        layer(hidden_states, batch, cache, all_reduce=None)
    fake_cuda.launches.clear()
    layer(hidden_states, batch, cache, all_reduce=None)
    return fake_cuda.launches


@pytest.mark.parametrize("name", ["granite-docling", "qwen3", "granite"])
def test_a_layer_is_12_kernels(fake_cuda, name):
    assert launches_of_a_layer(fake_cuda, name) == [
        *("normalize", "mm", "rotate_and_store", "attend", "merge_splits", "mm", "epilogue"),
        *("normalize", "mm", "epilogue", "mm", "epilogue"),
    ]


@pytest.mark.parametrize(
    ("name", "num_adapters", "expected"),
    [
        ("gemma2", 0, 12),  # The norm of each output adds the residual.
        ("qwen2", 0, 13),  # The bias of the queries, keys and values takes one more.
        ("qwen3", 1, 20),  # Each of the four products gains `shrink` and `expand`,
        ("qwen3", 3, 20),  # however many adapters there are.
    ],
)
def test_other_layers_and_adapters(fake_cuda, name, num_adapters, expected):
    assert len(launches_of_a_layer(fake_cuda, name, num_adapters)) == expected


def transfers_by_step(fake_cuda, llm, monkeypatch):
    """Returns a list that receives each step's number of uploads, and its waits."""
    steps = []
    step = llm._engine.step

    def counted_step():
        fake_cuda.uploads = 0
        fake_cuda.waits = []
        outputs = step()
        steps.append((fake_cuda.uploads, fake_cuda.waits))
        return outputs

    monkeypatch.setattr(llm._engine, "step", counted_step)
    return steps


@pytest.mark.parametrize(
    ("options", "uploads"),
    [
        ({"temperature": 0}, 1),
        # The masks, the other edits, the random rows, their settings and the logprobs add one each.
        ({"top_p": 0.9, "logit_bias": {3: 1}, "allowed_token_ids": [3, 4], "logprobs": 2}, 6),
    ],
)
def test_a_step_waits_only_for_its_tokens(fake_cuda, tiny_lm, monkeypatch, options, uploads):
    llm = start(tiny_lm, device="cuda")
    steps = transfers_by_step(fake_cuda, llm, monkeypatch)
    llm.generate("ab", SamplingParams(max_tokens=2, ignore_eos=True, **options), use_tqdm=False)
    prefill_and_replay = [(uploads, ["cpu"])] * 2
    assert steps == prefill_and_replay


@pytest.mark.slow
def test_neither_the_tower_nor_mixed_adapters_make_the_host_wait(
    fake_cuda, tiny_vlm, every_form, monkeypatch
):
    llm = start(tiny_vlm, device="cuda", enforce_eager=True)
    for lora in every_form:  # Loading an adapter does wait for its copies.
        llm._engine.adapters.load([Path(lora.path)])
    steps = transfers_by_step(fake_cuda, llm, monkeypatch)
    chats = [conversation("what?", [picture(50, 20)])] + [conversation("a")] * len(every_form)
    params = replace(FORCED, max_tokens=1)
    llm.chat(chats, params, use_tqdm=False, lora_request=[None, *every_form])
    *tower_waits, prefill_waits = [waits for _, waits in steps]
    assert tower_waits == [[]] * 3
    assert prefill_waits == ["cpu"]


def test_beside_a_stream_the_tower_is_not_queued_ahead(fake_cuda, tiny_vlm):
    harness = EngineHarness.of(start(tiny_vlm, device="cuda", enforce_eager=True))
    engine = harness.engine
    stream = harness.chat_request("stream", conversation("a"), FORCED)
    engine.add(replace(stream, streaming=True))
    engine.step()
    engine.add(harness.chat_request("page", conversation("a", [picture(20, 20)]), FORCED))
    fake_cuda.waits = []
    engine.step()
    assert fake_cuda.waits == ["synchronize"]
