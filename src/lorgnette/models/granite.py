"""Granite Vision 4: window Q-Formers read a SigLIP2 tower at several depths and feed several decoder layers."""

import math
import re
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import PIL.Image
import torch
from PIL.Image import Image, Resampling
from torch import Tensor

from lorgnette.checkpoints.checkpoint import Checkpoint
from lorgnette.core.batch import Features, Routing
from lorgnette.core.errors import CheckpointError, InputError
from lorgnette.core.prompt import ImagePlan, Pixels, Tile
from lorgnette.layers.decoder_config import DecoderConfig, activation_named
from lorgnette.layers.linear import Linear, Norm
from lorgnette.layers.loader import Loader
from lorgnette.layers.tables import Parameter
from lorgnette.layers.vit import SIGLIP_DEFAULTS, Siglip, TowerConfig, merge_patches, patches
from lorgnette.lora.sites import Site
from lorgnette.models import shared
from lorgnette.models.family import Family, PageStyle
from lorgnette.models.options import require_standard_pixels, tile_count, with_options

_TOWER = "model.vision_tower"
_OLDER_KEYS = {
    "image_token_id": "image_token_index",
    "vision_layer_to_llm_layer": "deepstack_layer_map",
    "use_checkerboard_sampling": "use_spatial_sampling",
    "checkerboard_stride": "spatial_stride",
    "checkerboard_vision_layer": "spatial_vision_layer",
    "checkerboard_llm_layers": "spatial_target_layers",
}


