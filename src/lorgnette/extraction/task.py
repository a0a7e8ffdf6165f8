"""What a model is asked about a document, and how an adapter's folder keeps that."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from lorgnette.checkpoints import hub
from lorgnette.checkpoints.checkpoint import read_json
from lorgnette.checkpoints.hub_files import ADAPTER_CONFIG
from lorgnette.checkpoints.run_folder import choose_checkpoint
from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.documents.sources.source import Source
from lorgnette.extraction.fields import default_prompt
from lorgnette.extraction.schema import Json, field_names, read_schema

log = logging.getLogger(__name__)

TASK_FILE = "lorgnette.json"
SCHEMA_FILE = "schema.json"
VERSION = 1  # of both files
_DIGEST_DIGITS = 12


@dataclass(frozen=True)
class Task:
    prompt: str
    schema: Json | None  # None if the answer is text

    @classmethod
    def of_schema(cls, schema: Json) -> Self:
        return cls(default_prompt(schema), schema)

    def with_options(self, schema: Json | None, prompt: str | None) -> "Task":
        """Lays a user's choices over it.

        For the same fields it keeps its prompt and their order, which an adapter has learnt.
        """
        if schema is None:
            task = self
        elif self.schema is not None and self.has_fields_of(schema):
            properties = {name: schema["properties"][name] for name in field_names(self.schema)}
            task = Task(self.prompt, schema | {"properties": properties})
        else:
            task = Task.of_schema(schema)
        return task if prompt is None else Task(prompt, task.schema)

    def has_fields_of(self, schema: Json) -> bool:
        return self.schema is not None and set(field_names(schema)) == set(field_names(self.schema))


@dataclass(frozen=True)
class SavedAdapter:
    """What an adapter's folder says of itself, before any model is opened."""

    name: str  # as the user wrote it
    base_model: str | None
    base_revision: str | None
    task: Task | None  # None unless `lorgnette train` wrote the folder
    training: Json  # how it was trained, which only informs

    @classmethod
    def open(cls, name: str, cache: str | None = None, token: str | bool | None = None) -> Self:
        if not name:
            raise InputError("The adapter's path is empty. Name its folder or hub id.")
        files = (ADAPTER_CONFIG, TASK_FILE, SCHEMA_FILE)
        folder = hub.locate(name, files, config=ADAPTER_CONFIG, cache=cache, token=token)
        folder = choose_checkpoint(folder, "adapter").folder
        config = read_json(folder / ADAPTER_CONFIG)
        if not config:
            raise InputError(f"{name} has no {ADAPTER_CONFIG}. Name an adapter's folder.")
        base_model = config.get("base_model_name_or_path") or None
        if base_model is not None:
            checks.text(f"base_model_name_or_path of {name}", base_model)
        saved = read_json(folder / TASK_FILE)
        task = _read_task(folder, saved) if (folder / TASK_FILE).is_file() else None
        training = checks.mapping(f"training in {folder / TASK_FILE}", saved.get("training"))
        return cls(name, base_model, config.get("revision"), task, training)

    def task_with(self, schema: Json | None, prompt: str | None, default: Task) -> Task:
        """Lays a user's choices over its task, or over `default` if it has none."""
        if self.task is None:
            return default.with_options(schema, prompt)
        if schema is not None and not self.task.has_fields_of(schema):
            log.warning("%s was not trained on these fields, so it may answer badly.", self.name)
        elif schema is not None and prompt is None:
            log.info("Asking with the prompt that %s was trained on.", self.name)
        return self.task.with_options(schema, prompt)


def task_files(task: Task, training: Json) -> dict[str, bytes]:
    """The content of what we add to an adapter's folder, by each file's name."""
    saved = {
        "version": VERSION,
        "prompt": task.prompt,
        "answer": "text" if task.schema is None else "fields",
        "training": training,
    }
    files = {TASK_FILE: saved}
    if task.schema is not None:
        files[SCHEMA_FILE] = task.schema
    return {name: _encoded(content) for name, content in files.items()}


def short_digest(source: Source) -> str:
    """An adapter's folder lists its training files by this, and so holds none of their names."""
    return source.digest[:_DIGEST_DIGITS]


def base_of(adapters: Sequence[SavedAdapter]) -> tuple[str, str | None]:
    """Returns the model and the revision that all these adapters were trained on."""
    for adapter in adapters:
        if adapter.base_model is None:
            raise InputError(
                f"The adapter {adapter.name} does not name its base model. "
                "Pass --model (model= in Python)."
            )
    first, *others = adapters
    for other in others:
        if (other.base_model, other.base_revision) != (first.base_model, first.base_revision):
            raise InputError(
                f"{first.name} was trained on {first.base_model}, and {other.name} on "
                f"{other.base_model}, or on another revision. Take them one at a time, "
                "or pass --model if the two have the same weights."
            )
    return str(first.base_model), first.base_revision


def _encoded(content: Json) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()


def _read_task(folder: Path, saved: Json) -> Task:
    path = folder / TASK_FILE
    version = checks.integer(f"version in {path}", saved.get("version"), 1)
    if version > VERSION:
        raise InputError(f"{path} has version {version}, from a newer lorgnette. Upgrade.")
    prompt = checks.text(f"prompt in {path}", saved.get("prompt"))
    answer = saved.get("answer")
    if answer == "text":
        return Task(prompt, None)
    if answer != "fields":
        raise InputError(f"answer in {path} must be fields or text, got {checks.show(answer)}.")
    return Task(prompt, read_schema("schema", folder / SCHEMA_FILE))
