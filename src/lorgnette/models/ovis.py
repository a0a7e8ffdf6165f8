"""Ovis1.6 and Ovis2: a tower's patches become probabilities over a visual vocabulary, which weight a table's rows.

Our names are those of transformers' Ovis2. An original checkpoint runs as its authors run it. An -hf one runs as
transformers does, which also applies the tower's final norm, stretches cells, and transposes the grid that it chose.
"""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor
from torch.nn import functional

from lorgnette.checkpoints.checkpoint import Checkpoint
from lorgnette.core.batch import Features, Routing
from lorgnette.core.errors import CheckpointError
from lorgnette.core.prompt import ImagePlan, Pixels, Tile
from lorgnette.layers.decoder_config import DecoderConfig
from lorgnette.layers.linear import Linear, Norm
from lorgnette.layers.loader import Loader
from lorgnette.layers.tables import Embedding
from lorgnette.layers.vit import (
    SIGLIP_DEFAULTS,
    Block,
    Siglip,
    Tower,
    TowerConfig,
    merge_patches,
    patches,
)
from lorgnette.lora.sites import Change
from lorgnette.models import shared
from lorgnette.models.family import Family, PageStyle
from lorgnette.models.options import flag, require_standard_pixels, tile_count, with_options
from lorgnette.ops.interface import Handle

_VISUAL, _TOWER, _TABLE = (
    "model.vision_tower",
    "model.vision_tower.transformer",
    "model.visual_embeddings_table",
)
_AIM_DEFAULTS = {"image_size": 224, "patch_size": 14, "rms_norm_eps": 1e-5, "hidden_act": "silu"}
_INDICATORS = 5  # the table's last rows
_START, _GRID, _COLUMN, _ROW, _END, _TILE = range(6)
# By formatter: the template, the token that ends a turn, and the id that vLLM writes where the model takes image rows.
_FORMATS = {
    "QwenConversationFormatter": (
        shared.chat_template(shared.CHATML_TURN, system="You are a helpful assistant."),
        "<|im_end|>",
        "<|image_pad|>",
    ),
    "GemmaConversationFormatter": (
        shared.chat_template(
            "<start_of_turn>{{ role }}\n{{ text | trim }}<end_of_turn>\n",
            start="<bos>",
            assistant="model",
        ),
        "<end_of_turn>",
        "<unused0>",
    ),
    "Llama3ConversationFormatter": (
        shared.chat_template(
            "<|start_header_id|>{{ role }}<|end_header_id|>\n\n{{ text | trim }}<|eot_id|>",
            start="<|begin_of_text|>",
            system="You are a helpful and honest multimodal assistant.",
        ),
        "<|eot_id|>",
        "<|reserved_special_token_0|>",
    ),
}


