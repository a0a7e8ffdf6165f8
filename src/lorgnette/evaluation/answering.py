"""Asks the base model and each adapter about every document, all in one batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from lorgnette.documents.local_engine import local_pipeline
from lorgnette.documents.pipeline import PageTask, Requests
from lorgnette.documents.sources.source import Source
from lorgnette.extraction.answers import Answer, fields_of, text_of
from lorgnette.extraction.asking import Asker
from lorgnette.extraction.schema import Json
from lorgnette.extraction.task import Task
from lorgnette.inputs.frontend import Frontend
from lorgnette.labelled.data import LabelledDocument


@dataclass(frozen=True, eq=False)
class Candidate:
    """The base model, or an adapter."""

    name: str
    task: Task
    asker: Asker


class Reply(NamedTuple):
    candidate: Candidate
    document: LabelledDocument
    answer: str | Json
    problems: list[str]
    has_failed: bool  # for a cause other than what the model wrote


@dataclass
class _Open:
    candidate: Candidate
    document: LabelledDocument
    parts: dict[int, Sequence[int]]
    answers: list[Answer]


def answer_all(
    frontend: Frontend, candidates: Sequence[Candidate], documents: Sequence[LabelledDocument]
) -> Iterator[Reply]:
    """Yields the replies as they finish."""
    # A task is known by its source, so each candidate gets a copy of its own. A document's
    # candidates follow each other, since those with the same tower can then share its tiles.
    open_replies: dict[Source, _Open] = {}
    for document in documents:
        for candidate in candidates:
            parts = candidate.asker.parts(document.source.pages)
            open_replies[replace(document.source)] = _Open(candidate, document, parts, [])

    def ask(task: PageTask) -> Requests:
        reply = open_replies[task.source]
        prompt = reply.document.row.prompt_or(reply.candidate.task.prompt)
        return reply.candidate.asker.ask(task.source, reply.parts[task.number], prompt)

    tasks = [PageTask(source, first) for source, its in open_replies.items() for first in its.parts]
    loras = [each.asker.lora for each in candidates if each.asker.lora is not None]
    with local_pipeline(frontend, ask, loras) as (pipeline, _):
        for task, transcript in pipeline.transcribe(tasks):
            reply = open_replies[task.source]
            reply.answers.append(Answer(reply.parts[task.number], transcript))
            if len(reply.answers) == len(reply.parts):
                yield _finished(reply)


def _finished(reply: _Open) -> Reply:
    answers = sorted(reply.answers, key=lambda answer: answer.pages[0])
    schema = reply.candidate.task.schema
    answer, problems = text_of(answers) if schema is None else fields_of(answers, schema)
    has_failed = any(each.transcript.failed for each in answers)
    return Reply(reply.candidate, reply.document, answer, problems, has_failed)
