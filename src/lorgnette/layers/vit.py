"""The parts that vision towers share."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from lorgnette.checkpoints.checkpoint import Json
from lorgnette.core.batch import Routing
from lorgnette.core.errors import CheckpointError
from lorgnette.core.prompt import Tile
from lorgnette.layers.decoder_config import activation_named
from lorgnette.layers.linear import Linear, Norm
from lorgnette.layers.loader import Loader
from lorgnette.layers.tables import Embedding, Parameter
from lorgnette.ops.interface import Activation, NumberFormat

SIGLIP_DEFAULTS = {
    "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
    "image_size": 224, "patch_size": 16, "layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh",
}  # fmt: skip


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
        tile, patch = (
            min(n) if isinstance(n, list) else n
            for n in (config["image_size"], config["patch_size"])
        )
        return cls(
            width=config["hidden_size"],
            mlp_width=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            tile=tile,
            patch=patch,
            eps=config.get("rms_norm_eps") or config["layer_norm_eps"],
            activation=activation_named(config["hidden_act"]),
        )

    @property
    def side(self) -> int:
        """Patches along a tile's edge."""
        return self.tile // self.patch

    def depth(self, state: object) -> int:
        """The layers that lead to a state, numbered as a list of the embeddings and then each layer's output."""
        if not isinstance(state, int) or not -self.layers - 1 <= state <= self.layers:
            raise CheckpointError(
                f"A tower of {self.layers} layers has no single state {state}. Correct config.json."
            )
        return state % (self.layers + 1)


@dataclass(frozen=True)
class Block:
    """The names of a block's modules, and its variations. The defaults are SigLIP's."""

    norms: tuple[str, str] = ("layer_norm1", "layer_norm2")
    attention: str = "self_attn"  # holds q_proj, k_proj and v_proj
    out: str = "self_attn.out_proj"
    up: tuple[str, ...] = ("mlp.fc1",)  # two are a gate and a value
    down: str = "mlp.fc2"
    centred: bool = True  # LayerNorm rather than RMSNorm
    qkv_bias: bool = True
    out_bias: bool = True
    mlp_bias: bool = True
    qk_norm: bool = False  # an RMSNorm over all heads together
    gains: tuple[str, ...] = ()  # a vector for each branch
    number_format: NumberFormat = NumberFormat.CAREFUL


