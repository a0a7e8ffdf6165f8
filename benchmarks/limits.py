"""The machine's peak rates, and the least time that each stage's work could take at them."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.job import Run

Numbers = dict[str, float]


def peaks(threads: int) -> Numbers:
    """Empty where the probe cannot be built."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("peaks.cpp"), f"{folder}/peaks"
        try:
            subprocess.run(
                ["c++", "-O2", "-fopenmp", "-march=native", source, "-o", program], check=True
            )
            return dict(
                json.loads(
                    subprocess.check_output(
                        program, env=os.environ | {"OMP_NUM_THREADS": str(threads)}
                    )
                )
            )
        except (OSError, subprocess.CalledProcessError):
            print(
                "The machine's peaks are left out: they need AVX2 and a compiler with OpenMP.",
                file=sys.stderr,
            )
            return {}


def work(family: Any) -> Numbers:
    """The sizes that set an Idefics3 model's work. A multiply and its add are two operations."""
    tower, decoder = family.tower, family.decoder
    patches, queries, keys = (
        tower.side**2,
        decoder.heads * decoder.head_dim,
        decoder.kv_heads * decoder.head_dim,
    )
    block = 4 * tower.width + 2 * tower.mlp_width + 2 * patches
    return {
        "tile_operations": 2
        * patches
        * tower.width
        * (tower.layers * block + 3 * tower.patch**2 + decoder.width),
        "layer_weights": decoder.layers
        * decoder.width
        * (2 * queries + 2 * keys + 3 * decoder.mlp_width),
        "head_weights": decoder.vocab_size * decoder.width,
        "key_operations": 4 * decoder.layers * queries,
        "key_bytes": 4 * decoder.layers * keys,
    }


def shares(run: Run, peak: Numbers) -> Numbers:
    """The decoder's attention counts at the float32 rate, and every other product at the 8-bit one."""
    counts = run.counts
    tiles = counts["mm_cache_queries"] - counts["mm_cache_hits"]
    rows = sum(answer.prompt_tokens - answer.cached_tokens for answer in run.answers)
    pairs = sum(answer.prompt_tokens**2 - answer.cached_tokens**2 for answer in run.answers) / 2
    least = {
        "encode": tiles * counts["tile_operations"] / peak["int8"],
        "prefill": 2 * rows * counts["layer_weights"] / peak["int8"]
        + pairs * counts["key_operations"] / peak["float32"],
        "decode": _least_decoding(run, peak),
    }
    return {stage: least[stage] / seconds for stage, seconds in run.stages.items() if seconds}


def _least_decoding(run: Run, peak: Numbers) -> float:
    """A step reads the weights once, and each request's keys once for all of its drafted rows."""
    counts, lengths = (
        run.counts,
        [(answer.prompt_tokens, len(answer.token_ids) - 1) for answer in run.answers],
    )
    tokens = sum(new for _, new in lengths)
    context = sum(new * (prompt + new / 2) for prompt, new in lengths) / max(1, tokens)
    turns = tokens - counts["spec_decode_num_accepted_tokens"]
    rows = turns + counts["spec_decode_num_draft_tokens"]
    weights = counts["layer_weights"] + counts["head_weights"]
    reading = (counts["decode_steps"] * weights + turns * context * counts["key_bytes"]) / peak[
        "memory"
    ]
    return max(
        reading,
        rows * (2 * weights / peak["int8"] + context * counts["key_operations"] / peak["float32"]),
    )
