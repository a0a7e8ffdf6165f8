"""/v1/convert: an uploaded PDF or image to Markdown, through the same pipeline as the command."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Form, Response, UploadFile
from pydantic import BaseModel, ConfigDict

from lorgnette.core import checks
from lorgnette.core.errors import InputError, OptionError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.documents.elements import PageContent
from lorgnette.documents.finish import finish_pages
from lorgnette.documents.output.formats import MarkdownFormat
from lorgnette.documents.output.public_page import to_json
from lorgnette.documents.page_reader import PageReader, page_style
from lorgnette.documents.pipeline import PageTask, Pipeline, preparing_threads
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.sources.selection import Selection
from lorgnette.documents.sources.source import Source, open_source
from lorgnette.documents.transcript import Transcript
from lorgnette.server.context import ContextDep, RequestContext
from lorgnette.server.errors import HttpError
from lorgnette.server.page_engine import ServerPageEngine
from lorgnette.server.page_wording import refusal_for_web_page
from lorgnette.server.previews import Previews
from lorgnette.server.responses import EventStreamResponse, Json, JsonResponse

router = APIRouter()

# In characters. The prompt is tokenized for each page, and the password is sent to the renderer
# with each call.
_LONGEST_PROMPT = 1 << 18
_LONGEST_PASSWORD = 1024


class Upload(BaseModel):
    model_config = ConfigDict(extra="forbid")

    file: UploadFile
    model: str = ""
    pages: str = "1-"
    prompt: str = ""  # in place of the model's own
    password: str = ""
    headers: bool = False
    comments: bool = False
    model_text: bool = False
    stream: bool = False
    preview: bool = False  # whether a stream also carries what the web page shows


@router.post("/v1/convert")
async def convert(
    form: Annotated[Upload, Form(media_type="multipart/form-data")], context: ContextDep
) -> Response:
    if form.preview and not form.stream:
        raise HttpError(400, "preview needs stream to be true.", "preview")
    try:
        conversion = await _open(form, context)
    except InputError as error:
        if form.preview:
            raise refusal_for_web_page(error) from None
        raise
    if form.stream:
        return EventStreamResponse(conversion.events(), context.service.error_event)
    return await conversion.whole()


async def _open(form: Upload, context: RequestContext) -> "_UploadConversion":
    service = context.service
    checks.text("prompt", form.prompt, _LONGEST_PROMPT)
    checks.text("password", form.password, _LONGEST_PASSWORD)
    selection = Selection.parse(form.pages)
    lora = await service.adapters.find(form.model)
    # This refuses a model that reads text only. It may read the adapter's settings, hence a thread.
    await context.run_blocking(partial(page_style, service.frontend, lora))

    await context.exit_stack.enter_async_context(service.conversion_slots.hold_async())
    folder = context.exit_stack.enter_context(
        tempfile.TemporaryDirectory(dir=service.client.scratch, ignore_cleanup_errors=True)
    )
    pdfs = PdfReader(service.limits.render_seconds, form.password, preparing_threads())
    context.exit_stack.enter_context(pdfs)
    path = Path(folder, "upload")
    source = await context.run_blocking(partial(_save, form.file, path, selection, pdfs))
    if source.error is not None and not form.preview:
        raise _refusal(source.error)
    # As the command does, the web page reads the pages that the file has and names the others.
    if source.error is not None and not source.pages:
        raise refusal_for_web_page(source.error, about_file=True)

    loader = PageLoader(pdfs, service.frontend.reader.decode_page)
    conversion = _UploadConversion(context, form, source, loader, lora)
    context.exit_stack.callback(conversion.close)
    return conversion


def _save(upload: UploadFile, path: Path, selection: Selection, pdfs: PdfReader) -> Source:
    with path.open("wb") as file:
        shutil.copyfileobj(upload.file, file)
    return open_source(path, selection, pdfs)


def _refusal(error: InputError) -> HttpError:
    message = str(error)
    if isinstance(error, OptionError):
        message = error.worded(f"the field {error.param}")
    return HttpError(400, f"file: {message.rstrip('.')}.", "file")


class _UploadConversion:
    """Takes the pages from a `Pipeline` on a thread, and responds on the event loop."""

    def __init__(
        self,
        context: RequestContext,
        form: Upload,
        source: Source,
        loader: PageLoader,
        lora: LoRARequest | None,
    ) -> None:
        self._context = context
        self._form = form
        self._source = source
        self._loader = loader
        self._model = form.model or context.service.model_name
        self._loop = asyncio.get_running_loop()
        # The events of pages that are being read. None says that the next page has finished.
        self._events: asyncio.Queue[Json | None] = asyncio.Queue()
        self._engine = ServerPageEngine(context, self._preview_answer if form.preview else None)
        frontend = context.service.frontend
        reader = PageReader(frontend, loader, form.prompt, lora)
        self._pipeline = Pipeline(frontend, self._engine, reader)
        style = reader.style
        self._model_text = form.model_text or not style.asks_for_text(form.prompt)
        self._previews: Previews | None = None
        if form.preview:
            self._previews = Previews(
                source,
                loader,
                file_name=form.file.filename or source.path.name,
                markup=style.markup,
                keep_headers=form.headers,
                model_text=self._model_text,
                comments=form.comments,
            )

    async def whole(self) -> Response:
        async with aclosing(self._pages_and_previews()) as items:
            pages = [page async for page in items if isinstance(page, PageContent)]

        def reply() -> Response:
            document = MarkdownFormat(self._source.path)
            markdown = "".join(map(document.add, pages)) + document.finish()
            described = list(map(to_json, pages))
            return JsonResponse({"model": self._model, "markdown": markdown, "pages": described})

        return await self._context.run_blocking(reply)

    async def events(self) -> AsyncGenerator[Json, None]:
        document = {"type": "document", "model": self._model, "pages": self._source.pages}
        if self._previews is not None:
            document |= self._previews.document_fields()
        yield document
        async with aclosing(self._pages_and_previews()) as items:
            async for item in items:
                if isinstance(item, PageContent):
                    yield await self._context.run_blocking(partial(self._page_event, item))
                else:
                    yield item

    def close(self) -> None:
        """Stops all work on the document, also when the client has left."""
        self._engine.close()
        self._pipeline.close()

    async def _pages_and_previews(self) -> AsyncGenerator[PageContent | Json, None]:
        """Yields the pages in order. The pipeline starts no new page while the client lags."""
        pages = self._finished_pages()
        while True:
            next_page = asyncio.create_task(self._context.run_blocking(lambda: next(pages, None)))
            next_page.add_done_callback(lambda _: self._events.put_nowait(None))
            try:
                while True:
                    preview = await self._events.get()
                    if preview is None:
                        break
                    yield preview
            finally:
                next_page.cancel()  # This does nothing unless the client has left.
            page = next_page.result()
            if page is None:
                return
            yield page

    def _finished_pages(self) -> Iterator[PageContent]:
        """This iterator blocks. It and `_tasks` run on a thread."""
        results = self._pipeline.transcribe(self._tasks())
        early: dict[int, Transcript] = {}  # pages that finished before their turn
        # Pages that the model has finished, and of which the web page has not been told.
        unannounced: dict[int, Transcript] = {}

        def transcript_of(number: int) -> Transcript:
            while number not in early:
                # The wait for the model may be long, and no finished page must be lost by a Stop.
                self._announce(unannounced)
                unannounced.clear()
                result = next(results, None)
                if result is None:
                    raise InputError("The request was cancelled.")
                transcript = self._without_paths(result.transcript)
                early[result.task.number] = transcript
                unannounced[result.task.number] = transcript
            return early.pop(number)

        pages = finish_pages(
            self._source,
            transcript_of,
            self._loader,
            keep_headers=self._form.headers,
            model_text=self._model_text,
            comments=self._form.comments,
        )
        for page in pages:
            if page.number is not None:
                unannounced.pop(page.number, None)
            yield page

    def _without_paths(self, transcript: Transcript) -> Transcript:
        problems = map(self._context.service.without_paths, transcript.problems)
        return replace(transcript, problems=tuple(problems))

    def _tasks(self) -> Iterator[PageTask]:
        for number in self._source.pages:
            if self._previews is not None:
                with suppress(InputError):  # The page's own result names the problem.
                    self._send_from_thread(self._previews.image_event(number))
            yield PageTask(self._source, number)

    def _announce(self, transcripts: dict[int, Transcript]) -> None:
        if self._previews is not None:
            for number, transcript in transcripts.items():
                self._send_from_thread(self._previews.finished_event(number, transcript))

    def _send_from_thread(self, event: Json) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def _preview_answer(self, number: int, answer: str) -> None:
        if self._previews is not None:
            render = partial(self._previews.partial_event, number, answer)
            self._events.put_nowait(await self._context.run_blocking(render))

    def _page_event(self, page: PageContent) -> Json:
        event = {"type": "page"} | to_json(page)
        if self._previews is not None:
            event |= self._previews.page_fields(page)
        return event
