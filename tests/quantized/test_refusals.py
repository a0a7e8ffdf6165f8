"""A scheme that we cannot read, and a damaged module, are each refused by name."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from lorgnette import LLM
from lorgnette.cli.main import main
from lorgnette.core.errors import CheckpointError
from quantized.one_module import SHAPE, matrix, scheme_of, store
from quantized.packers import (
    SCHEMES,
    VARIANTS,
    Awq,
    Bitsandbytes4,
    Bitsandbytes8,
    CompressedTensors,
    Fp8,
    Gptq,
    json_bytes,
    quantize_checkpoint,
    save_tensors,
)

STATE = "weight.quant_state.bitsandbytes__nf4"
# The tensors that a module can do without, or that are not applied.
OPTIONAL = ("weight_shape", "weight_format", "input_scale")
LAYOUTS = SCHEMES | {name: VARIANTS[name] for name in ("awq-gemv-64", "packed-act-order")}


def compressed(stored_as="pack-quantized", targets=("Linear",), **weights):
    group = {"targets": targets, "weights": {"num_bits": 4} | weights}
    return CompressedTensors().config | {"format": stored_as, "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("config", "feature"),
    [
        *(
            ({"quant_method": method}, f"quant_method '{method}'")
            for method in ("hqq", "mxfp4", "modelopt", "marlin", "gguf", "aqlm", "torchao")
        ),
        ({"bits": 4, "group_size": 64}, "names no quant_method"),
        (Awq(version="marlin").config, "version 'marlin'"),
        (Awq(version="gemv_fast").config, "version 'gemv_fast'"),
        (Awq().config | {"backend": "llm-awq"}, "llm-awq"),
        (Awq().config | {"bits": 8}, "bits 8"),
        (Awq(32, "gemv").config | {"dynamic": {".*": {"group_size": 64}}}, "several group sizes"),
        (Gptq(format="marlin").config, "checkpoint_format 'marlin'"),
        (Gptq().config | {"format": "bitblas"}, "format 'bitblas'"),
        (Gptq().config | {"is_marlin_format": True}, "Marlin"),
        (Gptq(5).config, "bits 5"),
        (Gptq().config | {"dynamic": {".*": {"bits": 6}}}, "bits 6"),
        (Gptq().config | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (Gptq().config | {"rotation": "hadamard"}, "rotation"),
        (Gptq().config | {"adapter": {"name": "lora"}}, "EoRA"),
        (Fp8().config | {"weight_scale_semantics": "inverse"}, "GPTQModel's own FP8"),
        (Bitsandbytes4("af4").config, "bnb_4bit_quant_type 'af4'"),
        (compressed("nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
        (compressed("mxfp4-pack-quantized"), "mxfp4-pack-quantized"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("dense"), "save_compressed=True"),
        (compressed("mixed-precision", type="float"), "4-bit floats"),
        (compressed(strategy="tensor_group"), "strategy 'tensor_group'"),
        (compressed(num_bits=16), "num_bits 16"),
        (compressed(dynamic=True), "dynamic"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"transform_config": {"config_groups": {"v": {}}}}, "transform_config"),
    ],
)
def test_another_scheme_is_refused_by_its_config(tmp_path, config, feature):
    message = f"acme/model is quantized with .*{feature}.*Load the unquantized model"
    with pytest.raises(CheckpointError, match=message):
        scheme_of(tmp_path, {"quantization_config": config})


def test_modelopts_own_file_is_refused(tmp_path):
    settings = {"quantization": {"quant_algo": "NVFP4"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    with pytest.raises(CheckpointError, match="ModelOpt's NVFP4"):
        scheme_of(tmp_path, {})


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        ("awq", "quantization_config 'awq'"),
        (Awq(0).config, "group_size 0"),
        (Gptq(group_size="128").config, "group_size '128'"),
        (Gptq().config | {"dynamic": [1]}, "dynamic [1]"),
        (Fp8((128,)).config, "weight_block_size [128]"),
        (compressed(strategy="block"), "block_structure None"),
        (compressed(targets="Linear"), "targets 'Linear'"),
        (compressed(targets=["re:("]), "target 're:('"),
        (compressed() | {"config_groups": {"W4A16": ["Linear"]}}, "W4A16 ['Linear']"),
    ],
)
def test_a_malformed_setting_is_named(tmp_path, config, fault):
    with pytest.raises(CheckpointError, match=f"{re.escape(fault)}, but that must be"):
        scheme_of(tmp_path, {"quantization_config": config})


def assert_refused(folder, config, stored, message):
    tensors = store(folder, config, {"m": stored})
    with pytest.raises(CheckpointError, match=re.escape(f"Tensor m.{message}")):
        tensors.read("m.weight", SHAPE)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_missing_misshapen_or_mistyped_tensor_is_named(tmp_path, layout):
    packer = LAYOUTS[layout]
    stored, _ = packer.pack(matrix())
    for key in stored.keys() - OPTIONAL:
        without = {other: tensor for other, tensor in stored.items() if other != key}
        if key != "g_idx" or packer.act_order:
            assert_refused(tmp_path, packer.config, without, f"{key} is missing")
        mistyped = torch.zeros(stored[key].shape, dtype=torch.bool)
        assert_refused(tmp_path, packer.config, stored | {key: mistyped}, f"{key} is BOOL")
        if "quant_state" not in key:
            longer = torch.cat([torch.atleast_1d(stored[key])] * 3)
            assert_refused(tmp_path, packer.config, stored | {key: longer}, f"{key} has shape")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
def test_a_scale_that_is_not_finite_is_named(tmp_path, layout, value):
    packer = LAYOUTS[layout]
    stored, _ = packer.pack(matrix())
    keys = [key for key in stored.keys() - {"weight", *OPTIONAL} if stored[key].is_floating_point()]
    assert keys
    for key in keys:
        damaged = stored[key].contiguous().clone()
        damaged.view(-1)[-1] = value
        assert_refused(tmp_path, packer.config, stored | {key: damaged}, f"{key} holds a NaN")


@pytest.mark.parametrize("layout", ["fp8-tensor", "compressed-tensors-fp8"])
def test_an_fp8_weight_that_is_nan_is_named(tmp_path, layout):
    packer = LAYOUTS[layout]
    stored, _ = packer.pack(matrix())
    stored["weight"].view(torch.uint8)[-1, -1] = 0x7F
    assert_refused(tmp_path, packer.config, stored, "weight holds a NaN")


@pytest.mark.parametrize(
    ("packer", "key"),
    [(Gptq(act_order=True), "g_idx"), (CompressedTensors(act_order=True), "weight_g_idx")],
)
@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda index: index + 1, "names a group outside 0 to 6"),
        (lambda index: index - 1, "names a group outside 0 to 6"),
        (lambda index: index * 0, "does not divide the inputs into equal groups"),
        (lambda index: index.clamp(min=1), "does not divide the inputs into equal groups"),
    ],
)
def test_a_bad_group_index(tmp_path, packer, key, damage, fault):
    stored, _ = packer.pack(matrix())
    assert_refused(tmp_path, packer.config, stored | {key: damage(stored[key])}, f"{key} {fault}")


def state(**changes):
    sound = {"shape": SHAPE, "blocksize": 64, "nested_blocksize": 256, "nested_offset": 0.5}
    return {STATE: json_bytes(sound | changes)}


@pytest.mark.parametrize(
    ("packer", "changes", "message"),
    [
        (Awq(), {"weight": matrix()}, "weight is stored beside a qweight"),
        (Fp8(), {"weight_scale_inv": torch.ones(())}, "weight_scale is stored beside"),
        (Fp8(), {"weight": matrix()}, "weight is F32"),
        (
            CompressedTensors(),
            {"weight_shape": torch.tensor([90, 203])},
            "weight_shape is [90, 203]",
        ),
        (
            CompressedTensors("int-quantized"),
            {"weight": torch.full(SHAPE, 8, dtype=torch.int8)},
            "weight holds a value that does not fit in 4 bits",
        ),
        (
            CompressedTensors("int-quantized"),
            {"weight": matrix().to(torch.float8_e4m3fn)},
            "weight is F8_E4M3, but the config implies no weights of that type",
        ),
        (Bitsandbytes8(), {"weight_format": torch.tensor(2)}, "weight_format names a GPU's"),
        (Bitsandbytes4(), {"weight.quant_map": torch.arange(16.0)}, "weight.quant_map holds"),
        (Bitsandbytes4(), {STATE: json_bytes({})[:1]}, f"{STATE} is not valid JSON"),
        (Bitsandbytes4(), {STATE: json_bytes([])}, f"{STATE} is not a JSON object"),
        (Bitsandbytes4(), state(shape=SHAPE[::-1]), f"{STATE} gives the shape [204, 90]"),
        (Bitsandbytes4(), state(blocksize=0), f"{STATE} gives the blocksize 0"),
        (Bitsandbytes4(), state(blocksize=128), "weight.absmax has shape [287]"),
        (Bitsandbytes4(double=True), state(nested_offset=None), f"{STATE} gives the nested_offset"),
    ],
)
def test_tensors_that_contradict_each_other(tmp_path, packer, changes, message):
    stored, _ = packer.pack(matrix())
    assert_refused(tmp_path, packer.config, stored | changes, message)


@pytest.mark.parametrize(
    ("packer", "config", "message"),
    [
        (Gptq(8), Gptq().config, "qweight has shape [51, 90], but the config implies [26, 90]"),
        (Gptq(4, 64), Gptq().config, "scales has shape [4, 90], but the config implies [7, 90]"),
        (Gptq(), Awq().config, "qweight has shape"),
        (Fp8(), Fp8((32, 64)).config, "weight_scale has shape []"),
        (CompressedTensors(bits=8), CompressedTensors().config, "weight_packed has shape"),
    ],
)
def test_weights_that_belong_to_another_config(tmp_path, packer, config, message):
    assert_refused(tmp_path, config, packer.pack(matrix())[0], message)


@pytest.mark.parametrize("target", ["m", "re:m$"])
def test_a_target_tells_that_zero_points_are_missing(tmp_path, target):
    groups = {
        "symmetric": CompressedTensors().group(["Linear"]),
        "asymmetric": CompressedTensors(symmetric=False).group([target]),
    }
    stored, _ = CompressedTensors().pack(matrix())
    config = CompressedTensors().config | {"config_groups": groups}
    assert_refused(tmp_path, config, stored, "weight_zero_point is missing")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.scales"), "scales is missing"),
        (
            lambda tensors: tensors.update({"model.layers.1.mlp.up_proj.bias": torch.ones(200)}),
            "no place for tensor model.layers.1.mlp.up_proj.bias",
        ),
    ],
)
def test_loading_and_inspecting_refuse_alike(tiny_lm, tmp_path, capsys, change, message):
    quantize_checkpoint(tiny_lm, tmp_path, Gptq())
    tensors = load_file(tmp_path / "model.safetensors")
    change(tensors)
    save_tensors(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path)
    assert main(["inspect", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


def test_packed_weights_without_a_config(tiny_lm, tmp_path):
    quantize_checkpoint(tiny_lm, tmp_path, Awq())
    with pytest.raises(ValueError, match=r"qweight is packed.*no quantization_config"):
        LLM(tmp_path, hf_overrides={"quantization_config": None})
