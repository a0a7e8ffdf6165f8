"""Each layout is read back to exactly the matrix that was packed."""

import json
import pickle

import pytest
import torch

from adapters import model_tensors_read
from lorgnette.checkpoints.names import Rename
from lorgnette.checkpoints.tensors import Tensors, weight_files
from quantized.one_module import SHAPE, matrix, scheme_of, store
from quantized.packers import (
    ALL,
    SCHEMES,
    VARIANTS,
    Awq,
    Bitsandbytes4,
    CompressedTensors,
    Fp8,
    Gptq,
    save_tensors,
)

LAYOUTS = SCHEMES | VARIANTS


def assert_reads(tensors, name, expected):
    torch.testing.assert_close(tensors.read(name, tuple(expected.shape)), expected, rtol=0, atol=0)


def word(value):
    return torch.tensor([[value]], dtype=torch.uint32).view(torch.int32)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_fused_module_is_read_in_parts(tmp_path, layout):
    packer = LAYOUTS[layout]
    stored, rounded = packer.pack(matrix())
    renames = [Rename("qkv", ("q", "k", "v")), Rename("^old", "new")]
    tensors = store(tmp_path, packer.config, {"old.qkv": stored}, renames)
    assert list(tensors.names) == ["new.q.weight", "new.k.weight", "new.v.weight"]

    for name, part in zip(tensors.names, rounded.chunk(3), strict=True):
        assert tensors.stored_name(name) == "old.qkv.weight"
        assert_reads(tensors, name, part)
        four_bit = tensors.read_four_bit(name, tuple(part.shape))
        if packer.bits > 4:
            assert four_bit is None
            continue
        assert torch.equal(four_bit.dequantize(), part)
        assert four_bit.codes.dtype == four_bit.zeros.dtype == torch.uint8
        assert max(four_bit.codes.max(), four_bit.zeros.max()) < 2**packer.bits


@pytest.mark.parametrize("layout", SCHEMES)
def test_only_headers_are_read_to_check_or_to_learn_the_bits(tmp_path, layout):
    packer = SCHEMES[layout]
    with model_tensors_read() as names_read:
        tensors = store(tmp_path, packer.config, {"m": packer.pack(matrix())[0]})
        tensors.check("m.weight", SHAPE)
        assert not names_read
        tensors.read_four_bit("m.weight", SHAPE)
        assert bool(names_read) == (packer.bits <= 4)


@pytest.mark.parametrize(
    ("packer", "shape"),
    [
        (Bitsandbytes4(double=True), (7, 33)),  # the last byte is half full
        (Gptq(act_order=True), (600, 512)),  # it is dequantized in several chunks
    ],
)
def test_other_sizes(tmp_path, packer, shape):
    stored, rounded = packer.pack(matrix(shape))
    tensors = store(tmp_path, packer.config, {"m": stored})
    assert_reads(tensors, "m.weight", rounded)
    assert_reads(tensors, "m.weight", rounded[None])


def test_the_order_of_codes_in_a_word(tmp_path):
    """These words are written out, so that a packer and its reader cannot share a mistake."""
    counting = torch.arange(8.0)
    awq = {"qweight": word(0x75316420), "qzeros": word(0x11110000), "scales": torch.ones(1, 8)}
    tensors = store(tmp_path, Awq().config, {"m": awq})
    assert_reads(tensors, "m.weight", (counting - counting % 2)[:, None])

    gptq = {"qweight": word(0x76543210), "qzeros": word(2), "scales": torch.ones(1, 1)}
    for stored_as, zero in ("gptq", 3), ("gptq_v2", 2):
        tensors = store(tmp_path, Gptq(format=stored_as).config, {"m": gptq})
        assert_reads(tensors, "m.weight", counting[None] - zero)

    packed = {"weight_packed": word(0x76543210), "weight_scale": torch.ones(1, 1)}
    tensors = store(tmp_path, CompressedTensors().config, {"m": packed})
    assert_reads(tensors, "m.weight", counting[None] - 8)


def test_a_module_may_be_spread_over_shards(tmp_path):
    stored, rounded = Gptq().pack(matrix())
    for key, tensor in stored.items():
        save_tensors({f"m.{key}": tensor}, tmp_path / f"{key}.safetensors")
    scheme = scheme_of(tmp_path, {"quantization_config": Gptq().config})
    assert_reads(Tensors(tmp_path.glob("*.safetensors"), (), scheme), "m.weight", rounded)


