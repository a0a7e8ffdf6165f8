"""GPTQ, as AutoGPTQ, GPTQModel and Optimum store it.

`qweight` is (words of inputs, outputs), `qzeros` is (groups, words of outputs), `scales` is
(groups, outputs), and `g_idx` gives the group of each input.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from lorgnette.checkpoints.quantized.activations import ACTIVATION_KEYS, UNAPPLIED_NOTE
from lorgnette.checkpoints.quantized.groups import (
    INDEX_DTYPES,
    consecutive_groups,
    describe_groups,
    either,
    num_groups,
    read_group_index,
)
from lorgnette.checkpoints.quantized.packing import num_words, unpack_rows
from lorgnette.checkpoints.quantized.settings import Settings
from lorgnette.checkpoints.quantized.stored import FLOAT_DTYPES, Shape, StoredModule
from lorgnette.checkpoints.quantized.unpacked import Unpacked, from_codes

# For each width that divides a word, the word in which every code is 1.
_ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True)
class Gptq:
    method: ClassVar[str] = "gptq"
    keys: ClassVar[tuple[str, ...]] = ("qweight", "qzeros", "scales", "g_idx")

    # `dynamic` rules give some modules other values than the rest. The shapes of a module's
    # tensors tell which it has, so the names in the rules, which may be another library's, are
    # never needed.
    bits: tuple[int, ...]
    group_sizes: tuple[int, ...]
    act_order: bool  # whether every module has it, and so cannot do without `g_idx`
    symmetric: bool  # whether every module is
    zeros_less_one: bool  # as in the format "gptq", and unlike "gptq_v2"
    rounds_activations: bool

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        if settings.get("is_marlin_format"):
            raise settings.unsupported("GPTQ in Marlin's layout")
        refuse_extensions(settings)
        # transformers adds its default under one spelling to a config that has the other.
        formats = {
            settings.choice(key, among=("gptq", "gptq_v2"), default="gptq")
            for key in ("checkpoint_format", "format")
        }
        rules = with_dynamic_rules(settings)
        return cls(
            bits=tuple(rule.choice("bits", among=(2, 3, 4, 8), default=4) for rule in rules),
            group_sizes=tuple(rule.group_size("group_size", default=128) for rule in rules),
            act_order=all(rule.get("desc_act") and not rule.get("static_groups") for rule in rules),
            symmetric=all(rule.get("sym") for rule in rules),
            zeros_less_one="gptq_v2" not in formats,
            rounds_activations=bool(settings.get("activation")),
        )

    @property
    def unapplied_keys(self) -> tuple[str, ...]:
        return ACTIVATION_KEYS if self.rounds_activations else ()

    @property
    def description(self) -> str:
        order = ", with act-order" if self.act_order else ""
        note = f"; {UNAPPLIED_NOTE}" if self.rounds_activations else ""
        return f"GPTQ, {either(self.bits)} bits {describe_groups(self.group_sizes)}{order}{note}"

    def check(self, module: StoredModule, shape: Shape) -> int:
        outputs, inputs = shape
        bits_by_shape: dict[Shape, int] = {
            (num_words(inputs, bits), outputs): bits for bits in self.bits
        }
        module.check("qweight", ["I32"], *bits_by_shape)
        bits = bits_by_shape[module.shape("qweight")]
        groups = num_groups(inputs, group_size_of(module, shape, self.group_sizes))
        module.check("qzeros", ["I32"], (groups, num_words(outputs, bits)))
        if "g_idx" in module or (self.act_order and groups > 1):
            module.check("g_idx", INDEX_DTYPES, (inputs,))
        return bits

    def unpack(self, module: StoredModule, shape: Shape) -> Unpacked:
        outputs, inputs = shape
        bits = self.check(module, shape)
        return from_codes(
            bits,
            codes=unpack_rows(module.read("qweight").T, bits, inputs),
            scales=module.read_finite("scales").T,
            zeros=self._zero_points(module.read("qzeros"), bits, outputs).T,
            group_of_input=self._group_of_input(module, shape),
        )

    def _zero_points(self, words: Tensor, bits: int, outputs: int) -> Tensor:
        stored = unpack_rows(words, bits, outputs)
        middle = 1 << (bits - 1)
        # A symmetric grid has its zero in the middle. vLLM relies on that and reads no zero points,
        # so it also loads a checkpoint whose config names the wrong one of the two formats.
        if self.symmetric and ((stored == middle).all() or (stored == middle - 1).all()):
            return torch.full_like(stored, middle)
        if not self.zeros_less_one:
            return stored
        if bits not in _ONES:
            return (stored + 1) & ((1 << bits) - 1)
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
        # Only adding to whole words gives both back.
        return unpack_rows(words + _ONES[bits], bits, outputs)

    def _group_of_input(self, module: StoredModule, shape: Shape) -> Tensor:
        inputs = shape[1]
        group_size = group_size_of(module, shape, self.group_sizes)
        # Without act-order, vLLM does not look at `g_idx`, so one that was left at 0 is no fault.
        if "g_idx" in module and (self.act_order or module.read("g_idx").any()):
            return read_group_index(module, "g_idx", num_groups(inputs, group_size))
        return consecutive_groups(inputs, group_size)


def refuse_extensions(settings: Settings) -> None:
    """Refuses what GPTQModel can add to a GPTQ or AWQ checkpoint under the same tensor names."""
    settings.choice("pack_dtype", among=("int32",), default="int32")
    if settings.get("rotation"):
        raise settings.unsupported("a rotation of the activations")
    if settings.get("adapter"):
        raise settings.unsupported("an EoRA adapter that corrects its weights")


def with_dynamic_rules(settings: Settings) -> list[Settings]:
    """Returns the settings as they are, and as each of GPTQModel's `dynamic` rules changes them."""
    dynamic = settings.section("dynamic")
    rules = [settings]
    for pattern in dynamic.values:
        if not pattern.startswith("-:"):  # which leaves its modules in floats
            changes = dynamic.section(pattern).values
            rules.append(Settings(settings.model, settings.values | changes))
    return rules


def group_size_of(module: StoredModule, shape: Shape, group_sizes: tuple[int, ...]) -> int:
    """Returns the size that fits a module's `scales` of (groups, outputs), or refuses them."""
    outputs, inputs = shape
    # If two sizes give as many groups, the smaller comes last and wins: only it can divide evenly.
    size_by_shape: dict[Shape, int] = {
        (num_groups(inputs, size), outputs): size for size in sorted(group_sizes, reverse=True)
    }
    module.check("scales", FLOAT_DTYPES, *size_by_shape)
    return size_by_shape[module.shape("scales")]