def patches(
    tiles: Sequence[Tile],
    size: int,
    processor: Json,
    device: torch.device,
    canvas: int | None = None,
) -> Tensor:
    """Each tile's normalized patches in raster order, flattened as a convolution's kernel is: (channel, y, x).

    With `canvas`, the normalized pixels are first centred on a square of zeros.
    """
    mean, spread = (
        torch.tensor(processor[key]).view(-1, 1, 1).to(device)
        for key in ("image_mean", "image_std")
    )

    def of(tile: Tile) -> Tensor:
        x = (
            torch.tensor(tile.pixels)
            .to(device)
            .permute(2, 0, 1)
            .contiguous()
            .float()
            .div_(255)
            .sub_(mean)
            .div_(spread)
        )
        if canvas is not None:
            tall, wide = canvas - x.shape[1], canvas - x.shape[2]
            x = functional.pad(x, (wide // 2, wide - wide // 2, tall // 2, tall - tall // 2))
        return x.unfold(1, size, size).unfold(2, size, size).permute(1, 2, 0, 3, 4)

    return torch.stack([of(tile) for tile in tiles]).view(-1, 3 * size * size)


def merge_patches(x: Tensor, columns: int, factor: int) -> Tensor:
    """Joins each `factor` by `factor` square of a grid into one row, ordered (y, x, channel). Grids may be stacked."""
    squares = x.reshape(-1, factor, columns // factor, factor, x.shape[1]).transpose(1, 2)
    return squares.reshape(-1, factor * factor * x.shape[1])


class TowerLayer:
    """A pre-norm block that attends over a whole tile."""

    def __init__(self, loader: Loader, config: TowerConfig, name: str, block: Block) -> None:
        self._ops, self._head_dim, self._number_format = (
            loader.ops,
            config.width // config.heads,
            block.number_format,
        )
        width, attention, number_format = (
            config.width,
            f"{name}.{block.attention}",
            block.number_format,
        )
        first, second = (
            Norm(loader, f"{name}.{n}", width, config.eps, centred=block.centred)
            for n in block.norms
        )
        qkv = {f"{attention}.{part}_proj": width for part in "qkv"}
        self.qkv = Linear(
            loader, qkv, width, bias=block.qkv_bias, norm=first, number_format=number_format
        )
        self.qk_norms = [
            Norm(loader, f"{attention}.{part}_norm", width, config.eps)
            for part in "qk"
            if block.qk_norm
        ]
        self.out = Linear(
            loader,
            {f"{name}.{block.out}": width},
            width,
            bias=block.out_bias,
            number_format=number_format,
        )
        self.up = Linear(
            loader,
            {f"{name}.{part}": config.mlp_width for part in block.up},
            width,
            bias=block.mlp_bias,
            norm=second,
            activation=config.activation,
            gated=len(block.up) == 2,
            number_format=number_format,
        )
        self.down = Linear(
            loader,
            {f"{name}.{block.down}": width},
            config.mlp_width,
            bias=block.mlp_bias,
            number_format=number_format,
        )
        self.gains = [Parameter(loader, f"{name}.{gain}", width) for gain in block.gains]

    def __call__(
        self, x: Tensor, routing: Routing, tiles: int, turn: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """`x` holds that many tiles of one size. `turn` is the cosines and sines of rotary positions."""

        def join(index: int, branch: Linear, inner: Tensor, residual: Tensor) -> Tensor:
            if not self.gains:
                return branch(inner, routing, residual)
            return branch(inner, routing).mul_(self.gains[index](routing)).add_(residual)

        qkv = self.qkv(x, routing)
        if turn:
            self._ops.rotate(qkv[:, : 2 * x.shape[1]], *turn)
        q, k, v = qkv.chunk(3, dim=1)
        if self.qk_norms:
            q, k = self.qk_norms[0](q, routing), self.qk_norms[1](k, routing)
        attended = self._ops.attention(
            q,
            k,
            v,
            self._head_dim,
            self._head_dim**-0.5,
            segments=tiles,
            number_format=self._number_format,
        )
        x = join(0, self.out, attended, x)
        return join(1, self.down, self.up(x, routing), x)


class Tower:
    """A stack of blocks, as far as the deepest of the states that are wanted from it."""

    def __init__(
        self,
        loader: Loader,
        config: TowerConfig,
        name: str,
        block: Block,
        depths: Sequence[int] = (),
    ) -> None:
        self._depths = depths or [config.layers]
        self.layers = [
            TowerLayer(loader, config, f"{name}.{i}", block) for i in range(max(self._depths))
        ]
        loader.skip(*(f"{name}.{i}" for i in range(len(self.layers), config.layers)))

    def __call__(
        self, x: Tensor, routing: Routing, tiles: int, turn: tuple[Tensor, Tensor] | None = None
    ) -> Generator[None, None, list[Tensor]]:
        states = {0: x}
        for depth, layer in enumerate(self.layers, 1):
            x = layer(x, routing, tiles, turn)
            if depth in self._depths:
                states[depth] = x
            yield
        return [states[depth] for depth in self._depths]


class Siglip:
    """Up to its last block."""

    def __init__(
        self,
        loader: Loader,
        config: TowerConfig,
        name: str,
        depths: Sequence[int] = (),
        *,
        number_format: NumberFormat = NumberFormat.CAREFUL,
    ) -> None:
        kernel = (3, config.patch, config.patch)
        self.patch = Linear(
            loader, {f"{name}.embeddings.patch_embedding": config.width}, kernel, bias=True
        )
        self.positions = Embedding(
            loader, f"{name}.embeddings.position_embedding", config.side**2, config.width
        )
        self.blocks = Tower(
            loader, config, f"{name}.encoder.layers", Block(number_format=number_format), depths
        )

    def __call__(
        self, x: Tensor, routing: Routing, tiles: int
    ) -> Generator[None, None, list[Tensor]]:
        positions = self.positions(torch.arange(len(x) // tiles).repeat(tiles), routing)
        return self.blocks(self.patch(x, routing, positions), routing, tiles)
