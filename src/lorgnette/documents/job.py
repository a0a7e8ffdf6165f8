"""Reads the pages of many files in one batch."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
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
    from lorgnette.core.outputs import RequestOutput
    from lorgnette.engine.engine import Request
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


def page_style(runtime: "Runtime") -> "PageStyle":
    if runtime.family.page is None:
        raise InputError(f"This model reads text only. Choose one that reads pages, like {DEFAULT_MODEL}.")
    return runtime.family.page


def page_request(runtime: "Runtime", request_id: str, image: Image, max_tokens: int | None = None) -> "Request":
    content: list[dict[str, object]] = [{"type": "image_pil", "image_pil": image}]
    if prompt := page_style(runtime).prompt:
        content.append({"type": "text", "text": prompt})
    params = SamplingParams(temperature=0, max_tokens=max_tokens)
    return runtime.chat_request(request_id, [{"role": "user", "content": content}], params)


def read_pages(runtime: "Runtime", sources: Sequence[Source], pdfs: PdfReader, format: Format) -> Iterator[Page]:
    """Yields every page once, as it finishes. A page is rendered only when the engine has room for it."""
    markup = page_style(runtime).markup
    if format == "doctags" and markup != "doctags":
        raise InputError(f"This model does not write DocTags. Use --format md, or --model {DEFAULT_MODEL}.")
    running: dict[str, tuple[Source, int]] = {}
    failed: deque[Page] = deque()

    def requests() -> Iterator["Request"]:
        for index, source in enumerate(sources):
            for number in source.pages:
                request_id = f"{index}:{number}"
                try:
                    long_side, most = page_style(runtime).long_side, runtime.limits.image_pixels
                    request = page_request(runtime, request_id, source.image(number, pdfs, long_side, most))
                except InputError as error:
                    failed.append(Page(source, number, problems=(str(error),)))
                else:
                    running[request_id] = source, number
                    yield request

    for output in runtime.engine.run(requests()):
        while failed:
            yield failed.popleft()
        text, problem = output.outputs[0].text, None
        if markup == "doctags" and format == "md":
            text, problem = to_markdown(text)
        problems = tuple(filter(None, [_early_end(output), problem]))
        yield Page(*running.pop(output.request_id), text.strip(), problems)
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
