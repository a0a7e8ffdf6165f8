"""The speed and memory of a 4-bit checkpoint, kept in 4 bits and widened to 8.

It writes a GPTQ checkpoint of a published shape with random weights, so that the peak of memory
includes reading real files. For the default shape that takes 10 GB of disk.
"""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks import dummy_models, shapes
from benchmarks.machine import cpu_name
from benchmarks.tables import table
from lorgnette.checkpoints.dummy import DummyTensors
from lorgnette.core.arithmetic import ceil_div
from lorgnette.core.engine_args import EngineArgs
from lorgnette.lora.sites import Site
from lorgnette.models.registry import open_family
from lorgnette.models.weights import list_sites

GROUP_SIZE = 128
_CODES_PER_WORD = 8
_CODE_DEVIATION = 6.5  # of one random code less another
_SITES_PER_FILE = 16
_OPTION_BY_TITLE = {"4 bits": "auto", "8 bits": "int8_balanced"}
_COLUMNS = ["Loading, s", "Prefill, s", shapes.DECODE_RATE, shapes.PEAK_MEMORY]


def write_checkpoint(name: str, folder: Path) -> None:
    """As in published checkpoints, only the decoder's layers are quantized.

    A tied head is stored as a second copy of the embeddings, as AutoGPTQ does it.
    """
    dummy_models.save(name, folder)
    family = open_family(EngineArgs(folder))
    sites = list(list_sites(family, DummyTensors()).by_name.values())
    weight_map = {}
    for first in range(0, len(sites), _SITES_PER_FILE):
        tensors = {}
        for site in sites[first : first + _SITES_PER_FILE]:
            tensors |= _stored_tensors(site, f"{family.decoder_name}.layers.")
        file_name = f"model-{first}.safetensors"
        save_file(tensors, folder / file_name)
        weight_map |= dict.fromkeys(tensors, file_name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "sym": False}
    config = dummy_models.CONFIGS[name] | {"quantization_config": scheme}
    (folder / "config.json").write_text(json.dumps(config))


def _stored_tensors(site: Site, quantized_prefix: str) -> dict[str, Tensor]:
    if site.kind == "parameter":
        return {site.name: site.read_weight()}
    if site.kind == "linear" and site.name.startswith(quantized_prefix):
        tensors = _random_gptq_tensors(*site.shape)
    else:
        tensors = {"weight": site.read_weight().clone()}
    if site.read_bias is not None:
        tensors["bias"] = site.read_bias()
    return {f"{site.name}.{key}": tensor for key, tensor in tensors.items()}


def _random_gptq_tensors(outputs: int, inputs: int) -> dict[str, Tensor]:
    groups = ceil_div(inputs, GROUP_SIZE)
    scale = 1 / (_CODE_DEVIATION * inputs**0.5)
    return {
        "qweight": _random_words(inputs // _CODES_PER_WORD, outputs),
        "qzeros": _random_words(groups, outputs // _CODES_PER_WORD),
        "scales": torch.full((groups, outputs), scale, dtype=torch.float16),
        "g_idx": torch.arange(inputs, dtype=torch.int32) // GROUP_SIZE,
    }


def _random_words(rows: int, columns: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, (rows, columns), dtype=torch.int32)


def _parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.four_bit", description=__doc__)
    parser.add_argument("--model", choices=dummy_models.CONFIGS, default="Ovis1.6-Gemma2-9B")
    parser.add_argument(
        "--size", nargs=2, type=int, default=(448, 448), metavar=("WIDTH", "HEIGHT")
    )
    parser.add_argument("--tokens", type=int, default=65)
    parser.add_argument("--rounds", type=int, default=2, help="how often the formats take turns")
    args = parser.parse_args(argv)
    if args.tokens < 2 or args.rounds < 1:
        parser.error("--tokens must be at least 2, and --rounds at least 1")
    return args


def _summary(rows: Sequence[shapes.Row]) -> shapes.Row:
    """Returns the best of each speed, and the highest peak of memory."""
    summary = {column: min(row[column] for row in rows) for column in _COLUMNS}
    for column in shapes.DECODE_RATE, shapes.PEAK_MEMORY:
        summary[column] = max(row[column] for row in rows)
    return summary


def main(argv: Sequence[str] | None = None) -> None:
    args = _parse_args(argv)
    rounds = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # On Linux a child starts with its parent's peak of memory, so this process must stay small.
        shapes.in_new_process(partial(write_checkpoint, args.model, folder))
        for _ in range(args.rounds):
            for title, quantization in _OPTION_BY_TITLE.items():
                measure = partial(
                    shapes.measure_folder, folder, args.size, args.tokens, quantization=quantization
                )
                inputs, row = shapes.in_new_process(measure)
                rounds[title].append(row)
                print(f"{title}: {row[shapes.DECODE_RATE]:.2f} tokens a second", file=sys.stderr)

    rows = {title: _summary(rounds[title]) for title in rounds}
    rows["Ratio"] = {column: rows["4 bits"][column] / rows["8 bits"][column] for column in _COLUMNS}
    cells = [[args.model, *_COLUMNS]]
    for title, row in rows.items():
        cells.append([title] + [f"{row[column]:.2f}" for column in _COLUMNS])
    print(f"{cpu_name()}. A prompt of {inputs.prompt_tokens} tokens. Speculation is off.\n")
    print(table(cells))


if __name__ == "__main__":
    main()
