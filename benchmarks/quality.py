"""The quality gate, which compares the default path with float32.

The forced half feeds float32's own answers to the default path and compares the logits. The free
half lets it write its own answers and compares the word F1.
"""

import argparse
import gc
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from benchmarks import reference
from benchmarks.job import Answer
from benchmarks.machine import cpu_name
from benchmarks.page_requests import answer_all, build_request, load_runtime
from benchmarks.pages import Page, load_pages
from benchmarks.scoring import PageLoss, forced_failures, free_failures, word_f1, words
from benchmarks.tables import number, table
from lorgnette.core.request import Request
from lorgnette.documents import DEFAULT_MODEL
from lorgnette.runtime import Runtime


def build_requests(
    runtime: Runtime, pages: Sequence[Page], max_tokens: int | None = None
) -> list[Request]:
    return [
        build_request(runtime, str(index), page.image, max_tokens=max_tokens)
        for index, page in enumerate(pages)
    ]


def record_reference(path: Path, model: str, pages: Sequence[Page], max_tokens: int | None) -> None:
    print("Running float32 for the reference...", file=sys.stderr)
    path.parent.mkdir(parents=True, exist_ok=True)
    runtime = load_runtime(model, "float32")
    requests = build_requests(runtime, pages, max_tokens)
    answers = answer_all(runtime, requests)
    logprobs = []
    for request, answer in zip(requests, answers, strict=True):
        logits = runtime.engine.score(request.prompt, answer.token_ids)
        logprobs.append(reference.compress(logits))
    reference.write(path, reference.identity(model, pages, max_tokens), answers, logprobs)


def run_forced(
    runtime: Runtime, pages: Sequence[Page], exact_answers: Sequence[Answer], path: Path
) -> list[str]:
    """Prints the forced half's table, and returns its failures."""
    rows = [["Fed float32's output", "Tokens", "Top token agrees", "Mean KL"]]
    # Each of these gets a tensor for each page, with a value for each token.
    agreements = []
    divergences = []
    for index, request in enumerate(build_requests(runtime, pages)):
        exact = exact_answers[index]
        if request.prompt.token_ids != exact.prompt_ids:
            raise SystemExit(
                f"{path} was made with another prompt. Delete it, or name another file."
            )
        logits = runtime.engine.score(request.prompt, exact.token_ids)
        agreement = (logits.argmax(-1) == torch.tensor(exact.token_ids)).double()
        divergence = reference.divergence(reference.read_logprobs(path, index), logits)
        rows.append(_forced_row(pages[index].name, agreement, divergence))
        agreements.append(agreement)
        divergences.append(divergence)

    agreement = torch.cat(agreements)
    divergence = torch.cat(divergences)
    rows.append(_forced_row("All", agreement, divergence))
    print(f"{table(rows)}\n", flush=True)
    return forced_failures(float(agreement.mean()), float(divergence.mean()))


def _forced_row(name: str, agreement: Tensor, divergence: Tensor) -> list[str]:
    return [name, str(len(divergence)), f"{agreement.mean():.2%}", f"{divergence.mean():.5f}"]


def run_free(
    runtime: Runtime, pages: Sequence[Page], exact_answers: Sequence[Answer], max_tokens: int | None
) -> list[str]:
    """Prints the free half's table, and returns its failures."""
    rows = [["Running free", "Tokens", "float32's word F1", "Word F1", "Loss"]]
    losses = []
    answers = answer_all(runtime, build_requests(runtime, pages, max_tokens))
    for page, exact, answer in zip(pages, exact_answers, answers, strict=True):
        exact_f1 = word_f1(exact.text, page.text_layer)
        f1 = word_f1(answer.text, page.text_layer)
        loss = None
        if f1 is not None:
            loss = exact_f1 - f1
            losses.append(PageLoss(page.name, loss))
        tokens = str(len(answer.token_ids))
        rows.append([page.name, tokens, number(exact_f1, 4), number(f1, 4), number(loss, 4)])
    mean_loss = fmean(page.loss for page in losses)
    rows.append(["Mean", "", "", "", number(mean_loss, 4)])
    print(f"{table(rows)}\n")
    return free_failures(losses)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument(
        "files", nargs="+", type=Path, metavar="FILE", help="PDFs with a text layer"
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--device", default="auto", help="of the path under test; float32 runs on the CPU"
    )
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization", default="auto", help="of the path under test")
    parser.add_argument(
        "--max-tokens", type=int, help="cut each answer there, for a model that tends to loop"
    )
    parser.add_argument(
        "--reference", type=Path, metavar="FILE", help="store the float32 run here, or reuse it"
    )
    parser.add_argument("--forced-only", action="store_true", help="skip the free run")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if the gate is failed."""
    parser = _parser()
    args = parser.parse_args(argv)
    pages = load_pages(args.files)
    if not args.forced_only and not any(words(page.text_layer) for page in pages):
        parser.error(
            "no page has a text layer to score the free run against; add one, or pass --forced-only"
        )

    with tempfile.TemporaryDirectory() as scratch:
        path = args.reference or Path(scratch, "reference.safetensors")
        if not path.exists():
            record_reference(path, args.model, pages, args.max_tokens)
            gc.collect()  # This frees the float32 model before the next one loads.
        run_identity = reference.identity(args.model, pages, args.max_tokens)
        exact_answers = reference.read_answers(path, run_identity)
        runtime = load_runtime(args.model, args.dtype, args.device, args.quantization)
        print(f"{cpu_name()}. {args.model}. {runtime.engine.description}\n")
        failures = run_forced(runtime, pages, exact_answers, path)
    if not args.forced_only:
        failures += run_free(runtime, pages, exact_answers, args.max_tokens)

    for failure in failures:
        print(f"Failed: {failure}.")
    if failures:
        return 1
    print("Passed the forced half of the gate." if args.forced_only else "Passed the gate.")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
