"""Checks on `mm_processor_kwargs` and on a checkpoint's own image settings."""

from collections.abc import Mapping

from lorgnette.checkpoints.checkpoint import Json
from lorgnette.core import checks
from lorgnette.core.errors import CheckpointError, InputError

_MAX_TILES = 128  # bounds the work and the memory that a request can ask for with one image


def with_options(
    defaults: Mapping[str, object], options: Mapping[str, object]
) -> dict[str, object]:
    """Returns the defaults with the options applied, and refuses an option that has no default."""
    unknown = options.keys() - defaults.keys()
    if unknown:
        raise InputError(
            f"This model has no mm_processor_kwargs {min(unknown, key=str)!r}. "
            f"It takes {', '.join(defaults)}."
        )
    return {**defaults, **options}


def flag(settings: Mapping[str, object], name: str) -> bool:
    """Returns a setting that must be true or false."""
    value = settings[name]
    if not isinstance(value, bool):
        raise InputError(f"mm_processor_kwargs {name} must be true or false, not {value!r:.80}.")
    return value


def tile_count(settings: Mapping[str, object], name: str) -> int:
    """Returns a setting that must be a number of tiles."""
    return checks.integer(f"mm_processor_kwargs {name}", settings[name], 1, _MAX_TILES)


def longest_edge(settings: Mapping[str, object], limit: int) -> int:
    """Returns N from the setting `size`, which must be {"longest_edge": N}."""
    size = settings["size"]
    if isinstance(size, Mapping) and len(size) == 1:
        edge = size.get("longest_edge")
        if type(edge) is int and 1 <= edge <= limit:
            return edge
    raise InputError(
        f"mm_processor_kwargs size must be {{'longest_edge': 1 to {limit}}}, not {size!r:.80}."
    )


def require_standard_pixels(processor: Json, tile: int | None = None) -> None:
    """Refuses an image processor that does not resize, divide by 255 and normalize.

    Every family takes those three steps, so a checkpoint that switches one off would be misread.
    With `tile`, the size that the processor resizes to must also be that.
    """
    for key in ("image_mean", "image_std"):
        if processor.get(key) is None:
            raise CheckpointError(
                f"The image processor lacks {key}. Save the model's own beside it."
            )
    size = processor.get("size")
    if tile and size:
        sides = size.values() if isinstance(size, Mapping) else [size]
        if any(side not in (tile, None) for side in sides):
            raise CheckpointError(
                f"The image processor's size is {size}, but the tower needs {tile}. Set that."
            )
    for key in ("do_resize", "do_rescale", "do_normalize"):
        if processor.get(key) is False:
            raise CheckpointError(
                f"The image processor sets {key} to false, which is not supported. Restore it."
            )
    rescale_factor = processor.get("rescale_factor", 1 / 255)
    if round(1 / rescale_factor) != 255:
        raise CheckpointError(
            "The image processor's rescale_factor is not 1/255, which is not supported. Restore it."
        )
