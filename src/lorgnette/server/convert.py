"""/v1/convert: an uploaded PDF or image to Markdown, page by page."""

import base64
import io
import shutil
import tempfile
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Form, Response, UploadFile
from pydantic import BaseModel, ConfigDict

from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.outputs import RequestOutput
from lorgnette.documents.job import BATCH_PAGES, Page, advance, page_style, read_page
from lorgnette.documents.markdown import to_markdown
from lorgnette.documents.output import compose
from lorgnette.documents.pdf import PdfReader
from lorgnette.documents.selection import Selection
from lorgnette.documents.sources import Source, inspect
from lorgnette.process.waiting import merge
from lorgnette.server.service import Call, ThisCall
from lorgnette.server.wire import Events, HttpError, Json, Reply

router = APIRouter()

_PREVIEW_SIDE = 1200
_PARTIAL_SECONDS = 0.4  # between drafts of a page, each of which is parsed from its start


class Upload(BaseModel):
    model_config = ConfigDict(extra="forbid")

    file: UploadFile
    model: str = ""
    pages: str = "1-"
    prompt: str = ""  # in place of the model's own
    stream: bool = False
    preview: bool = False  # a stream also carries each page's picture, and its Markdown as it grows


@router.post("/v1/convert")
async def convert(form: Annotated[Upload, Form(media_type="multipart/form-data")], call: ThisCall) -> Response:
    service = call.service
    page_style(service.front)
    if form.preview and not form.stream:
        raise HttpError(400, "preview needs stream to be true.", "preview")
    selection, lora = Selection.parse(form.pages), await service.adapters.find(form.model)
    await call.stack.enter_async_context(service.documents.hold())
    folder = call.stack.enter_context(
        tempfile.TemporaryDirectory(dir=service.client.scratch, ignore_cleanup_errors=True)
    )
    pdfs = call.stack.enter_context(PdfReader(service.front.limits.render_seconds))

    def save() -> Source:
        with (path := Path(folder, "upload")).open("wb") as file:
            shutil.copyfileobj(form.file.file, file)
        return inspect(path, selection, pdfs)

    if (source := await call.plan(save)).problem:
        raise HttpError(400, f"file: {_reworded(source.problem, source).rstrip('.')}.", "file")
    conversion = _Conversion(call, form, source, pdfs, lora)
    return Events(conversion.events(), service.explain) if form.stream else await conversion.whole()


class _Conversion:
    def __init__(self, call: Call, form: Upload, source: Source, pdfs: PdfReader, lora: LoRARequest | None) -> None:
        self._call, self._form, self._source, self._pdfs, self._lora = call, form, source, pdfs, lora
        self._model = form.model or call.service.names[0]

    async def whole(self) -> Response:
        async with aclosing(self._in_order()) as items:
            pages = [item async for item in items if isinstance(item, Page)]
        markdown = compose(self._source, pages).decode()
        return Reply({"model": self._model, "markdown": markdown, "pages": list(map(_described, pages))})

    async def events(self) -> AsyncGenerator[Json, None]:
        yield {"type": "document", "model": self._model, "pages": self._source.pages}
        async with aclosing(self._in_order()) as items:
            async for item in items:
                yield {"type": "page"} | _described(item) if isinstance(item, Page) else item

    async def _in_order(self) -> AsyncGenerator[Page | Json, None]:
        ready: dict[int, Page] = {}
        given = 0
        async with aclosing(merge(map(self._read, self._source.pages), BATCH_PAGES)) as items:
            async for place, item in items:
                if isinstance(item, Page):
                    ready[place] = item
                else:
                    yield item
                while given in ready:
                    yield ready.pop(given)
                    given += 1

    async def _read(self, number: int) -> AsyncGenerator[Page | Json, None]:
        call, form = self._call, self._form
        if form.preview and (url := await call.plan(lambda: self._picture(number))):
            yield {"type": "image", "page": number, "url": url}
        reading = read_page(call.service.front, self._source, number, self._pdfs, "md", self._lora, form.prompt)
        output: RequestOutput | None = None
        while not isinstance(step := await call.plan(lambda: advance(reading, output)), Page):  # noqa: B023
            output, shown = None, 0.0
            async with aclosing(call.run(step, f"page {number}", streaming=form.preview)) as outputs:
                async for new in outputs:
                    output = output.joined(new) if output else new
                    if not output.finished and time.monotonic() > shown + _PARTIAL_SECONDS:
                        yield {"type": "partial", "page": number, "markdown": await self._draft(output)}
                        shown = time.monotonic()
        yield replace(step, problems=tuple(_reworded(each, self._source) for each in step.problems))

    async def _draft(self, output: RequestOutput) -> str:
        text = output.outputs[0].text
        doctags = page_style(self._call.service.front).markup == "doctags"
        return await self._call.plan(lambda: to_markdown(text)[0]) if doctags else text

    def _picture(self, number: int) -> str | None:
        try:
            image = self._source.image(number, self._pdfs, _PREVIEW_SIDE)
        except InputError:
            return None  # the page's own result names the problem
        image.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
        image.save(file := io.BytesIO(), "JPEG", quality=85)
        return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _reworded(problem: str, source: Source) -> str:
    """The command's words, for a client that knows neither our copy of its file nor the command's flags."""
    return problem.replace(str(source.path), "it").replace("--pages", "pages")


def _described(page: Page) -> Json:
    return {"page": page.number, "markdown": page.text, "problems": page.problems}
