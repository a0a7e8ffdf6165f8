"""lorgnette as `lorgnette convert` runs it: all pages in one batch."""

from collections.abc import Iterable
from pathlib import Path
from time import perf_counter

import torch
from PIL.Image import Image

from benchmarks.job import PROMPT, Answer, Job, Run
from benchmarks.machine import peak_bytes
from lorgnette.core.request import Request
from lorgnette.core.sampling import SamplingParams
from lorgnette.documents.options import engine_args
from lorgnette.documents.reading import page_job, page_style
from lorgnette.inputs.frontend import Frontend
from lorgnette.inputs.media.images import open_image
from lorgnette.runtime import Runtime

_VARIANTS = {
    "lorgnette": {},
    "lorgnette-float32": {"dtype": "float32"},
    "lorgnette-cuda": {"device": "cuda"},
}


def load(model: str, dtype: str = "auto", device: str = "cpu") -> Runtime:
    return Runtime(Frontend(engine_args(model, None, dtype=dtype, device=device)))


def page_request(
    runtime: Runtime, request_id: str, image: Image, max_tokens: int | None = None
) -> Request:
    raw = page_job(runtime.frontend, image, SamplingParams(temperature=0, max_tokens=max_tokens))
    return runtime.prepare([raw])[0].build(request_id)


def answers(runtime: Runtime, requests: Iterable[Request]) -> list[Answer]:
    """In the order of the requests, whose ids are their indices."""
    found = []
    for output in sorted(runtime.engine.run(requests), key=lambda output: int(output.request_id)):
        prompt, answer = list(output.prompt_token_ids), output.outputs[0]
        if answer.finish_reason not in ("stop", "length"):
            raise SystemExit(
                f"lorgnette failed on page {int(output.request_id) + 1}: {answer.finish_reason}"
            )
        found.append(Answer(len(prompt), prompt, list(answer.token_ids), answer.text))
    return found


def run(job: Job) -> Run:
    torch.set_num_threads(job.threads)
    start = perf_counter()
    runtime = load(job.model, **_VARIANTS[job.engine])
    loaded = perf_counter()
    if page_style(runtime.frontend).prompt != PROMPT:
        raise SystemExit(
            f"The benchmark asks every engine {PROMPT!r}. Choose a model that writes DocTags."
        )
    images = (open_image(Path(path)) for path in job.images)
    requests = (
        page_request(runtime, str(index), image, job.max_tokens)
        for index, image in enumerate(images)
    )
    found = answers(runtime, requests)
    seconds = perf_counter() - loaded
    metrics = runtime.engine.metrics()
    stages = {stage: metrics[f"{stage}_seconds"] for stage in ("encode", "prefill", "decode")}
    if job.engine == "lorgnette-cuda":  # nothing waits for the tower until its features are used
        stages["encode + prefill"] = stages.pop("encode") + stages.pop("prefill")
    return Run(runtime.engine.description, loaded - start, seconds, stages, peak_bytes(), found)
