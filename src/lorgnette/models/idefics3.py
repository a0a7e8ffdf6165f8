"""Idefics3, the family of granite-docling and SmolVLM.

An image is stretched to a grid of tiles, and a thumbnail of it follows them. A SigLIP tower encodes
each tile, a pixel shuffle merges squares of patches, and one projection leads to a Llama decoder.
"""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace

import torch
from PIL.Image import Image, Resampling
from torch import Tensor

from lorgnette.checkpoints.checkpoint import Checkpoint, Json
from lorgnette.checkpoints.names import Rename
from lorgnette.core.arithmetic import ceil_div
from lorgnette.core.batch import Features, Routing
from lorgnette.core.errors import CheckpointError, InputError
from lorgnette.core.prompt import ImagePlan, Pixels, Tile
from lorgnette.layers.decoder_config import DecoderConfig
from lorgnette.layers.linear import Linear
from lorgnette.layers.loader import Loader
from lorgnette.layers.norm import LayerNorm
from lorgnette.layers.patches import merge_patches, patchify
from lorgnette.layers.siglip import Siglip
from lorgnette.layers.vit import TowerConfig
from lorgnette.models.family import Family, PageStyle
from lorgnette.models.options import flag, longest_edge, require_standard_pixels, with_options
from lorgnette.models.tiling import ONE_TILE, Grid, resize_to_grid, split_into_tiles, thumbnail

# The defaults of transformers' classes, which the checkpoint's files may leave out.
_TOWER_DEFAULTS: Json = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}
_PROCESSOR_DEFAULTS: Json = {
    "size": {"longest_edge": 1456},
    "do_image_splitting": True,
    "resample": Resampling.LANCZOS,
    "image_mean": (0.5, 0.5, 0.5),
    "image_std": (0.5, 0.5, 0.5),
}
_MAX_LONGEST_EDGE = 4096  # transformers' processor scales no image beyond this

_IMAGE = "<image>"
_AROUND_IMAGE = "<fake_token_around_image>"
_GLOBAL_IMAGE = "<global-img>"
# The added tokens that begin like this lay out a prompt. granite-docling's others are DocTags.
_CONTROL_TOKEN_PREFIXES = ("<|", "<row_", _IMAGE, _AROUND_IMAGE, _GLOBAL_IMAGE)


