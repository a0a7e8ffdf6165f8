"""/v1/convert: an uploaded PDF or image to Markdown, page by page."""

import re
import shutil
import tempfile
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Form, Response, UploadFile
from pydantic import BaseModel, ConfigDict

from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.core.outputs import RequestOutput
from lorgnette.documents import BATCH_PAGES
from lorgnette.documents.formats import Format, described, preview
from lorgnette.documents.page import Page
from lorgnette.documents.pdf import PdfReader
from lorgnette.documents.reading import advance, page_style, read_page
from lorgnette.documents.selection import Selection
from lorgnette.documents.sources import Source, inspect
from lorgnette.documents.transcript import Transcript
from lorgnette.server.responses import Events, HttpError, Json, Reply
from lorgnette.server.service import Call, ThisCall
from lorgnette.system.concurrency import merge

router = APIRouter()

_PARTIAL_SECONDS = 0.4  # between drafts of a page, each of which is parsed from its start


class Upload(BaseModel):
    model_config = ConfigDict(extra="forbid")

    file: UploadFile
    model: str = ""
    pages: str = "1-"
    prompt: str = ""  # in place of the model's own
    password: str = ""
    headers: bool = False
    stream: bool = False
    preview: bool = False  # a stream also carries each page's picture, and its Markdown as it grows


@router.post("/v1/convert")
async def convert(
    form: Annotated[Upload, Form(media_type="multipart/form-data")], call: ThisCall
) -> Response:
    service = call.service
    page_style(service.front)
    if form.preview and not form.stream:
        raise HttpError(400, "preview needs stream to be true.", "preview")
    selection, lora = Selection.parse(form.pages), await service.adapters.find(form.model)
    await call.stack.enter_async_context(service.documents.hold_async())
    folder = call.stack.enter_context(
        tempfile.TemporaryDirectory(dir=service.client.scratch, ignore_cleanup_errors=True)
    )
    pdfs = call.stack.enter_context(PdfReader(service.front.limits.render_seconds, form.password))

    def save() -> Source:
        with (path := Path(folder, "upload")).open("wb") as file:
            shutil.copyfileobj(form.file.file, file)
        return inspect(path, selection, pdfs)

    if (source := await call.plan(save)).problem:
        raise HttpError(400, f"file: {_reworded(source.problem, source).rstrip('.')}.", "file")
    conversion = _Conversion(call, form, source, pdfs, lora)
    return Events(conversion.events(), service.explain) if form.stream else await conversion.whole()


class _Conversion:
    def __init__(
        self, call: Call, form: Upload, source: Source, pdfs: PdfReader, lora: LoRARequest | None
    ) -> None:
        self._call, self._form, self._source, self._pdfs, self._lora = (
            call,
            form,
            source,
            pdfs,
            lora,
        )
        self._model = form.model or call.service.names[0]

    async def whole(self) -> Response:
        async with aclosing(self._in_order()) as items:
            pages = [item async for item in items if isinstance(item, Page)]
        document = Format(self._source.path)
        markdown = "".join(document.add(page, lambda: None) for page in pages) + document.end()
        return Reply(
            {"model": self._model, "markdown": markdown, "pages": list(map(described, pages))}
        )

    async def events(self) -> AsyncGenerator[Json, None]:
        yield {"type": "document", "model": self._model, "pages": self._source.pages}
        async with aclosing(self._in_order()) as items:
            async for item in items:
                yield {"type": "page"} | described(item) if isinstance(item, Page) else item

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
        reading = read_page(
            call.service.front, self._source, number, self._pdfs, self._lora, form.prompt
        )
        output: RequestOutput | None = None
        while not isinstance(step := await call.plan(lambda: advance(reading, output)), Transcript):  # noqa: B023
            output, shown = None, 0.0
            (checked,) = await call.service.runtime.prepare([step])
            async with aclosing(
                call.run(checked, f"page {number}", streaming=form.preview)
            ) as outputs:
                async for new in outputs:
                    output = output.joined(new) if output else new
                    if not output.finished and time.monotonic() > shown + _PARTIAL_SECONDS:
                        yield {
                            "type": "partial",
                            "page": number,
                            "markdown": await call.plan(partial(self._draft, output)),
                        }
                        shown = time.monotonic()
        step = replace(
            step, problems=tuple(_reworded(each, self._source) for each in step.problems)
        )
        yield await call.plan(partial(step.page, self._source.path, number, headers=form.headers))

    def _draft(self, output: RequestOutput) -> str:
        markup = page_style(self._call.service.front).markup
        return (
            Transcript(markup, output.outputs[0].text)
            .page(self._source.path, 0, headers=self._form.headers)
            .markdown
        )

    def _picture(self, number: int) -> str | None:
        try:
            return preview(
                self._source.image(
                    number, self._pdfs, decode=self._call.service.front.reader.decode_page
                )
            )
        except InputError:
            return None  # the page's own result names the problem


def _reworded(problem: str, source: Source) -> str:
    """The command's words, for a client that knows neither our copy of its file nor the command's flags."""
    return re.sub("--(?=pages|password)", "the field ", problem.replace(str(source.path), "it"))
