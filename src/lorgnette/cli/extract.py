"""`lorgnette extract`: the fields of PDFs and images, as JSON lines or CSV."""

import argparse
import sys
import time
from functools import partial
from typing import Any

from lorgnette.cli.engine_flags import ENGINE_FLAGS, add_engine_flags
from lorgnette.cli.flags import add_command, add_inputs, add_options, given
from lorgnette.core.option import declared_options
from lorgnette.extraction import DEFAULT_MODEL
from lorgnette.extraction.options import ExtractOptions


def register(commands: "argparse._SubParsersAction[Any]") -> None:
    summary = "Extract the fields of a schema from PDFs and images."
    parser = add_command(commands, "extract", summary)
    add_inputs(parser)
    add_options(parser.add_argument, declared_options(ExtractOptions), negatable=False)
    add_engine_flags(parser, f"the adapter's base, or {DEFAULT_MODEL}")
    parser.set_defaults(run=run)


def run(namespace: argparse.Namespace) -> int:
    began = time.perf_counter()
    options = ExtractOptions(**given(namespace, declared_options(ExtractOptions)))
    # These import torch, which a mistyped option need not wait for.
    from lorgnette.cli.progress import ProgressBar
    from lorgnette.extraction.job import ExtractionJob

    problems = []
    clean = 0
    with ExtractionJob(namespace.inputs, options, given(namespace, ENGINE_FLAGS)) as job:
        transcripts = job.transcripts
        bar = ProgressBar(
            "Reading documents",
            len(job.sources),
            lambda: (transcripts.read, transcripts.unread),
            job.frontend.args.max_num_seqs,
        )
        # Bad files are named at once, while stopping to mend a typo costs nothing.
        for source in job.sources:
            if source.error is not None:
                bar.say(f"lorgnette: {source.path}: {source.error}")
        with bar:
            for extraction in job.run(partial(bar.show, sys.stdout)):
                bar.advance(str(extraction.source), extraction.problems)
                problems += [f"{extraction.source}: {each}" for each in extraction.problems]
                clean += not extraction.problems

    total = len(job.sources)
    summary = f"Extracted {clean} of {total} {'document' if total == 1 else 'documents'}"
    summary += " without a problem"
    if job.has_written:
        summary += f" into {options.output_file}"
    summary += f" in {time.perf_counter() - began:.1f} s"
    if job.computed_on:
        summary += f" on the {job.computed_on}"
    if transcripts.resumed:
        summary += f". An earlier run had given {transcripts.resumed} of the answers"
    bar.say(f"{summary}.")
    bar.list_problems(problems)
    return 1 if problems else 0
