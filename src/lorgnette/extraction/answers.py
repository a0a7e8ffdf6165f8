"""From the model's answers about a document's parts to its fields."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from pydantic_core import from_json

from lorgnette.core import checks
from lorgnette.documents.doubt import COMPARE
from lorgnette.documents.transcript import Transcript
from lorgnette.extraction.asking import BLANK
from lorgnette.extraction.schema import Json, field_names, needed_fields


class Answer(NamedTuple):
    pages: Sequence[int]
    transcript: Transcript


def fields_of(answers: Sequence[Answer], schema: Json) -> tuple[Json, list[str]]:
    """Returns every field of the schema, and the problems.

    Of several answers, lists are joined. Any other field takes the first value that is not null.
    """
    fields: Json = dict.fromkeys(field_names(schema))
    first_answers: dict[str, Answer] = {}
    problems = []
    for answer in answers:
        found, own_problems = _parse(answer.transcript)
        place = f"{_name_pages(answer.pages)}: " if len(answers) > 1 else ""
        problems += [place + problem for problem in own_problems]
        for name, value in found.items():
            if value is None:
                continue
            if fields[name] is None:
                fields[name] = value
                first_answers[name] = answer
            elif isinstance(value, list) and isinstance(fields[name], list):
                fields[name] = fields[name] + value
            elif value != fields[name]:
                problems.append(
                    f"{name} is taken from {_name_pages(first_answers[name].pages)}, but for "
                    f"{_name_pages(answer.pages)} the model wrote {show_value(value)}. {COMPARE}"
                )
    if not problems:  # Otherwise those explain a missing value.
        for name in needed_fields(schema):
            if fields[name] is None:
                problems.append(f"{name} is required, but the model found none. {COMPARE}")
    return fields, problems


def text_of(answers: Sequence[Answer]) -> tuple[str, list[str]]:
    """The same for answers without a schema."""
    text = "\n\n".join(answer.transcript.raw.strip() for answer in answers)
    return text, [problem for answer in answers for problem in answer.transcript.problems]


def show_value(value: object) -> str:
    if isinstance(value, str):
        return checks.show(value)
    return checks.show(json.dumps(value, ensure_ascii=False)).strip("'")


def _parse(transcript: Transcript) -> tuple[Json, list[str]]:
    problems = [problem for problem in transcript.problems if problem != BLANK]
    fields = {}
    try:
        for name, value in _finished_fields(transcript.raw).items():
            json.dumps(value, allow_nan=False)
            fields[name] = value
    except ValueError:
        # The grammar allows a number of any size, such as 1e999.
        problems.append(f"the answer has a number that is out of range. {COMPARE}")
    has_values = any(value not in (None, [], "") for value in fields.values())
    if BLANK in transcript.problems and has_values:
        problems.append(f"{BLANK}, so its values may be invented. {COMPARE}")
    return fields, problems


def _finished_fields(raw: str) -> Json:
    """Of an answer that was stopped, it keeps the fields before the one that was being written."""
    if not raw.strip():
        return {}
    try:
        return dict(from_json(raw))
    except ValueError:
        begun = from_json(raw, allow_partial="trailing-strings")
    return dict(list(begun.items())[:-1])


def _name_pages(pages: Sequence[int]) -> str:
    if len(pages) == 1:
        return f"page {pages[0]}"
    return f"pages {pages[0]} to {pages[-1]}"
