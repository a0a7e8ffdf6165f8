"""Each family at its published shape with random weights: time to first token, decoding speed and memory."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks import stand_ins
from benchmarks.machine import cpu_name, peak_bytes
from benchmarks.tables import table


def measure(name: str, size: tuple[int, int], tokens: int) -> dict[str, float]:
    from lorgnette import LLM, SamplingParams

    pixels = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)  # no two tiles alike
    content = [{"type": "image_pil", "image_pil": pixels}, {"type": "text", "text": "Read it."}]
    with tempfile.TemporaryDirectory() as folder:
        start = perf_counter()
        llm = LLM(stand_ins.save(name, Path(folder)), load_format="dummy")
        loading = perf_counter() - start
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        (output,) = llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
    if output.outputs[0].finish_reason != "length":
        raise SystemExit(f"{name} ended with {output.outputs[0].finish_reason}.")
    times = output.metrics
    return {
        "Prompt tokens": len(output.prompt_token_ids),
        "Loading, s": loading,
        "First token, s": times.first_token_time - times.arrival_time,
        "Tokens a second": (tokens - 1) / (times.finished_time - times.first_token_time),
        "Peak memory, GB": peak_bytes() / 1e9,
    }


def measure_apart(name: str, size: tuple[int, int], tokens: int) -> dict[str, float]:
    """In a process of its own, so that the peak memory is this model's."""
    script = f"import json, benchmarks.shapes as s; print(json.dumps(s.measure({name!r}, {size}, {tokens})))"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True
    )
    return dict(json.loads(result.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shapes", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=stand_ins.CONFIGS, default=list(stand_ins.CONFIGS))
    parser.add_argument("--size", nargs=2, type=int, default=(448, 448), metavar=("WIDTH", "HEIGHT"))
    args = parser.parse_args()
    results = {name: measure_apart(name, tuple(args.size), 17) for name in args.models}
    rows = [[name, *(f"{value:.1f}".removesuffix(".0") for value in row.values())] for name, row in results.items()]
    print(f"{cpu_name()}. One image of {args.size[0]} by {args.size[1]}.\n")
    print(table([["Shape", *results[args.models[0]]], *rows]))


if __name__ == "__main__":
    main()
