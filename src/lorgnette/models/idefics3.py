"""Idefics3 (granite-docling, SmolVLM): a SigLIP tower over a grid of tiles, a pixel shuffle and a Llama decoder."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor

from lorgnette.checkpoints.checkpoint import Checkpoint
from lorgnette.core.batch import Features, Routing
from lorgnette.core.errors import CheckpointError
from lorgnette.core.prompt import ImagePlan, Pixels, Tile
from lorgnette.layers.decoder_config import DecoderConfig
from lorgnette.layers.linear import Linear, Norm
from lorgnette.layers.loader import Loader
from lorgnette.layers.vit import Siglip, TowerConfig, merge_patches, patches
from lorgnette.models.family import Family, PageStyle
from lorgnette.models.options import flag, longest_edge, require_standard_pixels, with_options
from lorgnette.models.shared import grid_tiles
from lorgnette.ops.interface import NumberFormat

_TOWER_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}
_PROCESSOR_DEFAULTS: dict[str, Any] = {
    "size": {"longest_edge": 1456},
    "do_image_splitting": True,
    "resample": Resampling.LANCZOS,
    "image_mean": (0.5,) * 3,
    "image_std": (0.5,) * 3,
}
# The width and depth of the tower whose real weights passed the quality gate in the fast number format.
_GATED_TOWER = (768, 12)
_FAKE, _GLOBAL = "<fake_token_around_image>", "<global-img>"
_CONTROL = (
    "<|",
    "<row_",
    "<image>",
    _FAKE,
    _GLOBAL,
)  # granite-docling's other special tokens are DocTags


class Idefics3(Family):
    placeholder = "<image>"
    decoder_name = "model.text_model"
    spellings = (
        (
            r"^(?:model\.)?(?=(?:layers|embed_tokens|norm)\b)",
            "model.text_model.",
        ),  # the decoder, trained alone
        (r"^(?=vision_model|connector|text_model)", "model."),
    )

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = checkpoint.config
        decoder = DecoderConfig.parse(config["text_config"])
        self.decoder = replace(
            decoder, tied=decoder.tied or config.get("tie_word_embeddings", False)
        )
        self.tower = TowerConfig.parse(_TOWER_DEFAULTS | config["vision_config"])
        self.shuffle = config.get("scale_factor", 2)
        self.processor = _PROCESSOR_DEFAULTS | checkpoint.image_processor
        require_standard_pixels(self.processor)
        rows = (self.tower.side // self.shuffle) ** 2
        stated = self.processor | checkpoint.read("processor_config.json")
        for key, value in (
            ("max_image_size", {"longest_edge": self.tower.tile}),
            ("image_seq_len", rows),
        ):
            if stated.get(key, value) != value:
                raise CheckpointError(
                    f"The processor's {key} is {stated[key]}, but the tower needs {value}. Set that."
                )
        self._one_tile = "<image>" * rows
        self._image_id = checkpoint.token_id("<image>")
        added = {
            token.content: i for i, token in checkpoint.tokenizer.get_added_tokens_decoder().items()
        }
        if "<doctag>" in added:
            self.page = PageStyle("Convert this page to docling.", "doctags")
            self.task_tags = frozenset({"<chart>", "<formula>", "<code>", "<otsl>"})
            self.markup_ids = frozenset(
                i for token, i in added.items() if not token.startswith(_CONTROL)
            )
        else:
            self.page = PageStyle("Transcribe the text on this page.", "markdown")

    def plan(
        self, size: tuple[int, int], image_count: int, options: Mapping[str, Any]
    ) -> ImagePlan:
        """The layout is the size after the first resize, then the columns and rows of tiles."""
        settings = with_options(
            {key: self.processor[key] for key in ("size", "do_image_splitting")}, options
        )
        tile = self.tower.tile
        width, height = _fit(size, longest_edge(settings, 4096))
        if size[0] >= size[1]:  # the short side is made even, and a square's height counts as short
            height = max(1, height + height % 2)
        else:
            width = max(1, width + width % 2)
        columns = rows = 1
        if flag(settings, "do_image_splitting"):
            whole_tiles = _fit((width, height), -(-max(width, height) // tile) * tile)
            columns, rows = (max(1, -(-side // tile)) for side in whole_tiles)

        one_tile = self._one_tile
        text = f"{_FAKE}{_GLOBAL}{one_tile}{_FAKE}"
        if columns * rows > 1:
            lines = (
                "".join(f"{_FAKE}<row_{r + 1}_col_{c + 1}>{one_tile}" for c in range(columns))
                for r in range(rows)
            )
            text = "\n".join(lines) + "\n\n" + text
        tokens = self.checkpoint.tokenizer.encode(text, add_special_tokens=False).ids
        embedded = tuple(i for i, token in enumerate(tokens) if token == self._image_id)
        return ImagePlan((width, height, columns, rows), tuple(tokens), embedded)

    def cut(self, image: Image, plan: ImagePlan) -> list[Pixels]:
        width, height, columns, rows = plan.layout
        tile, resample = self.tower.tile, self.processor["resample"]
        image = image.resize((width, height), resample).resize(
            (columns * tile, rows * tile), resample
        )
        tiles = grid_tiles(image, columns, rows)
        return (
            tiles if len(tiles) == 1 else [*tiles, np.asarray(image.resize((tile, tile), resample))]
        )

    def load_vision(self, loader: Loader) -> "_Vision":
        return _Vision(loader, self)


def _fit(size: tuple[int, int], edge: int) -> tuple[int, int]:
    """Scales the long side to `edge`, truncating through the float ratio exactly as the model's authors do."""
    ratio = size[0] / size[1]
    return (edge, int(edge / ratio)) if size[0] >= size[1] else (int(edge * ratio), edge)


class _Vision:
    def __init__(self, loader: Loader, family: Idefics3) -> None:
        self._family, self._device, config = family, loader.ops.device, family.tower
        loader = loader.of("tower")
        self.tower = Siglip(
            loader,
            config,
            "model.vision_model",
            number_format=NumberFormat.FAST
            if (config.width, config.layers) == _GATED_TOWER
            else NumberFormat.CAREFUL,
        )
        self.norm = Norm(
            loader, "model.vision_model.post_layernorm", config.width, config.eps, centred=True
        )
        outputs = {"model.connector.modality_projection.proj": family.decoder.width}
        self.connector = Linear(loader.of("connector"), outputs, config.width * family.shuffle**2)

    def encode(
        self, tiles: Sequence[Tile], routing: Routing
    ) -> Generator[None, None, Sequence[Tensor]]:
        config, processor = self._family.tower, self._family.processor
        (x,) = yield from self.tower(
            patches(tiles, config.patch, processor, self._device), routing, len(tiles)
        )
        x = merge_patches(self.norm(x, routing), config.side, self._family.shuffle)
        return self.connector(x, routing).chunk(len(tiles))

    def assemble(self, plan: ImagePlan, tiles: Sequence[Tensor], routing: Routing) -> Features:
        return Features(torch.cat(list(tiles)))
