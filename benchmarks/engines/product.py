"""lorgnette as its users get it: pages with their checks, retries and drafts, or one text request."""

from dataclasses import replace
from pathlib import Path
from time import perf_counter
from unittest.mock import patch

import torch
from lorgnette.documents.batch import transcribe

from benchmarks.engines.lorgnette import load
from benchmarks.job import PROMPT, TEXT, TEXT_CONTEXT, TEXT_TOKENS, TRIALS, Answer, Job, Run
from benchmarks.limits import work
from benchmarks.machine import peak_bytes
from lorgnette import LLM, SamplingParams
from lorgnette.core.outputs import RequestOutput
from lorgnette.core.request import Request
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.sources.selection import Selection
from lorgnette.documents.sources.source import open_source


def run(job: Job) -> Run:
    torch.set_num_threads(job.threads)
    return _text(job) if job.engine == "product-text" else _pages(job)


def answer(output: RequestOutput) -> Answer:
    choice, times = output.outputs[0], output.metrics
    if choice.finish_reason in ("error", "abort"):
        raise SystemExit(f"lorgnette's request ended with {choice.finish_reason}.")
    decoding, prompt = times.finished_time - times.first_token_time, len(output.prompt_token_ids)
    return Answer(
        prompt, None, list(choice.token_ids), choice.text, decoding, output.num_cached_tokens
    )


def _pages(job: Job) -> Run:
    start = perf_counter()
    runtime = load(job.model)
    engine, outputs = runtime.engine, []
    step, add = engine.step, engine.add

    def recorded() -> list[RequestOutput]:
        outputs.extend(finished := step())
        return finished

    def shortened(request: Request) -> None:
        add(
            replace(request, params=replace(request.params, max_tokens=job.max_tokens))
            if job.max_tokens
            else request
        )

    loaded = perf_counter()
    with PdfReader() as pdfs, patch.multiple(engine, step=recorded, add=shortened):
        sources = [open_source(Path(path), Selection(), pdfs) for path in job.images]
        tasks = [(source, number) for source in sources for number in source.pages]
        # A caller's own prompt turns off the retries, which every shortened page would get.
        found = dict(transcribe(runtime, tasks, pdfs, PROMPT if job.max_tokens else ""))
        seconds = perf_counter() - loaded
    flags = [
        f"{source.path.name}:{n} {problem}"
        for source, n in tasks
        for problem in found[source, n].problems
    ]
    if any(page.failed for page in found.values()):
        raise SystemExit("\n".join(flags))
    counts = engine.metrics() | work(runtime.frontend.family)
    stages = {stage: counts[f"{stage}_seconds"] for stage in ("encode", "prefill", "decode")}
    answers, pages = list(map(answer, outputs)), [found[task].raw for task in tasks]
    return Run(
        engine.description,
        loaded - start,
        seconds,
        stages,
        peak_bytes(),
        answers,
        counts,
        pages,
        flags,
    )


def _text(job: Job) -> Run:
    start = perf_counter()
    llm = LLM(job.model, device="cpu", speculation=False)
    loading, runtime = perf_counter() - start, llm._runtime
    ids = runtime.frontend.family.checkpoint.tokenizer.encode(TEXT, add_special_tokens=False).ids[
        :TEXT_CONTEXT
    ]
    params = SamplingParams(
        temperature=0, max_tokens=job.max_tokens or TEXT_TOKENS, ignore_eos=True
    )
    trials = [
        answer(llm.generate({"prompt_token_ids": ids}, params, use_tqdm=False)[0])
        for _ in range(TRIALS)
    ]
    best = min(trials, key=lambda trial: trial.seconds)
    counts = {key: value / TRIALS for key, value in runtime.engine.metrics().items()} | work(
        runtime.frontend.family
    )
    return Run(
        runtime.engine.description,
        loading,
        best.seconds,
        {"decode": best.seconds},
        peak_bytes(),
        [best],
        counts,
    )
