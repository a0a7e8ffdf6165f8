"""The parts that vision towers share."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lorgnette.checkpoints.checkpoint import Json
from lorgnette.core.batch import Routing
from lorgnette.core.prompt import Pixels
from lorgnette.layers.decoder_config import activation_named
from lorgnette.layers.linear import Embedding, Linear, Norm
from lorgnette.layers.loader import Loader
from lorgnette.ops.interface import Activation


@dataclass(frozen=True)
class TowerConfig:
    width: int
    mlp_width: int
    layers: int
    heads: int
    tile: int
    patch: int
    eps: float
    activation: Activation

    @classmethod
    def parse(cls, config: Json) -> Self:
        return cls(
            width=config["hidden_size"],
            mlp_width=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            tile=config["image_size"],
            patch=config["patch_size"],
            eps=config["layer_norm_eps"],
            activation=activation_named(config["hidden_act"]),
        )

    @property
    def side(self) -> int:
        """Patches along a tile's edge."""
        return self.tile // self.patch


def patches(pixels: Pixels, size: int, mean: Sequence[float] | float, std: Sequence[float] | float) -> Tensor:
    """Normalized patches in raster order, each flattened as a convolution's kernel is: (channel, y, x)."""
    rows, columns = pixels.shape[0] // size, pixels.shape[1] // size
    grid = torch.tensor(pixels[: rows * size, : columns * size]).view(rows, size, columns, size, 3)
    x = grid.permute(0, 2, 4, 1, 3).reshape(-1, 3, size * size).float()
    return x.div_(255).sub_(x.new_tensor(mean).view(-1, 1)).div_(x.new_tensor(std).view(-1, 1)).flatten(1)


def merge_patches(x: Tensor, columns: int, factor: int) -> Tensor:
    """Joins each `factor` by `factor` square of a grid into one row, ordered (y, x, channel)."""
    squares = x.reshape(-1, factor, columns // factor, factor, x.shape[1]).transpose(1, 2)
    return squares.reshape(-1, factor * factor * x.shape[1])


class TowerLayer:
    """A pre-norm block that attends over a whole tile."""

    def __init__(self, loader: Loader, config: TowerConfig, name: str, *, fast: bool) -> None:
        self._ops, self._head_dim, self._fast = loader.ops, config.width // config.heads, fast
        width = config.width
        first, second = (Norm(loader, f"{name}.layer_norm{i}", width, config.eps, centred=True) for i in (1, 2))
        qkv = {f"{name}.self_attn.{part}_proj": width for part in "qkv"}
        self.qkv = Linear(loader, qkv, width, bias=True, norm=first, fast=fast)
        self.out = Linear(loader, {f"{name}.self_attn.out_proj": width}, width, bias=True, fast=fast)
        up = {f"{name}.mlp.fc1": config.mlp_width}
        self.up = Linear(loader, up, width, bias=True, norm=second, activation=config.activation, fast=fast)
        self.down = Linear(loader, {f"{name}.mlp.fc2": width}, config.mlp_width, bias=True, fast=fast)

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        q, k, v = self.qkv(x, routing).chunk(3, dim=1)
        x = self.out(self._ops.attention(q, k, v, self._head_dim, self._head_dim**-0.5, fast=self._fast), routing, x)
        return self.down(self.up(x, routing), routing, x)


class Siglip:
    """Up to its last block."""

    def __init__(self, loader: Loader, config: TowerConfig, name: str, *, fast: bool = False) -> None:
        kernel = (3, config.patch, config.patch)
        self.patch = Linear(loader, {f"{name}.embeddings.patch_embedding": config.width}, kernel, bias=True)
        self.positions = Embedding(loader, f"{name}.embeddings.position_embedding", config.side**2, config.width)
        self.layers = [
            TowerLayer(loader, config, f"{name}.encoder.layers.{i}", fast=fast) for i in range(config.layers)
        ]

    def __call__(self, x: Tensor, routing: Routing) -> Generator[None, None, Tensor]:
        x = self.patch(x, routing, self.positions(torch.arange(len(x)), routing))
        for layer in self.layers:
            x = layer(x, routing)
            yield
        return x
