"""`lorgnette convert`: PDFs and images to Markdown."""

import argparse
import sys
from contextlib import redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import Any

from lorgnette.cli.flags import add_options
from lorgnette.cluster import Cluster, RayOptions
from lorgnette.core.option import declared_options
from lorgnette.documents import BATCH_PAGES, DEFAULT_MODEL

_ENGINE = (
    "revision", "dtype", "device", "gpu_memory_utilization", "tensor_parallel_size", "pipeline_parallel_size",
    "max_num_seqs", "speculation",
)  # fmt: skip


def register(commands: "argparse._SubParsersAction[Any]") -> None:
    summary = "Convert PDFs and images to Markdown."
    parser = commands.add_parser("convert", help=summary, description=summary)
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="a PDF, an image, or a folder to search",
    )
    add(
        "-o",
        "--output",
        type=Path,
        metavar="DIR",
        help="write a file for each, and resume there (default: print)",
    )
    add(
        "--format",
        default="md",
        choices=["md", "json", "html", "text", "doctags"],
        help="default: md",
    )
    add("--pages", default="1-", help="pages of each file, like 1-3,7,10- (default: all)")
    add("--password", default="", help="for the PDFs that are locked")
    add("--headers", action="store_true", help="keep running headers and footers")
    add("--page-markers", action="store_true", help="mark where each page starts")
    add("--pictures", action="store_true", help="save pictures beside the output, and link them")
    add("--model", default=DEFAULT_MODEL, help="a hub id or a folder (default: %(default)s)")
    add("--revision", help="the model's branch, tag or commit on the hub")
    add("--lora", metavar="PATH", help="a LoRA adapter's folder or hub id")
    add(
        "--prompt", default="", help="what to ask of each page, in place of the model's own request"
    )
    add(
        "--dtype",
        default="auto",
        help="auto is fast, float32 exact; the others need a GPU",
    )
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add(
        "--gpu-memory-utilization",
        type=float,
        metavar="X",
        help="the share of a GPU's memory to fill (default: 0.9)",
    )
    add(
        "--tensor-parallel-size",
        "-tp",
        type=int,
        default=1,
        metavar="N",
        help="split each layer between N devices",
    )
    add(
        "--pipeline-parallel-size",
        "-pp",
        type=int,
        default=1,
        metavar="N",
        help="split the layers into N stages",
    )
    add(
        "--max-num-seqs",
        type=int,
        default=BATCH_PAGES,
        metavar="N",
        help="pages read at once (default: %(default)s)",
    )
    add("--no-speculation", dest="speculation", action="store_false", help="draft no tokens")
    add_options(add, declared_options(RayOptions), negatable=False)
    parser.set_defaults(run=run, ray=False)


def run(args: argparse.Namespace) -> int:
    from lorgnette.cli.report import Report
    from lorgnette.documents.job import Conversion, Options, engine_args

    options = Options(**{each.name: getattr(args, each.name) for each in fields(Options)})
    engine = engine_args(args.model, args.lora, **{name: getattr(args, name) for name in _ENGINE})
    cluster, stdout = (
        Cluster.of(RayOptions(args.ray, args.replicas), engine, "ray.data"),
        sys.stdout,
    )
    with (
        redirect_stdout(sys.stderr),  # Ray prints its news, such as a worker's death
        Conversion(args.inputs, options, engine, cluster.spread if cluster else None) as conversion,
        Report(conversion.sources) as report,
    ):

        def show(content: bytes) -> None:
            with report.paused():
                stdout.buffer.write(content)
                stdout.buffer.flush()

        report.track(conversion.pages(show))
    report.summarize(conversion.description, conversion.resumed, args.output)
    return 1 if report.problems else 0
