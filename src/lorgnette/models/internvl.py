"""InternVL and H2OVL-Mississippi: InternViT over dynamic tiles, a pixel shuffle and a two-layer MLP.

Our names are those of transformers' class. The original layout fuses q, k and v, and formats prompts in code.
"""

import logging
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor
from torch.nn import functional

from lorgnette.checkpoints.checkpoint import Checkpoint
from lorgnette.core.batch import Features, Routing
from lorgnette.core.errors import CheckpointError, InputError
from lorgnette.core.prompt import ImagePlan, Pixels, Tile
from lorgnette.layers.decoder_config import DecoderConfig, activation_named
from lorgnette.layers.linear import Linear, Norm
from lorgnette.layers.loader import Loader
from lorgnette.layers.tables import Parameter
from lorgnette.layers.vit import Block, Tower, TowerConfig, merge_patches, patches
from lorgnette.models import shared
from lorgnette.models.family import Family, PageStyle
from lorgnette.models.options import flag, require_standard_pixels, tile_count, with_options

log = logging.getLogger(__name__)

_TOWER, _CONNECTOR = "model.vision_tower", "model.multi_modal_projector"
_TOWER_DEFAULTS = {
    "image_size": 448,
    "patch_size": 14,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu",
}
_PIXELS = {
    "image_mean": (0.485, 0.456, 0.406),
    "image_std": (0.229, 0.224, 0.225),
    "resample": Resampling.BICUBIC,
}
_HF_OPTIONS = {
    "min_patches": "min_dynamic_patch",
    "max_patches": "max_dynamic_patch",
    "crop_to_patches": "dynamic_image_size",
}
_SYSTEM = "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"  # noqa: RUF001
_H2O_TURN = "{{ '<|prompt|>' if role == 'user' else '<|answer|>' }}{{ text | trim }}<|end|>"

Grid = tuple[int, int]  # columns, rows


