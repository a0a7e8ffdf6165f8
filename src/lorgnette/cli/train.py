"""`lorgnette train`: from labelled documents to an adapter."""

import argparse
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lorgnette.cli.flags import add_command, add_options, given
from lorgnette.core.errors import InputError
from lorgnette.core.option import declared_options
from lorgnette.system.notices import show_notices
from lorgnette.training.options import TrainOptions

DATA_HELP = "JSON lines with file and answer, or a CSV with file and a column for each field."


def register(commands: "argparse._SubParsersAction[Any]") -> None:
    summary = "Train a LoRA adapter on labelled documents."
    parser = add_command(commands, "train", summary)
    parser.add_argument("data", type=Path, metavar="DATA", help=DATA_HELP)
    parser.add_argument(
        "--output",
        "-o",
        type=Path,
        required=True,
        metavar="ADAPTER",
        help="The folder to create. A run that was stopped goes on if it is started again.",
    )
    add_options(parser.add_argument, declared_options(TrainOptions), negatable=False)
    parser.set_defaults(run=run)


def run(namespace: argparse.Namespace) -> int:
    began = time.monotonic()
    options = TrainOptions(**given(namespace, declared_options(TrainOptions)))
    if find_spec("transformers") is None or find_spec("peft") is None:
        raise InputError(
            "Training needs transformers and PEFT. Install the extra lorgnette[train]: "
            'in a clone, pip install ".[train]".'
        )
    from lorgnette.training.job import train

    show_notices()
    train(namespace.data, namespace.output, options, began)
    return 0
