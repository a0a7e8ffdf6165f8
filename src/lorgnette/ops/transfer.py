"""Copies between the host and a GPU, arranged so that the host waits as seldom as it can."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from lorgnette.core.arithmetic import ceil_div

# Triton compiles a kernel again for a tensor whose address is no multiple of this.
_ALIGNMENT = 16


def upload(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Returns the CPU's tensors on `device`. For a CPU, those are the same tensors.

    They travel to a GPU in one pinned buffer, and the host does not wait for that copy. A plain
    `to` would wait for all the work that the GPU has queued. torch does not reuse the buffer's
    memory until the copy has ended.
    """
    if device.type == "cpu":
        return list(tensors)
    sizes = [ceil_div(tensor.nbytes, _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
    *offsets, total_bytes = accumulate(sizes, initial=0)
    pinned = torch.empty(total_bytes, dtype=torch.uint8, pin_memory=True)
    for tensor, offset in zip(tensors, offsets, strict=True):
        _view_like(tensor, pinned, offset).copy_(tensor)
    uploaded = pinned.to(device, non_blocking=True)
    pairs = zip(tensors, offsets, strict=True)
    return [_view_like(tensor, uploaded, offset) for tensor, offset in pairs]


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the tensors on the CPU, after one wait for their device.

    They travel as float64, which holds every float32 and every integer up to 2**53 exactly.
    """
    if len(tensors) == 1:
        return [tensors[0].cpu()]
    joined = torch.cat([tensor.flatten().double() for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    pairs = zip(tensors, parts, strict=True)
    return [part.to(tensor.dtype).view(tensor.shape) for tensor, part in pairs]


def _view_like(tensor: Tensor, buffer: Tensor, offset: int) -> Tensor:
    """Returns the bytes from `offset` on, with the type and the shape of `tensor`."""
    return buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
