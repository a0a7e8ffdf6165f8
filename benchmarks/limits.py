"""The machine's peak rates, and the least time that each stage's work could take at them.

A multiply and its add count as two operations. The decoder's attention is taken to run at the
float32 rate, and every other product at the 8-bit rate.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.job import Run

if TYPE_CHECKING:
    from lorgnette.models.idefics3 import Idefics3

# "int8" and "float32" are operations a second, and "memory" is bytes a second.
Peaks = dict[str, float]

_KV_BYTES = 2  # for each number in the KV cache


def measure_peaks(threads: int) -> Peaks:
    """Builds and runs peaks.cpp. The result is empty if that cannot be done here."""
    source = Path(__file__).with_name("peaks.cpp")
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "peaks")
        compile_command = ["c++", "-O2", "-fopenmp", "-march=native", source, "-o", program]
        try:
            subprocess.run(compile_command, check=True)
            output = subprocess.check_output([program], env=environment)
        except (OSError, subprocess.CalledProcessError):
            print(
                "The machine's peaks are left out: they need AVX2 and a compiler with OpenMP.",
                file=sys.stderr,
            )
            return {}
    return json.loads(output)


def model_sizes(family: "Idefics3") -> dict[str, float]:
    """Returns the sizes that determine how much work the model does."""
    tower = family.tower
    patches = tower.patches_per_side**2
    # These count the multiplies for one patch, in units of the tower's width.
    block_projections = 4 * tower.hidden_size + 2 * tower.intermediate_size
    block_attention = 2 * patches
    patch_embedding = 3 * tower.patch_size**2
    connector = family.decoder.hidden_size
    per_patch = (
        tower.num_layers * (block_projections + block_attention) + patch_embedding + connector
    )

    decoder = family.decoder
    query_width = decoder.num_heads * decoder.head_dim
    key_width = decoder.num_kv_heads * decoder.head_dim
    layer_weights = decoder.hidden_size * (
        2 * query_width + 2 * key_width + 3 * decoder.intermediate_size
    )
    return {
        "tile_operations": 2 * patches * tower.hidden_size * per_patch,
        "layer_weights": decoder.num_layers * layer_weights,
        "head_weights": decoder.vocab_size * decoder.hidden_size,
        # One token attends to another with two products, by its key and by its value.
        "key_operations": 2 * 2 * decoder.num_layers * query_width,
        "key_bytes": 2 * _KV_BYTES * decoder.num_layers * key_width,  # a token's keys and values
    }


def shares(run: Run, peaks: Peaks) -> dict[str, float]:
    """Returns each stage's least possible time, divided by the time that it took."""
    least_seconds = {
        "encode": _least_encode_seconds(run, peaks),
        "prefill": _least_prefill_seconds(run, peaks),
        "decode": _least_decode_seconds(run, peaks),
    }
    return {
        stage: least_seconds[stage] / seconds
        for stage, seconds in run.stages.items()
        if seconds > 0
    }


def _least_encode_seconds(run: Run, peaks: Peaks) -> float:
    encoded_tiles = run.counts["mm_cache_queries"] - run.counts["mm_cache_hits"]
    return encoded_tiles * run.counts["tile_operations"] / peaks["int8"]


def _least_prefill_seconds(run: Run, peaks: Peaks) -> float:
    rows = 0
    attending_pairs = 0.0
    for answer in run.passes:
        rows += answer.prompt_tokens - answer.cached_tokens
        attending_pairs += (answer.prompt_tokens**2 - answer.cached_tokens**2) / 2
    matmul_seconds = 2 * rows * run.counts["layer_weights"] / peaks["int8"]
    attention_seconds = attending_pairs * run.counts["key_operations"] / peaks["float32"]
    return matmul_seconds + attention_seconds


def _least_decode_seconds(run: Run, peaks: Peaks) -> float:
    """Decoding waits either for memory or for the multipliers, whichever takes longer."""
    counts = run.counts
    tokens = 0
    summed_context = 0.0
    for answer in run.passes:
        decoded = len(answer.token_ids) - 1  # Prefill gives the first token.
        tokens += decoded
        summed_context += decoded * (answer.prompt_tokens + decoded / 2)
    mean_context = summed_context / max(1, tokens)
    # A sequence takes part in one step for each of its tokens that was not an accepted draft.
    sequence_steps = tokens - counts["spec_decode_num_accepted_tokens"]
    weights = counts["layer_weights"] + counts["head_weights"]

    # A step reads the 8-bit weights once, and each sequence's KV cache once for all of its rows.
    weight_bytes = counts["decode_steps"] * weights
    kv_bytes = sequence_steps * mean_context * counts["key_bytes"]
    memory_seconds = (weight_bytes + kv_bytes) / peaks["memory"]

    rows = sequence_steps + counts["spec_decode_num_draft_tokens"]
    matmul_seconds = 2 * rows * weights / peaks["int8"]
    attention_seconds = rows * mean_context * counts["key_operations"] / peaks["float32"]
    return max(memory_seconds, matmul_seconds + attention_seconds)
