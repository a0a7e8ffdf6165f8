"""The forms in which callers write image embeddings, which are vLLM's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.inputs.embeddings import ImageEmbeddings, require_dense
from lorgnette.inputs.media.saved_tensor import decode_tensor
from lorgnette.models.family import Family
from lorgnette.system.concurrency import CancellationToken

_MOST_CHANNELS = 4
_KEYS = ("image_embeds", "image_sizes")
_BAD_SIZES = "image_sizes must hold one [width, height] for each image, in pixels."


@dataclass(frozen=True, eq=False)
class UnreadEmbeddings:
    """What a caller gave as the embeddings of one image, which has not been looked at."""

    value: object


class SizedEmbeddings(NamedTuple):
    embeddings: ImageEmbeddings
    size: tuple[int, int] | None  # the width and height of their image, if the caller gave them


def count_images(source: object, family: Family) -> int:
    """A source is one image, unless it is a stack or a dict of the embeddings of several."""
    if isinstance(source, Mapping):
        return len(_embeddings_of_each_image(source))
    if isinstance(source, Tensor) and _is_stack(source, family):
        return len(source)
    return 1


def split_embeddings(source: object, family: Family) -> list[object]:
    """Returns an item for each image. Embeddings become `UnreadEmbeddings`, and all else stays."""
    if isinstance(source, Mapping):
        return [UnreadEmbeddings(fields) for fields in _split_dict(source)]
    if isinstance(source, ImageEmbeddings):
        return [UnreadEmbeddings(source)]
    if not isinstance(source, Tensor):
        return [source]
    if _is_stack(source, family):
        return [UnreadEmbeddings(rows) for rows in source]
    if source.is_floating_point() and source.ndim == 2:
        return [UnreadEmbeddings(source)]
    return [source]


def read_embeddings(unread: UnreadEmbeddings, cancellation: CancellationToken) -> SizedEmbeddings:
    """Takes a tensor, its base64, a result of `encode_images`, or a dict with one of those."""
    value = unread.value
    size = None
    if isinstance(value, Mapping):
        fields = _checked_fields(value)
        value = fields["image_embeds"]
        if fields.get("image_sizes") is not None:
            size = _read_size(fields["image_sizes"], cancellation)

    if isinstance(value, str):
        value = decode_tensor(value, cancellation)
    if isinstance(value, Tensor):
        value = ImageEmbeddings(value)
    if not isinstance(value, ImageEmbeddings):
        raise InputError(
            "image_embeds must be a tensor, or the base64 of what torch.save writes for one, "
            f"got {checks.show(value)}."
        )
    return SizedEmbeddings(value, size)


def _is_stack(tensor: Tensor, family: Family) -> bool:
    """Tells (images, rows, features) from one image's (channels, height, width)."""
    if not tensor.is_floating_point() or tensor.ndim != 3:
        return False
    require_dense(tensor)
    return tensor.shape[2] == family.feature_width or len(tensor) > _MOST_CHANNELS


def _checked_fields(source: Mapping[Any, Any]) -> dict[str, Any]:
    fields = checks.mapping("A dict of image embeddings", source, _KEYS)
    if fields.get("image_embeds") is None:
        raise InputError("A dict of image embeddings must hold them under 'image_embeds'.")
    return fields


def _embeddings_of_each_image(source: Mapping[Any, Any]) -> Sequence[object] | Tensor:
    """The result has an item for each image of a dict in `multi_modal_data`. Nothing is copied."""
    fields = _checked_fields(source)
    embeddings = fields["image_embeds"]
    if isinstance(embeddings, list | tuple):
        return embeddings
    if not isinstance(embeddings, Tensor) or embeddings.ndim != 3:
        return [embeddings]
    require_dense(embeddings)
    sizes = fields.get("image_sizes")
    if sizes is not None and len(_size_of_each_image(sizes)) == 1:
        return [embeddings]  # This is a stack of one image's tiles.
    return embeddings


def _split_dict(source: Mapping[Any, Any]) -> list[dict[str, object]]:
    embeddings = _embeddings_of_each_image(source)
    if source.get("image_sizes") is None:
        return [{"image_embeds": each} for each in embeddings]
    sizes = _size_of_each_image(source["image_sizes"])
    if len(sizes) != len(embeddings):
        raise InputError(
            f"image_sizes has {len(sizes)} items for {len(embeddings)} image(s). Give one for each."
        )
    return [
        {"image_embeds": each, "image_sizes": size}
        for each, size in zip(embeddings, sizes, strict=True)
    ]


def _size_of_each_image(sizes: object) -> Sequence[Any] | Tensor:
    """Takes a list or a tensor of pairs, or one pair alone."""
    if isinstance(sizes, Tensor):
        require_dense(sizes)
        return sizes if sizes.ndim == 2 else [sizes]
    if not isinstance(sizes, list | tuple) or not sizes:
        raise InputError(_BAD_SIZES)
    return sizes if isinstance(sizes[0], list | tuple | Tensor) else [sizes]


def _read_size(sizes: object, cancellation: CancellationToken) -> tuple[int, int]:
    if isinstance(sizes, str):
        sizes = decode_tensor(sizes, cancellation)
    pairs = _size_of_each_image(sizes)
    if len(pairs) != 1:
        raise InputError(_BAD_SIZES)
    pair = pairs[0]
    if isinstance(pair, Tensor) and pair.shape == (2,):
        pair = pair.tolist()
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise InputError(_BAD_SIZES)
    width = checks.integer("The width in image_sizes", pair[0], 1)
    height = checks.integer("The height in image_sizes", pair[1], 1)
    return width, height
