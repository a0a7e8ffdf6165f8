"""The float32 run that the quality gate compares with, as a safetensors file."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.job import Answer
from benchmarks.pages import Page
from lorgnette.core.hashing import digest, integers

VERSION = "1"
ROWS = 128  # compared at once; a row is as long as the vocabulary


def identity(model: str, pages: Sequence[Page]) -> dict[str, str]:
    pixels = digest(*(digest(integers(page.image.size), page.image.tobytes()) for page in pages))
    return {"version": VERSION, "model": model, "pages": pixels.hex()}


def compress(logits: Tensor) -> Tensor:
    """float16 is finest near 0, where the log-probabilities that matter lie."""
    return logits.log_softmax(-1).half()


def write(
    path: Path, about: dict[str, str], answers: Sequence[Answer], logprobs: Sequence[Tensor]
) -> None:
    """The greedy tokens are float32's top tokens, so rounding the log-probabilities cannot blur those."""
    tensors = {f"logprobs.{index}": rows for index, rows in enumerate(logprobs)}
    partial = path.with_name(f"{path.name}.partial")
    save_file(
        tensors, partial, about | {"answers": json.dumps([vars(answer) for answer in answers])}
    )
    partial.replace(path)


def read_answers(path: Path, about: dict[str, str]) -> list[Answer]:
    try:
        with safe_open(path, "pt") as file:
            stored = file.metadata() or {}
    except SafetensorError as error:
        raise SystemExit(f"{path} is not a reference ({error}). Name another file.") from None
    if stale := [key for key in about if stored.get(key) != about[key]]:
        raise SystemExit(
            f"{path} differs from this run in its {' and '.join(stale)}. Delete it, or name another file."
        )
    return [Answer(**fields) for fields in json.loads(stored["answers"])]


def read_logprobs(path: Path, index: int) -> Tensor:
    with safe_open(path, "pt") as file:
        logprobs: Tensor = file.get_tensor(f"logprobs.{index}")
    return logprobs


def divergence(logprobs: Tensor, logits: Tensor) -> Tensor:
    """KL(reference || ours) for each row. Normalizing again leaves only a second-order trace of float16."""
    rows = []
    for stored, ours in zip(logprobs.split(ROWS), logits.split(ROWS), strict=True):
        p, q = stored.double().log_softmax(-1), ours.double().log_softmax(-1)
        rows.append((p.exp() * (p - q)).sum(-1))
    return torch.cat(rows)
