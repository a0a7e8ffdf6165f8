"""Checks on `mm_processor_kwargs` and on a checkpoint's own image settings."""

from collections.abc import Mapping
from typing import Any

from lorgnette.core import checks
from lorgnette.core.errors import CheckpointError, InputError


def with_options(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := sorted(options.keys() - defaults.keys(), key=str):
        raise InputError(
            f"This model has no mm_processor_kwargs {unknown[0]!r}. It takes {', '.join(defaults)}."
        )
    return {**defaults, **options}


def flag(settings: Mapping[str, Any], name: str) -> bool:
    if not isinstance(value := settings[name], bool):
        raise InputError(f"mm_processor_kwargs {name} must be true or false, not {value!r:.80}.")
    return value


def tile_count(settings: Mapping[str, Any], name: str) -> int:
    return checks.integer(f"mm_processor_kwargs {name}", settings[name], 1, 128)


def longest_edge(settings: Mapping[str, Any], limit: int) -> int:
    size = settings["size"]
    edge = size.get("longest_edge") if isinstance(size, Mapping) and len(size) == 1 else None
    if type(edge) is not int or not 1 <= edge <= limit:
        raise InputError(
            f"mm_processor_kwargs size must be {{'longest_edge': 1 to {limit}}}, not {size!r:.80}."
        )
    return edge


def require_standard_pixels(processor: Mapping[str, Any], tile: int | None = None) -> None:
    """Families resize, divide by 255 and normalize; a checkpoint that switches a step off would be misread."""
    for key in "image_mean", "image_std":
        if processor.get(key) is None:
            raise CheckpointError(
                f"The image processor lacks {key}. Save the model's own beside it."
            )
    size = processor.get("size")
    if tile and size and set(size.values() if isinstance(size, Mapping) else [size]) - {tile, None}:
        raise CheckpointError(
            f"The image processor's size is {size}, but the tower needs {tile}. Set that."
        )
    for key in ("do_resize", "do_rescale", "do_normalize"):
        if processor.get(key) is False:
            raise CheckpointError(
                f"The image processor sets {key} to false, which is not supported. Restore it."
            )
    if round(1 / processor.get("rescale_factor", 1 / 255)) != 255:
        raise CheckpointError(
            "The image processor's rescale_factor is not 1/255, which is not supported. Restore it."
        )
