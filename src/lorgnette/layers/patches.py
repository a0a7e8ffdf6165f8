"""Cuts tiles into patches, and joins neighbouring patches again."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lorgnette.checkpoints.checkpoint import Json
from lorgnette.core.prompt import Tile
from lorgnette.ops.transfer import upload


def patchify(
    tiles: Sequence[Tile],
    patch_size: int,
    processor: Json,
    device: torch.device,
    *,
    pad_to: int | None = None,
) -> Tensor:
    """Returns a row for each patch of each tile, in raster order.

    The pixels are normalized as the image processor's settings say. With `pad_to`, they are then
    centred on a square of zeros of that side. A row is ordered (channel, y, x), as the kernel of a
    convolution is, so that the patch convolution can run as a `Linear`.
    """
    grids = []
    for pixels in normalized_pixels(
        [torch.tensor(tile.pixels) for tile in tiles], processor, device
    ):
        if pad_to is not None:
            pixels = _pad_to_square(pixels, pad_to)
        patches = pixels.unfold(1, patch_size, patch_size).unfold(2, patch_size, patch_size)
        grids.append(patches.permute(1, 2, 0, 3, 4))  # (row, column, channel, y, x)
    return torch.stack(grids).view(-1, 3 * patch_size * patch_size)


def normalized_pixels(
    tiles: Sequence[Tensor], processor: Json, device: torch.device
) -> Iterator[Tensor]:
    """Turns each tile of (y, x, channel) into floats of (channel, y, x) on the device."""
    mean = torch.tensor(processor["image_mean"]).view(-1, 1, 1)
    std = torch.tensor(processor["image_std"]).view(-1, 1, 1)
    mean, std, *uploaded = upload([mean, std, *tiles], device)
    for pixels in uploaded:
        floats = pixels.permute(2, 0, 1).contiguous().float()
        yield floats.div_(255).sub_(mean).div_(std)


def _pad_to_square(pixels: Tensor, side: int) -> Tensor:
    _, height, width = pixels.shape
    left = (side - width) // 2
    right = side - width - left
    top = (side - height) // 2
    bottom = side - height - top
    return functional.pad(pixels, (left, right, top, bottom))


def merge_patches(patches: Tensor, columns: int, factor: int) -> Tensor:
    """Joins each square of `factor` by `factor` patches into one row, ordered (y, x, channel).

    This is the pixel shuffle of Idefics3 and InternVL. `patches` has a row for each patch of one or
    more grids that are `columns` wide, in raster order.
    """
    width = patches.shape[1]
    squares = patches.reshape(-1, factor, columns // factor, factor, width).transpose(1, 2)
    return squares.reshape(-1, factor * factor * width)
