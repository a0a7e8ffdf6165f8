"""Scores converted PDFs against their text layers and against olmOCR-Bench checks, beside transformers if asked."""

import argparse
import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import lorgnette
from benchmarks import checks
from benchmarks.convert import measure
from benchmarks.job import Job, Run
from benchmarks.scoring import plain_text, words
from benchmarks.tables import number, table
from lorgnette.core.errors import InputError
from lorgnette.documents import DEFAULT_MODEL
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.sources.selection import Selection
from lorgnette.documents.sources.source import open_source
from lorgnette.system.cores import usable_cores

Key = tuple[Path, int]


@dataclass(frozen=True)
class Output:
    doctags: str = ""
    markdown: str = ""
    problems: tuple[str, ...] = ()


Sides = Mapping[str, Mapping[Key, Output]]


def text_layers(inputs: Sequence[Path]) -> dict[Key, str]:
    files = [
        file
        for path in inputs
        for file in (sorted(path.rglob("*.[pP][dD][fF]")) if path.is_dir() else [path])
    ]
    layers = {}
    with PdfReader() as pdfs:
        for path in dict.fromkeys(file.absolute() for file in files):
            source = open_source(path, Selection(), pdfs)
            if source.problem:
                print(f"Not read: {path}: {source.problem}")
            for page in source.pages:
                try:
                    layers[path, page] = pdfs.text(path, page - 1) if source.is_pdf else ""
                except InputError as error:
                    print(f"Not read: {path}:{page}: {error}")
    return layers


def ours(keys: Sequence[Key], model: str) -> dict[Key, Output]:
    outputs = dict.fromkeys(keys, Output(problems=("not converted",)))
    for page in lorgnette.convert(
        list(dict.fromkeys(path for path, _ in keys)), model=model, headers=False
    ):
        if page.number is None:
            print(f"Not read: {page.source}: {'; '.join(page.problems)}")
        else:
            outputs[page.source, page.number] = Output(page.raw, page.markdown, page.problems)
    return outputs


def run_peer(keys: Sequence[Key], model: str) -> Run:
    with tempfile.TemporaryDirectory() as scratch, PdfReader() as pdfs:
        images = [f"{scratch}/{index}.png" for index in range(len(keys))]
        for (path, page), image in zip(keys, images, strict=True):
            open_source(path, Selection(), pdfs).image(page, pdfs).save(image, compress_level=1)
        return measure(
            Job("transformers", model, images, usable_cores(), None, [], 1),
            Path(scratch, "run.json"),
        )


def through_docling(doctags: str) -> Output:
    from docling_core.types.doc import DoclingDocument, DocTagsDocument

    try:
        document = DoclingDocument.load_from_doctags(
            DocTagsDocument.from_doctags_and_image_pairs([doctags], None)
        )
        return Output(doctags, document.export_to_markdown())
    except Exception as error:  # its parser raises all kinds on malformed DocTags
        return Output(doctags, problems=(f"docling-core raised {type(error).__name__}",))


def word_scores(doctags: str, text_layer: str) -> tuple[float, float, float] | None:
    found, wanted = words(plain_text(doctags)), words(text_layer)
    if not wanted:
        return None
    right = (found & wanted).total()
    return (
        right / max(found.total(), 1),
        right / wanted.total(),
        2 * right / (found.total() + wanted.total()),
    )


def word_report(layers: Mapping[Key, str], outputs: Mapping[Key, Output], side: str) -> str:
    rows, known = [[f"Words, {side}", "Precision", "Recall", "F1", "Flags"]], []
    for (path, page), layer in layers.items():
        output = outputs[path, page]
        if scores := word_scores(output.doctags, layer):
            known.append(scores)
        flags = "; ".join([*output.problems, *([] if scores else ["no text layer"])])
        rows.append(
            [f"{path.name}:{page}", *(number(score, 4) for score in scores or [None] * 3), flags]
        )
    if known:
        rows.append(
            [
                f"Mean of {len(known)}",
                *(number(fmean(column), 4) for column in zip(*known, strict=True)),
                "",
            ]
        )
    return table(rows)


def locate(check: checks.Check, keys: Sequence[Key]) -> Key:
    """A check names its PDF by the end of its path."""
    parts = check["pdf"].parts
    paths = {path for path, _ in keys if path.parts[-len(parts) :] == parts}
    if len(paths) != 1:
        raise checks.CheckError(f"{check['pdf']} matches {len(paths) or 'none'} of the files read")
    if (key := (paths.pop(), check["page"])) not in keys:
        raise checks.CheckError(f"{check['pdf']} has no page {check['page']}")
    return key


def check_report(wanted: Sequence[checks.Check], keys: Sequence[Key], sides: Sides) -> str:
    results, skipped = [], []
    for check in wanted:
        try:
            if check.get("checked") == "rejected":
                raise checks.CheckError("rejected by its reviewer")
            key = locate(check, keys)
            results.append(
                (
                    check,
                    {
                        side: checks.passes(check, pages[key].markdown)
                        for side, pages in sides.items()
                    },
                )
            )
        except checks.CheckError as error:
            skipped.append(f"Not run: {check['id']}: {error}")
    rows = [["Checks passed", *sides]]
    for kind in [*sorted({check["type"] for check, _ in results}), "all"]:
        group = [passed for check, passed in results if kind in (check["type"], "all")]
        rows.append(
            [kind, *(f"{sum(passed[side] for passed in group)} of {len(group)}" for side in sides)]
        )
    if skipped:
        rows.append(["not run", *[str(len(skipped))] * len(sides)])
    failed = {
        side: [str(check["id"]) for check, passed in results if not passed[side]] for side in sides
    }
    lines = [f"{side} fails: {', '.join(ids) or 'none'}" for side, ids in failed.items()]
    return "\n".join([table(rows), "", *lines, *skipped, "", checks.CAVEAT])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="PDFs, or folders that are searched for them",
    )
    add("--checks", nargs="+", action="extend", default=[], type=Path, metavar="FILE.jsonl")
    add("--model", default=DEFAULT_MODEL)
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--transformers",
        action="store_true",
        help="also convert with transformers and docling-core, which is slow",
    )
    add(
        "--transformers-run",
        type=Path,
        metavar="SAVED.json",
        help="from benchmarks.convert --save, same files in order",
    )
    args = parser.parse_args()
    try:
        wanted = [check for path in args.checks for check in checks.load(path)]
    except (OSError, checks.CheckError) as error:
        parser.error(str(error))
    try:
        peer = args.transformers_run and Run.from_json(
            json.loads(args.transformers_run.read_text())
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{args.transformers_run} is not a saved run ({error})")
    layers = text_layers(args.inputs)
    if not (keys := list(layers)):
        parser.error("found no page to convert")
    if peer and len(peer.answers) != len(keys):
        parser.error(
            f"the saved run has {len(peer.answers)} pages and the inputs {len(keys)}; name the same files"
        )

    print(f"Converting {len(keys)} pages...", file=sys.stderr)
    sides = {"lorgnette": ours(keys, args.model)}
    if peer := run_peer(keys, args.model) if args.transformers else peer:
        sides["transformers"] = {
            key: through_docling(a.text) for key, a in zip(keys, peer.answers, strict=True)
        }
    for side, outputs in sides.items():
        print(f"\n{word_report(layers, outputs, side)}")
    if args.checks:
        print(f"\n{check_report(wanted, keys, sides)}")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
