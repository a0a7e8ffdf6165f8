"""The quality gate: the default path against float32, fed float32's own output and then running free."""

import argparse
import gc
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch

from benchmarks import reference
from benchmarks.engines.lorgnette import answers, load, page_request
from benchmarks.job import Answer
from benchmarks.machine import cpu_name
from benchmarks.pages import Page, load_pages
from benchmarks.scoring import forced_failures, free_failures, word_f1
from benchmarks.tables import number, table
from lorgnette.core.request import Request
from lorgnette.documents import DEFAULT_MODEL
from lorgnette.runtime import Runtime


def requests(runtime: Runtime, pages: Sequence[Page]) -> list[Request]:
    return [page_request(runtime, str(index), page.image) for index, page in enumerate(pages)]


def record(path: Path, model: str, pages: Sequence[Page]) -> None:
    print("Running float32 for the reference...", file=sys.stderr)
    path.parent.mkdir(parents=True, exist_ok=True)
    runtime = load(model, "float32")
    batch = requests(runtime, pages)
    exact = answers(runtime, batch)
    logprobs = [
        reference.compress(runtime.engine.score(request.prompt, answer.token_ids))
        for request, answer in zip(batch, exact, strict=True)
    ]
    reference.write(path, reference.identity(model, pages), exact, logprobs)


def run_forced(
    runtime: Runtime, pages: Sequence[Page], exact: Sequence[Answer], path: Path
) -> list[str]:
    agreed, kls = [], []
    for index, (request, answer) in enumerate(zip(requests(runtime, pages), exact, strict=True)):
        if request.prompt.token_ids != answer.prompt_ids:
            raise SystemExit(
                f"{path} was made with another prompt. Delete it, or name another file."
            )
        logits = runtime.engine.score(request.prompt, answer.token_ids)
        agreed.append((logits.argmax(-1) == torch.tensor(answer.token_ids)).double())
        kls.append(reference.divergence(reference.read_logprobs(path, index), logits))
    agreed.append(torch.cat(agreed))
    kls.append(torch.cat(kls))
    rows = [
        [name, str(len(kl)), f"{same.mean():.2%}", f"{kl.mean():.5f}"]
        for name, same, kl in zip([*(page.name for page in pages), "All"], agreed, kls, strict=True)
    ]
    print(
        table([["Fed float32's output", "Tokens", "Top token agrees", "Mean KL"], *rows]),
        end="\n\n",
        flush=True,
    )
    return forced_failures(float(agreed[-1].mean()), float(kls[-1].mean()))


def run_free(runtime: Runtime, pages: Sequence[Page], exact: Sequence[Answer]) -> list[str]:
    rows, losses = [], []
    for page, theirs, ours in zip(
        pages, exact, answers(runtime, requests(runtime, pages)), strict=True
    ):
        wanted, found = word_f1(theirs.text, page.text_layer), word_f1(ours.text, page.text_layer)
        loss = None if wanted is None or found is None else wanted - found
        if loss is not None:
            losses.append((page.name, loss))
        rows.append(
            [
                page.name,
                str(len(ours.token_ids)),
                number(wanted, 4),
                number(found, 4),
                number(loss, 4),
            ]
        )
    rows.append(["Mean", "", "", "", number(fmean(loss for _, loss in losses), 4)])
    print(
        table([["Running free", "Tokens", "float32's word F1", "Word F1", "Loss"], *rows]),
        end="\n\n",
    )
    return free_failures(losses)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument(
        "files", nargs="+", type=Path, metavar="FILE", help="PDFs with a text layer"
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--device", default="auto", help="of the path under test; float32 runs on the CPU"
    )
    parser.add_argument("--dtype", default="auto")
    parser.add_argument(
        "--reference", type=Path, metavar="FILE", help="store the float32 run here, or reuse it"
    )
    parser.add_argument("--forced-only", action="store_true", help="skip the free run")
    args = parser.parse_args(argv)
    pages = load_pages(args.files)
    if not args.forced_only and all(word_f1("", page.text_layer) is None for page in pages):
        parser.error(
            "no page has a text layer to score the free run against; add one, or pass --forced-only"
        )
    with tempfile.TemporaryDirectory() as scratch:
        path = args.reference or Path(scratch, "reference.safetensors")
        if not path.exists():
            record(path, args.model, pages)
            gc.collect()  # the float32 model, before the next one loads
        exact = reference.read_answers(path, reference.identity(args.model, pages))
        runtime = load(args.model, args.dtype, args.device)
        print(f"{cpu_name()}. {args.model}. {runtime.engine.description}\n")
        failures = run_forced(runtime, pages, exact, path)
    if not args.forced_only:
        failures += run_free(runtime, pages, exact)
    passed = "Passed the forced half of the gate." if args.forced_only else "Passed the gate."
    print("\n".join(f"Failed: {failure}." for failure in failures) or passed)
    return 1 if failures else 0


if __name__ == "__main__":
    raise SystemExit(main())