class Idefics3(Family):
    placeholder = _IMAGE
    decoder_name = "model.text_model"
    renames = (
        # An adapter may have been trained on the decoder alone, or on the model without its head.
        Rename(r"^(?:model\.)?(?=(?:layers|embed_tokens|norm)\b)", "model.text_model."),
        Rename(r"^(?=vision_model|connector|text_model)", "model."),
    )

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = checkpoint.config
        self.decoder = DecoderConfig.parse(config["text_config"])
        if config.get("tie_word_embeddings"):
            self.decoder = replace(self.decoder, tie_word_embeddings=True)
        self.tower = TowerConfig.parse(_TOWER_DEFAULTS | config["vision_config"])
        self.scale_factor = config.get("scale_factor", 2)  # the side of the pixel shuffle's squares

        self.processor = _PROCESSOR_DEFAULTS | checkpoint.image_processor
        require_standard_pixels(self.processor)
        self._tokens_per_tile: int = (self.tower.patches_per_side // self.scale_factor) ** 2
        self._check_processor_fits_tower()
        self._image_id = checkpoint.token_id(_IMAGE)

        added_tokens = checkpoint.tokenizer.get_added_tokens_decoder()
        added_ids = {token.content: token_id for token_id, token in added_tokens.items()}
        if "<doctag>" in added_ids:
            self.page = PageStyle("Convert this page to docling.", "doctags")
            self.task_tags = frozenset({"<chart>", "<formula>", "<code>", "<otsl>"})
            doctags = [text for text in added_ids if not text.startswith(_CONTROL_TOKEN_PREFIXES)]
            self.markup_ids = frozenset(added_ids[text] for text in doctags)
        else:
            self.page = PageStyle("Transcribe the text on this page.", "markdown")

    def _check_processor_fits_tower(self) -> None:
        stated = self.processor | self.checkpoint.read_checked("processor_config.json")
        needed = {
            "max_image_size": {"longest_edge": self.tower.image_size},
            "image_seq_len": self._tokens_per_tile,
        }
        for key, value in needed.items():
            if key in stated and stated[key] != value:
                raise CheckpointError(
                    f"The processor's {key} is {stated[key]}, but the tower needs {value}. "
                    "Set that."
                )

    def image_settings(self) -> Json:
        sizes = {key: self.processor[key] for key in ("size", "do_image_splitting")}
        return super().image_settings() | sizes

    def plan(
        self, size: tuple[int, int], image_count: int, options: Mapping[str, object]
    ) -> ImagePlan:
        """The layout is the width and height after the first resize, and then the grid."""
        defaults = {key: self.processor[key] for key in ("size", "do_image_splitting")}
        # vLLM's examples name the tile's size, which only the tower can decide.
        tile_size = {"longest_edge": self.tower.image_size}
        settings = with_options(defaults | {"max_image_size": tile_size}, options)
        if settings["max_image_size"] != tile_size:
            raise InputError(
                f"mm_processor_kwargs max_image_size must be {tile_size}, which is the size of "
                "this model's tiles. Set size to get fewer of them."
            )
        width, height = _first_resize(size, longest_edge(settings, _MAX_LONGEST_EDGE))
        grid = ONE_TILE
        if flag(settings, "do_image_splitting"):
            grid = self._grid(width, height)

        text = self._image_text(grid)
        tokens = self.checkpoint.tokenizer.encode(text, add_special_tokens=False).ids
        embedded = [index for index, token in enumerate(tokens) if token == self._image_id]
        layout = (width, height, grid.columns, grid.rows)
        return ImagePlan(layout, tuple(tokens), tuple(embedded))

    def plan_rows(self, count: int) -> ImagePlan:
        """A lone tile has one layout, but the rows of several do not tell their grid."""
        if count != self._tokens_per_tile:
            return super().plan_rows(count)
        return self.plan((1, 1), 1, {"do_image_splitting": False})

    def _grid(self, width: int, height: int) -> Grid:
        """Scales the long side up to whole tiles, and then rounds the short side up to them."""
        tile = self.tower.image_size
        long_side = ceil_div(max(width, height), tile) * tile
        width, height = _scale_long_side((width, height), long_side)
        return Grid(columns=max(1, ceil_div(width, tile)), rows=max(1, ceil_div(height, tile)))

    def _image_text(self, grid: Grid) -> str:
        """Returns an image's text in a prompt: its tiles row by row, then its thumbnail."""
        tile_tokens = _IMAGE * self._tokens_per_tile
        text = ""
        if grid.num_tiles > 1:
            for row in range(1, grid.rows + 1):
                for column in range(1, grid.columns + 1):
                    text += f"{_AROUND_IMAGE}<row_{row}_col_{column}>{tile_tokens}"
                text += "\n"
            text += "\n"
        return f"{text}{_AROUND_IMAGE}{_GLOBAL_IMAGE}{tile_tokens}{_AROUND_IMAGE}"

    def cut(self, image: Image, plan: ImagePlan) -> list[Pixels]:
        width, height, columns, rows = plan.layout
        grid = Grid(columns, rows)
        resample = self.processor["resample"]
        # The authors resize twice, and one resize would give other pixels.
        image = image.resize((width, height), resample)
        image = resize_to_grid(image, grid, self.tower.image_size, resample)
        tiles = split_into_tiles(image, grid)
        if grid.num_tiles > 1:
            tiles.append(thumbnail(image, self.tower.image_size, resample))
        return tiles

    def load_vision(self, loader: Loader) -> "_Vision":
        return _Vision(loader, self)


def _first_resize(size: tuple[int, int], long_side: int) -> tuple[int, int]:
    """Scales the long side and makes the short side even. A square's height counts as short."""
    width, height = _scale_long_side(size, long_side)
    original_width, original_height = size
    if original_width >= original_height:
        return width, max(1, height + height % 2)
    return max(1, width + width % 2), height


def _scale_long_side(size: tuple[int, int], long_side: int) -> tuple[int, int]:
    """Scales a size. It goes through the ratio as a float and truncates, as the authors do."""
    width, height = size
    aspect_ratio = width / height
    if width >= height:
        return long_side, int(long_side / aspect_ratio)
    return int(long_side * aspect_ratio), long_side


class _Vision:
    def __init__(self, loader: Loader, family: Idefics3) -> None:
        self._family = family
        self._device = loader.ops.device
        tower = family.tower
        tower_loader = loader.of("tower")
        self.tower = Siglip(tower_loader, tower, "model.vision_model")
        self.encoder = self.tower.encoder
        self.post_layernorm = LayerNorm(
            tower_loader, "model.vision_model.post_layernorm", tower.hidden_size, tower.eps
        )
        self.connector = Linear(
            loader.of("connector"),
            {"model.connector.modality_projection.proj": family.decoder.hidden_size},
            tower.hidden_size * family.scale_factor**2,
        )

    def encode(
        self, tiles: Sequence[Tile], routing: Routing
    ) -> Generator[None, None, Sequence[Tensor]]:
        family = self._family
        (hidden_states,) = yield from self.tower(self._patches(tiles), routing, len(tiles))
        hidden_states = self.post_layernorm(hidden_states, routing)
        hidden_states = merge_patches(
            hidden_states, family.tower.patches_per_side, family.scale_factor
        )
        return self.connector(hidden_states, routing).chunk(len(tiles))

    def _patches(self, tiles: Sequence[Tile]) -> Tensor:
        return patchify(tiles, self._family.tower.patch_size, self._family.processor, self._device)

    def assemble(self, plan: ImagePlan, tiles: Sequence[Tensor], routing: Routing) -> Features:
        return Features(torch.cat(list(tiles)))
