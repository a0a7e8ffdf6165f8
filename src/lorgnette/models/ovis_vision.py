"""Ovis's visual tokenizer and visual embedding table.

A tower, which is SigLIP in Ovis1.6 and AIMv2 in Ovis2, encodes each tile. Squares of patches are
merged, and a head turns each square into probabilities over a visual vocabulary. The square's
embedding is the mean of the table's rows, weighted by those probabilities. The table's last rows
are no such words but indicators, which mark the structure of the image's grid.
"""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from lorgnette.checkpoints.checkpoint import Json
from lorgnette.core.adapter import WeightChange
from lorgnette.core.arithmetic import ceil_div
from lorgnette.core.batch import Features, Routing
from lorgnette.core.errors import CheckpointError
from lorgnette.core.prompt import ImagePlan, Tile
from lorgnette.layers.decoder_config import DecoderConfig
from lorgnette.layers.linear import Linear
from lorgnette.layers.loader import Loader
from lorgnette.layers.norm import LayerNorm, RMSNorm
from lorgnette.layers.patches import merge_patches, patchify
from lorgnette.layers.siglip import SIGLIP_DEFAULTS, Siglip
from lorgnette.layers.vit import (
    PositionEmbedding,
    TowerConfig,
    TowerEncoder,
    TowerLayerSpec,
    patch_embedding,
)
from lorgnette.models.tiling import Grid
from lorgnette.ops.interface import Projection

VISUAL_TOKENIZER = "model.vision_tower"
TOWER = "model.vision_tower.transformer"
VISUAL_EMBEDDINGS = "model.visual_embeddings_table"

# The types of tower that we support, with the defaults that a config may leave out.
_TOWER_DEFAULTS: dict[str, Json] = {
    "siglip_vision_model": SIGLIP_DEFAULTS,
    "aimv2": {"image_size": 224, "patch_size": 14, "rms_norm_eps": 1e-5, "hidden_act": "silu"},
}
_HEAD_NORM_EPS = 1e-5  # the default of torch's LayerNorm, which no config states
_NUM_INDICATORS = 5


class ImagePiece(IntEnum):
    """What an image's tokens are made of. An indicator's value is its row among the five."""

    START = 0
    AFTER_THUMBNAIL = 1
    BETWEEN_COLUMNS = 2
    BETWEEN_ROWS = 3
    END = 4
    TILE = 5  # no indicator, but all the tokens of one tile


def image_pieces(grid: Grid) -> list[ImagePiece]:
    """Returns the pieces of an image in order: its thumbnail, then its cells if it has several."""
    pieces = [ImagePiece.START, ImagePiece.TILE, ImagePiece.AFTER_THUMBNAIL]
    if grid.num_tiles > 1:
        for row in range(grid.rows):
            if row > 0:
                pieces.append(ImagePiece.BETWEEN_ROWS)
            for column in range(grid.columns):
                if column > 0:
                    pieces.append(ImagePiece.BETWEEN_COLUMNS)
                pieces.append(ImagePiece.TILE)
    pieces.append(ImagePiece.END)
    return pieces


@dataclass(frozen=True)
class OvisVisionConfig:
    tower: TowerConfig
    aimv2_layer_spec: TowerLayerSpec | None  # None if the tower is SigLIP
    final_norm: bool  # whether the tower's final norm is applied
    hidden_stride: int  # the side of the squares of patches that are merged
    vocab_size: int  # the visual words and the indicators
    argmax: bool  # whether a square takes its likeliest word alone

    @classmethod
    def parse(cls, config: Json, *, original_layout: bool) -> Self:
        """Reads the model's whole config.json."""
        if original_layout:
            tokenizer_config = config["visual_tokenizer_config"]
            tower_config = tokenizer_config["backbone_config"]
            tower_type = tower_config.get("model_type")
        else:
            tokenizer_config = config["vision_config"]
            tower_config = tokenizer_config
            tower_type = "aimv2"
        if tower_type not in _TOWER_DEFAULTS or tokenizer_config.get("depths"):
            raise CheckpointError(
                f"An Ovis tower of type {tower_type!r}, or with depths, is not supported. "
                "Use 1.6 or 2."
            )
        tokenize_function = tokenizer_config.get("tokenize_function", "softmax")
        if tokenize_function not in ("softmax", "st_argmax"):
            raise CheckpointError(
                f"tokenize_function {tokenize_function!r} is random. "
                "Set it to softmax with hf_overrides."
            )

        aimv2_layer_spec = None
        if tower_type == "aimv2":
            aimv2_layer_spec = _aimv2_layer_spec(tower_config, original_layout=original_layout)
        return cls(
            tower=TowerConfig.parse(_TOWER_DEFAULTS[tower_type] | tower_config),
            aimv2_layer_spec=aimv2_layer_spec,
            final_norm=not original_layout,
            hidden_stride=tokenizer_config.get("hidden_stride", 1),
            vocab_size=tokenizer_config["vocab_size"],
            argmax=tokenize_function == "st_argmax",
        )

    @property
    def tokens_per_side(self) -> int:
        """The number of merged squares along a tile's side, of which the last may be padded."""
        return ceil_div(self.tower.patches_per_side, self.hidden_stride)

    @property
    def tokens_per_tile(self) -> int:
        return self.tokens_per_side**2


