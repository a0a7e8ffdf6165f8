"""What drafts save when they are right, and what they cost when they are wrong."""

import random
from typing import NamedTuple

import torch

from benchmarks.job import TRIALS, Answer
from benchmarks.page_requests import answer_all, build_request
from benchmarks.pages import Page
from benchmarks.results import DraftCase
from lorgnette.core.engine_args import EngineArgs
from lorgnette.inputs.frontend import Frontend
from lorgnette.runtime import Runtime

_BASELINE = "Speculation off"


class _Case(NamedTuple):
    runtime: Runtime
    draft: str


class _Trial(NamedTuple):
    answer: Answer
    counts: dict[str, float]  # what it added to each of the engine's metrics


def measure(
    model: str, page: Page, other_page: Page, threads: int, max_tokens: int | None
) -> dict[str, DraftCase]:
    torch.set_num_threads(threads)
    plain = Runtime(Frontend(EngineArgs(model, device="cpu", speculation=False)))
    speculating = Runtime(Frontend(EngineArgs(model, device="cpu", speculation=True)))
    words = page.text_layer.split()
    scrambled_words = random.Random(0).sample(words, len(words))
    cases = {
        _BASELINE: _Case(plain, ""),
        "Its text layer": _Case(speculating, page.text_layer),
        "Scrambled": _Case(speculating, " ".join(scrambled_words)),
        "Another page's": _Case(speculating, other_page.text_layer),
        "No text layer": _Case(speculating, ""),
    }
    # This fills the caches, so that no trial has to encode the page.
    for runtime in (plain, speculating):
        _run_trial(_Case(runtime, ""), page, max_tokens=1)

    # The cases take turns, so that a slow spell of the machine falls on all of them.
    trials: dict[str, list[_Trial]] = {name: [] for name in cases}
    for _ in range(TRIALS):
        for name, case in cases.items():
            trials[name].append(_run_trial(case, page, max_tokens))
    expected_ids = trials[_BASELINE][0].answer.token_ids
    return {name: _summarize(trials[name], expected_ids) for name in cases}


def _run_trial(case: _Case, page: Page, max_tokens: int | None) -> _Trial:
    runtime = case.runtime
    request = build_request(
        runtime, "trial", page.image, max_tokens=max_tokens, expected_text=case.draft
    )
    before = runtime.engine.metrics()
    (answer,) = answer_all(runtime, [request])
    after = runtime.engine.metrics()
    return _Trial(answer, {name: after[name] - before[name] for name in before})


def _summarize(trials: list[_Trial], expected_ids: list[int]) -> DraftCase:
    counts = trials[-1].counts
    return DraftCase(
        seconds=min(trial.answer.seconds for trial in trials),
        identical=all(trial.answer.token_ids == expected_ids for trial in trials),
        steps=counts["decode_steps"],
        drafted=counts["spec_decode_num_draft_tokens"],
        accepted=counts["spec_decode_num_accepted_tokens"],
    )
