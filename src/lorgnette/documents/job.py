"""A conversion from start to end, for the command and for Python."""

import logging
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

from PIL.Image import Image

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.core.options import EngineArgs
from lorgnette.documents import BATCH_PAGES, DEFAULT_MODEL
from lorgnette.documents.batch import Task, transcribe
from lorgnette.documents.fingerprint import fingerprint
from lorgnette.documents.formats import FORMATS
from lorgnette.documents.output import Folder
from lorgnette.documents.page import FURNITURE, Block, Page, joined
from lorgnette.documents.pdf import PdfReader
from lorgnette.documents.reading import page_style
from lorgnette.documents.record import open_record
from lorgnette.documents.selection import Selection
from lorgnette.documents.sources import Source, find, inspect, upright
from lorgnette.documents.transcript import Transcript
from lorgnette.system.notices import show_notices

if TYPE_CHECKING:
    from lorgnette.inputs.frontend import Frontend

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
# Reads pages somewhere else, given the fingerprint that the model there must have.
Spread = Callable[
    [list[Task], EngineArgs, "Options", str], Generator[tuple[Task, Transcript], None, None]
]


def engine_args(model: PathLike, lora: PathLike | None, **options: Any) -> EngineArgs:
    # Pages share no prefix, and only the tiles of margins and letterheads, so large caches would only fill memory.
    own: dict[str, Any] = {
        "max_num_seqs": BATCH_PAGES,
        "enable_prefix_caching": False,
        "mm_processor_cache_gb": 0.03,
    }
    own |= {} if lora is None else {"default_mm_loras": {"image": lora}}
    return EngineArgs(model, **own | options)


@dataclass(frozen=True)
class Options:
    output: PathLike | None = None
    format: str = "md"
    pages: str = "1-"
    password: str = ""
    prompt: str = ""
    headers: bool = False
    page_markers: bool = False
    pictures: bool = False

    def __post_init__(self) -> None:
        for name in "pages", "password", "prompt", "format":
            checks.text(name, getattr(self, name))
        if self.format not in FORMATS:
            raise InputError(
                f"format must be one of {', '.join(FORMATS)}, got {checks.show(self.format)}."
            )
        if self.pictures and (self.output is None or self.format not in ("md", "json")):
            raise InputError(
                "Pictures are saved beside md or json files. Name an output folder, and one of those."
            )