def _aimv2_layer_spec(tower_config: Json, *, original_layout: bool) -> TowerLayerSpec:
    qkv_bias = tower_config.get("qkv_bias", False)
    if original_layout:
        out_bias = tower_config.get("use_bias", False)
        mlp_bias = out_bias
    else:
        out_bias = qkv_bias
        mlp_bias = tower_config.get("mlp_bias", False)
    return TowerLayerSpec(
        attention_norm="rms_norm1",
        attention="attention",
        out_proj="attention.out_proj",
        mlp_norm="rms_norm2",
        gate_proj="ffn.gate_proj",
        up_proj="ffn.up_proj",
        down_proj="ffn.down_proj",
        norm_class=RMSNorm,
        qkv_bias=qkv_bias,
        out_bias=out_bias,
        mlp_bias=mlp_bias,
    )


class _Aimv2:
    """AIMv2's embeddings and layers, without its final norm."""

    def __init__(self, loader: Loader, config: TowerConfig, spec: TowerLayerSpec) -> None:
        embeddings = f"{TOWER}.embeddings"
        self.patch_embedding = patch_embedding(
            loader, config, f"{embeddings}.patch_embedding", bias=True
        )
        self.patch_norm = RMSNorm(loader, f"{embeddings}.rms_norm", config.hidden_size, config.eps)
        self.positions = PositionEmbedding(loader, config, f"{embeddings}.position_embedding")
        self.encoder = TowerEncoder(loader, config, f"{TOWER}.encoder.layers", spec)

    def __call__(
        self, patches: Tensor, routing: Routing, num_tiles: int
    ) -> Generator[None, None, list[Tensor]]:
        """Yields after each layer, and returns a list of the last layer's hidden states alone."""
        positions = self.positions(routing, num_tiles)
        hidden_states = self.patch_embedding(patches, routing)
        hidden_states = self.patch_norm(hidden_states, routing, residual=positions)
        return self.encoder(hidden_states, routing, num_tiles)


class _VisualTable(NamedTuple):
    words: Projection  # from the words' probabilities to the weighted mean of their rows
    indicators: Tensor  # a row for each


class _VisualEmbedding:
    """The visual embedding table, with every row multiplied by `multiplier`."""

    def __init__(self, loader: Loader, vocab_size: int, width: int, multiplier: float) -> None:
        self._ops = loader.ops
        self._multiplier = multiplier
        self._site = loader.site(self, "module", VISUAL_EMBEDDINGS, (vocab_size, width))
        if loader.with_weights:
            self.base = self.variant({VISUAL_EMBEDDINGS: WeightChange()})

    def variant(self, changes: Mapping[str, WeightChange]) -> _VisualTable:
        table = self._site.weight(changes[VISUAL_EMBEDDINGS])
        matrix = self._ops.matrix([table[:-_NUM_INDICATORS].T])
        scale = torch.full((table.shape[1],), self._multiplier, dtype=torch.float32)
        words = self._ops.projection(matrix, scale=scale)
        indicators = table[-_NUM_INDICATORS:].float() * self._multiplier
        return _VisualTable(words, indicators.to(self._ops.device))

    def __call__(self, probabilities: Tensor, routing: Routing) -> Tensor:
        return self._ops.linear(probabilities, [self._table(routing).words])

    def indicators(self, routing: Routing) -> Tensor:
        return self._table(routing).indicators

    def _table(self, routing: Routing) -> _VisualTable:
        """There is only one choice, since images are encoded an adapter at a time."""
        return routing.weights_for(self)[0]


