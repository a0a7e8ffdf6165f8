"""compressed-tensors, as llm-compressor stores it.

Signed integers or FP8 values are in `weight`, one in each byte. Or `weight_packed` is (outputs,
words of inputs), with each integer raised by half its range so that none is negative. A weight is
`weight_scale * (value - weight_zero_point)`.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from lorgnette.checkpoints.quantized.activations import ACTIVATION_KEYS, UNAPPLIED_NOTE
from lorgnette.checkpoints.quantized.config_groups import ConfigGroup, read_config_groups, targeting
from lorgnette.checkpoints.quantized.groups import (
    INDEX_DTYPES,
    consecutive_groups,
    either,
    read_group_index,
)
from lorgnette.checkpoints.quantized.packing import num_words, unpack_rows
from lorgnette.checkpoints.quantized.settings import Settings
from lorgnette.checkpoints.quantized.stored import FLOAT_DTYPES, FP8_DTYPES, Shape, StoredModule
from lorgnette.checkpoints.quantized.unpacked import EightBitWeight, Unpacked, from_codes

_PACKED = "weight_packed"
_SCALE = "weight_scale"
_ZERO_POINT = "weight_zero_point"
_GROUP_INDEX = "weight_g_idx"
_SHAPE = "weight_shape"


@dataclass(frozen=True)
class CompressedTensors:
    method: ClassVar[str] = "compressed-tensors"
    keys: ClassVar[tuple[str, ...]] = (_PACKED, _SCALE, _ZERO_POINT, _GROUP_INDEX, _SHAPE)

    groups: tuple[ConfigGroup, ...]  # those that quantize weights
    rounds_activations: bool  # or the KV cache

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        # Sparse weights in the format "dense" are stored like any others, with their zeros.
        sparse_format = settings.section("sparsity_config").get("format", default="dense")
        if sparse_format != "dense":
            raise settings.unsupported(f"the sparse format {sparse_format!r}")
        if settings.section("transform_config").get("config_groups"):
            raise settings.unsupported("transforms (transform_config), as in QuIP and SpinQuant")
        groups, rounds_activations = read_config_groups(settings)
        return cls(groups, rounds_activations or bool(settings.get("kv_cache_scheme")))

    @property
    def unapplied_keys(self) -> tuple[str, ...]:
        return ACTIVATION_KEYS if self.rounds_activations else ()

    @property
    def description(self) -> str:
        weights = either(group.description for group in self.groups) or "with weights in floats"
        note = f"; {UNAPPLIED_NOTE}" if self.rounds_activations else ""
        return f"compressed-tensors, {weights}{note}"

    def check(self, module: StoredModule, shape: Shape) -> int:
        group = self._group_of(module, shape)
        rows, columns = group.block.grid(shape)
        if _ZERO_POINT in module or not group.symmetric:
            if _has_packed_zero_points(module):
                module.check(_ZERO_POINT, ["I32"], (num_words(rows, group.bits), columns))
            else:
                dtypes = ["I8"] if group.is_integer else [*FP8_DTYPES, *FLOAT_DTYPES]
                module.check(_ZERO_POINT, dtypes, *group.block.stored_shapes(shape))
        if _GROUP_INDEX in module or group.act_order:
            module.check(_GROUP_INDEX, INDEX_DTYPES, (shape[1],))
        if _SHAPE in module:
            module.check(_SHAPE, INDEX_DTYPES, (2,))
        return group.bits

    def unpack(self, module: StoredModule, shape: Shape) -> Unpacked:
        group = self._group_of(module, shape)
        # The last word of a row may be part full, so the headers alone do not settle the shape.
        if _SHAPE in module and module.read(_SHAPE).tolist() != list(shape):
            raise module.mismatch(_SHAPE, f"is {module.read(_SHAPE).tolist()}", str(list(shape)))
        scales = group.block.by_output(module.read_finite(_SCALE), shape)
        zeros = _read_zero_points(module, shape, group)
        group_of_input = _read_group_of_input(module, shape, group)
        if _PACKED not in module and group.bits > 4:
            return EightBitWeight(module.read_eight_bits("weight"), scales, zeros, group_of_input)

        if _PACKED in module:
            codes = unpack_rows(module.read(_PACKED), group.bits, shape[1])
        else:
            codes = _unsigned(module, "weight", module.read("weight"), group.bits)
        if zeros is None:
            zeros = torch.zeros_like(scales)
        zeros = _unsigned(module, _ZERO_POINT, zeros, group.bits)
        return from_codes(group.bits, codes, scales, zeros, group_of_input)

    def _group_of(self, module: StoredModule, shape: Shape) -> ConfigGroup:
        """Returns the config group that a module was quantized by.

        Its tensors decide, because the targets may use other names than the files. The targets
        choose only among groups that would store the same tensors.
        """
        groups = self._groups_by_values(module, shape)
        module.check(_SCALE, FLOAT_DTYPES)
        fitting = [
            group for group in groups if module.shape(_SCALE) in group.block.stored_shapes(shape)
        ]
        if not fitting:
            raise module.misshapen(_SCALE, *(group.block.grid(shape) for group in groups))
        # If several remain, take the one that asks least of the tensors, lest a sound module be
        # refused. Zero points and a group index are applied wherever they are stored.
        return min(
            targeting(module.name, fitting),
            key=lambda group: (-group.bits, not group.symmetric, group.act_order),
        )

    def _groups_by_values(self, module: StoredModule, shape: Shape) -> list[ConfigGroup]:
        """Returns the groups that fit the dtype and shape of a module's values."""
        outputs, inputs = shape
        if _PACKED in module or (_SHAPE in module and "weight" not in module):
            key = _PACKED
            groups = [group for group in self.groups if group.is_integer]
            shapes = [(outputs, num_words(inputs, group.bits)) for group in groups]
            module.check(key, ["I32"], *shapes)
            groups = [
                group
                for group, stored in zip(groups, shapes, strict=True)
                if stored == module.shape(key)
            ]
        else:
            key = "weight"
            module.check(key, ["I8", *FP8_DTYPES], shape)
            is_integer = module.dtype(key) == "I8"
            groups = [group for group in self.groups if group.is_integer == is_integer]
        if not groups:
            raise module.mismatch(key, f"is {module.dtype(key)}", "no weights of that type")
        return groups


