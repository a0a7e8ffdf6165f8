"""Images that arrive already encoded."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lorgnette.checkpoints.checkpoint import Json
from lorgnette.core.errors import InputError
from lorgnette.core.prompt import ImagePlan
from lorgnette.models.family import Family


@dataclass(frozen=True, eq=False)
class ImageEmbeddings:
    """What `LLM.encode_images` returns. It can stand wherever an image can."""

    tensor: Tensor
    _plan: ImagePlan | None = field(default=None, repr=False)
    _vision_digest: bytes = field(default=b"", repr=False)  # of the adapter that it passed through
    # What that adapter changed in the image processor. It is None if the origin is unknown.
    _image_changes: Json | None = field(default=None, repr=False)


def require_dense(tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise InputError(
            "A sparse, nested or meta tensor cannot stand for an image. Pass a dense one."
        )


def count_rows(embeddings: ImageEmbeddings, family: Family) -> int:
    """Checks the tensor's type and shape, and reads none of its values."""
    tensor = embeddings.tensor
    require_dense(tensor)
    if not tensor.is_floating_point():
        raise InputError(
            f"Image embeddings must be floats, got {tensor.dtype}. Pass them unrounded."
        )
    # Three dimensions are the image's tiles, or a batch that holds this image alone.
    row_count = math.prod(tensor.shape[:-1]) if tensor.ndim in (2, 3) else 0
    if row_count == 0 or tensor.shape[-1] != family.feature_width:
        raise InputError(
            f"Image embeddings must have shape ({row_count or 'rows'}, {family.feature_width}), "
            f"got {tuple(tensor.shape)}. Give the output of this model's connector."
        )
    return row_count


def plan_embeddings(embeddings: ImageEmbeddings, row_count: int, family: Family) -> ImagePlan:
    """Those from `encode_images` know their image's plan. A bare tensor tells only its rows."""
    if embeddings._plan is None:
        return family.plan_rows(row_count)
    planned_rows = len(embeddings._plan.embedded)
    if planned_rows != row_count:
        raise InputError(
            f"Image embeddings must have shape ({planned_rows}, {family.feature_width}), got "
            f"{tuple(embeddings.tensor.shape)}. Make them with this model's encode_images."
        )
    return embeddings._plan


def copy_embeddings(embeddings: ImageEmbeddings, plan: ImagePlan) -> ImageEmbeddings:
    """Returns a matrix in float32, which the caller's later changes cannot reach."""
    rows = embeddings.tensor.detach().to("cpu", torch.float32, copy=True)
    rows = rows.flatten(0, -2).contiguous()
    if not rows.isfinite().all():
        raise InputError("Image embeddings hold NaN or infinity. Make them again, in float32.")
    return ImageEmbeddings(rows, plan, embeddings._vision_digest)


def check_image_settings(embeddings: ImageEmbeddings, family: Family) -> None:
    if embeddings._image_changes not in (None, family.checkpoint.changes.image_processor):
        raise InputError(
            "These image embeddings were made with other image processor settings than this "
            "request's. Pass the image itself, or call encode_images with the same lora_request."
        )


def check_adapter(source: object, vision_digest: bytes) -> None:
    if isinstance(source, ImageEmbeddings) and source._vision_digest != vision_digest:
        raise InputError(
            "These image embeddings did not pass through the tower and connector weights that this "
            "request uses, as far as is known. Pass the image itself, or in Python, "
            "call encode_images with the same lora_request."
        )
