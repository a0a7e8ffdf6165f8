"""Inputs that several tests of the native ops share."""

from itertools import accumulate

import torch

from lorgnette.core.batch import BlockTables
from lorgnette.core.prompt import BLOCK_SIZE
from lorgnette.ops.interface import NumberFormat


def plain_projection(ops, weight, number_format=NumberFormat.CAREFUL):
    return ops.projection(ops.matrix([weight], number_format=number_format))


def indices(values):
    return torch.tensor(values, dtype=torch.int32)


class PagedSequences:
    """Sequences scattered over a cache that first held NaN, as a failed request would leave it."""

    BLOCKS_PER_SEQUENCE = 20

    def __init__(self, lengths, heads, kv_heads, dim, cap=0.0, window=0):
        self.lengths = lengths
        self.kv_heads = kv_heads
        self.dim = dim
        self.cap = cap
        self.window = window
        self.q = [torch.randn(length, heads * dim) * 2 for length in lengths]
        self.k = [torch.randn(length, kv_heads * dim) for length in lengths]
        self.v = [torch.randn(length, kv_heads * dim) for length in lengths]
        blocks = torch.randperm(len(lengths) * self.BLOCKS_PER_SEQUENCE)
        self.tables = blocks.int().view(len(lengths), -1)

    def run(self, ops, chunk_size, sequences=None):
        """Returns the outputs of `sequences`, or of all, computed `chunk_size` tokens at a time."""
        if sequences is None:
            sequences = range(len(self.lengths))
        cache = self._poisoned_cache(ops)
        outputs = {sequence: [] for sequence in sequences}
        for first in range(0, max(self.lengths[sequence] for sequence in sequences), chunk_size):
            running = [sequence for sequence in sequences if self.lengths[sequence] > first]
            chunks = self._step(ops, cache, running, slice(first, first + chunk_size))
            for sequence, chunk in zip(running, chunks, strict=True):
                outputs[sequence].append(chunk)
        return torch.cat([torch.cat(chunks) for chunks in outputs.values()])

    def _step(self, ops, cache, sequences, tokens):
        """Computes these tokens of these sequences in one batch, and splits the result again."""
        counts = [len(self.q[sequence][tokens]) for sequence in sequences]
        q = torch.cat([self.q[sequence][tokens] for sequence in sequences])
        k = torch.cat([self.k[sequence][tokens] for sequence in sequences])
        v = torch.cat([self.v[sequence][tokens] for sequence in sequences])
        starts = indices([0, *accumulate(counts)])
        lengths = indices(counts) + tokens.start
        block_tables = BlockTables(starts, lengths, self.tables[sequences])
        scale = self.dim**-0.5
        out = ops.paged_attention(q, k, v, cache, block_tables, scale, self.cap, self.window)
        return out.split(counts)

    def _poisoned_cache(self, ops):
        cache = ops.kv_cache(self.tables.numel(), self.kv_heads, self.dim)
        tokens = self.BLOCKS_PER_SEQUENCE * BLOCK_SIZE
        nans = torch.full((tokens, self.kv_heads * self.dim), torch.nan)
        for table in self.tables:
            block_tables = BlockTables(indices([0, tokens]), indices([tokens]), table[None])
            ops.paged_attention(nans, nans, nans, cache, block_tables, scale=1, cap=0, window=1)
        return cache