class OvisVision:
    def __init__(
        self, loader: Loader, config: OvisVisionConfig, processor: Json, decoder: DecoderConfig
    ) -> None:
        self._config = config
        self._processor = processor
        self._device = loader.ops.device
        self._load_tower(loader.of("tower"))
        self._load_connector(loader.of("connector"), decoder)

    def _load_tower(self, loader: Loader) -> None:
        config = self._config
        tower = config.tower
        self.tower: Siglip | _Aimv2
        if config.aimv2_layer_spec is None:
            self.tower = Siglip(loader, tower, TOWER)
        else:
            self.tower = _Aimv2(loader, tower, config.aimv2_layer_spec)
        self.encoder = self.tower.encoder
        if config.final_norm:
            self.final_norm = RMSNorm(loader, f"{TOWER}.rms_norm", tower.hidden_size, tower.eps)
        else:
            loader.skip(f"{TOWER}.rms_norm", f"{TOWER}.post_layernorm", f"{TOWER}.head")

    def _load_connector(self, loader: Loader, decoder: DecoderConfig) -> None:
        config = self._config
        num_words = config.vocab_size - _NUM_INDICATORS
        merged_width = config.tower.hidden_size * config.hidden_stride**2
        self.head_linear = Linear(
            loader, {f"{VISUAL_TOKENIZER}.head_linear": num_words}, merged_width
        )
        self.head_norm = LayerNorm(
            loader, f"{VISUAL_TOKENIZER}.head_norm", num_words, _HEAD_NORM_EPS
        )
        # The authors hand an image's rows to the decoder before it multiplies its embeddings, as
        # Gemma 2 does. Our rows replace multiplied embeddings, so they must be multiplied too.
        self.visual_embedding = _VisualEmbedding(
            loader, config.vocab_size, decoder.hidden_size, decoder.embedding_multiplier
        )

    def encode(
        self, tiles: Sequence[Tile], routing: Routing
    ) -> Generator[None, None, Sequence[Tensor]]:
        tower = self._config.tower
        patches = patchify(
            tiles, tower.patch_size, self._processor, self._device, pad_to=tower.image_size
        )
        (hidden_states,) = yield from self.tower(patches, routing, len(tiles))
        if self._config.final_norm:
            hidden_states = self.final_norm(hidden_states, routing)
        hidden_states = self._merge_squares(hidden_states)

        # The logits are as wide as the visual vocabulary, so one tile's are computed at a time.
        encoded = []
        for tile_states in hidden_states.chunk(len(tiles)):
            logits = self.head_linear(tile_states, routing)
            logits = self.head_norm(logits, routing)
            yield
            encoded.append(self.visual_embedding(self._probabilities(logits), routing))
        return encoded

    def _merge_squares(self, hidden_states: Tensor) -> Tensor:
        """Pads each tile's grid of patches with zeros to whole squares, and merges those."""
        config = self._config
        side = config.tower.patches_per_side
        padded_side = config.tokens_per_side * config.hidden_stride
        padding = padded_side - side
        grids = hidden_states.unflatten(0, (-1, side, side))  # (tile, row, column, channel)
        grids = functional.pad(grids, (0, 0, 0, padding, 0, padding))  # at the right and bottom
        return merge_patches(grids.flatten(0, 2), padded_side, config.hidden_stride)

    def _probabilities(self, logits: Tensor) -> Tensor:
        if self._config.argmax:
            likeliest = logits.argmax(1, keepdim=True)
            return torch.zeros_like(logits).scatter_(1, likeliest, 1)
        return logits.softmax(1)

    def assemble(self, plan: ImagePlan, tiles: Sequence[Tensor], routing: Routing) -> Features:
        indicators = self.visual_embedding.indicators(routing)
        remaining_tiles = iter(tiles)
        rows = []
        for piece in image_pieces(Grid(*plan.layout)):
            if piece is ImagePiece.TILE:
                rows.append(next(remaining_tiles))
            else:
                rows.append(indicators[piece.value].unsqueeze(0))
        return Features(torch.cat(rows))
