"""lorgnette on the page pipeline of `lorgnette convert`, with its checks, retries and drafts.

The variants "lorgnette-float32" and "lorgnette-cuda" do the same on another backend.
"lorgnette-llm" and "lorgnette-text" go through `LLM` instead, exactly as an earlier release does.
"""

from collections import defaultdict
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from time import perf_counter

import torch
from PIL import Image

from benchmarks import model_sizes
from benchmarks.engines import llm_api, release
from benchmarks.job import PROMPT, STAGES, Answer, Job, Run
from benchmarks.machine import peak_bytes
from benchmarks.page_requests import load_runtime, to_answer
from benchmarks.pages import open_file
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.outputs import RequestOutput
from lorgnette.documents.local_engine import LocalEngine
from lorgnette.documents.page_reader import PageReader, page_style
from lorgnette.documents.pipeline import PageTask, Pipeline, preparing_threads
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.transcript import Transcript
from lorgnette.engine.engine import Engine
from lorgnette.inputs.frontend import CheckedRequest, Frontend
from lorgnette.ops.native import Native

_BACKENDS = {
    "lorgnette": {},
    "lorgnette-float32": {"dtype": "float32"},
    "lorgnette-cuda": {"device": "cuda"},
}


def run(job: Job) -> Run:
    torch.set_num_threads(job.threads)
    if job.engine in _BACKENDS:
        return _convert_pages(job)
    return _ask_llm(job)


def _ask_llm(job: Job) -> Run:
    """Adds to a release's results what the public API does not tell."""
    result = release.run(job)
    with llm_api.model_folder(job) as model:
        family = Frontend(EngineArgs(model)).family
    counts = result.counts | model_sizes.decoder_sizes(family)
    if job.files:
        counts["tile_operations"] = fmean(
            model_sizes.tile_operations(family, _image_size(file)) for file in job.files
        )
    return replace(result, description=Native().description, counts=counts)


def _image_size(file: str) -> tuple[int, int]:
    with Image.open(file) as image:
        return image.size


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
        reader = PageReader(runtime.frontend, loader, _own_prompt(job, runtime.frontend))
        pipeline = Pipeline(runtime.frontend, engine, reader)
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
    family = runtime.frontend.family
    counts = metrics | model_sizes.decoder_sizes(family)
    counts["tile_operations"] = model_sizes.tile_operations(family)
    return Run(
        description=runtime.engine.description,
        load_seconds=loaded - began,
        seconds=seconds,
        stages=stages,
        peak_bytes=peak_bytes(),
        answers=[_page_answer(transcripts[task], engine.passes(task)) for task in tasks],
        passes=[answer for task in tasks for answer in engine.passes(task)],
        counts=counts,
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