@pytest.mark.parametrize("layout", SCHEMES)
@pytest.mark.parametrize("listed", [["floats"], [], ["another.naming.floats"], ["packed"]])
def test_a_module_in_floats_stays_so_whatever_the_lists_say(tmp_path, layout, listed):
    packer = SCHEMES[layout]
    stored, rounded = packer.pack(matrix((8, 32)))
    lists = ("modules_to_not_convert", "ignore", "ignored_layers", "llm_int8_skip_modules")
    floats = matrix().bfloat16()
    modules = {"packed": stored, "floats": {"weight": floats}}
    tensors = store(tmp_path, packer.config | dict.fromkeys(lists, listed), modules)
    assert_reads(tensors, "packed.weight", rounded)
    assert_reads(tensors, "floats.weight", floats)
    assert tensors.read_four_bit("floats.weight", SHAPE) is None


def assert_reads_mixed(folder, config, packers):
    packed = {name: packer.pack(matrix()) for name, packer in packers.items()}
    tensors = store(folder, config, {name: stored for name, (stored, _) in packed.items()})
    for name, (_, rounded) in packed.items():
        assert_reads(tensors, f"{name}.weight", rounded)
    return tensors


def test_dynamic_rules_in_another_naming(tmp_path):
    dynamic = {
        r"+:model\.layers\.0\..*": {"bits": 8, "group_size": 64},
        r"model\.layers\.1\..*": {"bits": 3, "desc_act": True},
        r"-:model\.layers\.2\..*": {},
    }
    packers = {
        "llm.0.q_proj": Gptq(8, 64),
        "llm.1.q_proj": Gptq(3, act_order=True),
        "lm_head": Gptq(),
    }
    assert_reads_mixed(tmp_path, Gptq().config | {"dynamic": dynamic, "lm_head": True}, packers)


@pytest.mark.parametrize("prefix", ["", "another.naming."])
def test_several_config_groups(tmp_path, prefix):
    packers = {
        "a": CompressedTensors(),
        "b": CompressedTensors(symmetric=False, act_order=True),
        "c": CompressedTensors(bits=8, block=(1, 64)),
        "d": CompressedTensors("float-quantized", 8, (1, ALL)),
        "e": CompressedTensors("int-quantized", 8, (1, ALL)),
        "f": CompressedTensors("int-quantized", 4, (1, ALL)),
    }
    groups = {name: packer.group([f"re:{prefix}{name}$"]) for name, packer in packers.items()}
    config = CompressedTensors().config | {"format": "mixed-precision", "config_groups": groups}
    tensors = assert_reads_mixed(tmp_path, config, packers)
    # Only the targets can tell that the bytes of the last hold 4 bits.
    assert (tensors.read_four_bit("f.weight", SHAPE) is None) == bool(prefix)


@pytest.mark.parametrize(
    ("packer", "changes"),
    [
        (Gptq(), {"g_idx": None}),
        (Gptq(), {"g_idx": torch.zeros(SHAPE[1], dtype=torch.int32)}),
        (CompressedTensors(), {"weight_shape": None}),
        (CompressedTensors(), {"weight_g_idx": torch.full(SHAPE[1:], -1, dtype=torch.int32)}),
        (CompressedTensors(), {"weight_zero_point": torch.zeros(90, 7, dtype=torch.int8)}),
        (SCHEMES["bitsandbytes-8-bits"], {"weight_format": None}),
    ],
)
def test_tensors_that_other_releases_add_or_omit(tmp_path, packer, changes):
    stored, rounded = packer.pack(matrix())
    stored = {key: tensor for key, tensor in (stored | changes).items() if tensor is not None}
    assert_reads(store(tmp_path, packer.config, {"m": stored}), "m.weight", rounded)


