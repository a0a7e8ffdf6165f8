"""The machine's peak rates, and the least time that each stage's work could take at them.

A multiply and its add count as two operations. Every product is taken to run at the 8-bit rate,
attention's too. The limit therefore holds whichever number format a kernel chooses, and a share
can only rise when its stage gets faster. `model_sizes` counts the work.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.job import Run

# "int8" and "float32" are operations a second, and "memory" is bytes a second.
Peaks = dict[str, float]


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


def shares(run: Run, peaks: Peaks) -> dict[str, float]:
    """Returns each stage's least possible time, divided by the time that it took."""
    least_seconds = {
        "encode": _least_encode_seconds,
        "prefill": _least_prefill_seconds,
        "decode": _least_decode_seconds,
    }
    return {
        stage: least_seconds[stage](run, peaks) / seconds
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
    matmul_operations = 2 * rows * run.counts["layer_weights"]
    attention_operations = attending_pairs * run.counts["key_operations"]
    return (matmul_operations + attention_operations) / peaks["int8"]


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
    matmul_operations = 2 * rows * weights
    attention_operations = rows * mean_context * counts["key_operations"]
    return max(memory_seconds, (matmul_operations + attention_operations) / peaks["int8"])
