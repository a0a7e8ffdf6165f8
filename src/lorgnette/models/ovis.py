"""Ovis1.6 and Ovis2.

An image is cut into the grid of cells that covers it best, and a thumbnail comes before the cells.
`ovis_vision.py` encodes each as a tile, and puts indicator tokens between them.

Checkpoints come in two layouts: the authors' original one, and transformers', whose hub ids end in
-hf. Our module names are those of transformers' Ovis2. An original checkpoint runs as its authors
run it. An -hf one runs as transformers runs it, which differs in three ways: it applies the tower's
final norm, it stretches cells rather than padding them, and it transposes the grid that it chose.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from PIL.Image import Image, Resampling

from lorgnette.checkpoints.checkpoint import Checkpoint, Json
from lorgnette.checkpoints.names import Rename
from lorgnette.core.errors import CheckpointError
from lorgnette.core.prompt import ImagePlan, Pixels
from lorgnette.layers.decoder_config import DecoderConfig
from lorgnette.layers.loader import Loader
from lorgnette.models.family import MARKDOWN_PAGE, Family
from lorgnette.models.options import flag, require_standard_pixels, tile_count, with_options
from lorgnette.models.ovis_vision import (
    TOWER,
    VISUAL_EMBEDDINGS,
    VISUAL_TOKENIZER,
    ImagePiece,
    OvisVision,
    OvisVisionConfig,
    image_pieces,
)
from lorgnette.models.renames import LLAVA_RENAMES, SPLIT_QKV
from lorgnette.models.templates import CHATML_MESSAGE, chat_template
from lorgnette.models.tiling import Grid, resize_to_grid, split_into_tiles, thumbnail

_ORIGINAL_RENAMES = (
    Rename(r"^vte\b", VISUAL_EMBEDDINGS),
    Rename(r"^visual_tokenizer\.head\.0\b", f"{VISUAL_TOKENIZER}.head_linear"),
    Rename(r"^visual_tokenizer\.head\.1\b", f"{VISUAL_TOKENIZER}.head_norm"),
    Rename(r"^visual_tokenizer\.backbone\.(?:vision_model\.)?", f"{TOWER}."),
    # The rest are AIMv2's own names.
    Rename(r"\.preprocessor\.patchifier\.proj\b", ".embeddings.patch_embedding"),
    Rename(r"\.preprocessor\.patchifier\.norm\b", ".embeddings.rms_norm"),
    Rename(r"\.preprocessor\.pos_embed$", ".embeddings.position_embedding.weight"),
    Rename(r"\.trunk\.post_trunk_norm\b", ".rms_norm"),
    Rename(r"(\.trunk\.blocks\.\d+)\.mlp\.fc1\b", r"\1.ffn.gate_proj"),
    Rename(r"(\.trunk\.blocks\.\d+)\.mlp\.fc3\b", r"\1.ffn.up_proj"),
    Rename(r"(\.trunk\.blocks\.\d+)\.mlp\.fc2\b", r"\1.ffn.down_proj"),
    Rename(r"\.trunk\.blocks\.", ".encoder.layers."),
    SPLIT_QKV,
    Rename(r"\.attn\.proj\b", ".attention.out_proj"),
    Rename(r"\.norm_([12])\b", r".rms_norm\1"),
)

# The authors take the grid with the fewest cells that keeps more than this share of the pixels.
_GOOD_COVERAGE = 0.9


class _ConversationFormat(NamedTuple):
    """What one of the authors' formatter classes does."""

    template: str
    stop_token: str
    # The token that vLLM writes into a prompt wherever the model takes a row of an image.
    image_token: str


_CONVERSATION_FORMATS = {
    "QwenConversationFormatter": _ConversationFormat(
        template=chat_template(CHATML_MESSAGE, default_system="You are a helpful assistant."),
        stop_token="<|im_end|>",
        image_token="<|image_pad|>",
    ),
    "GemmaConversationFormatter": _ConversationFormat(
        template=chat_template(
            "<start_of_turn>{{ role }}\n{{ text | trim }}<end_of_turn>\n",
            start="<bos>",
            assistant_role="model",
        ),
        stop_token="<end_of_turn>",
        image_token="<unused0>",
    ),
    "Llama3ConversationFormatter": _ConversationFormat(
        template=chat_template(
            "<|start_header_id|>{{ role }}<|end_header_id|>\n\n{{ text | trim }}<|eot_id|>",
            start="<|begin_of_text|>",
            default_system="You are a helpful and honest multimodal assistant.",
        ),
        stop_token="<|eot_id|>",
        image_token="<|reserved_special_token_0|>",
    ),
}


