"""Asks lorgnette's engine about a page once, without the pipeline's checks and retries.

This is for the benchmarks that compare two settings of the engine on exactly the same request.
"""

from collections.abc import Sequence
from dataclasses import replace

from PIL.Image import Image

from benchmarks.job import Answer
from lorgnette.core.outputs import RequestOutput
from lorgnette.core.request import Request
from lorgnette.core.sampling import SamplingParams
from lorgnette.documents.options import engine_args
from lorgnette.documents.page_reader import page_request, page_style
from lorgnette.documents.reading.reader import Question
from lorgnette.inputs.frontend import Frontend
from lorgnette.runtime import Runtime


def load_runtime(
    model: str, dtype: str = "auto", device: str = "cpu", quantization: str = "auto"
) -> Runtime:
    """Loads a model with the settings of `lorgnette convert`."""
    return Runtime(
        Frontend(engine_args(model, dtype=dtype, device=device, quantization=quantization))
    )


def build_request(
    runtime: Runtime,
    request_id: str,
    image: Image,
    *,
    max_tokens: int | None = None,
    ignore_eos: bool = False,
    expected_text: str = "",
) -> Request:
    question = Question(image, page_style(runtime.frontend).prompt, expected_text)
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=ignore_eos)
    raw = replace(page_request(runtime.frontend, question), params=params)
    (checked,) = runtime.prepare([raw])
    return checked.build(request_id)


def answer_all(runtime: Runtime, requests: Sequence[Request]) -> list[Answer]:
    """Runs the requests as one batch, and returns their answers in the same order."""
    outputs = {output.request_id: output for output in runtime.engine.run(requests)}
    return [to_answer(outputs[request.id]) for request in requests]


def to_answer(output: RequestOutput) -> Answer:
    completion = output.outputs[0]
    if completion.finish_reason in ("error", "abort"):
        raise SystemExit(f"lorgnette's request ended with {completion.finish_reason}.")
    return Answer(
        prompt_tokens=len(output.prompt_token_ids),
        prompt_ids=list(output.prompt_token_ids),
        token_ids=list(completion.token_ids),
        text=completion.text,
        seconds=output.metrics.finished_time - output.metrics.first_token_time,
        cached_tokens=output.num_cached_tokens,
    )
