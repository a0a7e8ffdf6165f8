"""From the model's answers about a document's parts to its fields."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from lorgnette.core import checks
from lorgnette.documents.doubt import COMPARE
from lorgnette.documents.transcript import Transcript
from lorgnette.extraction.asking import BLANK
from lorgnette.extraction.fields import missing_values
from lorgnette.extraction.schema import Json, field_names

_EMPTY: tuple[object, ...] = (None, "", [], {})


class Answer(NamedTuple):
    pages: Sequence[int]
    transcript: Transcript


def fields_of(answers: Sequence[Answer], schema: Json) -> tuple[Json, list[str]]:
    """Returns every field of the schema, and the problems.

    Of several answers, lists are joined. Any other value is the first that is not empty.
    """
    fields: Json = dict.fromkeys(field_names(schema))
    problems = []
    for answer in answers:
        found, own_problems = _parse(answer.transcript)
        own_problems += _merge(fields, found, prefix="")
        place = f"{_name_pages(answer.pages)}: " if len(answers) > 1 else ""
        problems += [place + problem for problem in own_problems]
    if not problems:  # Otherwise those explain a missing value.
        for name in missing_values(fields, schema):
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


def _merge(fields: Json, found: Json, prefix: str) -> list[str]:
    """Adds `found` to `fields`. Returns a problem for each value that contradicts one there."""
    problems = []
    for name, value in found.items():
        kept = fields.get(name)
        if kept in _EMPTY:
            fields[name] = kept if value is None else value
        elif isinstance(kept, list) and isinstance(value, list):
            fields[name] = kept + value
        elif isinstance(kept, dict) and isinstance(value, dict):
            problems += _merge(kept, value, f"{prefix}{name}.")
        elif value != kept and value not in _EMPTY:
            problems.append(
                f"{prefix}{name} is {show_value(value)} here, but an earlier page's value is "
                f"kept. {COMPARE}"
            )
    return problems


def _parse(transcript: Transcript) -> tuple[Json, list[str]]:
    problems = [problem for problem in transcript.problems if problem != BLANK]
    fields = {}
    try:
        for name, value in _finished_fields(transcript.raw).items():
            json.dumps(value, allow_nan=False)
            fields[name] = value
    except (ValueError, RecursionError):
        # The grammar allows a number of any size, such as 1e999, and lists of any depth.
        problems.append(f"the answer has a value that is out of range. {COMPARE}")
    has_values = any(value not in _EMPTY for value in fields.values())
    if BLANK in transcript.problems and has_values:
        problems.append(f"{BLANK}, so its values may be invented. {COMPARE}")
    return fields, problems


def _finished_fields(raw: str) -> Json:
    """Of an answer that was stopped, it keeps the fields before the one that was being written."""
    commas = [match.start() for match in re.finditer(",", raw)]
    # Only a comma between two fields leaves an object that one brace closes.
    for text in chain([raw], (raw[:comma] + "}" for comma in reversed(commas))):
        with suppress(json.JSONDecodeError):
            return dict(json.loads(text))
    return {}


def _name_pages(pages: Sequence[int]) -> str:
    if len(pages) == 1:
        return f"page {pages[0]}"
    return f"pages {pages[0]} to {pages[-1]}"