class Ovis(Family):
    placeholder = "<image>"
    page = PageStyle(
        "Convert this page to Markdown. Keep all of its text, in reading order.", "markdown"
    )
    spellings = (
        (r"^vte\b", _TABLE),
        (r"^visual_tokenizer\.head\.0\b", f"{_VISUAL}.head_linear"),
        (r"^visual_tokenizer\.head\.1\b", f"{_VISUAL}.head_norm"),
        (r"^visual_tokenizer\.backbone\.(?:vision_model\.)?", f"{_TOWER}."),
        (r"\.preprocessor\.patchifier\.proj\b", ".embeddings.patch_embedding"),
        (r"\.preprocessor\.patchifier\.norm\b", ".embeddings.rms_norm"),
        (r"\.preprocessor\.pos_embed$", ".embeddings.position_embedding.weight"),
        (r"\.trunk\.post_trunk_norm\b", ".rms_norm"),
        (r"(\.trunk\.blocks\.\d+)\.mlp\.fc1\b", r"\1.ffn.gate_proj"),
        (r"(\.trunk\.blocks\.\d+)\.mlp\.fc3\b", r"\1.ffn.up_proj"),
        (r"(\.trunk\.blocks\.\d+)\.mlp\.fc2\b", r"\1.ffn.down_proj"),
        (r"\.trunk\.blocks\.", ".encoder.layers."),
        (r"\.attn\.qkv\b", shared.split_qkv(".attention")),
        (r"\.attn\.proj\b", ".attention.out_proj"),
        (r"\.norm_([12])\b", r".rms_norm\1"),
        *shared.DECODER_SPELLINGS,
    )

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = checkpoint.config
        self.trained_as_stored = original = "llm_config" in config
        self.visual = visual = config["visual_tokenizer_config" if original else "vision_config"]
        self.backbone = backbone = visual["backbone_config"] if original else visual
        kind = backbone.get("model_type") if original else "aimv2"
        if kind not in ("aimv2", "siglip_vision_model") or visual.get("depths"):
            raise CheckpointError(
                f"An Ovis tower of type {kind!r}, or with depths, is not supported. Use 1.6 or 2."
            )
        if (function := visual.get("tokenize_function", "softmax")) not in ("softmax", "st_argmax"):
            raise CheckpointError(
                f"tokenize_function {function!r} is random. Set it to softmax with hf_overrides."
            )
        self.siglip = kind == "siglip_vision_model"
        self.tower = TowerConfig.parse(
            (SIGLIP_DEFAULTS if self.siglip else _AIM_DEFAULTS) | backbone
        )
        self.stride = visual.get("hidden_stride", 1)
        self.processor: dict[str, Any] = {
            "resample": Resampling.BICUBIC
        } | checkpoint.image_processor
        require_standard_pixels(self.processor, self.tower.tile)
        decoder = DecoderConfig.parse(config["llm_config" if original else "text_config"])
        if original:
            if (formatter := config["conversation_formatter_class"]) not in _FORMATS:
                raise CheckpointError(
                    f"{formatter} is not supported. Use a model with {', '.join(_FORMATS)}."
                )
            self._template, end, filler = _FORMATS[formatter]
            self.stop_tokens, self._ids = (
                (end,),
                [checkpoint.tokenizer.token_to_id(filler) or 0] * 6,
            )
            self._tiling: dict[str, Any] = {"max_partition": 9}
            tied = decoder.tied and not config.get("disable_tie_weight")
        else:
            if not self.processor.get("use_covering_area_grid", True):
                raise CheckpointError(
                    "use_covering_area_grid=false is not supported. Restore it in the processor."
                )
            self._template, self.stop_tokens, self.placeholder_token = (
                "",
                ("<|im_end|>",),
                "<IMG_ATOM>",
            )
            self._ids = [*config["visual_indicator_token_ids"], config["image_token_id"]]
            most, crop = (
                self.processor.get("max_patches", 12),
                self.processor.get("crop_to_patches", False),
            )
            self._tiling = {"max_patches": most, "crop_to_patches": crop}
            tied = config.get("tie_word_embeddings", True)
        context = min(decoder.context, config.get("multimodal_max_length") or decoder.context)
        self.decoder = replace(decoder, tied=tied, context=context)

    @property
    def chat_template(self) -> str | None:
        return self._template or super().chat_template

    def plan(
        self, size: tuple[int, int], image_count: int, options: Mapping[str, Any]
    ) -> ImagePlan:
        """The layout is the columns and rows of cells."""
        settings = with_options(self._tiling, options)
        if self.trained_as_stored:
            rows, columns = self._covering(size, tile_count(settings, "max_partition"))
        else:
            most = tile_count(settings, "max_patches")
            columns, rows = self._covering(size, most if flag(settings, "crop_to_patches") else 1)
        per_tile = (-(-self.tower.side // self.stride)) ** 2
        tokens = [
            self._ids[piece]
            for piece in _pieces(columns, rows)
            for _ in range(per_tile if piece == _TILE else 1)
        ]
        return ImagePlan((columns, rows), tuple(tokens), tuple(range(len(tokens))))

    def plan_rows(self, count: int) -> ImagePlan:
        return ImagePlan.of_rows(self._ids[_TILE], count)

    def _covering(self, size: tuple[int, int], most: int) -> tuple[int, int]:
        """The rows and columns of the fewest cells that keep over 90% of the pixels, or else that keep most."""

        def kept(grid: tuple[int, int]) -> float:
            sides = (
                sorted((right - left, bottom - top))
                for left, top, right, bottom in _cells(size, grid[1], grid[0])
            )
            tile = self.tower.tile
            return sum(b * a if a <= tile else b / a * tile * tile for b, a in sides) / (
                size[0] * size[1]
            )

        shares = {(r, c): kept((r, c)) for r in range(1, most + 1) for c in range(1, most // r + 1)}
        if enough := [grid for grid, share in shares.items() if share > 0.9]:
            return min(enough, key=lambda grid: (grid[0] * grid[1], -shares[grid]))
        return min(shares, key=lambda grid: (-shares[grid], grid[0] * grid[1]))

    def cut(self, image: Image, plan: ImagePlan) -> list[Pixels]:
        (columns, rows), tile, resample = plan.layout, self.tower.tile, self.processor["resample"]
        if not self.trained_as_stored:
            cells = shared.grid_tiles(
                image.resize((columns * tile, rows * tile), resample), columns, rows
            )
            return (
                cells
                if len(cells) == 1
                else [np.asarray(image.resize((tile, tile), resample)), *cells]
            )
        crops = [
            image,
            *(map(image.crop, _cells(image.size, columns, rows)) if columns * rows > 1 else ()),
        ]
        sizes = (
            [max(1, int(side / max(crop.size) * tile)) for side in crop.size] for crop in crops
        )
        return [
            np.asarray(crop.resize(size, resample)) for crop, size in zip(crops, sizes, strict=True)
        ]

    def load_vision(self, loader: Loader) -> "_Vision":
        return _Vision(loader, self)


def _cells(size: tuple[int, int], columns: int, rows: int) -> list[tuple[int, int, int, int]]:
    """Boxes row by row. The last column and row take the remainder."""
    xs, ys = (
        [*(side // n * i for i in range(n)), side]
        for side, n in zip(size, (columns, rows), strict=True)
    )
    return [
        (left, top, right, bottom) for top, bottom in pairwise(ys) for left, right in pairwise(xs)
    ]


def _pieces(columns: int, rows: int) -> list[int]:
    line = [_TILE, *[_COLUMN, _TILE] * (columns - 1)]
    cells = [*line, *[_ROW, *line] * (rows - 1)] if columns * rows > 1 else []
    return [_START, _TILE, _GRID, *cells, _END]


class _Aim:
    """AIMv2, up to its last block."""

    def __init__(self, loader: Loader, family: Ovis) -> None:
        config, backbone, embeddings = family.tower, family.backbone, f"{_TOWER}.embeddings"
        kernel = (3, config.patch, config.patch)
        self.patch = Linear(
            loader, {f"{embeddings}.patch_embedding": config.width}, kernel, bias=True
        )
        self.norm = Norm(loader, f"{embeddings}.rms_norm", config.width, config.eps)
        self.positions = Embedding(
            loader, f"{embeddings}.position_embedding", config.side**2, config.width
        )
        block = Block(
            norms=("rms_norm1", "rms_norm2"),
            attention="attention",
            out="attention.out_proj",
            up=("ffn.gate_proj", "ffn.up_proj"),
            down="ffn.down_proj",
            centred=False,
            qkv_bias=backbone.get("qkv_bias", False),
            out_bias=backbone.get("use_bias" if family.trained_as_stored else "qkv_bias", False),
            mlp_bias=backbone.get("use_bias" if family.trained_as_stored else "mlp_bias", False),
        )
        self.blocks = Tower(loader, config, f"{_TOWER}.encoder.layers", block)

    def __call__(
        self, x: Tensor, routing: Routing, tiles: int
    ) -> Generator[None, None, list[Tensor]]:
        positions = self.positions(torch.arange(len(x) // tiles).repeat(tiles), routing)
        return self.blocks(self.norm(self.patch(x, routing), routing, positions), routing, tiles)


class _Table:
    """The visual words as a projection from their probabilities, and the indicators as plain rows."""

    def __init__(self, loader: Loader, rows: int, width: int, gain: float) -> None:
        self._ops, self._gain = loader.ops, gain
        self._site = loader.site(self, "plain", _TABLE, (rows, width))
        self.base = self.variant({_TABLE: Change()})

    def variant(self, changes: Mapping[str, Change]) -> tuple[Handle, Tensor]:
        table = self._site.weight(changes[_TABLE])
        indicators = table[-_INDICATORS:].float() * self._gain
        matrix = self._ops.matrix([table[:-_INDICATORS].T])
        projection = self._ops.projection(matrix, scale=torch.full_like(indicators[0], self._gain))
        return projection, indicators.to(self._ops.device)

    def __call__(self, probabilities: Tensor, routing: Routing) -> Tensor:
        return self._ops.linear(probabilities, [routing.choices(self)[0][0]])

    def indicators(self, routing: Routing) -> Tensor:
        rows: Tensor = routing.choices(self)[0][1]
        return rows


class _Vision:
    def __init__(self, loader: Loader, family: Ovis) -> None:
        self._family, self._device, config = family, loader.ops.device, family.tower
        loader = loader.of("tower")
        self.tower = Siglip(loader, config, _TOWER) if family.siglip else _Aim(loader, family)
        self.norm = None
        if family.trained_as_stored:
            loader.skip(f"{_TOWER}.rms_norm", f"{_TOWER}.post_layernorm", f"{_TOWER}.head")
        else:
            self.norm = Norm(loader, f"{_TOWER}.rms_norm", config.width, config.eps)
        loader, words = loader.of("connector"), family.visual["vocab_size"] - _INDICATORS
        self.head = Linear(
            loader, {f"{_VISUAL}.head_linear": words}, config.width * family.stride**2
        )
        self.head_norm = Norm(loader, f"{_VISUAL}.head_norm", words, 1e-5, centred=True)
        # The authors hand these rows to the decoder before it scales its input, so Gemma2 scales them too.
        self.table = _Table(
            loader, words + _INDICATORS, family.decoder.width, family.decoder.embedding_gain
        )

    def encode(
        self, tiles: Sequence[Tile], routing: Routing
    ) -> Generator[None, None, Sequence[Tensor]]:
        family, config = self._family, self._family.tower
        x = patches(tiles, config.patch, family.processor, self._device, config.tile)
        (x,) = yield from self.tower(x, routing, len(tiles))
        grids = (self.norm(x, routing) if self.norm else x).unflatten(
            0, (-1, config.side, config.side)
        )
        extra = -config.side % family.stride
        x = functional.pad(grids, (0, 0, 0, extra, 0, extra)).flatten(0, 2)
        merged = merge_patches(x, config.side + extra, family.stride)
        encoded = []
        for rows in merged.chunk(
            len(tiles)
        ):  # one at a time, since its scores are as wide as the visual vocabulary
            scores = self.head_norm(self.head(rows, routing), routing)
            yield
            encoded.append(self._words(scores, routing))
        return encoded

    def _words(self, scores: Tensor, routing: Routing) -> Tensor:
        if self._family.visual.get("tokenize_function") == "st_argmax":
            return self.table(
                torch.zeros_like(scores).scatter_(1, scores.argmax(1, keepdim=True), 1), routing
            )
        return self.table(scores.softmax(1), routing)

    def assemble(self, plan: ImagePlan, tiles: Sequence[Tensor], routing: Routing) -> Features:
        indicators, encoded = self.table.indicators(routing), iter(tiles)
        rows = [
            next(encoded) if piece == _TILE else indicators[piece, None]
            for piece in _pieces(*plan.layout)
        ]
        return Features(torch.cat(rows))