class _CellBox(NamedTuple):
    """A cell's part of an image, in pixels."""

    left: int
    top: int
    right: int
    bottom: int


class Ovis(Family):
    placeholder = "<image>"
    page = MARKDOWN_PAGE
    renames = (*_ORIGINAL_RENAMES, *LLAVA_RENAMES)

    _tiling: Json  # the `mm_processor_kwargs` that it takes, with their defaults
    _token_ids: list[int]  # what stands in the prompt for each `ImagePiece`, by its value

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = checkpoint.config
        self.original_layout = "llm_config" in config
        # An original checkpoint is trained with its authors' code, which uses the files' names.
        self.trained_as_stored = self.original_layout
        self.vision_config = OvisVisionConfig.parse(config, original_layout=self.original_layout)
        self._tile = self.vision_config.tower.image_size
        self.processor: Json = {"resample": Resampling.BICUBIC} | checkpoint.image_processor
        require_standard_pixels(self.processor, self._tile)

        if self.original_layout:
            self._parse_original_layout(config)
        else:
            self._parse_hf_layout(config)
        max_length = config.get("multimodal_max_length") or self.decoder.max_position_embeddings
        self.decoder = replace(
            self.decoder,
            max_position_embeddings=min(self.decoder.max_position_embeddings, max_length),
        )

    def _parse_original_layout(self, config: Json) -> None:
        self.decoder = DecoderConfig.parse(config["llm_config"])
        if config.get("disable_tie_weight"):
            self.decoder = replace(self.decoder, tie_word_embeddings=False)
        formatter = config["conversation_formatter_class"]
        if formatter not in _CONVERSATION_FORMATS:
            raise CheckpointError(
                f"{formatter} is not supported. "
                f"Use a model with {', '.join(_CONVERSATION_FORMATS)}."
            )
        self._format = _CONVERSATION_FORMATS[formatter]
        self.stop_tokens = (self._format.stop_token,)
        # Every one of an image's tokens takes a row of features, so any id would give that result.
        image_id = self.checkpoint.tokenizer.token_to_id(self._format.image_token) or 0
        self._token_ids = [image_id] * len(ImagePiece)
        # The authors pass this in code, so only an adapter's folder can state another value.
        changes = self.checkpoint.changes.image_processor
        self._tiling = {"max_partition": changes.get("max_partition", 9)}

    def _parse_hf_layout(self, config: Json) -> None:
        tied = config.get("tie_word_embeddings", True)
        self.decoder = replace(DecoderConfig.parse(config["text_config"]), tie_word_embeddings=tied)
        if not self.processor.get("use_covering_area_grid", True):
            raise CheckpointError(
                "use_covering_area_grid=false is not supported. Restore it in the processor."
            )
        self.stop_tokens = ("<|im_end|>",)
        self.placeholder_token = "<IMG_ATOM>"
        self._token_ids = [*config["visual_indicator_token_ids"], config["image_token_id"]]
        self._tiling = {
            "max_patches": self.processor.get("max_patches", 12),
            "crop_to_patches": self.processor.get("crop_to_patches", False),
        }

    @property
    def chat_template(self) -> str | None:
        if self.original_layout:
            return self._format.template
        return super().chat_template

    def image_settings(self) -> Json:
        settings = super().image_settings() | self._tiling
        if not self.original_layout:
            settings["use_covering_area_grid"] = True
        return settings

    def plan(
        self, size: tuple[int, int], image_count: int, options: Mapping[str, object]
    ) -> ImagePlan:
        """The layout is the columns and rows of cells."""
        grid = self._grid(size, with_options(self._tiling, options))
        tokens = []
        for piece in image_pieces(grid):
            if piece is ImagePiece.TILE:
                tokens += [self._token_ids[piece]] * self.vision_config.tokens_per_tile
            else:
                tokens.append(self._token_ids[piece])
        return ImagePlan(tuple(grid), tuple(tokens), embedded=tuple(range(len(tokens))))

    def _grid(self, size: tuple[int, int], settings: Mapping[str, object]) -> Grid:
        if self.original_layout:
            return _covering_grid(size, self._tile, tile_count(settings, "max_partition"))
        max_cells = tile_count(settings, "max_patches")
        if not flag(settings, "crop_to_patches"):
            max_cells = 1
        grid = _covering_grid(size, self._tile, max_cells)
        return Grid(columns=grid.rows, rows=grid.columns)  # as transformers does

    def plan_rows(self, count: int) -> ImagePlan:
        return ImagePlan.of_rows(self._token_ids[ImagePiece.TILE], count)

    def cut(self, image: Image, plan: ImagePlan) -> list[Pixels]:
        grid = Grid(*plan.layout)
        resample = self.processor["resample"]
        if self.original_layout:
            return _fitted_tiles(image, grid, self._tile, resample)
        return _stretched_tiles(image, grid, self._tile, resample)

    def load_vision(self, loader: Loader) -> OvisVision:
        return OvisVision(loader, self.vision_config, self.processor, self.decoder)


