"""InternVL's tower and connector.

InternViT encodes each tile behind a class token, with LayerScale in every layer. The class token is
dropped, a pixel shuffle merges squares of patches, and an MLP of two layers leads to the decoder.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from lorgnette.checkpoints.checkpoint import Json
from lorgnette.core.batch import Features, Routing
from lorgnette.core.prompt import ImagePlan, Tile
from lorgnette.layers.decoder_config import activation_named
from lorgnette.layers.embedding import Parameter
from lorgnette.layers.linear import Linear
from lorgnette.layers.loader import Loader
from lorgnette.layers.norm import LayerNorm, RMSNorm
from lorgnette.layers.patches import merge_patches, patchify
from lorgnette.layers.vit import TowerConfig, TowerEncoder, TowerLayerSpec, patch_embedding
from lorgnette.ops.interface import Activation

TOWER = "model.vision_tower"
CONNECTOR = "model.multi_modal_projector"

_TOWER_DEFAULTS: Json = {
    "image_size": 448,
    "patch_size": 14,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu",
}
_CONNECTOR_EPS = 1e-5  # the default of torch's LayerNorm, which no config states


@dataclass(frozen=True)
class InternVLVisionConfig:
    tower: TowerConfig
    layer_spec: TowerLayerSpec
    depth: int  # how many of the tower's layers run
    final_norm: bool  # whether a LayerNorm follows them
    tile: int  # a tile's side in pixels, which may differ from what the tower was trained on
    shuffle: int  # the side of the squares of patches that the pixel shuffle merges
    column_major: bool  # whether the merged patches come column by column, as in ps_version v1
    connector_activation: Activation

    @classmethod
    def parse(cls, config: Json, *, original_layout: bool) -> Self:
        """Reads the model's whole config.json."""
        vision_config = config["vision_config"]
        tower = TowerConfig.parse(_TOWER_DEFAULTS | vision_config)
        hf_feature_layer = config.get("vision_feature_layer", -1)
        if original_layout:
            is_h2ovl = config.get("model_type") == "h2ovl_chat"
            feature_layer = config.get("select_layer", -4 if is_h2ovl else -1)
            column_major = config.get("ps_version", "v1") == "v1"
        else:
            feature_layer = hf_feature_layer
            column_major = False
        # transformers' tower has a final norm only without mean pooling, and applies it only to
        # the last layer's output.
        mean_pooling = vision_config.get("use_mean_pooling", True)
        return cls(
            tower=tower,
            layer_spec=_layer_spec(vision_config, original_layout=original_layout),
            depth=tower.depth(feature_layer),
            final_norm=not mean_pooling and hf_feature_layer == -1,
            tile=config.get("force_image_size") or tower.image_size,
            shuffle=round(1 / config.get("downsample_ratio", 0.5)),
            column_major=column_major,
            connector_activation=activation_named(config.get("projector_hidden_act", "gelu")),
        )

    @property
    def side(self) -> int:
        """The number of patches along a tile's side."""
        return self.tile // self.tower.patch_size

    @property
    def tokens_per_tile(self) -> int:
        return (self.side // self.shuffle) ** 2


def _layer_spec(vision_config: Json, *, original_layout: bool) -> TowerLayerSpec:
    """Reads the settings of a layer, which have other keys and defaults in each layout."""
    if original_layout:
        norm_type = vision_config.get("norm_type", "rms_norm")
        qkv_bias = vision_config.get("qkv_bias", False)
        qk_norm = vision_config.get("qk_normalization", True)
    else:
        norm_type = vision_config.get("norm_type", "layer_norm")
        qkv_bias = vision_config.get("attention_bias", False)
        qk_norm = vision_config.get("use_qk_norm", False)
    return TowerLayerSpec(
        attention_norm="layernorm_before",
        attention="attention",
        out_proj="attention.projection_layer",
        mlp_norm="layernorm_after",
        attention_layer_scale="lambda_1",
        mlp_layer_scale="lambda_2",
        norm_class=LayerNorm if norm_type == "layer_norm" else RMSNorm,
        qkv_bias=qkv_bias,
        qk_norm=qk_norm,
    )


class InternVLVision:
    def __init__(
        self, loader: Loader, config: InternVLVisionConfig, processor: Json, decoder_width: int
    ) -> None:
        self._config = config
        self._processor = processor
        self._device = loader.ops.device
        self._load_tower(loader.of("tower"))
        self._load_connector(loader.of("connector"), decoder_width)

    def _load_tower(self, loader: Loader) -> None:
        config = self._config
        tower = config.tower
        embeddings = f"{TOWER}.embeddings"
        self.patch_embedding = patch_embedding(
            loader, tower, f"{embeddings}.patch_embeddings.projection", bias=True
        )
        self.cls_token = Parameter(loader, f"{embeddings}.cls_token", (1, 1, tower.hidden_size))
        num_positions = 1 + tower.patches_per_side**2  # the class token's, and then the patches'
        self.position_embeddings = Parameter(
            loader, f"{embeddings}.position_embeddings", (1, num_positions, tower.hidden_size)
        )
        self.encoder = TowerEncoder(
            loader, tower, f"{TOWER}.encoder.layer", config.layer_spec, [config.depth]
        )
        if config.final_norm:
            self.final_norm = LayerNorm(loader, f"{TOWER}.layernorm", tower.hidden_size, tower.eps)
        else:
            loader.skip(f"{TOWER}.layernorm")

    def _load_connector(self, loader: Loader, decoder_width: int) -> None:
        merged_width = self._config.tower.hidden_size * self._config.shuffle**2
        self.linear_1 = Linear(
            loader,
            {f"{CONNECTOR}.linear_1": decoder_width},
            merged_width,
            bias=True,
            norm=LayerNorm(loader, f"{CONNECTOR}.layer_norm", merged_width, _CONNECTOR_EPS),
            activation=self._config.connector_activation,
        )
        self.linear_2 = Linear(
            loader, {f"{CONNECTOR}.linear_2": decoder_width}, decoder_width, bias=True
        )

    def encode(
        self, tiles: Sequence[Tile], routing: Routing
    ) -> Generator[None, None, Sequence[Tensor]]:
        config = self._config
        num_tiles = len(tiles)
        x = self._embed(tiles, routing)
        (x,) = yield from self.encoder(x, routing, num_tiles)
        if config.final_norm:
            x = self.final_norm(x, routing)
        x = x.unflatten(0, (num_tiles, -1))[:, 1:].flatten(0, 1)  # drops the class tokens

        x = merge_patches(x, config.side, config.shuffle)
        if config.column_major:
            merged_side = config.side // config.shuffle
            x = x.unflatten(0, (num_tiles, merged_side, -1)).transpose(1, 2).flatten(0, 2)
        x = self.linear_1(x, routing)
        x = self.linear_2(x, routing)
        return x.chunk(num_tiles)

    def _embed(self, tiles: Sequence[Tile], routing: Routing) -> Tensor:
        """Returns for each tile a row for its class token, and then a row for each patch."""
        num_tiles = len(tiles)
        patches = patchify(tiles, self._config.tower.patch_size, self._processor, self._device)
        patch_rows = self.patch_embedding(patches, routing).unflatten(0, (num_tiles, -1))
        class_rows = self.cls_token(routing).expand(num_tiles, 1, -1)
        embeddings = torch.cat([class_rows, patch_rows], dim=1) + self._positions(routing)
        return embeddings.flatten(0, 1)

    def _positions(self, routing: Routing) -> Tensor:
        """Returns the position embeddings, resampled if the tower was trained on another size."""
        positions = self.position_embeddings(routing)[0]
        trained_side = self._config.tower.patches_per_side
        if self._config.side == trained_side:
            return positions
        grid = positions[1:].T.reshape(1, -1, trained_side, trained_side)
        grid = functional.interpolate(grid, self._config.side, mode="bicubic")
        patch_positions = grid[0].flatten(1).T
        return torch.cat([positions[:1], patch_positions])

    def assemble(self, plan: ImagePlan, tiles: Sequence[Tensor], routing: Routing) -> Features:
        return Features(torch.cat(list(tiles)))
