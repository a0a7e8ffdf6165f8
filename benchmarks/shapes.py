"""Each family at its published shape with random weights: time to first token, decoding speed and memory."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks import dummy_models
from benchmarks.machine import cpu_name, peak_bytes
from benchmarks.tables import table

PEERS = ["LightOnOCR-1B", "H2OVL-Mississippi-800M"]  # those that are compared with transformers


def measure(name: str, size: tuple[int, int], tokens: int) -> dict[str, Any]:
    from lorgnette import LLM, SamplingParams

    pixels = np.random.default_rng(0).integers(
        0, 256, (size[1], size[0], 3), dtype=np.uint8
    )  # no two tiles alike
    content = [{"type": "image_pil", "image_pil": pixels}, {"type": "text", "text": "Read it."}]
    with tempfile.TemporaryDirectory() as folder:
        start = perf_counter()
        # Random weights loop, which drafts would exploit.
        llm = LLM(
            dummy_models.save(name, Path(folder)),
            device="cpu",
            load_format="dummy",
            speculation=False,
        )
        loading = perf_counter() - start
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        (output,) = llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
    if output.outputs[0].finish_reason != "length":
        raise SystemExit(f"{name} ended with {output.outputs[0].finish_reason}.")
    times, counts = output.metrics, llm._runtime.engine.metrics()
    (image,) = llm._runtime.chat_request(
        "", [{"role": "user", "content": content}], params
    ).prompt.images
    return {
        "inputs": [
            [tile.pixels.shape[:2] for tile in image.tiles],
            len(image.plan.embedded),
            len(output.prompt_token_ids),
        ],
        "Tiles": len(image.tiles),
        "Prompt tokens": len(output.prompt_token_ids),
        "Loading, s": loading,
        "First token, s": times.first_token_time - times.arrival_time,
        "Encoding, s": counts["encode_seconds"],
        "Prefill, s": counts["prefill_seconds"],
        "Tokens a second": (tokens - 1) / (times.finished_time - times.first_token_time),
        "Peak memory, GB": peak_bytes() / 1e9,
    }


def measure_apart(
    name: str, *arguments: Any, module: str = "shapes", **named: Any
) -> dict[str, Any]:
    """In a process of its own, so that the peak memory is this model's."""
    script = f"import json, benchmarks.{module} as s; print(json.dumps(s.measure({name!r}, *{arguments}, **{named})))"
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        check=True,
    )
    return dict(json.loads(result.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shapes", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=dummy_models.CONFIGS)
    parser.add_argument(
        "--size", nargs=2, type=int, default=(448, 448), metavar=("WIDTH", "HEIGHT")
    )
    parser.add_argument("--tokens", type=int, default=17)
    parser.add_argument(
        "--transformers",
        action="store_true",
        help=f"beside it in float32, for {' and '.join(PEERS)}",
    )
    args = parser.parse_args()
    names = args.models or (PEERS if args.transformers else list(dummy_models.CONFIGS))
    if args.transformers and not set(names) <= set(PEERS):
        parser.error(f"--transformers is for {' and '.join(PEERS)}")
    if args.tokens < 2:
        parser.error("--tokens must be at least 2")
    results = {}
    for name in names:
        results[name] = ours = measure_apart(name, tuple(args.size), args.tokens)
        inputs = ours.pop("inputs")
        if args.transformers:
            results[f"{name} in transformers"] = theirs = measure_apart(
                name, *inputs, args.tokens, module="shapes_peer"
            )
            results[f"{name}, times as fast"] = {
                "First token, s": theirs["First token, s"] / ours["First token, s"],
                "Tokens a second": ours["Tokens a second"] / theirs["Tokens a second"],
            }
    columns = list(results[names[0]])
    rows = [
        [name, *(f"{row[key]:.1f}".removesuffix(".0") if key in row else "" for key in columns)]
        for name, row in results.items()
    ]
    print(f"{cpu_name()}. One image of {args.size[0]} by {args.size[1]}.\n")
    print(table([["Shape", *columns], *rows]))


if __name__ == "__main__":
    main()
