"""Scores converted PDFs against their text layers, and against olmOCR-Bench's checks."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from PIL.Image import Image

import lorgnette
from benchmarks import checks, engines
from benchmarks.job import Job, Run
from benchmarks.pages import open_file, save_pngs
from benchmarks.scoring import word_scores
from benchmarks.tables import number, table
from lorgnette.core.errors import InputError
from lorgnette.documents import DEFAULT_MODEL
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.sources.selection import Selection
from lorgnette.documents.sources.source import open_source
from lorgnette.system.cores import usable_cores


class PageKey(NamedTuple):
    path: Path
    number: int


@dataclass(frozen=True)
class Output:
    doctags: str = ""
    markdown: str = ""
    problems: tuple[str, ...] = ()


Outputs = Mapping[PageKey, Output]


class CheckResult(NamedTuple):
    check: checks.Check
    passed: dict[str, bool]  # by the name of the engine


def find_files(inputs: Sequence[Path]) -> list[Path]:
    files = []
    for path in inputs:
        if path.is_dir():
            files += sorted(path.rglob("*.[pP][dD][fF]"))
        else:
            files.append(path)
    return list(dict.fromkeys(file.absolute() for file in files))


def read_text_layers(files: Sequence[Path]) -> dict[PageKey, str]:
    """A file or a page that cannot be read is reported and left out."""
    text_layers = {}
    with PdfReader() as pdfs:
        loader = PageLoader(pdfs)
        for path in files:
            source = open_source(path, Selection(), pdfs)
            if source.error is not None:
                print(f"Not read: {path}: {source.error}")
            for page in source.pages:
                try:
                    text_layers[PageKey(path, page)] = loader.text_layer(source, page).text
                except InputError as error:
                    print(f"Not read: {path}:{page}: {error}")
    return text_layers


def run_lorgnette(keys: Sequence[PageKey], model: str) -> Outputs:
    outputs = dict.fromkeys(keys, Output(problems=("not converted",)))
    files = list(dict.fromkeys(key.path for key in keys))
    for page in lorgnette.convert(files, model=model, headers=False):
        if page.number is None:
            print(f"Not read: {page.source}: {'; '.join(page.problems)}")
        else:
            key = PageKey(page.source, page.number)
            outputs[key] = Output(page.raw, page.markdown, page.problems)
    return outputs


def run_transformers(keys: Sequence[PageKey], model: str) -> Run:
    with tempfile.TemporaryDirectory() as scratch:
        pngs = save_pngs(_render(keys), Path(scratch))
        job = Job("transformers", model, pngs, usable_cores())
        return engines.run_in_new_process(job, Path(scratch, "run.json"))


def _render(keys: Sequence[PageKey]) -> Iterator[Image]:
    with PdfReader() as pdfs:
        loader = PageLoader(pdfs)
        for key in keys:
            yield loader.image(open_file(key.path, pdfs), key.number)


def through_docling_core(doctags: str) -> Output:
    """Makes Markdown of DocTags as a user of transformers would."""
    from docling_core.types.doc import DoclingDocument, DocTagsDocument

    try:
        pages = DocTagsDocument.from_doctags_and_image_pairs([doctags], None)
        markdown = DoclingDocument.load_from_doctags(pages).export_to_markdown()
    except Exception as error:  # Its parser raises errors of many types on malformed DocTags.
        return Output(doctags, problems=(f"docling-core raised {type(error).__name__}",))
    return Output(doctags, markdown)


def word_report(text_layers: Mapping[PageKey, str], outputs: Outputs, engine: str) -> str:
    rows = [[f"Words, {engine}", "Precision", "Recall", "F1", "Flags"]]
    all_scores = []
    for key, text_layer in text_layers.items():
        output = outputs[key]
        flags = list(output.problems)
        scores = word_scores(output.doctags, text_layer)
        if scores is None:
            flags.append("no text layer")
            cells = ["-", "-", "-"]
        else:
            all_scores.append(scores)
            cells = [number(score, 4) for score in scores]
        rows.append([f"{key.path.name}:{key.number}", *cells, "; ".join(flags)])
    if all_scores:
        means = [number(fmean(column), 4) for column in zip(*all_scores, strict=True)]
        rows.append([f"Mean of {len(all_scores)}", *means, ""])
    return table(rows)


def locate(check: checks.Check, keys: Sequence[PageKey]) -> PageKey:
    """Finds a check's page. A check names its PDF by the end of its path."""
    ending = check["pdf"].parts
    paths = {key.path for key in keys if key.path.parts[-len(ending) :] == ending}
    if len(paths) != 1:
        raise checks.CheckError(f"{check['pdf']} matches {len(paths) or 'none'} of the files read")
    key = PageKey(paths.pop(), check["page"])
    if key not in keys:
        raise checks.CheckError(f"{check['pdf']} has no page {check['page']}")
    return key


