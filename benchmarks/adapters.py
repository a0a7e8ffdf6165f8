"""The throughput of a batch with a different all-parts adapter for each request, over that of one with none."""

import argparse
import json
import math
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import torch
from safetensors.torch import save_file

from benchmarks.engines.lorgnette import page_request
from benchmarks.machine import cpu_name
from benchmarks.pages import load_pages
from benchmarks.tables import table
from lorgnette import EngineArgs
from lorgnette.documents import DEFAULT_MODEL
from lorgnette.runtime import Runtime

STAGES = ("encode", "prefill", "decode")


def save_adapter(runtime: Runtime, folder: Path, rank: int) -> Path:
    """Random factors on what PEFT calls all-linear: every linear layer but the head."""
    tensors = {}
    for site in runtime.engine.model.sites.by_name.values():
        if site.kind == "linear" and len(site.shape) == 2 and site.name != "lm_head":
            outputs, inputs = site.shape
            tensors[f"{site.name}.lora_A.weight"] = torch.randn(rank, inputs) / math.sqrt(inputs)
            tensors[f"{site.name}.lora_B.weight"] = torch.randn(outputs, rank) / 100
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adapters", description=__doc__)
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="PDFs or images, with a page for each request",
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument(
        "--tokens", type=int, default=900, help="written for each request (default: a typical page)"
    )
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    # No caches: they would let only the batch without adapters share its work.
    caches = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
    runtime = Runtime(EngineArgs(args.model, device="cpu", max_loras=args.requests, **caches))
    engine, plain = runtime.engine, []
    for index, page in enumerate(load_pages(args.files)[: args.requests]):
        request = page_request(runtime, str(index), page.image, args.tokens)
        plain.append(replace(request, params=replace(request.params, ignore_eos=True)))
    if len({request.prompt.images[0].key for request in plain}) < args.requests:
        parser.error(
            f"equal pages would be encoded once without adapters; give {args.requests} different ones"
        )
    seconds = {"none": Counter[str](), "one each": Counter[str]()}
    with tempfile.TemporaryDirectory() as scratch:
        adapted = [
            replace(each, adapters=(save_adapter(runtime, Path(scratch, each.id), args.rank),))
            for each in plain
        ]
        start = perf_counter()
        for request in adapted:
            engine.adapters.load(request.adapters)
        loading = (perf_counter() - start) / len(adapted)
        for name, batch in [("none", plain), ("one each", adapted)] * args.rounds:
            before, start = engine.metrics(), perf_counter()
            if any(len(output.outputs[0].token_ids) != args.tokens for output in engine.run(batch)):
                raise SystemExit("A request ended early.")
            seconds[name]["all"] += perf_counter() - start
            seconds[name].update(
                {s: engine.metrics()[f"{s}_seconds"] - before[f"{s}_seconds"] for s in STAGES}
            )
    print(
        f"{cpu_name()}. {args.model}. {engine.description}. Loading an adapter: {loading:.2f} s.\n"
    )
    none, each = seconds.values()
    rows = [
        [s, f"{none[s]:.1f}", f"{each[s]:.1f}", f"{none[s] / each[s]:.1%}"]
        for s in (*STAGES, "all")
    ]
    print(
        table([["Seconds", "No adapter", f"Rank {args.rank}, one each", "Throughput kept"], *rows])
    )


if __name__ == "__main__":
    main()
