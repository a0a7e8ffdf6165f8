"""Puts the pictures of a file's pages in the place of a chat's `file` and `input_file` parts.

The pages are drawn as `convert` draws them: by a renderer in a process of its own, at the model's
size, and turned upright.
"""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from lorgnette.core import checks
from lorgnette.core.errors import InputError, OptionError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.documents.page_reader import page_style
from lorgnette.documents.reading.prepare import PreparedPage
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.sources.selection import Selection
from lorgnette.documents.sources.source import Source, open_source
from lorgnette.inputs.media.fetch import Fetcher, MediaRules
from lorgnette.inputs.media.scope import OwnFile
from lorgnette.inputs.messages import ImagePart
from lorgnette.inputs.policy import UNTRUSTED
from lorgnette.server.context import RequestContext
from lorgnette.server.responses import Json

_FILE_TYPES = ("file", "input_file")
_FASTEST_COMPRESSION = 1
# The code that fetches and opens a file words its remedies for an image, or for `convert`.
_REWORDINGS = {
    "the image": "the file",
    "data:image/png": "data:application/pdf",
    "It needs no conversion": "Send its text in a text part",
}


async def with_pages_for_files(
    context: RequestContext, messages: list[Json], lora: LoRARequest | None
) -> list[Json]:
    service = context.service
    if not await context.run_blocking(partial(_has_files, messages)):
        return messages
    async with service.conversion_slots.hold_async():
        # If the client leaves, this ends the renderer, and with it the thread's work.
        with PdfReader(service.limits.render_seconds) as pdfs:
            files = _FileReader(context, pdfs, lora)
            return await context.run_blocking(partial(files.replace_all, messages))


def _has_files(messages: list[Json]) -> bool:
    return any(_is_file(part) for message in messages for part in _parts(message))


def _parts(message: Json) -> list[object]:
    content = message.get("content")
    return content if isinstance(content, list) else []


def _is_file(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _FILE_TYPES


class _FileReader:
    """Its methods block."""

    def __init__(self, context: RequestContext, pdfs: PdfReader, lora: LoRARequest | None) -> None:
        service = context.service
        self._context = context
        self._frontend = service.frontend
        self._lora = lora
        self._scope = context.media_scope
        self._pdfs = pdfs
        self._loader = PageLoader(pdfs, service.frontend.reader.decode_page)
        rules = MediaRules(
            service.args.allowed_media_domains,
            service.args.allowed_local_media_path,
            service.limits,
            UNTRUSTED,
        )
        self._fetcher = Fetcher(rules, self._scope)
        self._file_count = 0

    def replace_all(self, messages: list[Json]) -> list[Json]:
        long_side = page_style(self._frontend, self._lora).long_side
        replaced = []
        for message in messages:
            parts: list[object] = []
            for part in _parts(message):
                if isinstance(part, dict) and _is_file(part):
                    parts += self._pages(part, long_side)
                else:
                    parts.append(part)
            replaced.append(message | {"content": parts} if parts else message)
        return replaced

    def _pages(self, part: Json, long_side: int | None) -> list[ImagePart]:
        self._file_count += 1
        try:
            source = self._open(part)
            return [self._page(source, number, long_side) for number in source.pages]
        except InputError as error:
            cause = str(error).rstrip(".")
            for words, replacement in _REWORDINGS.items():
                cause = cause.replace(words, replacement)
            if isinstance(error, OptionError):
                cause = "the PDF is locked. Remove its password, or send it to /v1/convert"
            raise InputError(f"File {self._file_count}: {cause}.", "messages") from None

    def _open(self, part: Json) -> Source:
        located = self._fetcher.locate(_url_of(part))
        if isinstance(located, bytes):
            with self._scope.new_file() as file:
                file.write(located)
            located = Path(file.name)
        source = open_source(Path(str(located)), Selection.parse("1-"), self._pdfs)
        if source.error is not None:
            raise source.error
        self._context.file_pages += source.page_count
        limit = self._frontend.limits.file_pages
        if self._context.file_pages > limit:
            raise InputError(
                f"with it the files have {self._context.file_pages} pages; "
                f"limits.file_pages is {limit}. "
                "Send fewer, or convert the document with /v1/convert"
            )
        return source

    def _page(self, source: Source, number: int, long_side: int | None) -> ImagePart:
        self._scope.check()
        text_layer = self._loader.text_layer(source, number)
        if text_layer.problems:
            # A chat's answer has no place for a warning, and it would be about half a document.
            raise InputError(f"page {number}: {text_layer.problems[0]}")
        page = PreparedPage(self._loader.image(source, number, long_side), text_layer)
        # The picture waits on disk, since many requests may be waiting.
        with self._scope.new_file() as file:
            page.upright(page.rotation).save(file, "PNG", compress_level=_FASTEST_COMPRESSION)
        return ImagePart(OwnFile(Path(file.name)))


def _url_of(part: Json) -> str:
    """Chat completions hold the fields under "file", and the Responses API in the part itself."""
    fields = part.get("file", part)
    if not isinstance(fields, Mapping):
        raise InputError("its part needs an object under 'file', with file_data in it")
    if fields.get("file_id") is not None:
        raise InputError("file_id finds nothing, since the server stores no files. Send file_data")
    given = [key for key in ("file_data", "file_url") if fields.get(key) is not None]
    if len(given) != 1:
        raise InputError("its part needs either file_data or file_url")
    value = checks.text(given[0], fields[given[0]])
    if given[0] == "file_data" and value[:5].lower() != "data:":
        return f"data:application/pdf;base64,{value}"  # The content says what it really is.
    return value