def _covering_grid(size: tuple[int, int], tile: int, max_cells: int) -> Grid:
    """Returns the smallest grid with a good coverage, or else the one with the best coverage."""
    coverage = {}
    for rows in range(1, max_cells + 1):
        for columns in range(1, max_cells // rows + 1):
            grid = Grid(columns, rows)
            coverage[grid] = _coverage(size, grid, tile)
    good_grids = [grid for grid in coverage if coverage[grid] > _GOOD_COVERAGE]
    if good_grids:
        return min(good_grids, key=lambda grid: (grid.num_tiles, -coverage[grid]))
    return min(coverage, key=lambda grid: (-coverage[grid], grid.num_tiles))


def _coverage(size: tuple[int, int], grid: Grid, tile: int) -> float:
    """Returns the share of an image's pixels that is left when each cell must fit a tile."""
    width, height = size
    pixels_kept = sum(_pixels_kept(cell, tile) for cell in _cells(size, grid))
    return pixels_kept / (width * height)


def _pixels_kept(cell: _CellBox, tile: int) -> float:
    short_side, long_side = sorted((cell.right - cell.left, cell.bottom - cell.top))
    if long_side <= tile:
        return short_side * long_side
    return short_side / long_side * tile * tile


def _cells(size: tuple[int, int], grid: Grid) -> list[_CellBox]:
    """Returns the boxes of a grid's cells, row by row."""
    width, height = size
    x_edges = _edges(width, grid.columns)
    cells = []
    for top, bottom in pairwise(_edges(height, grid.rows)):
        for left, right in pairwise(x_edges):
            cells.append(_CellBox(left, top, right, bottom))
    return cells


def _edges(length: int, num_cells: int) -> list[int]:
    """Divides a length into equal cells, of which the last also takes the remainder."""
    step = length // num_cells
    starts = [index * step for index in range(num_cells)]
    return [*starts, length]


def _fitted_tiles(image: Image, grid: Grid, tile: int, resample: Resampling) -> list[Pixels]:
    """Scales the image and its cells to a long side of `tile`. The tower pads them to squares."""
    crops = [image]
    if grid.num_tiles > 1:
        crops += [image.crop(cell) for cell in _cells(image.size, grid)]
    tiles = []
    for crop in crops:
        long_side = max(crop.size)
        width = max(1, int(crop.width / long_side * tile))
        height = max(1, int(crop.height / long_side * tile))
        tiles.append(np.asarray(crop.resize((width, height), resample)))
    return tiles


def _stretched_tiles(image: Image, grid: Grid, tile: int, resample: Resampling) -> list[Pixels]:
    """Stretches the image and its cells to squares."""
    tiles = [thumbnail(image, tile, resample)]
    if grid.num_tiles > 1:
        tiles += split_into_tiles(resize_to_grid(image, grid, tile, resample), grid)
    return tiles
