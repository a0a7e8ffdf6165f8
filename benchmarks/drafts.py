"""What drafts save when they are right, and cost when they are wrong."""

import random
from typing import Any

import torch

from benchmarks.engines.lorgnette import page_request
from benchmarks.engines.product import answer
from benchmarks.job import TRIALS, Answer
from benchmarks.pages import Page
from lorgnette import SamplingParams
from lorgnette.core.options import EngineArgs
from lorgnette.documents.reading import page_job
from lorgnette.runtime import Runtime

_COUNTS = {
    "steps": "decode_steps",
    "drafted": "spec_decode_num_draft_tokens",
    "accepted": "spec_decode_num_accepted_tokens",
}


def measure(
    model: str, page: Page, other: Page, threads: int, max_tokens: int | None
) -> dict[str, dict[str, Any]]:
    torch.set_num_threads(threads)
    off, on = (
        Runtime(EngineArgs(model=model, device="cpu", speculation=each)) for each in (False, True)
    )
    words = page.text_layer.split()
    cases = {
        "Speculation off": (off, ""),
        "Its text layer": (on, page.text_layer),
        "Scrambled": (on, " ".join(random.Random(0).sample(words, len(words)))),
        "Another page's": (on, other.text_layer),
        "No text layer": (on, ""),
    }
    for runtime in off, on:
        list(runtime.engine.run([page_request(runtime, "warm", page.image, 1)]))
    trials: dict[str, list[Answer]] = {name: [] for name in cases}
    counts = {}
    for name, (runtime, draft) in [*cases.items()] * TRIALS:
        job = page_job(runtime, page.image, SamplingParams(temperature=0, max_tokens=max_tokens))
        job.draft, before = draft, runtime.engine.metrics()
        trials[name] += map(answer, runtime.engine.run([job.request("timed")]))
        counts[name] = {
            label: runtime.engine.metrics()[key] - before[key] for label, key in _COUNTS.items()
        }
    wanted = trials["Speculation off"][0].token_ids
    return {
        name: {
            "seconds": min(trial.seconds for trial in found),
            "identical": all(trial.token_ids == wanted for trial in found),
            **counts[name],
        }
        for name, found in trials.items()
    }