def _has_packed_zero_points(module: StoredModule) -> bool:
    """Early releases left the zero points unpacked beside packed weights."""
    return _PACKED in module and module.dtype(_ZERO_POINT) == "I32"


def _read_zero_points(module: StoredModule, shape: Shape, group: ConfigGroup) -> Tensor | None:
    """Returns them signed, in float32, with a row for each output."""
    if _ZERO_POINT not in module:
        return None
    if not _has_packed_zero_points(module):
        return group.block.by_output(module.read_finite(_ZERO_POINT), shape)
    # Unlike the weights, they are packed along the outputs.
    rows, _ = group.block.grid(shape)
    codes = unpack_rows(module.read(_ZERO_POINT).T, group.bits, rows).T
    return group.block.by_output(codes.float() - (1 << (group.bits - 1)), shape)


def _read_group_of_input(module: StoredModule, shape: Shape, group: ConfigGroup) -> Tensor:
    # An index that was never filled in is -1 throughout, and stands for consecutive groups.
    if _GROUP_INDEX in module and (module.read(_GROUP_INDEX) != -1).any():
        _, columns = group.block.grid(shape)
        return read_group_index(module, _GROUP_INDEX, columns)
    return consecutive_groups(shape[1], group.block.inputs)


def _unsigned(module: StoredModule, key: str, values: Tensor, bits: int) -> Tensor:
    """Raises signed integers by half their range."""
    half = 1 << (bits - 1)
    if int(values.min()) < -half or int(values.max()) >= half:
        raise module.damaged(key, f"holds a value that does not fit in {bits} bits")
    return (values + half).to(torch.uint8)
