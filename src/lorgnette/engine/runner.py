"""Turns a scheduler's step into tensors and runs the decoder on them."""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from lorgnette.core.adapter import NO_ADAPTER, Adapter
from lorgnette.core.batch import DeepstackImage, Features, Routing
from lorgnette.engine.parallel.leader import Leader
from lorgnette.engine.scheduler import Chunk, Step
from lorgnette.engine.stage import BatchAdapters, BatchLayout, Stage
from lorgnette.layers.decoder import Decoder

LOGIT_ROWS = 128  # at a time: a row of logits is far larger than a row of anything else

Logits = tuple[list[tuple[Chunk, int]], Tensor]  # each row's chunk and position, and the rows


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        layers: Stage | Leader,
        device: torch.device,
        slots: int,
        *,
        eager: bool,
    ) -> None:
        """`slots` is the most adapters in a step, the base model's lack of one included."""
        self._decoder, self._layers, self._device, self._slots, self._eager = (
            decoder,
            layers,
            device,
            slots,
            eager,
        )
        self._mixed: BatchAdapters = ()
        self._used: set[Adapter] = set()

    def run(self, step: Step) -> Iterator[Logits]:
        """Computes the step, then gives the logits of each wanted position in order, valid until the next run."""
        starts = [0, *accumulate(chunk.rows for chunk in step)]
        wanted = [
            (chunk, position, first + position - chunk.start)
            for chunk, first in zip(step, starts, strict=False)
            for position in range(max(chunk.start, chunk.sequence.wanted), chunk.start + chunk.rows)
        ]
        images = [(rows.to(self._device), features) for rows, features in _image_rows(step, starts)]
        adapters = self._adapters(step)
        decoding = len(wanted) == starts[-1] <= LOGIT_ROWS and not images
        layout = _layout(step, starts, adapters, replayed=decoding and not self._eager)
        routing = Routing(
            adapters, torch.from_numpy(layout.slots).to(self._device) if len(adapters) > 1 else None
        )
        tokens = [
            token
            for chunk in step
            for token in (*chunk.sequence.tokens[chunk.start : chunk.end], *chunk.drafts)
        ]
        x = self._decoder.embed(torch.tensor(tokens), routing)
        for rows, features in images:
            x[rows] = features.embeddings
        deepstack = [DeepstackImage(rows, features.deepstack) for rows, features in images]
        hidden = self._layers.run(layout, adapters, x, deepstack)
        return self._logits(hidden, routing, wanted)

    def keep_only(self, adapters: Collection[Adapter | None]) -> None:
        """Lets go of all others."""
        if gone := self._used.difference(adapters, [NO_ADAPTER]):
            self._used -= gone
            self._mixed = tuple(adapter for adapter in self._mixed if adapter not in gone)
            self._layers.drop_adapters(gone)

    def _adapters(self, step: Step) -> BatchAdapters:
        """Mixed steps keep one list for as long as it serves, since a capture is made for a list."""
        needed = tuple(dict.fromkeys(chunk.sequence.adapter for chunk in step))
        self._used.update(needed)
        if len(needed) == 1:
            return needed
        if not set(needed).issubset(self._mixed):
            self._mixed = tuple(dict.fromkeys((*needed, *self._mixed)))[: self._slots]
        return self._mixed

    def _logits(
        self, hidden: Tensor, routing: Routing, wanted: list[tuple[Chunk, int, int]]
    ) -> Iterator[Logits]:
        for first in range(0, len(wanted), LOGIT_ROWS):
            some = wanted[first : first + LOGIT_ROWS]
            rows = (
                slice(None)
                if len(some) == len(hidden)
                else torch.tensor([row for *_, row in some]).to(self._device)
            )
            yield (
                [each[:2] for each in some],
                self._decoder.head(hidden[rows], routing.select(rows)),
            )


def _layout(
    step: Step, starts: list[int], adapters: BatchAdapters, *, replayed: bool
) -> BatchLayout:
    tables = np.zeros((len(step), max(len(chunk.sequence.blocks) for chunk in step)), np.int32)
    for table, chunk in zip(tables, step, strict=True):
        table[: len(chunk.sequence.blocks)] = chunk.sequence.blocks
    lengths = [chunk.start + chunk.rows for chunk in step]
    positions = [
        position for chunk in step for position in range(chunk.start, chunk.start + chunk.rows)
    ]
    slots = np.repeat(
        [adapters.index(chunk.sequence.adapter) for chunk in step], [chunk.rows for chunk in step]
    )
    indices = partial(np.asarray, dtype=np.int32)
    return BatchLayout(
        indices(starts), indices(lengths), tables, indices(positions), indices(slots), replayed
    )


def _image_rows(step: Step, starts: list[int]) -> Iterator[tuple[Tensor, Features]]:
    """The rows of the batch that take features, by position: a placeholder that the model wrote is just a token."""
    for chunk, first_row in zip(step, starts, strict=False):
        for image, features in chunk.sequence.features.items():
            first, end = (
                bisect_left(image.plan.embedded, edge - image.offset)
                for edge in (chunk.start, chunk.end)
            )
            if first < end:
                shift = image.offset - chunk.start + first_row
                yield torch.tensor(image.plan.embedded[first:end]) + shift, features[first:end]
