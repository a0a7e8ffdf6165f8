"""What the layers that are not trained make of an image, computed once and then read from disk."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from lorgnette.core.prompt import Prompt
from lorgnette.engine.engine import Engine
from lorgnette.inputs.frontend import Frontend
from lorgnette.layers.patches import normalized_pixels
from lorgnette.training.examples import Example
from lorgnette.training.families import Binding, Images
from lorgnette.training.model import AdaptedModel, Score
from lorgnette.training.targets import Targets

Stored = dict[str, Tensor]
Compute = Callable[[Example, Prompt], Stored]


class FrozenPart(Protocol):
    name: str  # tells what it stores from what another would

    def computing(self) -> AbstractContextManager[Compute]:
        """A context that gives a `Compute`, and then frees what that needed."""

    def score(self, example: Example, stored: Stored) -> Score: ...


class FrozenVision:
    """For an adapter on the decoder alone. Our engine encodes the images.

    It is faster than transformers, and its features are the ones that serving will give.
    """

    name = "features"

    def __init__(self, frontend: Frontend, model: AdaptedModel) -> None:
        self._frontend = frontend
        self._model = model
        self._engine: Engine | None = None

    @contextmanager
    def computing(self) -> Iterator[Compute]:
        try:
            yield self._compute
        finally:
            self._engine = None

    def score(self, example: Example, stored: Stored) -> Score:
        return self._model.score_with_features(example, stored["features"])

    def _compute(self, example: Example, prompt: Prompt) -> Stored:
        if self._engine is None:
            self._engine = Engine(self._frontend.family, self._frontend.args)
        adapter = self._engine.adapters.load(self._frontend.default_adapters())
        features = [self._engine.encode(image, adapter) for image in prompt.images]
        return {"features": torch.cat(features)}


class _PastFrozenLayersError(Exception):
    """Ends a pass through the tower once all that is stored has been computed."""


class FrozenTowerLayers:
    """For an adapter on the tower or the connector. The tower's first layers are replayed."""

    def __init__(self, binding: Binding[Any], model: AdaptedModel, targets: Targets) -> None:
        self._binding = binding
        self._model = model
        self._depth = targets.frozen_tower_layers
        self.name = f"tower-{self._depth}"
        self._stored_depths = binding.tapped_depths() | {self._depth}
        self._stored: Stored = {}
        self._is_recording = False
        layers = model.base.get_submodule(targets.tower_layers_module)
        for depth, layer in enumerate(layers[: self._depth], 1):
            layer.forward = partial(self._run_layer, depth, layer.forward)

    @contextmanager
    def computing(self) -> Iterator[Compute]:
        self._is_recording = True
        try:
            yield self._compute
        finally:
            self._is_recording = False

    def score(self, example: Example, stored: Stored) -> Score:
        self._stored = stored
        return self._model.score_with_pixels(example, self._pixel_inputs(example))

    @torch.no_grad()
    def _compute(self, example: Example, prompt: Prompt) -> Stored:
        tiles = [tile for image in prompt.images for tile in image.tiles]
        self._stored = {
            f"tile.{index}": torch.tensor(tile.pixels) for index, tile in enumerate(tiles)
        }
        if self._depth > 0:
            with suppress(_PastFrozenLayersError):
                self._model.base.model.get_image_features(**self._pixel_inputs(example))
        return self._stored

    def _pixel_inputs(self, example: Example) -> dict[str, Tensor]:
        base = self._model.base
        count = sum(name.startswith("tile.") for name in self._stored)
        pixels = [self._stored[f"tile.{index}"] for index in range(count)]
        tiles = normalized_pixels(pixels, self._binding.family.processor, base.device)
        images = Images([tile.to(base.dtype) for tile in tiles], example.image_sizes)
        return self._binding.pixel_inputs(images)

    def _run_layer(
        self,
        depth: int,
        forward: Callable[..., Tensor],
        hidden_states: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """Stands in for the frozen layer whose output has this depth."""
        name = f"depth.{depth}"
        if not self._is_recording:
            # Nothing reads the output of a layer that is not stored, so any tensor will do.
            return self._stored.get(name, hidden_states).to(hidden_states)
        output = forward(hidden_states, *args, **kwargs)
        if depth in self._stored_depths:
            # This halves the disk space, and rounds less than serving's 8 bits do.
            self._stored[name] = output.to("cpu", torch.bfloat16).contiguous()
        if depth == self._depth:
            raise _PastFrozenLayersError
        return output