class Granite(Family):
    placeholder = "<image>"
    task_tags = frozenset(
        {
            "<chart2code>",
            "<chart2csv>",
            "<chart2summary>",
            "<tables_json>",
            "<tables_html>",
            "<tables_otsl>",
        }
    )
    page = PageStyle(
        "Convert this page to Markdown. Keep all of its text, in reading order.", "markdown"
    )
    content_format = "openai"  # its template indents content that comes as a plain string
    ships_adapter = True
    spellings = (
        *shared.DECODER_SPELLINGS,
        (r"\.vision_tower\.vision_model\.", ".vision_tower."),
        (r"\.shared_mlp\.input_linear\b", (".mlp.gate_proj", ".mlp.up_proj")),
        (r"\.shared_mlp\.output_linear\b", ".mlp.down_proj"),
    )

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        given = {key: value for key, value in checkpoint.config.items() if value is not None}
        self.config = config = {
            _OLDER_KEYS[key]: given[key] for key in _OLDER_KEYS if key in given
        } | given
        decoder = DecoderConfig.parse({"model_type": "granite"} | config["text_config"])
        self.decoder = replace(
            decoder, tied=decoder.tied or config.get("tie_word_embeddings", False)
        )
        self.tower = TowerConfig.parse(SIGLIP_DEFAULTS | config["vision_config"])
        self.processor: dict[str, Any] = {
            "resample": Resampling.BICUBIC
        } | checkpoint.image_processor
        require_standard_pixels(self.processor, self.tower.tile)
        # Queries and patches along a window's side. The fraction must not be reduced.
        rate = re.fullmatch(r"([1-9]\d*)/([1-9]\d*)", str(config["downsample_rate"]))
        if not rate or int(rate[2]) != 2 * int(rate[1]) or self.tower.side % int(rate[2]):
            raise CheckpointError(
                f"downsample_rate {config['downsample_rate']} must halve whole windows. Correct it."
            )
        self.queries, self.window = map(int, rate.groups())
        self.side = self.tower.side // self.window * self.queries  # rows along a tile's side
        for key, value in ("vision_feature_select_strategy", "full"), ("spatial_stride", 2):
            if config.get(key, value) != value:
                raise CheckpointError(
                    f"{key} must be {value!r}, not {config[key]!r}. Correct config.json."
                )
        # For each stream: its projector, the tower's depth, the corner that it samples if any, and the decoder's layer.
        self.streams: list[tuple[str, int, int | None, int]] = [
            (f"model.layerwise_projectors.{i}", self.tower.depth(state), None, layer)
            for i, (state, layer) in enumerate(config["deepstack_layer_map"])
        ]
        if config.get("use_spatial_sampling", True):
            depth, layers = (
                self.tower.depth(config.get("spatial_vision_layer", -1)),
                config["spatial_target_layers"],
            )
            self.streams += [
                (f"model.spatial_projectors.{i}", depth, i, layer) for i, layer in enumerate(layers)
            ]
        self.deepstack_layers = layers = tuple(stream[3] for stream in self.streams)
        if len(set(layers).intersection(range(decoder.layers))) != len(layers):
            raise CheckpointError(
                f"Image features need distinct decoder layers, not {layers}. Correct config.json."
            )
        self.newlines = config.get("use_image_newline_parameter", True)
        self._canvases = [(width, height) for height, width in config["image_grid_pinpoints"]]
        self._image_id = config["image_token_index"]
        self.stop_tokens = ("<|end_of_text|>",)

    def target_name(self, site: Site) -> str:
        """4.0 trains its MLP fused. transformers renames the tower as it loads it."""
        return site.stored_name if ".shared_mlp." in site.stored_name else site.name

    def plan(
        self, size: tuple[int, int], image_count: int, options: Mapping[str, Any]
    ) -> ImagePlan:
        """The layout is the columns and rows of tiles, then the columns and rows of padding trimmed from each edge."""
        (width, height), tile, canvases = size, self.tower.tile, self._canvases
        most = tile_count(
            with_options({"max_tiles": max(w * h for w, h in canvases) // tile**2}, options),
            "max_tiles",
        )
        if not (canvases := [(w, h) for w, h in canvases if w * h <= most * tile**2]):
            raise InputError(
                f"mm_processor_kwargs max_tiles={most} is below this model's smallest grid. Raise it."
            )

        def merit(canvas: tuple[int, int]) -> tuple[int, int]:
            scale = min(canvas[0] / width, canvas[1] / height)
            useful = min(int(width * scale) * int(height * scale), width * height)
            return useful, useful - canvas[0] * canvas[1]

        columns, rows = (side // tile for side in max(canvases, key=merit))
        wide, tall, trim_x, trim_y = columns * self.side, rows * self.side, 0, 0
        if width / height > wide / tall:
            trim_y = (tall - int(round(height * (wide / width), 7))) // 2
        else:
            trim_x = (wide - int(round(width * (tall / height), 7))) // 2
        count = self.side**2 + (tall - 2 * trim_y) * (wide - 2 * trim_x + self.newlines)
        return replace(self.plan_rows(count), layout=(columns, rows, trim_x, trim_y))

    def plan_rows(self, count: int) -> ImagePlan:
        return ImagePlan.of_rows(self._image_id, count)

    def cut(self, image: Image, plan: ImagePlan) -> list[Pixels]:
        (columns, rows, *_), tile, resample = (
            plan.layout,
            self.tower.tile,
            self.processor["resample"],
        )
        canvas = PIL.Image.new("RGB", (columns * tile, rows * tile))
        across, down = canvas.width / image.width, canvas.height / image.height
        width = canvas.width if across < down else min(math.ceil(image.width * down), canvas.width)
        height = (
            min(math.ceil(image.height * across), canvas.height) if across < down else canvas.height
        )
        canvas.paste(
            image.resize((width, height), resample),
            ((canvas.width - width) // 2, (canvas.height - height) // 2),
        )
        return [
            np.asarray(image.resize((tile, tile), resample)),
            *shared.grid_tiles(canvas, columns, rows),
        ]

    def load_vision(self, loader: Loader) -> "_Vision":
        return _Vision(loader, self)


class _Projector:
    """A Q-Former of one post-norm layer, in which a window's pooled patches query all of that window's patches."""

    def __init__(self, loader: Loader, family: Granite, name: str, corner: int | None) -> None:
        self._ops, self._family, self._corner = loader.ops, family, corner
        width, config = family.tower.width, family.config.get("qformer_config", {})
        layer, inner = f"{name}.qformer.encoder.layer.0", config.get("intermediate_size", 3072)
        self._head_dim = width // config.get("num_attention_heads", width // 64)

        def linear(*modules: str, inputs: int = width) -> Linear:
            return Linear(
                loader, {f"{layer}.{module}": width for module in modules}, inputs, bias=True
            )

        def norm(module: str) -> Norm:
            return Norm(loader, module, width, config.get("layer_norm_eps", 1e-12), centred=True)

        self.norm = Norm(loader, f"{name}.norm", width, 1e-6, centred=True)
        self.query = Parameter(loader, f"{name}.query", 1, family.queries**2, width)
        self.positions = Parameter(loader, f"{name}.image_positions", 1, family.window**2, width)
        self.first_norm = norm(f"{name}.qformer.layernorm")
        self.attentions = [
            (
                linear(f"{kind}.attention.query"),
                linear(f"{kind}.attention.key", f"{kind}.attention.value"),
                linear(f"{kind}.output.dense"),
                norm(f"{layer}.{kind}.output.LayerNorm"),
            )
            for kind in ("attention", "crossattention")
        ]
        activation = activation_named(config.get("hidden_act", "gelu"))
        self.up = Linear(
            loader,
            {f"{layer}.intermediate_query.dense": inner},
            width,
            bias=True,
            activation=activation,
        )
        self.down = linear("output_query.dense", inputs=inner)
        last = norm(f"{layer}.output_query.LayerNorm")
        self.out = Linear(
            loader, {f"{name}.out_linear": family.decoder.width}, width, bias=True, norm=last
        )

    def __call__(self, state: Tensor, routing: Routing, tiles: int) -> Tensor:
        """The tiles' grids of (side, side, decoder width), one above another."""
        family, width = self._family, state.shape[1]
        across = family.tower.side // family.window
        down, dim = across * tiles, self._head_dim

        def windows(x: Tensor, side: int, added: Parameter) -> Tensor:
            grouped: Tensor = merge_patches(x, across * side, side).unflatten(1, (-1, width))
            return (grouped + added(routing)).flatten(0, 1)

        state = self.norm(state, routing)
        squares = merge_patches(state, family.tower.side, 2).unflatten(1, (4, width))
        pooled = squares.mean(1) if self._corner is None else squares[:, self._corner]
        x = self.first_norm(windows(pooled, family.queries, self.query), routing)
        contexts = (x, windows(state, family.window, self.positions))
        for (query, key_value, out, norm), context in zip(self.attentions, contexts, strict=True):
            k, v = key_value(context, routing).chunk(2, dim=1)
            y = self._ops.attention(query(x, routing), k, v, dim, dim**-0.5, segments=across * down)
            x = norm(out(y, routing, x), routing)
        return _join(
            self.out(self.down(self.up(x, routing), routing, x), routing),
            across,
            down,
            family.queries,
        )


def _join(squares: Tensor, columns: int, rows: int, side: int) -> Tensor:
    """Squares of `side` by `side` rows, one after another, as one grid."""
    return (
        squares.reshape(rows, columns, side, side, -1)
        .transpose(1, 2)
        .reshape(rows * side, columns * side, -1)
    )


class _Vision:
    def __init__(self, loader: Loader, family: Granite) -> None:
        self._family, self._device = family, loader.ops.device
        self.tower = Siglip(
            loader.of("tower"), family.tower, _TOWER, [stream[1] for stream in family.streams]
        )
        loader.skip(f"{_TOWER}.post_layernorm", f"{_TOWER}.head")
        loader = loader.of("connector")
        self.projectors = [
            _Projector(loader, family, name, corner) for name, _, corner, _ in family.streams
        ]
        self.newline = (
            Parameter(loader, "model.image_newline", family.decoder.width)
            if family.newlines
            else None
        )

    def encode(
        self, tiles: Sequence[Tile], routing: Routing
    ) -> Generator[None, None, Sequence[Tensor]]:
        """The streams lie side by side in each row."""
        x = patches(tiles, self._family.tower.patch, self._family.processor, self._device)
        states = yield from self.tower(x, routing, len(tiles))
        streams = []
        for projector, state in zip(self.projectors, states, strict=True):
            streams.append(projector(state, routing, len(tiles)))
            yield
        return torch.cat(streams, dim=2).flatten(0, 1).chunk(len(tiles))

    def assemble(self, plan: ImagePlan, tiles: Sequence[Tensor], routing: Routing) -> Features:
        columns, rows, trim_x, trim_y = plan.layout
        grid = _join(torch.cat(list(tiles[1:])), columns, rows, self._family.side)
        grid = grid[trim_y : grid.shape[0] - trim_y, trim_x : grid.shape[1] - trim_x]
        if self.newline:
            grid = torch.cat(
                [grid, self.newline(routing).repeat(len(grid), 1, len(self.projectors))], dim=1
            )
        return Features.of(torch.cat([tiles[0], grid.flatten(0, 1)]), self._family.deepstack_layers)
