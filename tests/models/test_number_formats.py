"""The option `quantization`: what each value chooses, and whole models in 4 bits."""

import json
import shutil
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from fake_cuda import gpus
from forced import assert_near, logprobs, start
from lorgnette import LLM, EngineArgs
from lorgnette.checkpoints.dummy import DummyTensors
from lorgnette.core.rounding import NF4_LEVELS, round_to_int4, round_to_nf4
from lorgnette.layers.embedding import MatrixRows
from lorgnette.models.quantization import choose_quantization
from lorgnette.models.registry import open_family
from lorgnette.models.weights import open_tensors
from lorgnette.ops import native
from lorgnette.ops.interface import NumberFormat
from quantized.packers import SCHEMES, quantize_checkpoint
from tiny import picture, save_lm, save_vlm

ROUNDINGS = {"int4": round_to_int4, "bitsandbytes": round_to_nf4}
UNCACHED = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}


@pytest.fixture(scope="module")
def mixed(every_form):
    return [(None, []), *((lora, [picture(50, 20, 1)]) for lora in [None, *every_form])]


def copy_with(model, folder, change):
    """Copies a model, with `change(name, tensor)` in place of each tensor."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    changed = {name: change(name, tensor).clone() for name, tensor in tensors.items()}
    save_file(changed, folder / "model.safetensors", {"format": "pt"})
    return folder


def chosen(model, **options):
    args = EngineArgs(model, **options)
    family = open_family(args)
    return choose_quantization(family, args, open_tensors(family)())


def test_int4_is_off_by_at_most_half_a_step():
    weight = torch.randn(3000, 100)
    weight[0] = 0
    weight[1] = weight[1].abs() + 5
    rounded = round_to_int4(weight)
    steps = rounded.scales[:, rounded.group_of_input]
    assert ((rounded.dequantize() - weight).abs() <= steps * 0.501).all()
    assert rounded.codes.max() == 15 and rounded.zeros.max() <= 15
    assert (rounded.dequantize() - weight)[2:].norm() < 0.09 * weight[2:].norm()


def test_nf4_takes_the_nearest_level():
    weight = torch.randn(5, 64)
    candidates = weight.abs().amax(1)[:, None, None] * torch.tensor(NF4_LEVELS)
    nearest = (weight[..., None] - candidates).abs().argmin(-1)
    assert torch.equal(round_to_nf4(weight).codes.long(), nearest)


@pytest.mark.parametrize("name", ROUNDINGS)
def test_rounding_changes_the_decoders_layers_and_nothing_else(tiny_vlm, tmp_path, name):
    def round_layers(tensor_name, tensor):
        if "text_model.layers" in tensor_name and tensor.ndim == 2:
            return ROUNDINGS[name](tensor).dequantize()
        return tensor

    asked = [(None, []), (None, [picture(50, 20, 1)])]
    by_hand = logprobs(start(copy_with(tiny_vlm, tmp_path, round_layers), dtype="float32"), asked)
    assert torch.equal(
        logprobs(start(tiny_vlm, dtype="float32", quantization=name), asked), by_hand
    )
    assert not torch.allclose(logprobs(start(tiny_vlm, dtype="float32"), asked), by_hand, atol=0.01)


@pytest.mark.parametrize("name", ROUNDINGS)
def test_4_bits_with_every_form_of_adapter_in_any_batch(tiny_vlm, mixed, name):
    llm = start(tiny_vlm, quantization=name, **UNCACHED)
    assert llm._engine.description.endswith(f"{name}, and int8_balanced for the tower")
    together = logprobs(llm, mixed)
    exact = start(tiny_vlm, quantization=name, dtype="float32")
    assert_near(together, logprobs(exact, mixed), 0.06)
    assert torch.equal(torch.cat([logprobs(llm, [one]) for one in mixed]), together)


@pytest.mark.slow
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("auto", 0.06)])
def test_shards_are_rounded_as_the_whole_is(tiny_vlm, mixed, split, dtype, tolerance):
    options = {"quantization": "int4", "dtype": dtype}
    sharded = logprobs(start(tiny_vlm, **options, **{split: 2}), mixed)
    assert_near(sharded, logprobs(start(tiny_vlm, **options), mixed), tolerance)


@pytest.mark.slow_without_gpu
def test_4_bits_on_cuda(tiny_vlm, mixed):
    options = {"quantization": "int4", "dtype": "float32"}
    asked = [(lora, []) for lora, _ in mixed[1:]]
    exact = logprobs(start(tiny_vlm, **options), asked)
    with gpus():
        assert_near(logprobs(start(tiny_vlm, device="cuda", **options), asked), exact, 1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_a_4_bit_model_keeps_a_tied_table_only_once(tmp_path, tied):
    save_lm(tmp_path, tie_word_embeddings=tied)
    table = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]
    kept = start(tmp_path, quantization="int4")._engine.model.decoder.embedding.base
    assert isinstance(kept.weight, MatrixRows) == tied
    assert (kept.look_up(torch.arange(len(table))) - table).norm() < 0.01 * table.norm()
    assert torch.equal(start(tmp_path)._engine.model.decoder.embedding.base.weight, table)


@pytest.mark.parametrize("stored", ["head alone", "both", "another head"])
def test_a_tied_table_may_be_stored_as_the_head(tmp_path, stored):
    usual = save_lm(tmp_path / "usual", tie_word_embeddings=True)
    folder = shutil.copytree(usual, tmp_path / "other")
    tensors = load_file(usual / "model.safetensors")
    table = tensors["model.embed_tokens.weight"]
    tensors["lm_head.weight"] = table * (2 if stored == "another head" else 1)
    if stored == "head alone":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, folder / "model.safetensors")

    llm = start(folder, quantization="int4")
    kept = llm._engine.model.decoder.embedding.base.weight
    if stored == "another head":
        assert torch.equal(kept, table)
    else:
        assert isinstance(kept, MatrixRows)
        expected = logprobs(start(usual, quantization="int4"), [(None, [])])
        assert torch.equal(logprobs(llm, [(None, [])]), expected)


@pytest.mark.parametrize("scheme", ["awq", "gptq-act-order", "bitsandbytes-nf4"])
def test_a_checkpoint_keeps_its_4_bits_unless_8_are_chosen(tmp_path, scheme):
    original = save_lm(tmp_path / "floats", hidden_size=128, intermediate_size=192)
    quantize_checkpoint(original, tmp_path / "model", SCHEMES[scheme])
    with patch.object(native, "pack_four_bits", wraps=native.pack_four_bits) as pack:
        start(tmp_path / "model", quantization="int8")
        assert pack.call_count == 0
        start(tmp_path / "model")
        assert pack.call_count == 2 * 4  # layers, and fused matrices in each


def test_floats_under_the_config_of_a_quantized_base_load_as_floats(tiny_lm, tmp_path, caplog):
    shutil.copytree(tiny_lm, tmp_path, dirs_exist_ok=True)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    assert start(tmp_path)._engine.description.endswith("with quantization int8")
    assert "names gptq, but its weights are floats" in caplog.text


@pytest.mark.parametrize(
    ("name", "tower_format"),
    [
        ("auto", NumberFormat.BALANCED),
        ("int8_balanced", NumberFormat.BALANCED),
        ("int8_fast", NumberFormat.FAST),
    ],
)
def test_a_faster_format_changes_the_tower_but_spares_its_first_attention(
    tmp_path, name, tower_format
):
    model = save_vlm(tmp_path, tower_layers=3)
    asked = [(None, []), (None, [picture(50, 20, 1)])]
    careful = logprobs(start(model, quantization="int8"), asked)
    attention = native.Native.attention
    with patch.object(native.Native, "attention", autospec=True, side_effect=attention) as spy:
        faster = logprobs(start(model, quantization=name), asked)
    formats = [call.kwargs["number_format"] for call in spy.call_args_list]
    assert formats[:3] == [NumberFormat.CAREFUL, NumberFormat.CAREFUL, tower_format]
    assert torch.equal(faster[0], careful[0]) and not torch.equal(faster[1], careful[1])
    assert_near(faster, careful, 0.1)


def test_attention_in_integers_does_not_depend_on_the_batch(tmp_path):
    llm = start(save_vlm(tmp_path, tower_layers=3), **UNCACHED)
    asked = [(None, [picture(50, 20, seed)]) for seed in range(3)]
    alone = torch.cat([logprobs(llm, [request]) for request in asked])
    assert torch.equal(logprobs(llm, asked), alone)


def test_only_a_tower_that_passed_the_gate_is_fast_by_default(docling):
    assert chosen(docling).name == "int8_fast"
    assert chosen(docling, quantization="int8").name == "int8"
    args = EngineArgs(docling)
    assert choose_quantization(open_family(args), args, DummyTensors()).name == "int8_balanced"


@pytest.mark.slow
def test_a_gated_tower_is_known_by_its_weights(docling, tmp_path):
    folder = open_family(EngineArgs(docling)).checkpoint.fetch_weights()

    def train(part):
        return lambda name, tensor: tensor * 1.01 if part in name else tensor.half()

    assert chosen(copy_with(folder, tmp_path, train("text_model"))).name == "int8_fast"
    assert chosen(copy_with(folder, tmp_path, train("self_attn.v_proj"))).name == "int8_balanced"


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"quantization": "awq_marlin"}, "awq"),
        ({"quantization": "GPTQ"}, "gptq"),
        ({"quantization": "fp8_per_block"}, "fp8"),
        ({"load_format": "bitsandbytes"}, "bitsandbytes"),
    ],
)
def test_vllms_words(options, name):
    assert EngineArgs("model", **options).quantization == name


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (None, {"quantization": "awq"}, 'is not quantized.*"int4"'),
        (None, {"quantization": "gguf"}, "not supported.*int8"),
        (None, {"quantization": "int4", "load_format": "bitsandbytes"}, "Leave one"),
        ("fp8", {"quantization": "int4"}, "already quantized with fp8"),
        ("fp8", {"quantization": "gptq"}, "already quantized with fp8"),
    ],
)
def test_a_value_that_does_not_suit_is_refused_before_any_weights(
    tiny_lm, tmp_path, method, options, message
):
    shutil.copytree(tiny_lm, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").unlink()
    if method is not None:
        config = json.loads((tmp_path / "config.json").read_text())
        config["quantization_config"] = {"quant_method": method}
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path, **options)


@pytest.mark.parametrize(
    ("options", "notice"),
    [
        ({"quantization": "int4"}, "costs accuracy"),
        ({"quantization": "fp8"}, "gives 8-bit integers"),
        ({"quantization": "int8", "dtype": "float32"}, "no 8-bit format"),
        ({"quantization": "int8_balanced"}, "has no tower"),
        ({"quantization": "int8_fast"}, "has no tower"),
    ],
)
def test_a_value_without_its_usual_effect_is_announced(tiny_lm, caplog, options, notice):
    start(tiny_lm, **options)
    assert notice in caplog.text
