"""Turns a scheduler's step into tensors and runs the decoder on them."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from lorgnette.core.adapter import Adapter
from lorgnette.core.batch import Batch, Deepstack, Features, Pages, Routing
from lorgnette.core.prompt import BLOCK
from lorgnette.engine.scheduler import Step
from lorgnette.engine.sequence import Sequence
from lorgnette.layers.decoder import Decoder
from lorgnette.ops.interface import Ops

LOGIT_ROWS = 128  # at a time: a row of logits is far larger than a row of anything else
_CAPTURES = 4


class Runner:
    def __init__(self, decoder: Decoder, ops: Ops, blocks: int, context: int, *, eager: bool) -> None:
        config = decoder.config
        self._decoder, self._ops, self._eager = decoder, ops, eager
        self._caches = [ops.kv_cache(blocks, config.kv_heads, config.head_dim) for _ in decoder.layers]
        self._table_width = -(-context // BLOCK)
        # A table, because torch's cosine may differ in the last bit with an angle's place in the batch.
        angles = torch.outer(torch.arange(context).float(), config.frequencies)
        self._cos, self._sin = angles.cos(), angles.sin()
        self._captured = lru_cache(_CAPTURES)(self._capture)

    def run(self, step: Step) -> Iterator[tuple[Sequence, Tensor]]:
        """Computes the step, then gives the logits of each wanted position in order, valid until the next run."""
        starts = [0, *accumulate(chunk.rows for chunk in step)]
        wanted = [
            (chunk.sequence, first + position - chunk.start)
            for chunk, first in zip(step, starts, strict=False)
            for position in range(max(chunk.start, chunk.sequence.wanted), chunk.start + chunk.rows)
        ]
        images = list(_image_rows(step, starts))
        adapters = tuple(dict.fromkeys(chunk.sequence.adapter for chunk in step))
        if len(wanted) == starts[-1] <= LOGIT_ROWS and not images and not self._eager:
            batch, replay = self._captured(self._ops.captured_rows(starts[-1]), adapters)
            self._fill(batch, step, starts)
            return zip((sequence for sequence, _ in wanted), replay(starts[-1])[: starts[-1]], strict=True)

        deepstack = tuple((rows, features.deepstack) for rows, features in images)
        batch = self._empty_batch(starts[-1], len(step), adapters, deepstack)
        self._fill(batch, step, starts)
        for rows, features in images:
            batch.embeddings[rows] = features.embeddings
        return self._logits(self._decoder(batch, self._caches), batch.routing, wanted)

    def release(self) -> None:
        """Drops the captured steps, which keep their adapters alive."""
        self._captured.cache_clear()

    def _logits(
        self, hidden: Tensor, routing: Routing, wanted: list[tuple[Sequence, int]]
    ) -> Iterator[tuple[Sequence, Tensor]]:
        for first in range(0, len(wanted), LOGIT_ROWS):
            sequences, numbers = zip(*wanted[first : first + LOGIT_ROWS], strict=True)
            rows = torch.tensor(numbers)
            yield from zip(sequences, self._decoder.head(hidden[rows], routing.select(rows)), strict=True)

    def _capture(self, rows: int, adapters: tuple[Adapter, ...]) -> tuple[Batch, Callable[[int], Tensor]]:
        batch, decoder, caches = self._empty_batch(rows, rows, adapters), self._decoder, self._caches
        return batch, self._ops.capture(lambda: decoder.head(decoder(batch, caches), batch.routing))

    def _empty_batch(
        self, rows: int, sequences: int, adapters: tuple[Adapter, ...], deepstack: Deepstack = ()
    ) -> Batch:
        def indices(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32)

        cos, sin = self._cos.new_empty(2, rows, self._cos.shape[1])
        pages = Pages(indices(sequences + 1), indices(sequences), indices(sequences, self._table_width))
        routing = Routing(adapters, indices(rows))
        return Batch(cos.new_empty(rows, self._decoder.config.width), cos, sin, pages, routing, deepstack)

    def _fill(self, batch: Batch, step: Step, starts: list[int]) -> None:
        """Through numpy, whose calls are several times cheaper than torch's on arrays this small."""
        tokens = [token for chunk in step for token in (*chunk.sequence.tokens[chunk.start : chunk.end], *chunk.drafts)]
        positions = [position for chunk in step for position in range(chunk.start, chunk.start + chunk.rows)]
        pages, routing, rows = batch.pages, batch.routing, len(tokens)
        unused = len(pages.lengths) - len(step)  # a captured batch has room to spare, as empty sequences
        pages.starts.numpy()[:] = starts + [rows] * unused
        pages.lengths.numpy()[:] = [chunk.start + chunk.rows for chunk in step] + [0] * unused
        for table, chunk in zip(pages.tables.numpy(), step, strict=False):
            table[: len(chunk.sequence.blocks)] = chunk.sequence.blocks
        if routing.slots is not None and len(routing.adapters) > 1:
            slots = [routing.adapters.index(chunk.sequence.adapter) for chunk in step]
            routing.slots.numpy()[:rows] = np.repeat(slots, np.diff(starts))
            routing = Routing(routing.adapters, routing.slots[:rows])
        batch.cos.numpy()[:rows] = self._cos.numpy()[positions]
        batch.sin.numpy()[:rows] = self._sin.numpy()[positions]
        batch.embeddings.numpy()[:rows] = self._decoder.embed(torch.tensor(tokens), routing).numpy()


def _image_rows(step: Step, starts: list[int]) -> Iterator[tuple[Tensor, Features]]:
    """The rows of the batch that take features, by position: a placeholder that the model wrote is just a token."""
    for chunk, first_row in zip(step, starts, strict=False):
        for image, features in chunk.sequence.features.items():
            first, end = (bisect_left(image.plan.embedded, edge - image.offset) for edge in (chunk.start, chunk.end))
            if first < end:
                shift = image.offset - chunk.start + first_row
                yield torch.tensor(image.plan.embedded[first:end]) + shift, features[first:end]