def run_check(
    check: checks.Check, keys: Sequence[PageKey], outputs_by_engine: Mapping[str, Outputs]
) -> CheckResult:
    if check.get("checked") == "rejected":
        raise checks.CheckError("rejected by its reviewer")
    key = locate(check, keys)
    passed = {}
    for engine, outputs in outputs_by_engine.items():
        passed[engine] = checks.passes(check, outputs[key].markdown)
    return CheckResult(check, passed)


def check_report(
    all_checks: Sequence[checks.Check],
    keys: Sequence[PageKey],
    outputs_by_engine: Mapping[str, Outputs],
) -> str:
    results = []
    not_run = []
    for check in all_checks:
        try:
            results.append(run_check(check, keys, outputs_by_engine))
        except checks.CheckError as error:
            not_run.append(f"Not run: {check['id']}: {error}")

    engine_names = list(outputs_by_engine)
    rows = [["Checks passed", *engine_names]]
    for check_type in sorted({result.check["type"] for result in results}):
        of_this_type = [result for result in results if result.check["type"] == check_type]
        rows.append(_count_row(check_type, of_this_type, engine_names))
    rows.append(_count_row("all", results, engine_names))
    if not_run:
        rows.append(["not run"] + [str(len(not_run))] * len(engine_names))

    lines = [table(rows), ""]
    for engine in engine_names:
        failed_ids = [str(result.check["id"]) for result in results if not result.passed[engine]]
        lines.append(f"{engine} fails: {', '.join(failed_ids) or 'none'}")
    return "\n".join([*lines, *not_run, "", checks.CAVEAT])


def _count_row(title: str, results: list[CheckResult], engine_names: list[str]) -> list[str]:
    row = [title]
    for engine in engine_names:
        passed = sum(result.passed[engine] for result in results)
        row.append(f"{passed} of {len(results)}")
    return row


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument(
        "inputs",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="PDFs, or folders that are searched for them",
    )
    parser.add_argument(
        "--checks", nargs="+", action="extend", default=[], type=Path, metavar="FILE.jsonl"
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    transformers_flags = parser.add_mutually_exclusive_group()
    transformers_flags.add_argument(
        "--transformers",
        action="store_true",
        help="also convert with transformers and docling-core, which is slow",
    )
    transformers_flags.add_argument(
        "--transformers-run",
        type=Path,
        metavar="SAVED.json",
        help="use a run of benchmarks.convert --save, on the same files in the same order",
    )
    return parser


def _read_saved_run(parser: argparse.ArgumentParser, path: Path, page_count: int) -> Run:
    try:
        run = Run.from_json(json.loads(path.read_text()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{path} is not a saved run ({error})")
    if len(run.answers) != page_count:
        parser.error(
            f"the saved run has {len(run.answers)} pages and the inputs {page_count}; "
            "name the same files"
        )
    return run


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        all_checks = [check for path in args.checks for check in checks.load(path)]
    except (OSError, checks.CheckError) as error:
        parser.error(str(error))
    text_layers = read_text_layers(find_files(args.inputs))
    keys = list(text_layers)
    if not keys:
        parser.error("found no page to convert")
    transformers_run = None
    if args.transformers_run:
        transformers_run = _read_saved_run(parser, args.transformers_run, len(keys))

    print(f"Converting {len(keys)} pages...", file=sys.stderr)
    outputs_by_engine = {"lorgnette": run_lorgnette(keys, args.model)}
    if args.transformers:
        transformers_run = run_transformers(keys, args.model)
    if transformers_run is not None:
        outputs = [through_docling_core(answer.text) for answer in transformers_run.answers]
        outputs_by_engine["transformers"] = dict(zip(keys, outputs, strict=True))

    for engine, outputs in outputs_by_engine.items():
        print(f"\n{word_report(text_layers, outputs, engine)}")
    if args.checks:
        print(f"\n{check_report(all_checks, keys, outputs_by_engine)}")


if __name__ == "__main__":
    main()
