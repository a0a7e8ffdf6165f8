"""AWQ, as AutoAWQ, LMDeploy and GPTQModel store it.

In the GEMM layout, `qweight` is (inputs, words of outputs), `qzeros` is (groups, words of outputs)
and `scales` is (groups, outputs). The GEMV layout has the outputs first in all three, and pads the
groups.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from lorgnette.checkpoints.quantized.gptq import (
    group_size_of,
    refuse_extensions,
    with_dynamic_rules,
)
from lorgnette.checkpoints.quantized.groups import consecutive_groups, describe_groups, num_groups
from lorgnette.checkpoints.quantized.packing import num_words, unpack_rows
from lorgnette.checkpoints.quantized.settings import Settings
from lorgnette.checkpoints.quantized.stored import FLOAT_DTYPES, Shape, StoredModule
from lorgnette.checkpoints.quantized.unpacked import Unpacked, from_codes
from lorgnette.core.arithmetic import ceil_div

_BITS = 4
# Of the eight outputs in a word of the GEMM layout, the one at each place, from the lowest bits on.
_OUTPUT_AT_PLACE = (0, 2, 4, 6, 1, 3, 5, 7)
# The GEMV layout pads its groups to a multiple of this, by group size. Larger groups have 8.
_GEMV_PADDING = {32: 32, 64: 16}


@dataclass(frozen=True)
class Awq:
    method: ClassVar[str] = "awq"
    keys: ClassVar[tuple[str, ...]] = ("qweight", "qzeros", "scales")
    unapplied_keys: ClassVar[tuple[str, ...]] = ()

    group_sizes: tuple[int, ...]  # several if GPTQModel's `dynamic` rules set them
    gemv: bool

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        refuse_extensions(settings)
        if settings.get("backend") == "llm-awq":
            raise settings.unsupported("AWQ in llm-awq's layout")
        # transformers adds its default under one spelling to a config that has another.
        layouts = {
            settings.choice(key, among=("gemm", "gemv"), default="gemm")
            for key in ("version", "format", "checkpoint_format")
        }
        group_sizes = []
        for rule in with_dynamic_rules(settings):
            rule.choice("bits", "w_bit", among=(_BITS,), default=_BITS)
            group_sizes.append(rule.group_size("group_size", "q_group_size", default=128))
        gemv = "gemv" in layouts
        if gemv and len(set(group_sizes)) > 1:
            raise settings.unsupported("several group sizes in AWQ's GEMV layout")
        return cls(tuple(group_sizes), gemv)

    @property
    def description(self) -> str:
        return f"AWQ, {_BITS} bits {describe_groups(self.group_sizes)}"

    def check(self, module: StoredModule, shape: Shape) -> int:
        outputs, inputs = shape
        if self.gemv:
            group_size = self.group_sizes[0]
            multiple = _GEMV_PADDING.get(group_size, 8)
            padded_groups = ceil_div(num_groups(inputs, group_size), multiple) * multiple
            module.check("qweight", ["I32"], (outputs, num_words(inputs, _BITS)))
            module.check("scales", FLOAT_DTYPES, (outputs, padded_groups))
            module.check("qzeros", ["I32"], (outputs, num_words(padded_groups, _BITS)))
        else:
            module.check("qweight", ["I32"], (inputs, num_words(outputs, _BITS)))
            groups = num_groups(inputs, group_size_of(module, shape, self.group_sizes))
            module.check("qzeros", ["I32"], (groups, num_words(outputs, _BITS)))
        return _BITS

    def unpack(self, module: StoredModule, shape: Shape) -> Unpacked:
        outputs, inputs = shape
        if self.gemv:
            group_size = self.group_sizes[0]
            groups = num_groups(inputs, group_size)
            codes = unpack_rows(module.read("qweight"), _BITS, inputs)
            scales = module.read_finite("scales")[:, :groups]
            zeros = unpack_rows(module.read("qzeros"), _BITS, groups)
        else:
            group_size = group_size_of(module, shape, self.group_sizes)
            codes = _unpack_gemm(module.read("qweight"), outputs)
            scales = module.read_finite("scales").T
            zeros = _unpack_gemm(module.read("qzeros"), outputs)
        return from_codes(_BITS, codes, scales, zeros, consecutive_groups(inputs, group_size))


def _unpack_gemm(words: Tensor, outputs: int) -> Tensor:
    """Returns the codes with the outputs first."""
    # Transposing the words moves an eighth as many elements as transposing the codes would.
    words = words.T.contiguous()
    codes = torch.empty(len(words), len(_OUTPUT_AT_PLACE), words.shape[1], dtype=torch.uint8)
    for place, output in enumerate(_OUTPUT_AT_PLACE):
        codes[:, output] = words >> (_BITS * place)  # which keeps the lowest byte
    codes &= (1 << _BITS) - 1
    return codes.flatten(0, 1)[:outputs]
