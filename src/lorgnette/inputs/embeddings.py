"""Images that arrive already encoded."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lorgnette.core.errors import InputError
from lorgnette.core.prompt import ImagePlan
from lorgnette.models.family import Family


@dataclass(frozen=True, eq=False)
class ImageEmbeddings:
    """What `LLM.encode_images` returns. It can stand wherever an image can."""

    tensor: Tensor
    _plan: ImagePlan | None = field(default=None, repr=False)
    _vision_digest: bytes = field(default=b"", repr=False)  # of the adapter that it passed through


def as_embeddings(source: Any, family: Family) -> list[Any]:
    """One item for each image. A float tensor of rows, or a stack of them, is embeddings; the rest is left alone."""
    if isinstance(source, Tensor) and source.is_floating_point():
        if source.ndim == 2:
            return [ImageEmbeddings(source)]
        if source.ndim == 3 and (source.shape[2] == family.feature_width or len(source) > 4):
            return [ImageEmbeddings(rows) for rows in source]
    return [source]


def checked(embeddings: ImageEmbeddings, family: Family) -> tuple[ImagePlan, ImageEmbeddings]:
    """Its plan, and a float32 copy that the caller's later changes cannot reach."""
    rows, plan = embeddings.tensor, embeddings._plan
    count = len(plan.embedded) if plan else len(rows) if rows.ndim else 0
    if not count or rows.shape != (count, family.feature_width):
        raise InputError(
            f"Image embeddings must have shape ({count or 'rows'}, {family.feature_width}), got {tuple(rows.shape)}. "
            "Make them with this model's encode_images."
        )
    rows = rows.detach().to("cpu", torch.float32, copy=True).contiguous()
    if not rows.isfinite().all():
        raise InputError(
            "Image embeddings hold NaN or infinity. Make them again with encode_images."
        )
    return plan or family.plan_rows(count), ImageEmbeddings(rows, plan, embeddings._vision_digest)


def check_adapter(source: object, vision_digest: bytes) -> None:
    if isinstance(source, ImageEmbeddings) and source._vision_digest != vision_digest:
        raise InputError(
            "These image embeddings did not pass through the tower and connector weights that this request uses. "
            "Pass the image itself, or call encode_images with the same lora_request."
        )
