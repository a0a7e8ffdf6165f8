"""LightOnOCR 1 and 2: a Pixtral tower over the whole image at its own size, a patch merger and a Qwen3 decoder."""

import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor

from lorgnette.checkpoints.checkpoint import Checkpoint
from lorgnette.core.batch import Features, Routing
from lorgnette.core.errors import CheckpointError
from lorgnette.core.prompt import ImagePlan, Pixels, Tile
from lorgnette.layers.decoder_config import DecoderConfig, activation_named, frequencies
from lorgnette.layers.linear import Linear, Norm
from lorgnette.layers.loader import Loader
from lorgnette.layers.vit import Block, Tower, TowerConfig, merge_patches, patches
from lorgnette.lora.sites import Site
from lorgnette.models import shared
from lorgnette.models.family import Family, PageStyle
from lorgnette.models.options import longest_edge, require_standard_pixels, with_options

_TOWER, _CONNECTOR = "model.vision_encoder", "model.vision_projection"
_BLOCK = Block(
    norms=("attention_norm", "ffn_norm"),
    attention="attention",
    out="attention.o_proj",
    up=("feed_forward.gate_proj", "feed_forward.up_proj"),
    down="feed_forward.down_proj",
    centred=False,
    qkv_bias=False,
    out_bias=False,
    mlp_bias=False,
)


class LightOnOcr(Family):
    spellings = (
        *shared.DECODER_SPELLINGS,
        (r"^model\.vision_tower\b", _TOWER),
        (r"^model\.multi_modal_projector\b", _CONNECTOR),
    )

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = checkpoint.config
        vision, text = config["vision_config"], {"model_type": "qwen3"} | config["text_config"]
        if (kinds := (vision.get("model_type", "pixtral"), text["model_type"])) != (
            "pixtral",
            "qwen3",
        ):
            raise CheckpointError(
                f"{checkpoint.name} joins {kinds[0]} and {kinds[1]}, as LightOnOCR 3 or Mistral 3 may, which is not "
                "supported. Use LightOnOCR 1 or 2, which join pixtral and qwen3."
            )
        self.decoder = replace(
            DecoderConfig.parse(text), tied=config.get("tie_word_embeddings", True)
        )
        self.tower = TowerConfig.parse({"hidden_act": "gelu"} | vision | {"rms_norm_eps": 1e-5})
        self.merge = config.get("spatial_merge_size", 2)
        self.processor: dict[str, Any] = {
            "resample": Resampling.BICUBIC
        } | checkpoint.image_processor
        require_standard_pixels(self.processor)
        self._image_id: int = config.get("image_token_index") or config.get(
            "image_token_id", 151655
        )
        self.placeholder = checkpoint.tokenizer.id_to_token(self._image_id)
        if self.placeholder is None:
            raise CheckpointError(
                f"The tokenizer lacks the image token {self._image_id}. Use the model's own."
            )
        self.stop_tokens = ("<|im_end|>", "<|endoftext|>")
        # No words: the model tends to echo an instruction.
        self.page = PageStyle("", "markdown", long_side=self.processor["size"]["longest_edge"])

    def target_name(self, site: Site) -> str:
        """Mistral3's spelling stays in memory, under `model`."""
        return (
            site.name
            if site.part == "language model"
            else f"model.{site.stored_name.removeprefix('model.')}"
        )

    def plan(
        self, size: tuple[int, int], image_count: int, options: Mapping[str, Any]
    ) -> ImagePlan:
        """The layout is the size in pixels: whole merged patches, so that the merger drops no row or column."""
        edge = longest_edge(
            with_options({"size": self.processor["size"]}, options), self.tower.tile
        )
        unit, shrink = self.tower.patch * self.merge, max(1, max(size) / edge)
        columns, rows = (max(1, -(-math.floor(side / shrink) // unit)) for side in size)
        return replace(self.plan_rows(columns * rows), layout=(columns * unit, rows * unit))

    def plan_rows(self, count: int) -> ImagePlan:
        return ImagePlan.of_rows(self._image_id, count)

    def cut(self, image: Image, plan: ImagePlan) -> list[Pixels]:
        return [np.asarray(image.resize(list(plan.layout), self.processor["resample"]))]

    def load_vision(self, loader: Loader) -> "_Vision":
        return _Vision(loader, self)


class _Vision:
    def __init__(self, loader: Loader, family: LightOnOcr) -> None:
        self._family, config, settings = family, family.tower, family.checkpoint.config
        width, out, loader = config.width, family.decoder.width, loader.of("tower")
        vision = settings["vision_config"]
        if (rope := vision.get("rope_parameters") or {}).get(
            "rope_type"
        ) == "axial":  # transformers' name for these
            vision = vision | {"rope_parameters": rope | {"rope_type": "default"}}
        self.frequencies = frequencies(vision, width // config.heads).to(loader.ops.device)
        self.patch = Linear(
            loader, {f"{_TOWER}.patch_conv": width}, (3, config.patch, config.patch)
        )
        self.first_norm = Norm(loader, f"{_TOWER}.ln_pre", width, config.eps)
        depth = config.depth(settings.get("vision_feature_layer", -1))
        self.blocks = Tower(loader, config, f"{_TOWER}.transformer.layers", _BLOCK, [depth])
        loader, bias = loader.of("connector"), settings.get("multimodal_projector_bias", False)
        activation = activation_named(settings.get("projector_hidden_act", "gelu"))
        self.norm = Norm(loader, f"{_CONNECTOR}.norm", width, family.decoder.eps)
        self.merger = Linear(
            loader, {f"{_CONNECTOR}.patch_merger.merging_layer": width}, width * family.merge**2
        )
        self.up = Linear(
            loader, {f"{_CONNECTOR}.linear_1": out}, width, bias=bias, activation=activation
        )
        self.down = Linear(loader, {f"{_CONNECTOR}.linear_2": out}, out, bias=bias)

    def encode(
        self, tiles: Sequence[Tile], routing: Routing
    ) -> Generator[None, None, Sequence[Tensor]]:
        encoded: list[Tensor] = []
        for _, alike in groupby(tiles, lambda tile: tile.pixels.shape):
            encoded += yield from self._encode_alike(list(alike), routing)
        return encoded

    def _encode_alike(
        self, tiles: list[Tile], routing: Routing
    ) -> Generator[None, None, Sequence[Tensor]]:
        family, size, device = self._family, self._family.tower.patch, self.frequencies.device
        x = self.first_norm(
            self.patch(patches(tiles, size, family.processor, device), routing), routing
        )
        # Even frequencies turn with a patch's row, odd ones with its column.
        columns = tiles[0].pixels.shape[1] // size
        index = torch.arange(len(x) // len(tiles), device=device).repeat(len(tiles))[:, None]
        angles = torch.cat(
            [index // columns * self.frequencies[::2], index % columns * self.frequencies[1::2]],
            dim=1,
        )
        (x,) = yield from self.blocks(x, routing, len(tiles), (angles.cos(), angles.sin()))
        x = merge_patches(self.norm(x, routing), columns, family.merge)
        x = (
            x.unflatten(1, (family.merge**2, -1)).transpose(1, 2).flatten(1)
        )  # this merger wants the channel first
        return self.down(self.up(self.merger(x, routing), routing), routing).chunk(len(tiles))

    def assemble(self, plan: ImagePlan, tiles: Sequence[Tensor], routing: Routing) -> Features:
        return Features(tiles[0])
