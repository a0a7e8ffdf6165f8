"""Images that arrive already encoded."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lorgnette.core.errors import InputError
from lorgnette.core.prompt import ImagePlan
from lorgnette.models.family import Family

_MOST_CHANNELS = 4


@dataclass(frozen=True, eq=False)
class ImageEmbeddings:
    """What `LLM.encode_images` returns. It can stand wherever an image can."""

    tensor: Tensor
    _plan: ImagePlan | None = field(default=None, repr=False)
    _vision_digest: bytes = field(default=b"", repr=False)  # of the adapter that it passed through


def count_images(source: object, family: Family) -> int:
    """A source is one image, unless it is a stack of the embeddings of several."""
    if isinstance(source, Tensor) and _is_stack(source, family):
        return len(source)
    return 1


def split_embeddings(source: object, family: Family) -> list[object]:
    """Returns an item for each image. Rows of floats become embeddings, and all else stays."""
    if not isinstance(source, Tensor):
        return [source]
    if _is_stack(source, family):
        return [ImageEmbeddings(rows) for rows in source]
    if source.is_floating_point() and source.ndim == 2:
        return [ImageEmbeddings(source)]
    return [source]


def _is_stack(tensor: Tensor, family: Family) -> bool:
    """Tells (images, rows, features) from one image's (channels, height, width)."""
    if not tensor.is_floating_point() or tensor.ndim != 3:
        return False
    return tensor.shape[2] == family.feature_width or len(tensor) > _MOST_CHANNELS


def copy_embeddings(embeddings: ImageEmbeddings, family: Family) -> ImageEmbeddings:
    """Returns a checked copy in float32, which the caller's later changes cannot reach."""
    rows = embeddings.tensor
    if embeddings._plan is not None:
        row_count = len(embeddings._plan.embedded)
    elif rows.ndim > 0:
        row_count = len(rows)
    else:
        row_count = 0
    if row_count == 0 or rows.shape != (row_count, family.feature_width):
        raise InputError(
            f"Image embeddings must have shape ({row_count or 'rows'}, {family.feature_width}), "
            f"got {tuple(rows.shape)}. Make them with this model's encode_images."
        )
    rows = rows.detach().to("cpu", torch.float32, copy=True).contiguous()
    if not rows.isfinite().all():
        raise InputError(
            "Image embeddings hold NaN or infinity. Make them again with encode_images."
        )
    return ImageEmbeddings(rows, embeddings._plan, embeddings._vision_digest)


def plan_embeddings(embeddings: ImageEmbeddings, family: Family) -> ImagePlan:
    """Those from `encode_images` know their image's plan. A bare tensor tells only its rows."""
    return embeddings._plan or family.plan_rows(len(embeddings.tensor))


def check_adapter(source: object, vision_digest: bytes) -> None:
    if isinstance(source, ImageEmbeddings) and source._vision_digest != vision_digest:
        raise InputError(
            "These image embeddings did not pass through the tower and connector weights that this "
            "request uses. Pass the image itself, or call encode_images with the same lora_request."
        )
