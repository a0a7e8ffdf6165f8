"""`lorgnette eval`: how well a model and its adapters answer on labelled documents."""

import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lorgnette.cli.engine_flags import ENGINE_FLAGS, add_engine_flags
from lorgnette.cli.flags import add_command, add_options, given
from lorgnette.cli.train import DATA_HELP
from lorgnette.core.errors import InputError
from lorgnette.core.option import declared_options
from lorgnette.evaluation.options import EvalOptions
from lorgnette.extraction import DEFAULT_MODEL
from lorgnette.system.notices import printable


def register(commands: "argparse._SubParsersAction[Any]") -> None:
    summary = "Measure a model and its adapters on labelled documents."
    parser = add_command(commands, "eval", summary)
    # It is needed, but `_data_and_adapters` may find it among the words of --lora.
    parser.add_argument("data", nargs="?", default=None, metavar="DATA", help=DATA_HELP)
    parser.add_argument(
        "--lora",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="The folders or hub ids of adapters to compare with their base.",
    )
    add_options(parser.add_argument, declared_options(EvalOptions), negatable=False)
    add_engine_flags(parser, f"the adapters' base, or {DEFAULT_MODEL}")
    parser.set_defaults(run=run)


def run(namespace: argparse.Namespace) -> int:
    """Returns 1 if a row could not be answered. A wrong answer is a result, and no failure."""
    options = EvalOptions(**given(namespace, declared_options(EvalOptions)))
    data_path, adapters = _data_and_adapters(namespace.data, namespace.lora)
    # These import torch, which a mistyped option need not wait for.
    from lorgnette.cli.progress import ProgressBar
    from lorgnette.evaluation.job import Evaluation
    from lorgnette.evaluation.report import check_report_path, write_report

    report_path = Path(options.output)
    check_report_path(report_path)
    engine_options = given(namespace, ENGINE_FLAGS)
    with ExitStack() as stack:
        evaluation = Evaluation(data_path, adapters, options, engine_options, stack)
        total = evaluation.reply_count
        answered = 0
        failures = []
        batch_size = evaluation.frontend.args.max_num_seqs
        with ProgressBar("Asking", total, lambda: (answered, total - answered), batch_size) as bar:
            for reply in evaluation.run():
                answered += 1
                place = f"{reply.document.place}, {reply.candidate.name}"
                causes = reply.problems if reply.has_failed else []
                bar.advance(place, causes)
                failures += [f"{place}: {cause}" for cause in causes]
        results = evaluation.results()
        _print_table(results.caption, results.table)
        write_report(report_path, results, evaluation.loader)
    bar.say(f"The base is {results.model}. The misses are in {report_path}.")
    bar.list_problems(failures)
    return 1 if failures else 0


def _data_and_adapters(data: str | None, adapters: list[str]) -> tuple[Path, list[str]]:
    """In `--lora A DATA`, the parser takes DATA for an adapter. An adapter is never a file."""
    if data is not None:
        return Path(data), adapters
    if len(adapters) > 1 and Path(adapters[-1]).is_file():
        return Path(adapters[-1]), adapters[:-1]
    raise InputError("No file of labels was found. Write: lorgnette eval DATA --lora ADAPTER")


def _print_table(caption: str, table: list[list[str]]) -> None:
    rows = [list(map(printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(printable(caption))
    for row in rows:
        line = "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(line.rstrip(), flush=True)
