"""An extraction from start to end, for the command and for Python."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

from lorgnette.core.errors import InputError
from lorgnette.core.hashing import digest
from lorgnette.documents.extraction import Extraction
from lorgnette.documents.fingerprint import fingerprint
from lorgnette.documents.local_engine import local_pipeline
from lorgnette.documents.options import ConvertOptions, PathLike
from lorgnette.documents.pipeline import PageResults, PageTask, Requests, preparing_threads
from lorgnette.documents.record import open_record, unfinished_folder
from lorgnette.documents.resume import Transcripts
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.documents.sources.search import find_inputs, input_paths
from lorgnette.documents.sources.selection import Selection
from lorgnette.documents.sources.source import Source, open_source
from lorgnette.extraction.answers import Answer, fields_of
from lorgnette.extraction.asking import Asker
from lorgnette.extraction.formats import FORMATS
from lorgnette.extraction.model_choice import open_frontend
from lorgnette.extraction.options import ExtractOptions
from lorgnette.extraction.output_file import OutputFile
from lorgnette.extraction.schema import Json, field_names
from lorgnette.extraction.task import SavedAdapter, Task
from lorgnette.extraction.text_check import values_not_in_text
from lorgnette.system.notices import show_notices

log = logging.getLogger(__name__)


class ExtractionJob:
    """Entering it checks the model, the schema, the output and the inputs. `run` does the work."""

    def __init__(
        self,
        inputs: PathLike | Sequence[PathLike],
        options: ExtractOptions,
        engine_options: Mapping[str, Any],
    ) -> None:
        self.sources: list[Source] = []
        self.computed_on = ""  # stays empty if no document needed the model
        self.has_written = False  # whether the output file is in place
        self._inputs = input_paths(inputs)
        self._options = options
        self._engine_options = dict(engine_options)
        self._selection = Selection.parse(options.pages)

    def __enter__(self) -> Self:
        show_notices()
        with ExitStack() as stack:
            self._open_model(stack)
            self._open_output(stack)
            self._open_sources()
            self.transcripts = Transcripts(
                list(self._as_recorded.values()), self._record, self._fingerprint(), self._read
            )
            stack.callback(self.transcripts.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def run(self, show: Callable[[bytes], None] | None = None) -> Iterator[Extraction]:
        """Yields each document in order. Without an output file, `show` is given the text."""
        form = FORMATS[self._options.chosen_format]
        head = form.head(field_names(self._schema))
        write = show
        if self._file is not None:
            head = form.file_mark + head
            write = self._file.write
        for index, source in enumerate(self.sources):
            extraction = self._extract(source)
            if write is not None:
                text = (head if index == 0 else "") + form.line(extraction)
                write(text.encode("utf-8", "replace"))
            # A caller may stop at the last document, so the file is in place before that comes.
            # If every path was mistyped, an earlier result stays.
            is_last = index == len(self.sources) - 1
            if is_last and self._file is not None and any(each.pages for each in self.sources):
                self._file.commit()
                self.has_written = True
            yield extraction

    def _open_model(self, stack: ExitStack) -> None:
        options = self._options
        engine_options = self._engine_options
        adapters = []
        if options.lora is not None:
            cache = engine_options.get("download_dir")
            adapters = [SavedAdapter.open(options.lora, cache, engine_options.get("hf_token"))]
        self._prompt, self._schema = _settle_task(options, adapters)
        self.frontend = open_frontend(adapters, engine_options | {"lora": options.lora})
        stack.callback(self.frontend.close)
        timeout = self.frontend.limits.render_seconds
        self._pdfs = stack.enter_context(PdfReader(timeout, options.password, preparing_threads()))
        self._loader = PageLoader(self._pdfs, self.frontend.reader.decode_page)
        self._asker = Asker(self.frontend, self._loader, self._schema)

    def _open_output(self, stack: ExitStack) -> None:
        target = self._options.output_file
        self._file = None
        if target is None:
            self._record = stack.enter_context(open_record(None))
            return
        if target.exists() and not target.is_file():
            raise InputError(f"{target} is not an ordinary file. To print, leave out the output.")
        if target.suffix.lower() == ".json":
            log.warning(
                "%s will have a line for each document, so it is not one JSON value. "
                "Read it line by line, or name it .jsonl or .csv.",
                target,
            )
        target = target.resolve()  # A link to the file stays a link.
        self._record = stack.enter_context(open_record(target.parent, target.name))
        self._file = OutputFile(target, self._record, unfinished_folder(target.parent, target.name))

    def _open_sources(self) -> None:
        inputs = find_inputs(self._inputs)
        inputs.log_left_out()
        self.sources = [
            open_source(path, self._selection, self._pdfs) for path in inputs.output_paths
        ]
        # The record has one answer for each part of a document, under that part's first page.
        self._as_recorded = {
            source: replace(source, pages=tuple(self._asker.parts(source.pages)))
            for source in self.sources
        }

    def _fingerprint(self) -> str:
        if self._file is None:
            return ""  # Hashing a local model's weights takes time, and this record is not kept.
        model = fingerprint(self.frontend, self.frontend.args, ConvertOptions())
        question = [self._prompt, self._schema, self._selection.ranges, self._asker.pages_at_once]
        return digest(model.encode(), json.dumps(question).encode()).hex()

    def _read(self, tasks: list[PageTask]) -> PageResults:
        with local_pipeline(self.frontend, self._ask) as (pipeline, description):
            self.computed_on = description
            yield from pipeline.transcribe(tasks)

    def _ask(self, task: PageTask) -> Requests:
        parts = self._asker.parts(self._selection.within(task.source.page_count))
        return self._asker.ask(task.source, parts[task.number], self._prompt)

    def _extract(self, source: Source) -> Extraction:
        if not source.pages:
            no_fields = dict.fromkeys(field_names(self._schema))
            return Extraction(source.path, no_fields, (str(source.error),))
        answers = [
            Answer(pages, self.transcripts.get(self._as_recorded[source], first))
            for first, pages in self._asker.parts(source.pages).items()
        ]
        fields, problems = fields_of(answers, self._schema)
        try:
            problems += values_not_in_text(fields, self._schema, source, self._loader)
        except InputError as error:
            problems.append(f"its values could not be checked: {error}")
        if source.error is not None:
            problems.append(str(source.error))
        return Extraction(source.path, fields, tuple(problems))


def _settle_task(options: ExtractOptions, adapters: list[SavedAdapter]) -> tuple[str, Json]:
    """Returns the prompt and the schema."""
    saved = adapters[0].task if adapters else None
    if saved is None and options.schema is not None:
        task = Task.of_schema(options.schema).with_options(None, options.prompt)
    else:
        task = adapters[0].task_with(options.schema, options.prompt, default=Task("", None))
    if task.schema is not None:
        return task.prompt, task.schema
    remedy = "Pass --schema (schema= in Python)"
    if saved is None:
        raise InputError(f"The adapter {options.lora} has no schema of its own. {remedy}.")
    raise InputError(
        f"The adapter {options.lora} was trained to answer in text, and not with fields. "
        f"{remedy}, or use `lorgnette convert --lora` with its base model and its prompt."
    )
