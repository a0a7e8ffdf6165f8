"""The `config_groups` of compressed-tensors, each of which quantizes some modules in one way."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from lorgnette.checkpoints.quantized.groups import ALL, PER_CHANNEL, PER_TENSOR, Block
from lorgnette.checkpoints.quantized.settings import Settings

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_STRATEGIES = ("tensor", "channel", "group", "block")


@dataclass(frozen=True)
class ConfigGroup:
    targets: tuple[str, ...]  # names of modules, patterns after "re:", and names of classes
    is_integer: bool  # or else FP8
    bits: int
    block: Block
    symmetric: bool
    act_order: bool  # whether its groups are not consecutive, so that it needs a group index

    @property
    def description(self) -> str:
        values = f"{self.bits} bits" if self.is_integer else "FP8"
        return f"{values} {self.block.description}"


def read_config_groups(settings: Settings) -> tuple[tuple[ConfigGroup, ...], bool]:
    """Returns the groups that quantize weights, and whether any group rounds activations."""
    sections = settings.section("config_groups")
    groups = []
    rounds_activations = False
    for name in sections.values:
        section = sections.section(name)
        if section.get("input_activations") or section.get("output_activations"):
            rounds_activations = True
        if section.get("weights"):
            _check_format(section, default=settings.get("format"))
            groups.append(_read_group(section))
    return tuple(groups), rounds_activations


def targeting(module_name: str, groups: Sequence[ConfigGroup]) -> Sequence[ConfigGroup]:
    """Returns the groups that name a module, or else those with a pattern for it, or else all."""
    by_name = [group for group in groups if module_name in group.targets]
    by_pattern = [
        group for group in groups if any(_matches(target, module_name) for target in group.targets)
    ]
    return by_name or by_pattern or groups


def _matches(target: str, module_name: str) -> bool:
    if not target.startswith("re:"):
        return False
    return re.match(target.removeprefix("re:"), module_name) is not None


def _check_format(group: Settings, default: object) -> None:
    stored_as = group.get("format", default=default)
    if stored_as in ("dense", "fakequant"):
        raise group.unsupported(
            f"format {stored_as!r} (weights in floats, saved without save_compressed=True)"
        )
    # Without a format of its own, a group is known by its tensors.
    if stored_as not in (*_FORMATS, "mixed-precision", None):
        raise group.unsupported(f"format {stored_as!r}")


def _read_group(group: Settings) -> ConfigGroup:
    weights = group.section("weights")
    is_integer = weights.choice("type", among=("int", "float"), default="int") == "int"
    if not is_integer and weights.get("num_bits", default=8) != 8:
        raise weights.unsupported(f"{weights.get('num_bits')}-bit floats, as in NVFP4 and MXFP4")
    if weights.get("dynamic"):
        raise weights.unsupported("weight scales that are computed at run time (dynamic)")
    block = _read_block(weights)
    # The order "weight", or "static", changes how the values were chosen, but not their layout.
    reordered = weights.get("actorder") in (True, "group", "dynamic")
    return ConfigGroup(
        targets=_read_targets(group),
        is_integer=is_integer,
        bits=weights.choice("num_bits", among=range(2, 9), default=8),
        block=block,
        symmetric=bool(weights.get("symmetric", default=True)),
        act_order=reordered and block.inputs != ALL,
    )


def _read_block(weights: Settings) -> Block:
    if weights.get("strategy") is None and weights.get("group_size") is not None:
        strategy = "group"
    else:
        strategy = weights.choice("strategy", among=_STRATEGIES, default="tensor")
    if strategy == "tensor":
        return PER_TENSOR
    if strategy == "channel":
        return PER_CHANNEL
    if strategy == "group":
        return Block(1, weights.group_size("group_size", default=ALL))
    size = weights.block_size("block_structure")
    if size is None:
        raise weights.invalid("block_structure", None, "two positive integers")
    return Block(*size)


def _read_targets(group: Settings) -> tuple[str, ...]:
    targets = group.get("targets", default=[])
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise group.invalid("targets", targets, "a list of names")
    for target in targets:
        try:
            _matches(target, "")
        except re.error as error:
            raise group.invalid("the target", target, f"a regular expression ({error})") from error
    return tuple(targets)
