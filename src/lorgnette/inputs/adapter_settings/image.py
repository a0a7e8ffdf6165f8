"""How an adapter's image processor differs from the model's."""

import math
from pathlib import Path
from typing import Any

from PIL.Image import Resampling

from lorgnette.checkpoints.checkpoint import Json, read_json
from lorgnette.core import checks
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import InputError
from lorgnette.core.prompt import Levels
from lorgnette.inputs.adapter_settings.report import SettingsReport, as_json, describe_change
from lorgnette.models.family import Family

_COLOURS = 3
_SMALLEST_DEVIATION = 1e-6
_LARGEST_STATISTIC = 1e6
# What every family does, also if the model's file does not say so.
_STANDARD_STEPS: Json = {
    "do_resize": True,
    "do_rescale": True,
    "do_normalize": True,
    "do_center_crop": False,
    "rescale_factor": 1 / 255,
}
# These name classes, or say how tensors are batched and returned. They change no feature.
_BOOKKEEPING = frozenset({
    "auto_map", "chat_template", "data_format", "default_to_square", "device", "disable_grouping",
    "do_convert_rgb", "do_pad", "feature_extractor_type", "image_processor", "image_processor_type",
    "input_data_format", "processor_class", "return_row_col_info", "return_tensors",
    "transformers_version", "video_processor",
})  # fmt: skip
# These set the number of pixels or tiles in other models' processors, or in trainers' own code.
_SIZING = frozenset({
    "crop_to_patches", "dynamic_image_size", "image_grid_pinpoints", "image_max_pixels",
    "image_min_pixels", "max_crops", "max_dynamic_patch", "max_image_tiles", "max_num",
    "max_num_patches", "max_num_tiles", "max_partition", "max_patches", "max_pixels",
    "max_slice_nums", "max_soft_tokens", "max_tiles", "min_dynamic_patch", "min_patches",
    "min_pixels", "min_tiles", "use_thumbnail",
})  # fmt: skip
_SQUARE_FORMS = ({"shortest_edge"}, {"height", "width"})


def image_changes(folder: Path, family: Family, args: EngineArgs, report: SettingsReport) -> Json:
    """Returns the settings that differ. Refuses one that the family cannot follow."""
    if family.placeholder is None:
        return {}
    followed = family.image_settings()
    base_file = _stated_settings(family.checkpoint.folder)
    base_steps = _STANDARD_STEPS | base_file
    aliases = family.image_setting_aliases
    engine_options = {aliases.get(key, key) for key in args.mm_processor_kwargs}
    changes = {}
    for key, value in _stated_settings(folder).items():
        if key in family.unused_image_settings or _same(key, value, base_file.get(key)):
            continue
        if key not in followed:
            if key not in base_steps:
                _warn_if_it_changes_pixels(key, value, family, report)
            elif not _same(key, value, base_steps[key]):
                raise InputError(
                    f"Its image processor's {checks.show(key)} is {as_json(value)}, but this model "
                    f"can be served only with {as_json(base_steps[key])}. Restore that."
                )
            continue
        value = _checked(key, value)
        if _same(key, value, followed[key]):
            continue
        difference = describe_change(f"image processor's {key}", value, followed[key])
        if aliases.get(key, key) in engine_options:
            report.add(difference, overruled_by="mm_processor_kwargs")
        else:
            report.add(difference)
            changes[key] = value
    return changes


def levels_between(base: Family, changed: Family) -> Levels | None:
    """Returns the levels that make `base` normalize as `changed` would, if the two differ."""
    if not changed.checkpoint.changes.image_processor.keys() & {"image_mean", "image_std"}:
        return None
    gains = []
    offsets = []
    statistics = [
        _per_colour(family.processor[key])
        for family in (base, changed)
        for key in ("image_mean", "image_std")
    ]
    for base_mean, base_std, mean, std in zip(*statistics, strict=True):
        gain = base_std / std
        gains.append(gain)
        offsets.append(255 * (base_mean - gain * mean))
    return Levels(tuple(gains), tuple(offsets))


def _warn_if_it_changes_pixels(
    key: str, value: object, family: Family, report: SettingsReport
) -> None:
    """Most keys that the model's file lacks are only defaults, which another release writes out."""
    default = family.processor.get(key)
    if default is not None:
        changes_pixels = not _same(key, value, default)
    else:
        changes_pixels = bool(value) and (key in _SIZING or key.startswith("do_"))
    if changes_pixels:
        report.warnings.append(
            f"Its image processor sets {checks.show(key)} to {as_json(value)}, which this model "
            "does not follow. If training did, resize the images in the same way yourself."
        )


def _stated_settings(folder: Path) -> Json:
    """Returns the settings of a processor and its image processor, from either layout of files."""
    processor = read_json(folder / "processor_config.json")
    images = processor.get("image_processor") or read_json(folder / "preprocessor_config.json")
    stated = processor | checks.mapping("image_processor in processor_config.json", images)
    return {
        key: _without_nulls(value)
        for key, value in stated.items()
        if value is not None and key not in _BOOKKEEPING and not key.startswith("_")
    }


def _without_nulls(value: object) -> object:
    """Some releases write every kind of side into a size, with null for those that are unset."""
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if item is not None}
    return value


def _checked(key: str, value: object) -> object:
    """Checks what only the cutting of tiles would otherwise meet. A trial plan checks the rest."""
    name = f"Its image processor's {key}"
    if key == "resample":
        return checks.integer(name, value, min(Resampling).value, max(Resampling).value)
    if key not in ("image_mean", "image_std"):
        return value
    lowest = _SMALLEST_DEVIATION if key == "image_std" else -_LARGEST_STATISTIC
    values = _per_colour(value)
    if len(values) != _COLOURS:
        raise InputError(f"{name} has {len(values)} values. Give one for each of R, G and B.")
    return [checks.number(name, item, lowest, _LARGEST_STATISTIC) for item in values]


def _per_colour(value: Any) -> list[float]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * _COLOURS if len(values) == 1 else values


def _same(key: str, first: object, second: object) -> bool:
    """Whether two values mean the same, however a release of transformers writes them."""
    if key.endswith("size"):
        return _sides(first) == _sides(second)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(_same(key, *pair) for pair in pairs)
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-6)
    return first == second


def _sides(size: object) -> object:
    """A square is written as a number, as its shortest edge, or as its height and width."""
    if isinstance(size, dict) and set(size) in _SQUARE_FORMS:
        first, *others = size.values()
        if all(side == first for side in others):
            return first
    return size
