"""An evaluation from start to end."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.lora_request import LoRARequest
from lorgnette.documents.page_reader import page_style
from lorgnette.documents.pipeline import preparing_threads
from lorgnette.documents.sources.loader import PageLoader
from lorgnette.documents.sources.pdf import PdfReader
from lorgnette.evaluation.answering import Candidate, Reply, answer_all
from lorgnette.evaluation.options import EvalOptions
from lorgnette.evaluation.results import DocumentResult, Results
from lorgnette.extraction.asking import Asker
from lorgnette.extraction.model_choice import open_frontend
from lorgnette.extraction.schema import field_names
from lorgnette.extraction.task import SavedAdapter, Task, short_digest
from lorgnette.labelled.data import LabelledData, LabelledDocument
from lorgnette.labelled.tasks import task_of
from lorgnette.system.notices import show_notices

log = logging.getLogger(__name__)

_BASE = "base"


class Evaluation:
    """Creating it checks the models and every row. `stack` closes what it opens."""

    def __init__(
        self,
        data_path: Path,
        adapter_names: Sequence[str],
        options: EvalOptions,
        engine_options: Mapping[str, Any],
        stack: ExitStack,
    ) -> None:
        show_notices()
        adapters = [SavedAdapter.open(name) for name in adapter_names]
        self.frontend = frontend = open_frontend(adapters, engine_options)
        stack.callback(frontend.close)
        pdfs = stack.enter_context(
            PdfReader(frontend.limits.render_seconds, options.password, preparing_threads())
        )
        self.loader = PageLoader(pdfs, frontend.reader.decode_page)
        self._data = data = LabelledData(data_path, pdfs)
        if options.schema is not None and not data.has_fields:
            raise InputError(f"The answers in {data_path} are text. Leave out --schema.")
        data.require_use_of(options.prompt)
        labels_task = task_of(data, page_style(frontend).prompt)
        self._fields = None if labels_task.schema is None else field_names(labels_task.schema)
        data.checked(self._check_pages)

        # The base is asked as the first adapter is, but it sees images at its own size.
        base_task = next((each.task for each in adapters if each.task is not None), labels_task)
        self._candidates = []
        for number, adapter in enumerate(adapters, 1):
            lora = LoRARequest(adapter.name, number, adapter.name)
            task = adapter.task_with(options.schema, options.prompt, default=base_task)
            self._candidates.append(self._candidate(adapter.name, task, lora))
            self._warn_of_seen_files(adapter)
        base_task = base_task.with_options(options.schema, options.prompt)
        self._candidates.insert(0, self._candidate(_BASE, base_task, None))
        self.reply_count = len(self._candidates) * len(data.documents)
        self._replies: dict[tuple[Candidate, LabelledDocument], Reply] = {}

    def run(self) -> Iterator[Reply]:
        for reply in answer_all(self.frontend, self._candidates, self._data.documents):
            self._replies[reply.candidate, reply.document] = reply
            yield reply

    def results(self) -> Results:
        """Once `run` has ended."""
        documents = [
            DocumentResult(document, [self._replies[each, document] for each in self._candidates])
            for document in self._data.documents
        ]
        names = [candidate.name for candidate in self._candidates]
        return Results(self._data.path, self.frontend.args.model, names, self._fields, documents)

    def _check_pages(self, document: LabelledDocument) -> None:
        for number in document.source.pages:
            self.loader.image(document.source, number)

    def _candidate(self, name: str, task: Task, lora: LoRARequest | None) -> Candidate:
        path = self._data.path
        if (task.schema is None) != (self._fields is None):
            kinds = ("text", "fields") if task.schema is None else ("fields", "text")
            raise InputError(
                f"{name} was trained to answer with {kinds[0]}, but the answers in {path} are "
                f"{kinds[1]}. Use rows like those that it was trained on."
            )
        asked = [] if task.schema is None else field_names(task.schema)
        for field in self._fields or []:
            if field not in asked:
                raise InputError(
                    f"{path} has the field {checks.show(field)}, which the schema of {name} lacks."
                    f"{checks.nearest(field, asked)} Rename or remove it, or pass --schema."
                )
        unscored = [field for field in asked if field not in (self._fields or [])]
        if unscored and lora is None:
            log.warning(
                "%s has no labels for %s, so that is not scored.", path, ", ".join(unscored)
            )
        return Candidate(name, task, Asker(self.frontend, self.loader, task.schema, lora))

    def _warn_of_seen_files(self, adapter: SavedAdapter) -> None:
        seen = set(map(str, checks.items("files", adapter.training.get("files", []))))
        documents = self._data.documents
        count = sum(short_digest(document.source) in seen for document in documents)
        if count:
            log.warning(
                "%d of the %d rows are about files that %s was trained or validated on, so it "
                "may score higher here than on new ones.",
                count,
                len(documents),
                adapter.name,
            )
