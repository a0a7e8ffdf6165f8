"""bitsandbytes, as transformers stores it.

With 4 bits, `weight` is the flattened matrix, two codes in each byte. A code selects a level of
`quant_map`, which is multiplied by the `absmax` of its block. With double quantization, `absmax`
is itself stored in that way, in 8 bits. With 8 bits, `weight` is int8, and `SCB` has the largest
magnitude of each row.
"""

import json
import math
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from lorgnette.checkpoints.checkpoint import Json
from lorgnette.checkpoints.quantized.groups import ALL, consecutive_groups
from lorgnette.checkpoints.quantized.packing import split_high_first
from lorgnette.checkpoints.quantized.settings import Settings
from lorgnette.checkpoints.quantized.stored import FLOAT_DTYPES, Shape, StoredModule
from lorgnette.checkpoints.quantized.unpacked import EightBitWeight, Unpacked
from lorgnette.core.arithmetic import ceil_div
from lorgnette.core.four_bit import NUM_CODES, FourBitWeight

_ABSMAX = "weight.absmax"
_LEVELS = "weight.quant_map"
_NESTED_ABSMAX = "weight.nested_absmax"
_NESTED_LEVELS = "weight.nested_quant_map"
# The bytes of a JSON object, with the shape and the block sizes.
_STATES = {kind: f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")}

_BLOCK_SIZES = (64, 32, 128, 256, 512, 1024, 2048, 4096)
# For FSDP's sake, `bnb_4bit_quant_storage` lets the same bytes pass as another dtype.
_STORAGE_BYTES = {"U8": 1, "I8": 1, "F16": 2, "BF16": 2, "F32": 4, "F64": 8}


def read_bitsandbytes(settings: Settings) -> "Bitsandbytes4 | Bitsandbytes8":
    if settings.get("load_in_8bit", "_load_in_8bit"):
        return Bitsandbytes8()
    return Bitsandbytes4.from_settings(settings)


@dataclass(frozen=True)
class Bitsandbytes4:
    method: ClassVar[str] = "bitsandbytes"
    keys: ClassVar[tuple[str, ...]] = (
        _ABSMAX,
        _LEVELS,
        _NESTED_ABSMAX,
        _NESTED_LEVELS,
        *_STATES.values(),
    )
    unapplied_keys: ClassVar[tuple[str, ...]] = ()

    quant_type: str  # for the log alone, since each module has its own levels

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls(settings.choice("bnb_4bit_quant_type", among=list(_STATES), default="fp4"))

    @property
    def description(self) -> str:
        return f"bitsandbytes, 4 bits in {self.quant_type.upper()}"

    def check(self, module: StoredModule, shape: Shape) -> int:
        num_weights = math.prod(shape)
        module.check("weight", list(_STORAGE_BYTES))
        length = ceil_div(num_weights, 2 * _STORAGE_BYTES[module.dtype("weight")])
        module.check("weight", list(_STORAGE_BYTES), (length, 1))
        module.check(self._state_key(module), ["U8"])
        module.check(_LEVELS, FLOAT_DTYPES, (NUM_CODES,))

        # The block size is not in the headers, so here any that bitsandbytes offers will do.
        shapes = [(ceil_div(num_weights, size),) for size in _BLOCK_SIZES]
        is_nested = _NESTED_ABSMAX in module or _NESTED_LEVELS in module
        if is_nested or module.dtype(_ABSMAX) == "U8":
            module.check(_ABSMAX, ["U8"], *shapes)
            module.check(_NESTED_ABSMAX, FLOAT_DTYPES)
            module.check(_NESTED_LEVELS, FLOAT_DTYPES, (256,))
        else:
            module.check(_ABSMAX, FLOAT_DTYPES, *shapes)
        return 4

    def unpack(self, module: StoredModule, shape: Shape) -> Unpacked:
        outputs, inputs = shape
        num_weights = outputs * inputs
        state = self._read_state(module, shape)
        block_size = state["blocksize"]
        levels = module.read_finite(_LEVELS)
        if levels.abs().max() > 1:
            raise module.damaged(_LEVELS, "holds a level outside -1 to 1")

        # A block runs on from the end of one row into the next. Groups of this size divide both a
        # row and a block, so each lies within one block.
        group_size = math.gcd(block_size, inputs)
        absmax = _read_absmax(module, state, ceil_div(num_weights, block_size))
        scales = _repeat(absmax, block_size // group_size, num_weights // group_size)
        scales = scales.view(outputs, -1)
        codes = split_high_first(module.read("weight").flatten().view(torch.uint8))
        return FourBitWeight(
            codes=codes[:num_weights].view(shape),
            scales=scales,
            zeros=torch.zeros_like(scales, dtype=torch.uint8),
            group_of_input=consecutive_groups(inputs, group_size),
            table=tuple(levels.tolist()),
        )

    def _state_key(self, module: StoredModule) -> str:
        stored = (key for key in _STATES.values() if key in module)
        return next(stored, _STATES[self.quant_type])

    def _read_state(self, module: StoredModule, shape: Shape) -> Json:
        key = self._state_key(module)
        try:
            state = json.loads(module.read(key).numpy().tobytes())
        except ValueError as error:
            raise module.damaged(key, "is not valid JSON") from error
        if not isinstance(state, dict):
            raise module.damaged(key, "is not a JSON object")
        if state.get("shape") != list(shape):
            raise module.mismatch(key, f"gives the shape {state.get('shape')}", str(list(shape)))

        size_names = ["blocksize"]
        if _NESTED_ABSMAX in module:
            size_names.append("nested_blocksize")
            offset = state.get("nested_offset")
            if not isinstance(offset, int | float) or not math.isfinite(offset):
                raise module.damaged(key, f"gives the nested_offset {offset!r}")
        for name in size_names:
            size = state.get(name)
            if not isinstance(size, int) or size not in _BLOCK_SIZES:
                raise module.damaged(key, f"gives the {name} {size!r}")
        return state


@dataclass(frozen=True)
class Bitsandbytes8:
    method: ClassVar[str] = "bitsandbytes"
    keys: ClassVar[tuple[str, ...]] = ("SCB", "weight_format")
    unapplied_keys: ClassVar[tuple[str, ...]] = ()
    description: ClassVar[str] = "bitsandbytes, 8 bits; its rounding of activations is not applied"

    def check(self, module: StoredModule, shape: Shape) -> int:
        module.check("weight", ["I8"], shape)
        module.check("SCB", FLOAT_DTYPES, shape[:1])
        return 8

    def unpack(self, module: StoredModule, shape: Shape) -> Unpacked:
        if "weight_format" in module and module.read("weight_format").any():
            raise module.damaged("weight_format", "names a GPU's tiled layout instead of rows")
        scales = module.read_finite("SCB")[:, None] / 127
        group_of_input = consecutive_groups(shape[1], ALL)
        return EightBitWeight(module.read("weight"), scales, None, group_of_input)


def _read_absmax(module: StoredModule, state: Json, num_blocks: int) -> Tensor:
    if module.shape(_ABSMAX) != (num_blocks,):
        raise module.misshapen(_ABSMAX, (num_blocks,))
    if _NESTED_ABSMAX not in module:
        return module.read_finite(_ABSMAX)
    nested_size = state["nested_blocksize"]
    module.check(_NESTED_ABSMAX, FLOAT_DTYPES, (ceil_div(num_blocks, nested_size),))
    absmax = module.read_finite(_NESTED_LEVELS)[module.read(_ABSMAX).int()]
    absmax *= _repeat(module.read_finite(_NESTED_ABSMAX), nested_size, num_blocks)
    absmax += state["nested_offset"]
    return absmax


def _repeat(values: Tensor, times: int, length: int) -> Tensor:
    """Repeats each value, and cuts the last run short to give that length."""
    return values.repeat_interleave(times)[:length]
