"""The float32 run that the quality gate compares with, as a safetensors file."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.job import Answer
from benchmarks.pages import Page
from lorgnette.core.hashing import digest, integers

VERSION = "1"
# A row is as long as the vocabulary, so only this many are held in float64 at once.
_ROWS_AT_ONCE = 128


def identity(model: str, pages: Sequence[Page], max_tokens: int | None = None) -> dict[str, str]:
    """Returns what a stored run must have in common with this one to serve as its reference."""
    page_digests = [digest(integers(page.image.size), page.image.tobytes()) for page in pages]
    return {
        "version": VERSION,
        "model": model,
        "pages": digest(*page_digests).hex(),
        "max_tokens": str(max_tokens or ""),
    }


def compress(logits: Tensor) -> Tensor:
    """Returns logprobs in float16, which is finest near 0, where those that matter lie."""
    return logits.log_softmax(-1).half()


def write(
    path: Path, run_identity: dict[str, str], answers: Sequence[Answer], logprobs: Sequence[Tensor]
) -> None:
    """The answers hold float32's top tokens, so rounding the logprobs cannot change those."""
    tensors = {f"logprobs.{index}": rows for index, rows in enumerate(logprobs)}
    metadata = run_identity | {"answers": json.dumps([asdict(answer) for answer in answers])}
    unfinished = path.with_name(f"{path.name}.partial")
    save_file(tensors, unfinished, metadata)
    unfinished.replace(path)


def read_answers(path: Path, run_identity: dict[str, str]) -> list[Answer]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise SystemExit(f"{path} is not a reference ({error}). Name another file.") from None
    differing = [key for key, value in run_identity.items() if metadata.get(key, "") != value]
    if differing:
        raise SystemExit(
            f"{path} differs from this run in its {' and '.join(differing)}. "
            "Delete it, or name another file."
        )
    return [Answer(**fields) for fields in json.loads(metadata["answers"])]


def read_logprobs(path: Path, page_index: int) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(f"logprobs.{page_index}")


def divergence(stored_logprobs: Tensor, logits: Tensor) -> Tensor:
    """Returns KL(reference || ours) for each row.

    The stored logprobs are normalized again, which removes the first-order error of their rounding.
    """
    divergences = []
    for start in range(0, len(logits), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        exact = stored_logprobs[rows].double().log_softmax(-1)
        ours = logits[rows].double().log_softmax(-1)
        divergences.append((exact.exp() * (exact - ours)).sum(-1))
    return torch.cat(divergences)
