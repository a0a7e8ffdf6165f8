"""InternVL and H2OVL-Mississippi.

An image is stretched to the grid of tiles that is nearest to its shape, and a thumbnail follows the
tiles. `internvl_vision.py` encodes them.

Checkpoints come in two layouts: the authors' original one, and transformers', whose hub ids end in
-hf. Our module names are transformers'. The original layout fuses q, k and v, and ships neither an
image processor nor the chat template that its authors use.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from PIL.Image import Image, Resampling

from lorgnette.checkpoints.checkpoint import Checkpoint, Json
from lorgnette.checkpoints.names import Rename
from lorgnette.core.errors import CheckpointError, InputError
from lorgnette.core.prompt import ImagePlan, Pixels
from lorgnette.layers.decoder_config import DecoderConfig
from lorgnette.layers.loader import Loader
from lorgnette.models.family import MARKDOWN_PAGE, Family, PageStyle
from lorgnette.models.internvl_vision import CONNECTOR, TOWER, InternVLVision, InternVLVisionConfig
from lorgnette.models.options import flag, require_standard_pixels, tile_count, with_options
from lorgnette.models.renames import LLAVA_RENAMES, SPLIT_QKV
from lorgnette.models.templates import CHATML_MESSAGE, chat_template
from lorgnette.models.tiling import ONE_TILE, Grid, resize_to_grid, split_into_tiles

log = logging.getLogger(__name__)

_EMBEDDINGS = f"{TOWER}.embeddings"
_ORIGINAL_RENAMES = (
    Rename(r"^mlp1\.0\b", f"{CONNECTOR}.layer_norm"),
    Rename(r"^mlp1\.1\b", f"{CONNECTOR}.linear_1"),
    Rename(r"^mlp1\.3\b", f"{CONNECTOR}.linear_2"),
    Rename(r"^vision_model\.encoder\.layers\b", f"{TOWER}.encoder.layer"),
    Rename(r"^vision_model\.embeddings\.class_embedding", f"{_EMBEDDINGS}.cls_token"),
    Rename(r"^vision_model\.embeddings\.position_embedding", f"{_EMBEDDINGS}.position_embeddings"),
    Rename(
        r"^vision_model\.embeddings\.patch_embedding", f"{_EMBEDDINGS}.patch_embeddings.projection"
    ),
    SPLIT_QKV,
    Rename(r"\.attn\.proj\b", ".attention.projection_layer"),
    Rename(r"\.attn\.", ".attention."),
    Rename(r"\.norm1\b", ".layernorm_before"),
    Rename(r"\.norm2\b", ".layernorm_after"),
    Rename(r"\.ls([12])$", r".lambda_\1"),
)

# The authors' code normalizes by ImageNet's statistics.
_PROCESSOR_DEFAULTS: Json = {
    "image_mean": (0.485, 0.456, 0.406),
    "image_std": (0.229, 0.224, 0.225),
    "resample": Resampling.BICUBIC,
}
# The authors' tiling settings with their defaults. What they call a patch here is a tile.
_ORIGINAL_TILING: Json = {
    "min_dynamic_patch": 1,
    "dynamic_image_size": False,
    "use_thumbnail": False,
    "use_msac": False,
    "max_dynamic_patch": 6,
}
# `mm_processor_kwargs` may also give those settings under transformers' names.
_ORIGINAL_OPTION_NAMES = {
    "min_patches": "min_dynamic_patch",
    "max_patches": "max_dynamic_patch",
    "crop_to_patches": "dynamic_image_size",
}
_MSAC_MIN_TILES = 3  # the fewest tiles that H2OVL's authors allow MSAC's second grid

_INTERNVL_SYSTEM = (
    "你是书生·万象，英文名是InternVL，"  # noqa: RUF001
    "是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)
_H2OVL_MESSAGE = "{{ '<|prompt|>' if role == 'user' else '<|answer|>' }}{{ text | trim }}<|end|>"
# H2OVL's users report that both of its sizes transcribe a page when asked in these words.
_H2OVL_PAGE = PageStyle(
    prompt="Read all the text in this image. Output the exact text content only.",
    markup="markdown",
)


class InternVL(Family):
    placeholder = "<image>"
    placeholder_token = "<IMG_CONTEXT>"
    page = MARKDOWN_PAGE
    renames = (*_ORIGINAL_RENAMES, *LLAVA_RENAMES)
    unused_image_settings = frozenset({"crop_to_patches"})  # transformers' processor overrides it
    image_setting_aliases = _ORIGINAL_OPTION_NAMES

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = checkpoint.config
        self.original_layout = "llm_config" in config
        # An original checkpoint is trained with its authors' code, which uses the files' names.
        self.trained_as_stored = self.original_layout
        if self.original_layout:
            self._parse_original_layout(config)
        else:
            self._parse_hf_layout(config)
        # The original layout reads no image processor, so an adapter's changes are applied here.
        changes = checkpoint.changes.image_processor
        self.processor = self.processor | changes
        for key, value in changes.items():
            name = _ORIGINAL_OPTION_NAMES.get(key, key)
            if name in self._tiling:
                self._tiling[name] = value

        self._start_id = checkpoint.token_id("<img>")
        self._context_id = checkpoint.token_id("<IMG_CONTEXT>")
        self._end_id = checkpoint.token_id("</img>")
        if config.get("template") == "h2ogpt2":
            self.stop_tokens = ("<|end|>",)
            self.page = _H2OVL_PAGE
        else:
            self.stop_tokens = ("<|im_end|>",)

    def _parse_original_layout(self, config: Json) -> None:
        self.decoder = DecoderConfig.parse(config["llm_config"])
        self.vision_config = InternVLVisionConfig.parse(config, original_layout=True)
        if config.get("use_backbone_lora") or config.get("use_llm_lora"):
            raise CheckpointError(
                "use_backbone_lora or use_llm_lora is set, so the LoRA is unmerged. Merge it."
            )
        if config.get("pad2square"):
            raise CheckpointError("pad2square is not supported. Use a model that tiles its images.")
        self.processor = _PROCESSOR_DEFAULTS
        stated = {key: config[key] for key in _ORIGINAL_TILING if config.get(key) is not None}
        self._tiling = _ORIGINAL_TILING | stated

    def _parse_hf_layout(self, config: Json) -> None:
        self.decoder = DecoderConfig.parse(config["text_config"])
        if config.get("tie_word_embeddings", True):
            self.decoder = replace(self.decoder, tie_word_embeddings=True)
        self.vision_config = InternVLVisionConfig.parse(config, original_layout=False)
        if config.get("vision_feature_select_strategy", "default") != "default":
            raise CheckpointError(
                "vision_feature_select_strategy must be 'default'. Correct config.json."
            )
        self.processor = _PROCESSOR_DEFAULTS | self.checkpoint.image_processor
        require_standard_pixels(self.processor)
        self._tiling = {
            "min_dynamic_patch": self.processor.get("min_patches", 1),
            # The file says that crop_to_patches is off, but transformers' processor overrides it.
            "dynamic_image_size": True,
            "use_thumbnail": True,
            "use_msac": False,
            "max_dynamic_patch": self.processor.get("max_patches", 12),
        }

    @property
    def chat_template(self) -> str | None:
        config = self.checkpoint.config
        template_name = config.get("template")
        if template_name == "h2ogpt2":
            return chat_template(_H2OVL_MESSAGE)
        if template_name == "internvl2_5":
            system = config.get("system_message") or _INTERNVL_SYSTEM
            return chat_template(CHATML_MESSAGE, default_system=system)
        if self.original_layout:
            log.warning("Template %r is unknown, so the tokenizer's own is used.", template_name)
        return super().chat_template

    def image_settings(self) -> Json:
        hf_tiling = {
            "min_patches": self._tiling["min_dynamic_patch"],
            "max_patches": self._tiling["max_dynamic_patch"],
        }
        return super().image_settings() | self._tiling | hf_tiling

    def plan(
        self, size: tuple[int, int], image_count: int, options: Mapping[str, object]
    ) -> ImagePlan:
        """The layout is the columns and rows of each grid. A thumbnail is a grid of one tile."""
        options = {_ORIGINAL_OPTION_NAMES.get(key, key): value for key, value in options.items()}
        settings = with_options(self._tiling, options)
        min_tiles = tile_count(settings, "min_dynamic_patch")
        max_tiles = tile_count(settings, "max_dynamic_patch")
        if min_tiles > max_tiles:
            raise InputError(
                f"mm_processor_kwargs min_dynamic_patch is {min_tiles}, above max_dynamic_patch. "
                "Lower it."
            )
        use_thumbnail = flag(settings, "use_thumbnail")
        use_msac = flag(settings, "use_msac")
        if not flag(settings, "dynamic_image_size"):
            min_tiles = 1
            max_tiles = 1

        if use_msac and image_count == 1:
            grids = self._msac_grids(size, max_tiles)
        else:
            grids = [self._closest_grid(size, _all_grids(min_tiles, max_tiles))]
            if use_thumbnail and grids[0] != ONE_TILE:
                grids.append(ONE_TILE)

        num_tiles = sum(grid.num_tiles for grid in grids)
        plan = self.plan_rows(num_tiles * self.vision_config.tokens_per_tile)
        return replace(plan, layout=_layout_of(grids))

    def plan_rows(self, count: int) -> ImagePlan:
        tokens_per_tile = self.vision_config.tokens_per_tile
        if count % tokens_per_tile != 0:
            raise InputError(
                f"Image embeddings must have {tokens_per_tile} rows for each tile, got {count}."
            )
        context = [self._context_id] * count
        tokens = (self._start_id, *context, self._end_id)
        return ImagePlan(layout=(), tokens=tokens, embedded=tuple(range(1, count + 1)))

    def _msac_grids(self, size: tuple[int, int], max_tiles: int) -> list[Grid]:
        """Returns the grids of H2OVL's multi-scale adaptive cropping (MSAC).

        Before the usual grid comes a second one whose columns and rows do not divide the usual
        grid's, so that it cuts the image in other places. The thumbnail is always last.
        """
        usual = self._closest_grid(size, _all_grids(1, max_tiles))
        unaligned = []
        for grid in _all_grids(_MSAC_MIN_TILES, max_tiles):
            if usual.columns % grid.columns != 0 and usual.rows % grid.rows != 0:
                unaligned.append(grid)
        second = self._closest_grid(size, unaligned)
        grids = [grid for grid in (second, usual) if grid != ONE_TILE]
        return [*grids, ONE_TILE]

    def _closest_grid(self, size: tuple[int, int], grids: Sequence[Grid]) -> Grid:
        """Returns the grid with the closest aspect ratio, or one tile if `grids` is empty.

        Of two that are equally close, the later and larger wins if the image fills over half of it.
        """
        width, height = size
        best_grid = ONE_TILE
        best_distance = math.inf
        for grid in grids:
            distance = abs(width / height - grid.columns / grid.rows)
            grid_area = self.vision_config.tile**2 * grid.num_tiles
            fills_over_half = width * height > grid_area / 2
            if distance < best_distance or (distance == best_distance and fills_over_half):
                best_grid = grid
                best_distance = distance
        return best_grid

    def cut(self, image: Image, plan: ImagePlan) -> list[Pixels]:
        resample = self.processor["resample"]
        tiles: list[Pixels] = []
        for grid in _grids_in(plan.layout):
            resized = resize_to_grid(image, grid, self.vision_config.tile, resample)
            tiles += split_into_tiles(resized, grid)
        return tiles

    def load_vision(self, loader: Loader) -> InternVLVision:
        return InternVLVision(loader, self.vision_config, self.processor, self.decoder.hidden_size)


def _all_grids(min_tiles: int, max_tiles: int) -> list[Grid]:
    """Returns every grid within those limits, ordered by its tiles and then by its columns."""
    grids = []
    for num_tiles in range(min_tiles, max_tiles + 1):
        for columns in range(1, num_tiles + 1):
            if num_tiles % columns == 0:
                grids.append(Grid(columns, num_tiles // columns))
    return grids


def _layout_of(grids: Sequence[Grid]) -> tuple[int, ...]:
    layout = []
    for grid in grids:
        layout += [grid.columns, grid.rows]
    return tuple(layout)


def _grids_in(layout: tuple[int, ...]) -> list[Grid]:
    return [Grid(layout[index], layout[index + 1]) for index in range(0, len(layout), 2)]