class Conversion:
    def __init__(
        self,
        inputs: PathLike | Sequence[PathLike],
        options: Options,
        args: EngineArgs,
        spread: Spread | None = None,
    ) -> None:
        given = (
            [inputs] if isinstance(inputs, str | os.PathLike) else checks.items("inputs", inputs)
        )
        self._inputs = [
            Path(each if isinstance(each, os.PathLike) else checks.text("An input", each))
            for each in given
        ]
        self._options, self._args, self._selection = options, args, Selection.parse(options.pages)
        self._spread = spread
        self.description = ""  # of what computed
        self.resumed = 0  # pages that an earlier run had finished

    def __enter__(self) -> Self:
        """Checks the output folder and the inputs, before any model loads."""
        show_notices()
        options, root = (
            self._options,
            None if self._options.output is None else Path(self._options.output),
        )
        with ExitStack() as stack:
            self._record = stack.enter_context(open_record(root))
            self._pdfs = stack.enter_context(
                PdfReader(Limits.of(self._args.limits).render_seconds, options.password)
            )
            places, skipped = find(self._inputs)
            if skipped:
                names = ", ".join(map(str, skipped[:5])) + (", ..." if skipped[5:] else "")
                log.info("Left out, as neither PDFs nor images (%d): %s", len(skipped), names)
            self.sources = [inspect(path, self._selection, self._pdfs) for path in places]
            self._folder = root and Folder(
                root, self._record, places, FORMATS[options.format].suffix
            )
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def pages(self, show: Callable[[bytes], None] | None = None) -> Iterator[Page]:
        """Without an output folder, `show` is given the text."""
        front, results = (
            self._start() if any(source.pages for source in self.sources) else (None, iter(()))
        )
        for source in self.sources:
            if show and not self._folder and source is not self.sources[0]:
                show(b"\n")  # or one file's last paragraph would run into the next one's first
            yield from self._write(source, self._transcripts(source, results), front, show)

    def _start(self) -> tuple["Frontend", Iterator[tuple[Task, Transcript]]]:
        if self._spread:
            return self._start_elsewhere(self._spread)
        from lorgnette.inputs.frontend import Frontend
        from lorgnette.runtime import Runtime  # only now, since torch takes seconds to import

        began = time.perf_counter()
        runtime = Runtime(Frontend(self._args))
        self.description = runtime.engine.description
        self._check_markup(runtime.frontend)
        log.info("Loaded %s in %.1f s.", self._args.model, time.perf_counter() - began)
        self._settings = (
            fingerprint(runtime.frontend, self._args, self._options.prompt) if self._folder else ""
        )
        results = transcribe(runtime, self._tasks(), self._pdfs, self._options.prompt)
        return runtime.frontend, self._stack.enter_context(closing(results))  # type: ignore[type-var]

    def _start_elsewhere(
        self, spread: Spread
    ) -> tuple["Frontend", Iterator[tuple[Task, Transcript]]]:
        from lorgnette.inputs.frontend import Frontend

        front, self.description = Frontend(self._args), "Ray cluster"
        self._check_markup(front)
        if self._args.load_format == "dummy":
            log.warning("The model's weights are random, so its answers mean nothing.")
        else:
            front.family.checkpoint.fetch_weights()  # never loaded here, but the fingerprint names their files
        self._settings = fingerprint(front, self._args, self._options.prompt)
        results = spread(self._tasks(), self._args, self._options, self._settings)
        return front, self._stack.enter_context(closing(results))

    def _check_markup(self, front: "Frontend") -> None:
        if page_style(front).markup != "doctags" and (
            self._options.format == "doctags" or self._options.pictures
        ):
            remedy = f"Leave out that format and pictures, or use {DEFAULT_MODEL}."
            raise InputError(f"This model does not write DocTags, nor boxes. {remedy}")

    def _key(self, source: Source) -> str:
        return f"{self._settings}:{source.digest}"

    def _tasks(self) -> list[Task]:
        """Files with the same content are read once."""
        distinct = {source.digest: source for source in reversed(self.sources)}
        tasks = [
            (source, number)
            for source in self.sources
            if distinct[source.digest] is source
            for number in source.pages
        ]
        unread = [
            (source, number)
            for source, number in tasks
            if not self._record.has(self._key(source), number)
        ]
        self.resumed = len(tasks) - len(unread)
        return unread

    def _transcripts(
        self, source: Source, results: Iterator[tuple[Task, Transcript]]
    ) -> Iterator[Transcript]:
        for number in source.pages:
            while not self._record.has(self._key(source), number):
                (other, its_number), transcript = next(results)
                self._record.put(self._key(other), its_number, transcript)
            yield self._record.get(self._key(source), number)

    def _write(
        self,
        source: Source,
        transcripts: Iterable[Transcript],
        front: "Frontend | None",
        show: Callable[[bytes], None] | None,
    ) -> Iterator[Page]:
        options, target = self._options, self._folder and self._folder.claim(source)
        document, read = FORMATS[options.format](source.path, options.page_markers), False
        last: list[Page] = []  # given only once the file is in place, since a caller may stop there
        with ExitStack() as stack:
            if self._folder and target:

                def keep() -> (
                    bool
                ):  # a failure never replaces a result, and a typo leaves nothing behind
                    return read or (not target.exists() and os.path.isfile(source.path))  # noqa: PTH113

                show = stack.enter_context(self._folder.writing(target, source, keep))

            def add(text: str) -> None:
                if show and text:
                    show(
                        text.encode("utf-8", "replace")
                    )  # a file's name may hold bytes that are not text

            for number, transcript in zip(source.pages, transcripts, strict=True):
                page = transcript.page(source.path, number, headers=options.headers)
                read = read or not transcript.failed
                image = cache(partial(self._image, source, page, front))
                if options.pictures and target:
                    page = self._with_pictures(page, image, target)
                add(document.add(page, image) if show else "")
                if number == source.pages[-1]:
                    last.append(page)
                else:
                    yield page
            if source.problem:
                last.append(Page(source.path, None, problems=(source.problem,)))
                add(document.add(last[-1], lambda: None))
            add(document.end())
        yield from last

    def _image(self, source: Source, page: Page, front: "Frontend | None") -> Image | None:
        with suppress(InputError):  # which the page's own problems name
            if front and page.number:
                return upright(
                    source.image(page.number, self._pdfs, decode=front.reader.decode_page),
                    page.rotation,
                )
        return None

    def _with_pictures(self, page: Page, image: Callable[[], Image | None], target: Path) -> Page:
        def linked(block: Block) -> Block:
            if block.kind != "picture" or not (block.box and self._folder and (whole := image())):
                return block
            left, top, right, bottom = (
                round(edge * side) for edge, side in zip(block.box, whole.size * 2, strict=True)
            )
            if left >= right or top >= bottom:
                return block
            name = self._folder.save_picture(
                target, page.number or 0, whole.crop((left, top, right, bottom))
            )
            return replace(block, markdown=f"![]({quote(os.fsencode(name))})")

        blocks = tuple(map(linked, page.blocks))
        shown = (block for block in blocks if self._options.headers or block.kind not in FURNITURE)
        return replace(page, blocks=blocks, markdown=joined(shown, "markdown"))
