"""How a kernel's program finds its sequence, and that sequence's blocks in the KV cache.

A launch depends only on the shapes of its tensors, never on what they hold, so a CUDA graph can
replay it on other sequences. Each program therefore looks up for itself which sequence it serves.
Rows past the end of the last sequence are ignored.

The cache has the shape (keys or values, block, token, head, channel).
"""

import triton
import triton.language as tl

from lorgnette.core.prompt import BLOCK_SIZE

_KV_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
# A program searches this many sequences at a time for its own.
_SEARCH_WIDTH = tl.constexpr(128)


def count_programs(num_lanes: int, num_sequences: int, lanes_per_program: int) -> int:
    """Returns the first axis of the grid, for a kernel that calls `find_work`."""
    return num_lanes // lanes_per_program + num_sequences


@triton.jit
def find_work(starts, lengths, num_sequences, LANES_PER_ROW: tl.constexpr, LANES: tl.constexpr):
    """Finds the sequence that this program serves, and the program's place in it.

    A row has LANES_PER_ROW lanes, and a program takes LANES lanes of one sequence. Programs are
    numbered through the sequences in order, with one extra for each sequence to cover the rounding.

    Returns the sequence's index, its first row, its number of rows, the number of its tokens that
    come before those rows, and the program's first lane within the sequence.
    """
    program = tl.program_id(0)
    # The sequence is the last one whose first program is not after this one.
    sequence = -1
    for first_candidate in range(0, num_sequences, _SEARCH_WIDTH):
        candidates = first_candidate + tl.arange(0, _SEARCH_WIDTH)
        exists = candidates < num_sequences
        first_rows = tl.load(starts + candidates, mask=exists, other=0)
        first_programs = first_rows * LANES_PER_ROW // LANES + candidates
        has_begun = exists & (first_programs <= program)
        sequence += tl.sum(has_begun.to(tl.int32), 0)

    first_row = tl.load(starts + sequence)
    query_len = tl.load(starts + sequence + 1) - first_row
    first_lane = (program - sequence - first_row * LANES_PER_ROW // LANES) * LANES
    context_len = tl.load(lengths + sequence) - query_len
    return sequence, first_row, query_len, context_len, first_lane


@triton.jit
def cache_tokens(block_table, positions, mask):
    """Returns the places of these positions among all tokens of the cache (vLLM's slot mapping).

    They have 64 bits, because a large cache holds more than 2**31 values.
    """
    blocks = tl.load(block_table + positions // _KV_BLOCK_SIZE, mask=mask, other=0)
    return blocks.to(tl.int64) * _KV_BLOCK_SIZE + positions % _KV_BLOCK_SIZE
