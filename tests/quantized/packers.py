"""Small quantizers that write each published layout. They share no code with the readers.

A packer has the `config` that declares its layout. Its `pack` takes a matrix, and returns the
tensors to store, by their keys, with the float32 matrix that they stand for.
"""

import copy
import json
import re
import shutil
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

ALL = -1
TABLES = r"embed|vte|lm_head"  # the matrices that tools leave in floats unless told otherwise


def to_words(codes, bits):
    """Writes each row bit by bit into int32 words, lowest bit first."""
    stream = (codes.numpy().astype(np.int64)[..., None] >> np.arange(bits)) & 1
    stream = stream.reshape(len(codes), -1).astype(np.uint8)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    packed = np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little"))
    return torch.from_numpy(packed.view("<i4"))


class Grid:
    """Divides a matrix into blocks of (outputs, inputs). With `shuffled`, as act-order does."""

    def __init__(self, shape, block, shuffled=False):
        self.row, self.column = (
            torch.arange(length) // (length if size == ALL else size)
            for length, size in zip(shape, block, strict=True)
        )
        if shuffled:
            order = torch.randperm(shape[1], generator=torch.Generator().manual_seed(0))
            self.column = self.column[order]
        self.shape = (int(self.row.max()) + 1, int(self.column.max()) + 1)

    def largest(self, values):
        """The largest value of each block, or 0 if that is larger."""
        block = self.row[:, None] * self.shape[1] + self.column
        largest = torch.zeros(self.shape).flatten()
        return largest.scatter_reduce(0, block.flatten(), values.flatten(), "amax").view(self.shape)

    def spread(self, values):
        return values.float()[self.row][:, self.column]


def round_to_codes(weight, grid, bits, symmetric, dtype=torch.float16):
    """Returns unsigned codes, scales, unsigned zero points, and the matrix that they give."""
    top = 2**bits - 1
    above, below = grid.largest(weight), grid.largest(-weight)
    if symmetric:
        above = below = torch.maximum(above, below)
    scales = ((above + below) / top).clamp(min=1e-4).to(dtype)
    zeros = (below / scales).round().clamp(0, top)
    if symmetric:
        zeros = torch.full_like(zeros, 2 ** (bits - 1))
    codes = ((weight / grid.spread(scales)).round() + grid.spread(zeros)).clamp(0, top)
    rounded = (codes - grid.spread(zeros)) * grid.spread(scales)
    return codes.long(), scales, zeros.long(), rounded


def round_to_fp8(weight, grid, fp8=torch.float8_e4m3fn, dtype=torch.float32):
    top = torch.finfo(fp8).max
    scales = (grid.largest(weight.abs()) / top).to(dtype)
    values = (weight / grid.spread(scales)).clamp(-top, top).to(fp8)
    return values, scales, values.float() * grid.spread(scales)


