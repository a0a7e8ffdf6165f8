"""lorgnette on the page pipeline of `lorgnette convert`, with its checks, retries and drafts.

The variants "lorgnette-float32" and "lorgnette-cuda" do the same on another backend.
"lorgnette-text" decodes one text request, without drafts.
"""

from collections import defaultdict
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter

import torch

from benchmarks.job import (
    PROMPT,
    STAGES,
    TEXT,
    TEXT_ANSWER_TOKENS,
    TEXT_PROMPT_TOKENS,
    TRIALS,
    Answer,
    Job,
    Run,
)
from benchmarks.limits import model_sizes
from benchmarks.machine import peak_bytes
from benchmarks.page_requests import answer_all, load_runtime, to_answer
from benchmarks.pages import open_file
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.outputs import RequestOutput
from lorgnette.core.sampling import SamplingParams
from lorgnette.documents.local_engine import LocalEngine
from lorgnette.documents.pipeline import PageTask, Pipeline, page_style, preparing_threads
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.transcript import Transcript
from lorgnette.engine.engine import Engine
from lorgnette.inputs.frontend import CheckedRequest, Frontend
from lorgnette.inputs.media.scope import RequestScope
from lorgnette.inputs.raw_request import RawRequest
from lorgnette.runtime import Runtime

_BACKENDS = {
    "lorgnette": {},
    "lorgnette-float32": {"dtype": "float32"},
    "lorgnette-cuda": {"device": "cuda"},
}


def run(job: Job) -> Run:
    torch.set_num_threads(job.threads)
    if job.engine == "lorgnette-text":
        return _decode_text(job)
    return _convert_pages(job)


class _RecordingEngine(LocalEngine):
    """Keeps each pass of the model over a page, and cuts it off at `max_tokens` if that is set."""

    def __init__(self, engine: Engine, max_tokens: int | None) -> None:
        super().__init__(engine)
        self._max_tokens = max_tokens
        self._outputs: dict[PageTask, list[Future[RequestOutput]]] = defaultdict(list)

    def submit(self, task: PageTask, request: CheckedRequest) -> Future[RequestOutput]:
        if self._max_tokens is not None:
            # The frontend has set the request's own limit to the room left in the context.
            max_tokens = min(self._max_tokens, request.params.max_tokens)
            request = replace(request, params=replace(request.params, max_tokens=max_tokens))
        output = super().submit(task, request)
        self._outputs[task].append(output)
        return output

    def passes(self, task: PageTask) -> list[Answer]:
        return [to_answer(output.result()) for output in self._outputs[task]]


def _convert_pages(job: Job) -> Run:
    began = perf_counter()
    runtime = load_runtime(job.model, **_BACKENDS[job.engine])
    loaded = perf_counter()

    engine = _RecordingEngine(runtime.engine, job.max_tokens)
    with PdfReader(processes=preparing_threads()) as pdfs:
        sources = [open_file(Path(file), pdfs) for file in job.files]
        tasks = [PageTask(source, number) for source in sources for number in source.pages]
        loader = PageLoader(pdfs, runtime.frontend.reader.decode_page)
        pipeline = Pipeline(runtime.frontend, engine, loader, _own_prompt(job, runtime.frontend))
        with closing(pipeline):
            transcripts = dict(pipeline.transcribe(tasks))
        seconds = perf_counter() - loaded

    flags = []
    for task in tasks:
        for problem in transcripts[task].problems:
            flags.append(f"{task.source.path.name}:{task.number} {problem}")
    if any(transcript.failed for transcript in transcripts.values()):
        raise SystemExit("\n".join(flags))

    metrics = runtime.engine.metrics()
    stages = {stage: metrics[f"{stage}_seconds"] for stage in STAGES}
    if job.engine == "lorgnette-cuda":
        # A GPU runs the tower asynchronously, so part of its time is counted as prefill.
        stages["encode + prefill"] = stages.pop("encode") + stages.pop("prefill")
    return Run(
        description=runtime.engine.description,
        load_seconds=loaded - began,
        seconds=seconds,
        stages=stages,
        peak_bytes=peak_bytes(),
        answers=[_page_answer(transcripts[task], engine.passes(task)) for task in tasks],
        passes=[answer for task in tasks for answer in engine.passes(task)],
        counts=metrics | model_sizes(runtime.frontend.family),
        flags=flags,
    )


def _own_prompt(job: Job, frontend: Frontend) -> str:
    """Returns the pipeline's `prompt`. If it is not empty, each page is read exactly once.

    An answer that is cut off would otherwise always be retried. The float32 variant is not retried
    either, because it is compared token for token with transformers, which reads a page once.
    """
    if job.max_tokens is not None or job.engine == "lorgnette-float32":
        return PROMPT
    if page_style(frontend).prompt != PROMPT:
        raise SystemExit(
            f"The benchmark asks every engine {PROMPT!r}. Choose a model that writes DocTags."
        )
    return ""


def _page_answer(transcript: Transcript, passes: list[Answer]) -> Answer:
    """Returns the text that was kept for a page, with all the tokens that it cost."""
    return Answer(
        prompt_tokens=sum(answer.prompt_tokens for answer in passes),
        prompt_ids=[token for answer in passes for token in answer.prompt_ids],
        token_ids=[token for answer in passes for token in answer.token_ids],
        text=transcript.raw,
    )


def _decode_text(job: Job) -> Run:
    began = perf_counter()
    frontend = Frontend(EngineArgs(job.model, device="cpu", speculation=False))
    runtime = Runtime(frontend)
    load_seconds = perf_counter() - began

    token_ids = frontend.family.checkpoint.tokenizer.encode(TEXT, add_special_tokens=False).ids
    prompt = {"prompt_token_ids": token_ids[:TEXT_PROMPT_TOKENS]}
    max_tokens = job.max_tokens or TEXT_ANSWER_TOKENS
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    plan_prompt = partial(frontend.reader.plan_raw, prompt, {}, RequestScope())
    (checked,) = runtime.prepare([RawRequest(plan_prompt, params)])

    trials = []
    for trial in range(TRIALS):
        trials += answer_all(runtime, [checked.build(str(trial))])
    best = min(trials, key=lambda answer: answer.seconds)
    metrics_per_trial = {name: total / TRIALS for name, total in runtime.engine.metrics().items()}
    return Run(
        description=runtime.engine.description,
        load_seconds=load_seconds,
        seconds=best.seconds,
        stages={"decode": best.seconds},
        peak_bytes=peak_bytes(),
        answers=[best],
        passes=[best],
        counts=metrics_per_trial | model_sizes(frontend.family),
    )