class InternVL(Family):
    placeholder = "<image>"
    placeholder_token = "<IMG_CONTEXT>"
    page = PageStyle(
        "Convert this page to Markdown. Keep all of its text, in reading order.", "markdown"
    )
    spellings = (
        (r"^mlp1\.0\b", f"{_CONNECTOR}.layer_norm"),
        (r"^mlp1\.1\b", f"{_CONNECTOR}.linear_1"),
        (r"^mlp1\.3\b", f"{_CONNECTOR}.linear_2"),
        (r"^vision_model\.encoder\.layers\b", f"{_TOWER}.encoder.layer"),
        (r"^vision_model\.embeddings\.class_embedding", f"{_TOWER}.embeddings.cls_token"),
        (
            r"^vision_model\.embeddings\.position_embedding",
            f"{_TOWER}.embeddings.position_embeddings",
        ),
        (
            r"^vision_model\.embeddings\.patch_embedding",
            f"{_TOWER}.embeddings.patch_embeddings.projection",
        ),
        (r"\.attn\.qkv\b", shared.split_qkv(".attention")),
        (r"\.attn\.proj\b", ".attention.projection_layer"),
        (r"\.attn\.", ".attention."),
        (r"\.norm1\b", ".layernorm_before"),
        (r"\.norm2\b", ".layernorm_after"),
        (r"\.ls([12])$", r".lambda_\1"),
        *shared.DECODER_SPELLINGS,
    )

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config, vision = checkpoint.config, checkpoint.config["vision_config"]
        self.trained_as_stored = original = "llm_config" in config
        self.decoder = DecoderConfig.parse(config["llm_config" if original else "text_config"])
        self.tower = TowerConfig.parse(_TOWER_DEFAULTS | vision)
        self.shuffle = round(1 / config.get("downsample_ratio", 0.5))
        self.tiling: dict[str, Any] = {
            "min_dynamic_patch": 1,
            "dynamic_image_size": True,
            "use_thumbnail": True,
            "use_msac": False,
        }
        if original:
            h2ovl = config.get("model_type") == "h2ovl_chat"
            if config.get("use_backbone_lora") or config.get("use_llm_lora"):
                raise CheckpointError(
                    "use_backbone_lora or use_llm_lora is set, so the LoRA is unmerged. Merge it."
                )
            if config.get("pad2square"):
                raise CheckpointError(
                    "pad2square is not supported. Use a model that tiles its images."
                )
            self.processor: dict[str, Any] = _PIXELS
            self.tiling |= {
                "max_dynamic_patch": 6,
                "dynamic_image_size": False,
                "use_thumbnail": False,
            }
            self.tiling |= {key: config[key] for key in self.tiling if config.get(key) is not None}
            self.depth = self.tower.depth(config.get("select_layer", -4 if h2ovl else -1))
            self.by_columns = config.get("ps_version", "v1") == "v1"
        else:
            self.decoder = replace(
                self.decoder, tied=self.decoder.tied or config.get("tie_word_embeddings", True)
            )
            self.processor = _PIXELS | checkpoint.image_processor
            require_standard_pixels(self.processor)
            # The file says crop_to_patches is off, but transformers' processor always turns it on.
            self.tiling["min_dynamic_patch"] = self.processor.get("min_patches", 1)
            self.tiling["max_dynamic_patch"] = self.processor.get("max_patches", 12)
            self.depth, self.by_columns = (
                self.tower.depth(config.get("vision_feature_layer", -1)),
                False,
            )
            if config.get("vision_feature_select_strategy", "default") != "default":
                raise CheckpointError(
                    "vision_feature_select_strategy must be 'default'. Correct config.json."
                )
        self.tile = config.get("force_image_size") or self.tower.tile
        self._rows = (self.tile // self.tower.patch // self.shuffle) ** 2
        self._ids = [checkpoint.token_id(token) for token in ("<img>", "<IMG_CONTEXT>", "</img>")]
        self.stop_tokens = ("<|end|>",) if config.get("template") == "h2ogpt2" else ("<|im_end|>",)

    @property
    def chat_template(self) -> str | None:
        config = self.checkpoint.config
        if config.get("template") == "h2ogpt2":
            return shared.chat_template(_H2O_TURN)
        if config.get("template") == "internvl2_5":
            return shared.chat_template(
                shared.CHATML_TURN, system=config.get("system_message") or _SYSTEM
            )
        if self.trained_as_stored:
            log.warning(
                "Template %r is unknown, so the tokenizer's own is used.", config.get("template")
            )
        return super().chat_template

    def plan(
        self, size: tuple[int, int], image_count: int, options: Mapping[str, Any]
    ) -> ImagePlan:
        """The layout is the columns and rows of each pass. The thumbnail is a last pass of one tile."""
        settings = with_options(
            self.tiling, {_HF_OPTIONS.get(key, key): value for key, value in options.items()}
        )
        fewest, most = (
            tile_count(settings, "min_dynamic_patch"),
            tile_count(settings, "max_dynamic_patch"),
        )
        if fewest > most:
            raise InputError(
                f"mm_processor_kwargs min_dynamic_patch is {fewest}, above max_dynamic_patch. Lower it."
            )
        thumbnail, msac = flag(settings, "use_thumbnail"), flag(settings, "use_msac")
        if not flag(settings, "dynamic_image_size"):
            fewest = most = 1
        if msac and image_count == 1:
            first = self._closest(size, _grids(1, most))
            second = self._closest(
                size, [g for g in _grids(3, most) if first[0] % g[0] and first[1] % g[1]]
            )
            passes = [*(grid for grid in (second, first) if grid != (1, 1)), (1, 1)]
        else:
            first = self._closest(size, _grids(fewest, most))
            passes = [first, (1, 1)] if thumbnail and first != (1, 1) else [first]
        plan = self.plan_rows(sum(columns * rows for columns, rows in passes) * self._rows)
        return replace(plan, layout=tuple(side for grid in passes for side in grid))

    def plan_rows(self, count: int) -> ImagePlan:
        if count % self._rows:
            raise InputError(
                f"Image embeddings must have {self._rows} rows for each tile, got {count}."
            )
        start, context, end = self._ids
        return ImagePlan((), (start, *[context] * count, end), tuple(range(1, count + 1)))

    def _closest(self, size: tuple[int, int], grids: Sequence[Grid]) -> Grid:
        """The grid nearest in shape. Of equals, a larger one wins if the image fills over half of it."""
        best, least = (1, 1), float("inf")
        for columns, rows in grids:
            gap = abs(size[0] / size[1] - columns / rows)
            if gap < least or (
                gap == least and size[0] * size[1] > self.tile**2 * columns * rows / 2
            ):
                best, least = (columns, rows), gap
        return best

    def cut(self, image: Image, plan: ImagePlan) -> list[Pixels]:
        tiles: list[Pixels] = []
        for columns, rows in np.reshape(plan.layout, (-1, 2)).tolist():
            resized = image.resize(
                (columns * self.tile, rows * self.tile), self.processor["resample"]
            )
            tiles += shared.grid_tiles(resized, columns, rows)
        return tiles

    def load_vision(self, loader: Loader) -> "_Vision":
        return _Vision(loader, self)


def _grids(fewest: int, most: int) -> list[Grid]:
    return [
        (c, count // c)
        for count in range(fewest, most + 1)
        for c in range(1, count + 1)
        if count % c == 0
    ]


class _Vision:
    def __init__(self, loader: Loader, family: InternVL) -> None:
        self._family, config, vision = (
            family,
            family.tower,
            family.checkpoint.config["vision_config"],
        )
        original, width, embeddings = family.trained_as_stored, config.width, f"{_TOWER}.embeddings"
        block = Block(
            norms=("layernorm_before", "layernorm_after"),
            attention="attention",
            out="attention.projection_layer",
            centred=vision.get("norm_type", "rms_norm" if original else "layer_norm")
            == "layer_norm",
            qkv_bias=vision.get("qkv_bias" if original else "attention_bias", False),
            qk_norm=vision.get("qk_normalization" if original else "use_qk_norm", original),
            gains=("lambda_1", "lambda_2"),
        )
        loader, self._device = loader.of("tower"), loader.ops.device
        kernel = (3, config.patch, config.patch)
        self.patch = Linear(
            loader, {f"{embeddings}.patch_embeddings.projection": width}, kernel, bias=True
        )
        self.first_row = Parameter(loader, f"{embeddings}.cls_token", 1, 1, width)
        self.positions = Parameter(
            loader, f"{embeddings}.position_embeddings", 1, config.side**2 + 1, width
        )
        self.blocks = Tower(loader, config, f"{_TOWER}.encoder.layer", block, [family.depth])
        self.norm = None
        if (
            vision.get("use_mean_pooling", True)
            or family.checkpoint.config.get("vision_feature_layer", -1) != -1
        ):
            loader.skip(f"{_TOWER}.layernorm")
        else:
            self.norm = Norm(loader, f"{_TOWER}.layernorm", width, config.eps, centred=True)

        loader, merged, out = (
            loader.of("connector"),
            width * family.shuffle**2,
            family.decoder.width,
        )
        activation = activation_named(family.checkpoint.config.get("projector_hidden_act", "gelu"))
        norm = Norm(loader, f"{_CONNECTOR}.layer_norm", merged, 1e-5, centred=True)
        self.up = Linear(
            loader,
            {f"{_CONNECTOR}.linear_1": out},
            merged,
            bias=True,
            norm=norm,
            activation=activation,
        )
        self.down = Linear(loader, {f"{_CONNECTOR}.linear_2": out}, out, bias=True)

    def encode(
        self, tiles: Sequence[Tile], routing: Routing
    ) -> Generator[None, None, Sequence[Tensor]]:
        family, config = self._family, self._family.tower
        side, positions = family.tile // config.patch, self.positions(routing)[0]
        if side != config.side:
            grid = positions[1:].T.reshape(1, -1, config.side, config.side)
            positions = torch.cat(
                [positions[:1], functional.interpolate(grid, side, mode="bicubic")[0].flatten(1).T]
            )
        count, x = (
            len(tiles),
            self.patch(patches(tiles, config.patch, family.processor, self._device), routing),
        )
        x = (
            torch.cat(
                [self.first_row(routing).expand(count, 1, -1), x.unflatten(0, (count, -1))], dim=1
            )
            + positions
        )
        (x,) = yield from self.blocks(x.flatten(0, 1), routing, count)
        x = (self.norm(x, routing) if self.norm else x).unflatten(0, (count, -1))[:, 1:]
        x = merge_patches(x.flatten(0, 1), side, family.shuffle)
        if family.by_columns:
            x = x.unflatten(0, (count, side // family.shuffle, -1)).transpose(1, 2).flatten(0, 2)
        return self.down(self.up(x, routing), routing).chunk(count)

    def assemble(self, plan: ImagePlan, tiles: Sequence[Tensor], routing: Routing) -> Features:
        return Features(torch.cat(list(tiles)))
