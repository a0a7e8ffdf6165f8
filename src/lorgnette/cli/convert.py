"""`lorgnette convert`: PDFs and images to Markdown."""

import argparse
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorgnette.cli.flags import add_options
from lorgnette.cluster import RayOptions
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.option import Option, declared_options
from lorgnette.documents import DEFAULT_MODEL
from lorgnette.documents.options import ENGINE_DEFAULTS, ConvertOptions, engine_args

# The engine's options that are flags of this command. `convert()` in Python takes all of them.
_ENGINE_FLAGS = (
    "model",
    "revision",
    "dtype",
    "quantization",
    "device",
    "gpu_memory_utilization",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "max_num_seqs",
    "speculation",
)


def register(commands: "argparse._SubParsersAction[Any]") -> None:
    summary = "Convert PDFs and images to Markdown."
    parser = commands.add_parser(
        "convert", help=summary, description=summary, argument_default=argparse.SUPPRESS
    )
    parser.add_argument(
        "inputs", nargs="+", type=Path, metavar="PATH", help="A PDF, an image, or a folder of them."
    )
    add_options(parser.add_argument, declared_options(ConvertOptions), negatable=False)
    engine = parser.add_argument_group("engine")
    add_options(engine.add_argument, _engine_options(), negatable=False)
    engine.add_argument("--lora", metavar="PATH", help="A LoRA adapter's folder or hub id.")
    ray = parser.add_argument_group("Ray")
    add_options(ray.add_argument, declared_options(RayOptions), negatable=False)
    parser.set_defaults(run=run, model=DEFAULT_MODEL, lora=None)


def _engine_options() -> dict[str, Option]:
    """Their declarations, with the defaults that a conversion has."""
    declared = declared_options(EngineArgs)
    defaults = ENGINE_DEFAULTS | {"model": DEFAULT_MODEL}
    return {
        name: replace(declared[name], default=defaults.get(name, declared[name].default))
        for name in _ENGINE_FLAGS
    }


def run(namespace: argparse.Namespace) -> int:
    from lorgnette.cli.report import ProgressReport
    from lorgnette.conversion import create_conversion

    def given(names: Iterable[str]) -> dict[str, Any]:
        return {name: getattr(namespace, name) for name in names if name in namespace}

    options = ConvertOptions(**given(declared_options(ConvertOptions)))
    args = engine_args(lora=namespace.lora, **given(_ENGINE_FLAGS))
    ray_options = RayOptions(**given(declared_options(RayOptions)))
    stdout = sys.stdout
    with (
        redirect_stdout(sys.stderr),  # Ray prints its news, such as a worker's death.
        create_conversion(namespace.inputs, options, args, ray_options) as conversion,
        ProgressReport(conversion, args.max_num_seqs) as report,
    ):

        def show(content: bytes) -> None:
            with report.paused():
                stdout.buffer.write(content)
                stdout.buffer.flush()

        for page in conversion.pages(show):
            report.add(page)
    report.summarize(options.output)
    return 1 if report.problems else 0
