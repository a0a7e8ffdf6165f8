"""FP8 weights, each multiplied by the scale of its tensor, its channel or its block."""

from dataclasses import dataclass
from typing import ClassVar, Self

from lorgnette.checkpoints.quantized.activations import ACTIVATION_KEYS, UNAPPLIED_NOTE
from lorgnette.checkpoints.quantized.groups import (
    PER_CHANNEL,
    PER_TENSOR,
    Block,
    consecutive_groups,
)
from lorgnette.checkpoints.quantized.settings import Settings
from lorgnette.checkpoints.quantized.stored import FLOAT_DTYPES, FP8_DTYPES, Shape, StoredModule
from lorgnette.checkpoints.quantized.unpacked import EightBitWeight, Unpacked

_DEFAULT_BLOCK = Block(128, 128)  # what transformers assumes if the config names none


@dataclass(frozen=True)
class Fp8:
    method: ClassVar[str] = "fp8"
    # Despite its name, `weight_scale_inv` multiplies the weights too.
    keys: ClassVar[tuple[str, ...]] = ("weight_scale", "weight_scale_inv")
    unapplied_keys: ClassVar[tuple[str, ...]] = ACTIVATION_KEYS

    block: Block | None  # if None, the shape of a module's scales tells

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        # GPTQModel writes this key, and a `weight_scale_inv` that does divide the weights.
        if settings.get("weight_scale_semantics"):
            raise settings.unsupported("GPTQModel's own FP8 layout")
        size = settings.block_size("weight_block_size")
        return cls(None if size is None else Block(*size))

    @property
    def description(self) -> str:
        blocks = "" if self.block is None else f" {self.block.description}"
        return f"FP8{blocks}; {UNAPPLIED_NOTE}"

    def check(self, module: StoredModule, shape: Shape) -> int:
        module.check("weight", FP8_DTYPES, shape)
        self._block_of(module, shape)
        return 8

    def unpack(self, module: StoredModule, shape: Shape) -> Unpacked:
        block = self._block_of(module, shape)
        scales = block.by_output(module.read_finite(self._scale_key(module)), shape)
        group_of_input = consecutive_groups(shape[1], block.inputs)
        return EightBitWeight(module.read_eight_bits("weight"), scales, None, group_of_input)

    def _scale_key(self, module: StoredModule) -> str:
        stored = [key for key in self.keys if key in module]
        if len(stored) > 1:
            raise module.damaged("weight_scale", "is stored beside a weight_scale_inv")
        if stored:
            return stored[0]
        # The scales are missing. This is the name that the refusal gives them.
        return "weight_scale" if self.block is None else "weight_scale_inv"

    def _block_of(self, module: StoredModule, shape: Shape) -> Block:
        blocks = [PER_TENSOR, PER_CHANNEL, _DEFAULT_BLOCK] if self.block is None else [self.block]
        by_shape = {stored: block for block in blocks for stored in block.stored_shapes(shape)}
        key = self._scale_key(module)
        module.check(key, FLOAT_DTYPES)
        if module.shape(key) not in by_shape:
            raise module.misshapen(key, *(block.grid(shape) for block in blocks))
        return by_shape[module.shape(key)]
