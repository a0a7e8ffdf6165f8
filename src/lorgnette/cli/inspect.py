"""`lorgnette inspect`: a model's modules, and what an adapter does to them."""

import argparse
import re
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lorgnette.lora.binding import Findings
    from lorgnette.lora.peft import SavedModule


def register(commands: "argparse._SubParsersAction[Any]") -> None:
    summary = "List the modules that an adapter can target, or check an adapter against a model."
    parser = commands.add_parser("inspect", help=summary, description=summary)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--lora", metavar="PATH", help="an adapter's folder or hub id")
    parser.add_argument("--revision", help="the model's branch, tag or commit on the hub")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from lorgnette.core.errors import CheckpointError, InputError
    from lorgnette.core.options import EngineArgs
    from lorgnette.inputs.adapters import AdapterChooser
    from lorgnette.lora.binding import Binding
    from lorgnette.lora.peft import PeftFolder
    from lorgnette.lora.sites import PARTS
    from lorgnette.models.registry import load_model, open_family
    from lorgnette.ops.native import Native

    options = EngineArgs(args.model, revision=args.revision)
    family = open_family(options)
    folder = None if args.lora is None else AdapterChooser(family, options).folder(args.lora)
    sites = load_model(family, Native()).sites
    if not folder:
        print(
            "Give PEFT's target_modules the last words of these names, or a regular expression over whole ones."
        )
        for part in PARTS:
            found = [
                site
                for site in sites.by_name.values()
                if site.part == part and site.kind in ("linear", "table")
            ]
            targets = dict.fromkeys(map(family.target_name, found))
            _section(part, _grouped(filter(None, targets)))
        return 0
    binding = Binding(sites, options.max_lora_rank)
    try:
        for _ in binding.add(PeftFolder(folder)):
            pass
    except (InputError, CheckpointError) as error:
        binding.findings.problems.append(str(error))
    _report(binding.findings)
    return 1 if binding.findings.problems else 0


def _report(findings: "Findings") -> None:
    for part, modules in findings.modules.items():
        size = sum(
            tensor.nbytes for module in modules.values() for tensor in module.tensors.values()
        )
        lines = _grouped(f"{module.path}: {_form(module)}" for module in modules.values())
        _section(f"{part}: {len(modules)} modules, {size / 1e6:.2f} MB", lines)
    if findings.unused:
        _section("never run, so without effect", _grouped(findings.unused))
    if findings.problems:
        _section("refused", findings.problems)
    print(
        "\nThe adapter would be refused." if findings.problems else "\nThe adapter can be served."
    )


def _form(module: "SavedModule") -> str:
    words = {
        "magnitude": "DoRA",
        "up_bias": "LoRA bias",
        "weight": "whole weight",
        "bias": "bias",
        "rows": "some rows",
    }
    rank = [f"rank {len(module.tensors['down'])}"] if "down" in module.tensors else []
    return ", ".join(rank + [word for role, word in words.items() if role in module.tensors])


def _grouped(lines: Iterable[str]) -> list[str]:
    """Lines that differ only in a layer's number, once."""
    counts = Counter(
        re.sub(r"(layers?|blocks|projectors)\.\d+\.", r"\1.N.", line) for line in lines
    )
    return [f"{line} (x{count})" if ".N." in line else line for line, count in counts.items()]


def _section(title: str, lines: list[str]) -> None:
    print("\n  ".join([f"\n{title.capitalize().replace(' mb', ' MB')}", *(lines or ["none"])]))