@pytest.mark.parametrize(
    ("packer", "config"),
    [
        (Gptq(symmetric=True, format="gptq_v2"), Gptq(symmetric=True).config),
        (Gptq(symmetric=True), Gptq(symmetric=True, format="gptq_v2").config),
        (Gptq(format="gptq_v2"), Gptq().config | {"format": "gptq_v2"}),
        (Gptq(), {"bits": 4, "group_size": 32, "desc_act": False}),
        (Awq(), {"w_bit": 4, "q_group_size": 32, "version": "GEMM", "zero_point": True}),
        (Awq(version="gemv"), Awq().config | {"format": "gemv"}),
        (Fp8((128, 128)), {"quant_method": "fp8"}),
        (Fp8((1, ALL)), {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
        (Bitsandbytes4(), {"load_in_4bit": True}),
        (CompressedTensors(), {"config_groups": CompressedTensors().config["config_groups"]}),
        (
            CompressedTensors(),
            CompressedTensors().config | {"sparsity_config": {"format": "dense"}},
        ),
    ],
)
def test_configs_that_are_old_or_careless(tmp_path, packer, config):
    assert_reads_mixed(tmp_path, config, {"m": packer})


def test_a_bias_of_zeros_beside_gptq_is_not_listed_but_can_be_read(tmp_path):
    stored, _ = Gptq().pack(matrix())
    zeros = torch.zeros(SHAPE[0])
    modules = {
        "filler": stored | {"bias": zeros},
        "real": stored | {"bias": zeros + 1},
        "floats": {"weight": matrix(), "bias": zeros},
    }
    tensors = store(tmp_path, Gptq().config, modules)
    assert {name for name in tensors.names if "bias" in name} == {"real.bias", "floats.bias"}
    assert_reads(tensors, "filler.bias", zeros)


@pytest.mark.parametrize(
    ("config", "declared"),
    [
        (Fp8().config, True),
        (CompressedTensors().config | {"kv_cache_scheme": {"num_bits": 8}}, True),
        (CompressedTensors(static_activations=True).config, True),
        (CompressedTensors().config, False),
        (Gptq().config | {"activation": {"mode": "w4afp8"}}, True),
        (Gptq().config, False),
        (Awq().config, False),
    ],
)
def test_a_scale_is_passed_over_only_if_the_description_says_so(tmp_path, config, declared):
    scales = dict.fromkeys(["k_scale", "v_scale", "k_proj.output_scale"], torch.ones(()))
    tensors = store(tmp_path, config, {"self_attn": scales})
    assert len(list(tensors.names)) == (0 if declared else 3)
    description = scheme_of(tmp_path, {"quantization_config": config}).description
    assert ("is not applied" in description) == declared


@pytest.mark.parametrize(
    ("packer", "method", "description"),
    [
        (Awq(128), "awq", "AWQ, 4 bits in groups of 128"),
        (Gptq(3, act_order=True), "gptq", "GPTQ, 3 bits in groups of 32, with act-order"),
        (Gptq(8, ALL), "gptq", "GPTQ, 8 bits with a scale for each channel"),
        (CompressedTensors(), "compressed-tensors", "compressed-tensors, 4 bits in groups of 32"),
        (Fp8((32, 64)), "fp8", "FP8 in blocks of 32 by 64"),
        (Bitsandbytes4(), "bitsandbytes", "bitsandbytes, 4 bits in NF4"),
    ],
)
def test_a_scheme_names_itself_and_can_be_pickled(tmp_path, packer, method, description):
    scheme = scheme_of(tmp_path, {"quantization_config": packer.config})
    assert scheme.method == method
    assert scheme.description.split(";")[0] == description
    assert pickle.loads(pickle.dumps(scheme)) == scheme


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
@pytest.mark.parametrize("section", ["llm_config", "text_config"])
def test_a_config_in_the_decoders_section(tmp_path, section, key):
    config = {"quantization_config": None, section: {key: Awq().config}}
    assert scheme_of(tmp_path, config).description == "AWQ, 4 bits in groups of 32"


@pytest.mark.parametrize(
    ("file", "settings", "description"),
    [
        ("quantize_config.json", {"bits": 8, "group_size": 64}, "GPTQ, 8 bits in groups of 64"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64}, "AWQ, 4 bits in groups of 64"),
        ("quantize_config.json", Awq().config, "AWQ, 4 bits in groups of 32"),
        ("quantize_config.json", {"per_channel": True, "reduce_range": True}, None),
    ],
)
def test_a_config_in_a_file_of_its_own(tmp_path, file, settings, description):
    (tmp_path / file).write_text(json.dumps(settings))
    scheme = scheme_of(tmp_path, {})
    assert (scheme and scheme.description) == description


def test_the_tools_file_adds_what_config_json_lacks(tmp_path):
    settings = Gptq(2).config | {"dynamic": {".*": {"bits": 8}}}
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    scheme = scheme_of(tmp_path, {"quantization_config": Gptq().config})
    assert scheme.description == "GPTQ, 4 or 8 bits in groups of 32"


@pytest.mark.parametrize(("base_name", "stem"), [(None, "gptq_model-4bit-32g"), ("mine", "mine")])
def test_autogptq_names_its_own_file(tmp_path, base_name, stem):
    settings = Gptq().config | {"model_file_base_name": base_name}
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    (tmp_path / f"{stem}.safetensors").touch()
    assert weight_files(tmp_path) == [tmp_path / f"{stem}.safetensors"]
