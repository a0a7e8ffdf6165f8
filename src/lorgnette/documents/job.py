"""Reads the pages of many files in one batch."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from PIL.Image import Image

from lorgnette.core.errors import InputError
from lorgnette.core.sampling import SamplingParams
from lorgnette.documents import DEFAULT_MODEL
from lorgnette.documents.markdown import to_markdown
from lorgnette.documents.pdf import PdfReader
from lorgnette.documents.sources import Source

if TYPE_CHECKING:
    from lorgnette.core.lora_request import LoRARequest
    from lorgnette.core.outputs import RequestOutput
    from lorgnette.engine.engine import Request
    from lorgnette.inputs.frontend import Frontend, Job
    from lorgnette.llm import Runtime
    from lorgnette.models.family import PageStyle

Format = Literal["md", "doctags"]
BATCH_PAGES = 12  # enough rows to share each read of the weights, while their KV stays a few hundred MB


@dataclass(frozen=True)
class Page:
    source: Source
    number: int
    text: str = ""
    problems: tuple[str, ...] = ()


Reading = Generator["Job", "RequestOutput", Page]


def page_style(front: "Frontend") -> "PageStyle":
    if front.family.page is None:
        raise InputError(f"This model reads text only. Choose one that reads pages, like {DEFAULT_MODEL}.")
    return front.family.page


def page_job(
    front: "Frontend", image: Image, lora: "LoRARequest | None" = None, prompt: str = "", max_tokens: int | None = None
) -> "Job":
    content: list[dict[str, object]] = [{"type": "image_pil", "image_pil": image}]
    if prompt := prompt or page_style(front).prompt:
        content.append({"type": "text", "text": prompt})
    params = SamplingParams(temperature=0, max_tokens=max_tokens)
    return front.chat_job([{"role": "user", "content": content}], params, lora)


def page_request(runtime: "Runtime", request_id: str, image: Image, max_tokens: int | None = None) -> "Request":
    return page_job(runtime, image, max_tokens=max_tokens).request(request_id)


def read_page(
    front: "Frontend",
    source: Source,
    number: int,
    pdfs: PdfReader,
    format: Format = "md",
    lora: "LoRARequest | None" = None,
    prompt: str = "",
) -> Reading:
    """Yields each job that the page needs and is sent its output, so that the command and the server can drive it."""
    style = page_style(front)
    try:
        job = page_job(front, source.image(number, pdfs, style.long_side, front.limits.image_pixels), lora, prompt)
    except InputError as error:
        return Page(source, number, problems=(str(error),))
    output = yield job
    text, problem = output.outputs[0].text, None
    if style.markup == "doctags" and format == "md":
        text, problem = to_markdown(text)
    return Page(source, number, text.strip(), tuple(filter(None, [_early_end(output), problem])))


def advance(reading: Reading, output: "RequestOutput | None" = None) -> "Job | Page":
    try:
        return next(reading) if output is None else reading.send(output)
    except StopIteration as end:
        page: Page = end.value
        return page


def read_pages(runtime: "Runtime", sources: Sequence[Source], pdfs: PdfReader, format: Format) -> Iterator[Page]:
    """Yields every page once, as it finishes. A page is rendered only when the engine has room for it."""
    if format == "doctags" and page_style(runtime).markup != "doctags":
        raise InputError(f"This model does not write DocTags. Use --format md, or --model {DEFAULT_MODEL}.")
    running: dict[str, Reading] = {}
    failed: deque[Page] = deque()

    def requests() -> Iterator["Request"]:
        for index, source in enumerate(sources):
            for number in source.pages:
                reading = read_page(runtime, source, number, pdfs, format)
                if isinstance(step := advance(reading), Page):
                    failed.append(step)
                else:
                    running[f"{index}:{number}"] = reading
                    yield step.request(f"{index}:{number}")

    for output in runtime.engine.run(requests()):
        while failed:
            yield failed.popleft()
        if isinstance(page := advance(running.pop(output.request_id), output), Page):
            yield page
    yield from failed


def _early_end(output: "RequestOutput") -> str | None:
    answer = output.outputs[0]
    if answer.finish_reason == "length":
        return f"cut off at the model's limit, after {len(answer.token_ids)} tokens. Compare it with the original"
    return None if answer.finish_reason == "stop" else f"the model failed on it ({answer.finish_reason})"


def gather(sources: Sequence[Source], pages: Iterable[Page]) -> Iterator[tuple[Source, list[Page]]]:
    """Yields each file as soon as it is whole, with its pages in order."""
    yield from ((source, []) for source in sources if not source.pages)
    waiting: dict[Source, list[Page]] = {}
    for page in pages:
        waiting.setdefault(page.source, []).append(page)
        if len(waiting[page.source]) == len(page.source.pages):
            yield page.source, sorted(waiting.pop(page.source), key=lambda page: page.number)
