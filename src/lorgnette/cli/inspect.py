"""`lorgnette inspect`: a model's modules, and what an adapter does to them.

The imports that need torch are inside the functions, so that `lorgnette --help` is quick.
"""

import argparse
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from lorgnette.system.notices import printable

if TYPE_CHECKING:
    from lorgnette.core.engine_args import EngineArgs
    from lorgnette.inputs.adapter_settings.report import SettingsReport
    from lorgnette.lora.matching import MatchReport
    from lorgnette.lora.peft import Role, SavedModule
    from lorgnette.lora.sites import Sites
    from lorgnette.models.family import Family

# How the report describes a module that has a tensor in one of these roles.
_ROLE_LABELS: "dict[Role, str]" = {
    "magnitude": "DoRA",
    "up_bias": "LoRA bias",
    "weight": "whole weight",
    "bias": "bias",
    "rows": "some rows",
}


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "List the modules that an adapter can target, or check an adapter against a model."
    parser = commands.add_parser("inspect", help=summary, description=summary)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--lora", metavar="PATH", help="an adapter's folder or hub id")
    parser.add_argument("--revision", help="the model's branch, tag or commit on the hub")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    """Prints the listing or the report. Returns 1 if the adapter would be refused, and else 0."""
    from lorgnette.core.engine_args import EngineArgs
    from lorgnette.inputs.adapters import AdapterChooser
    from lorgnette.models.registry import open_family
    from lorgnette.models.weights import list_sites

    engine_args = EngineArgs(args.model, revision=args.revision)
    family = open_family(engine_args)
    if family.scheme is not None:
        print(f"By its config, the checkpoint is {family.scheme.description}.")
    if args.lora is None:
        _print_targets(family, list_sites(family))
        return 0

    folder = AdapterChooser(family, engine_args).locate(args.lora)
    report = _match_adapter(folder, list_sites(family), engine_args.max_lora_rank)
    settings = _compare_settings(folder, family, engine_args, report)
    _print_report(report, settings)
    return 1 if report.problems else 0


def _print_targets(family: "Family", sites: "Sites") -> None:
    from lorgnette.lora.sites import LORA_KINDS, PARTS

    print(
        "Give PEFT's target_modules the last words of these names, "
        "or a regular expression over whole ones."
    )
    for part in PARTS:
        targets = []
        for site in sites.by_name.values():
            if site.part != part or site.kind not in LORA_KINDS:
                continue
            # PEFT has no name for a site that is a bare parameter in the checkpoint, and it has
            # one name for all the sites of a fused module.
            target = family.target_name(site)
            if target and target not in targets:
                targets.append(target)
        _print_section(part.capitalize(), _collapse_layers(targets))


def _match_adapter(folder: Path, sites: "Sites", max_rank: int) -> "MatchReport":
    from lorgnette.core.errors import CheckpointError, InputError
    from lorgnette.lora.matching import Matcher
    from lorgnette.lora.peft import PeftFolder

    matcher = Matcher(sites, max_rank)
    try:
        for _ in matcher.add(PeftFolder(folder)):
            pass
    except (InputError, CheckpointError) as error:
        matcher.report.problems.append(str(error))
    return matcher.report


def _compare_settings(
    folder: Path, family: "Family", args: "EngineArgs", report: "MatchReport"
) -> "SettingsReport | None":
    """Adds to `report` what is doubtful or refused. Returns None if the settings are refused."""
    from lorgnette.core.errors import CheckpointError, InputError
    from lorgnette.inputs.adapter_settings.reading import SettingsReader
    from lorgnette.lora.base_model import other_base_warning

    reader = SettingsReader(family, args)
    try:
        base = reader.other_base(folder)
        if base is not None:
            report.warnings.insert(0, other_base_warning(base, args.model))
        settings = reader.read(folder).report
        report.warnings += settings.warnings
        return settings
    except (InputError, CheckpointError) as error:
        if str(error) not in report.problems:  # Both readers meet a damaged config.
            report.problems.append(str(error))
        return None


def _print_report(report: "MatchReport", settings: "SettingsReport | None") -> None:
    for part, modules in report.modules.items():
        lines = []
        num_bytes = 0
        for module in modules.values():
            lines.append(f"{module.path}: {_describe(module)}")
            num_bytes += sum(tensor.nbytes for tensor in module.tensors.values())
        title = f"{part.capitalize()}: {len(modules)} modules, {num_bytes / 1e6:.2f} MB"
        _print_section(title, _collapse_layers(lines))
    if report.unused:
        _print_section("Never run, so without effect", _collapse_layers(report.unused))
    if settings is not None:
        _print_section("Its own settings, which differ from the model's", settings.applied)
    if report.warnings:
        _print_section("Warnings", report.warnings)
    if report.problems:
        _print_section("Refused", report.problems)
        print("\nThe adapter would be refused.")
    elif report.warnings:
        print("\nThe adapter would be served with a warning.")
    else:
        print("\nThe adapter can be served.")


def _describe(module: "SavedModule") -> str:
    """Says what an adapter holds for a module, such as "rank 8, DoRA"."""
    labels = []
    if "down" in module.tensors:
        labels.append(f"rank {len(module.tensors['down'])}")
    for role, label in _ROLE_LABELS.items():
        if role in module.tensors:
            labels.append(label)
    return ", ".join(labels)


def _collapse_layers(lines: Iterable[str]) -> list[str]:
    """Joins the lines that differ only in a layer's number into one, with N and their count."""
    layer_number = re.compile(r"(layers?|blocks|projectors)\.\d+\.")
    counts = Counter(layer_number.sub(r"\1.N.", line) for line in lines)
    collapsed = []
    for line, count in counts.items():
        if ".N." in line:
            line += f" (x{count})"
        collapsed.append(line)
    return collapsed


def _print_section(title: str, lines: list[str]) -> None:
    print(f"\n{title}")
    for line in lines or ["none"]:
        print(f"  {printable(line)}")