@dataclass
class Gptq:
    bits: int = 4
    group_size: int = 32
    act_order: bool = False
    symmetric: bool = False
    format: str = "gptq"

    @property
    def config(self):
        return {
            "quant_method": "gptq",
            "bits": self.bits,
            "group_size": self.group_size,
            "desc_act": self.act_order,
            "sym": self.symmetric,
            "checkpoint_format": self.format,
        }

    def pack(self, weight):
        grid = Grid(weight.shape, (1, self.group_size), self.act_order)
        codes, scales, zeros, rounded = round_to_codes(weight, grid, self.bits, self.symmetric)
        if self.format == "gptq_v2":
            qzeros = to_words(zeros.T, self.bits)
        elif self.bits == 3:
            qzeros = to_words((zeros.T - 1) % 8, 3)
        else:  # GPTQModel subtracts from whole words
            ones = to_words(torch.ones(1, 32 // self.bits), self.bits)
            qzeros = to_words(zeros.T, self.bits) - ones
        tensors = {
            "qweight": to_words(codes, self.bits).T,
            "qzeros": qzeros,
            "scales": scales.T,
            "g_idx": grid.column.int(),
        }
        return tensors, rounded


@dataclass
class Awq:
    group_size: int = 32
    version: str = "gemm"
    bits = 4

    @property
    def config(self):
        return {
            "quant_method": "awq",
            "bits": 4,
            "group_size": self.group_size,
            "version": self.version,
            "zero_point": True,
            "modules_to_not_convert": None,
        }

    def pack(self, weight):
        grid = Grid(weight.shape, (1, self.group_size))
        codes, scales, zeros, rounded = round_to_codes(weight, grid, 4, symmetric=False)
        if self.version == "gemm":
            qweight, qzeros = (self._evens_then_odds(values.T) for values in (codes, zeros))
            return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, rounded
        padding = (0, -grid.shape[1] % max(8, 1024 // self.group_size))
        tensors = {
            "qweight": to_words(codes, 4),
            "qzeros": to_words(functional.pad(zeros, padding), 4),
            "scales": functional.pad(scales, padding),
        }
        return tensors, rounded

    def _evens_then_odds(self, codes):
        eights = functional.pad(codes, (0, -codes.shape[1] % 8)).unflatten(1, (-1, 8))
        return to_words(torch.cat([eights[..., ::2], eights[..., 1::2]], 2).flatten(1), 4)


@dataclass
class CompressedTensors:
    format: str = "pack-quantized"
    bits: int = 4
    block: tuple = (1, 32)
    symmetric: bool = True
    act_order: bool = False
    static_activations: bool = False

    @property
    def config(self):
        return {
            "quant_method": "compressed-tensors",
            "format": self.format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": self.group(["Linear"])},
            "ignore": ["lm_head"],
            "kv_cache_scheme": None,
            "sparsity_config": {},
            "transform_config": {},
        }

    def group(self, targets):
        if self.block == (ALL, ALL):
            strategy = {"strategy": "tensor"}
        elif self.block == (1, ALL):
            strategy = {"strategy": "channel"}
        elif self.block[0] == 1:
            strategy = {"strategy": "group", "group_size": self.block[1]}
        else:
            strategy = {"strategy": "block", "block_structure": list(self.block)}
        weights = {
            "type": "float" if self.format == "float-quantized" else "int",
            "num_bits": self.bits,
            "symmetric": self.symmetric,
            "actorder": "group" if self.act_order else None,
        }
        activations = {"num_bits": 8, "strategy": "tensor", "dynamic": False}
        return {
            "targets": targets,
            "format": self.format,
            "weights": weights | strategy,
            "input_activations": activations if self.static_activations else None,
        }

    def pack(self, weight):
        grid = Grid(weight.shape, self.block, self.act_order)
        tensors = {}
        if self.format == "float-quantized":
            tensors["weight"], scales, rounded = round_to_fp8(weight, grid, dtype=torch.bfloat16)
        else:
            codes, scales, zeros, rounded = round_to_codes(
                weight, grid, self.bits, self.symmetric, torch.bfloat16
            )
            tensors = self._integers(codes, zeros)
        tensors["weight_scale"] = scales.view(1) if self.block == (ALL, ALL) else scales
        if self.act_order:
            tensors["weight_g_idx"] = grid.column.int()
        if self.static_activations:
            tensors["input_scale"] = torch.tensor([0.1])
        return tensors, rounded

    def _integers(self, codes, zeros):
        half = 2 ** (self.bits - 1)
        zero_points = (zeros - half).to(torch.int8)
        if self.format == "pack-quantized":
            tensors = {
                "weight_packed": to_words(codes, self.bits),
                "weight_shape": torch.tensor(codes.shape),
            }
            if self.block[0] == 1:
                zero_points = to_words(zeros.T, self.bits).T
        else:
            tensors = {"weight": (codes - half).to(torch.int8)}
        if not self.symmetric:
            tensors["weight_zero_point"] = zero_points
        return tensors


@dataclass
class Fp8:
    block: tuple = (ALL, ALL)
    dtype: torch.dtype = torch.float8_e4m3fn
    bits = 8

    @property
    def config(self):
        if ALL in self.block:
            return {"quant_method": "fp8", "activation_scheme": "static"}
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": list(self.block),
        }

    def pack(self, weight):
        values, scales, rounded = round_to_fp8(weight, Grid(weight.shape, self.block), self.dtype)
        if ALL not in self.block:
            return {"weight": values, "weight_scale_inv": scales}, rounded
        if self.block == (ALL, ALL):
            scales = scales.view(())
        return {"weight": values, "weight_scale": scales, "input_scale": torch.tensor(0.1)}, rounded


def four_bit_levels(quant_type):
    if quant_type == "fp4":
        positive = torch.tensor([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
        return torch.cat([positive, -positive])
    # NF4's levels are quantiles of the normal distribution, with one more above zero than below.
    edge = 1 - (1 / 30 + 1 / 32) / 2
    chances = [*np.linspace(1 - edge, 0.5, 8), *np.linspace(0.5, edge, 9)[1:]]
    quantiles = torch.tensor([NormalDist().inv_cdf(chance) for chance in chances])
    return quantiles / quantiles.abs().max()


def round_to_levels(values, levels, block_size):
    """Returns the codes of a vector, each block's largest magnitude, and each value's block."""
    grid = Grid((1, len(values)), (1, block_size))
    absmax = grid.largest(values.abs()[None])[0].clamp(min=1e-9)
    codes = ((values / absmax[grid.column])[:, None] - levels).abs().argmin(1)
    return codes, absmax, grid.column


@dataclass
class Bitsandbytes4:
    quant_type: str = "nf4"
    double: bool = False
    storage: torch.dtype = torch.uint8
    block_size: int = 64
    bits = 4

    @property
    def config(self):
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": self.quant_type,
            "bnb_4bit_use_double_quant": self.double,
            "bnb_4bit_quant_storage": str(self.storage).removeprefix("torch."),
            "llm_int8_skip_modules": None,
        }

    def pack(self, weight):
        levels = four_bit_levels(self.quant_type)
        codes, absmax, block = round_to_levels(weight.flatten(), levels, self.block_size)
        pairs = functional.pad(codes, (0, len(codes) % 2)).view(-1, 2)
        packed = (16 * pairs[:, 0] + pairs[:, 1]).to(torch.uint8)
        tensors = {
            "weight": packed.view(self.storage)[:, None],
            "weight.absmax": absmax,
            "weight.quant_map": levels,
        }
        state = {"quant_type": self.quant_type, "blocksize": self.block_size, "shape": weight.shape}
        if self.double:
            offset = absmax.mean()
            nested_levels = torch.linspace(-1, 1, 256) ** 3
            nested_codes, nested_absmax, run = round_to_levels(absmax - offset, nested_levels, 256)
            tensors["weight.absmax"] = nested_codes.to(torch.uint8)
            tensors["weight.nested_absmax"] = nested_absmax
            tensors["weight.nested_quant_map"] = nested_levels
            state |= {"nested_blocksize": 256, "nested_offset": offset.item()}
            absmax = nested_levels[nested_codes] * nested_absmax[run] + offset
        tensors[f"weight.quant_state.bitsandbytes__{self.quant_type}"] = json_bytes(state)
        return tensors, (levels[codes] * absmax[block]).view(weight.shape)


def json_bytes(value):
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


@dataclass
class Bitsandbytes8:
    bits = 8

    @property
    def config(self):
        return {"quant_method": "bitsandbytes", "load_in_4bit": False, "load_in_8bit": True}

    def pack(self, weight):
        largest = weight.abs().amax(1)
        step = largest[:, None] / 127
        values = (weight / step).round().to(torch.int8)
        rows = torch.tensor(0, dtype=torch.uint8)
        return {"weight": values, "SCB": largest, "weight_format": rows}, values * step


def save_tensors(tensors, path):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)


def quantize_checkpoint(source, folder, packer, *, in_floats=TABLES, section=None):
    """Copies a checkpoint of one file, and packs each matrix that `in_floats` does not match.

    The packer's config goes into that `section` of config.json, or else at its top. Returns the
    original and the rounded matrix of each packed weight, by its stored name.
    """
    shutil.copytree(source, folder, dirs_exist_ok=True)
    stored = {}
    changes = {}
    for name, weight in load_file(source / "model.safetensors").items():
        if weight.ndim != 2 or not name.endswith(".weight") or re.search(in_floats, name):
            stored[name] = weight
            continue
        tensors, rounded = packer.pack(weight.float())
        module = name.removesuffix(".weight")
        stored |= {f"{module}.{key}": tensor for key, tensor in tensors.items()}
        changes[name] = (weight, rounded)
    save_tensors(stored, folder / "model.safetensors")

    config = json.loads((folder / "config.json").read_text())
    holder = config if section is None else config[section]
    holder["quantization_config"] = packer.config
    (folder / "config.json").write_text(json.dumps(config))
    return changes


def dequantized_copy(model, changes):
    """Returns a copy of a torch model with the rounded matrices of `quantize_checkpoint`.

    Its parameters are found by their values, because it may name them otherwise than its files.
    """
    model = copy.deepcopy(model)
    by_value = {weight.detach().numpy().tobytes(): weight for weight in model.parameters()}
    for original, rounded in changes.values():
        by_value[original.float().numpy().tobytes()].data = rounded.clone()
    return model


# The layouts that are published most, with one for each way of reading.
SCHEMES = {
    "awq": Awq(),
    "gptq-act-order": Gptq(act_order=True),
    "gptq-v2-8-bits": Gptq(bits=8, format="gptq_v2"),
    "compressed-tensors-w4a16": CompressedTensors(),
    "compressed-tensors-w8a8": CompressedTensors(
        "int-quantized", 8, (1, ALL), static_activations=True
    ),
    "compressed-tensors-fp8": CompressedTensors("float-quantized", 8, (1, ALL)),
    "fp8-tensor": Fp8(),
    "fp8-block": Fp8((32, 64)),
    "bitsandbytes-nf4": Bitsandbytes4(double=True),
    "bitsandbytes-fp4": Bitsandbytes4("fp4"),
    "bitsandbytes-8-bits": Bitsandbytes8(),
}
VARIANTS = {
    "awq-channel": Awq(ALL),
    **{f"awq-gemv-{size}": Awq(size, "gemv") for size in (32, 64, 128)},
    **{
        f"{stored_as}-{bits}-bits-act-order": Gptq(bits, act_order=True, format=stored_as)
        for stored_as in ("gptq", "gptq_v2")
        for bits in (2, 3, 4, 8)
    },
    "gptq-symmetric": Gptq(symmetric=True),
    "gptq-symmetric-3-bits": Gptq(3, 128, symmetric=True),
    "gptq-channel": Gptq(group_size=ALL, act_order=True),
    **{
        f"packed-{bits}-bits-asymmetric": CompressedTensors(bits=bits, symmetric=False)
        for bits in range(2, 9)
    },
    "packed-8-bits-channel": CompressedTensors(bits=8, block=(1, ALL)),
    "packed-tensor": CompressedTensors(block=(ALL, ALL), symmetric=False),
    "packed-block": CompressedTensors(block=(16, 32), symmetric=False),
    "packed-act-order": CompressedTensors(symmetric=False, act_order=True),
    "int-4-bits": CompressedTensors("int-quantized", symmetric=False),
    "naive-8-bits": CompressedTensors("naive-quantized", 8, symmetric=False),
    "float-tensor": CompressedTensors("float-quantized", 8, (ALL, ALL), static_activations=True),
    "float-group": CompressedTensors("float-quantized", 8),
    "float-block": CompressedTensors("float-quantized", 8, (32, 64)),
    "fp8-channel": Fp8((1, ALL)),
    "fp8-e5m2": Fp8(dtype=torch.float8_e5m2),
    "nf4-in-bfloat16": Bitsandbytes4(storage=torch.bfloat16, block_size=128),
    "fp4-double-in-float32": Bitsandbytes4("fp4", double=True, storage=torch.float32),
}
