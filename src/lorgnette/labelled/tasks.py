"""The schema and the prompt that follow from the rows of a data file."""

import logging
from collections import Counter
from collections.abc import Sequence

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.extraction.schema import Json
from lorgnette.extraction.task import Task
from lorgnette.labelled.data import LabelledData

log = logging.getLogger(__name__)

_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def task_of(data: LabelledData, page_prompt: str) -> Task:
    """`page_prompt` asks for a page's text."""
    return Task.of_schema(_schema_of(data)) if data.has_fields else Task(page_prompt, None)


def commonest_prompt(data: LabelledData, default: str) -> str:
    """The one that an adapter knows best. `default` is for the rows without a prompt."""
    counts = Counter(document.row.prompt_or(default) for document in data.documents)
    ((prompt, count),) = counts.most_common(1)
    if len(counts) > 1:
        log.warning(
            "The rows have %d different prompts. The adapter's folder gets the one that %d of the "
            "%d rows have: %s",
            len(counts),
            count,
            len(data.documents),
            checks.show(prompt),
        )
    return prompt


def completed(value: object, schema: Json) -> object:
    """Gives each object the keys of the schema, in its order, with None for those that it lacks."""
    if isinstance(value, dict):
        return {key: completed(value.get(key), its) for key, its in schema["properties"].items()}
    if isinstance(value, list):
        return [completed(item, schema["items"]) for item in value]
    return value


def _schema_of(data: LabelledData) -> Json:
    schema = _describe([document.row.answer for document in data.documents])
    if not schema["properties"]:
        raise InputError(f"No answer in {data.path} has a field. Add them.")
    return schema


def _describe(values: Sequence[object], *, is_field: bool = False) -> Json:
    """Returns a schema that all these values fit. A field may be null, also if none of them is."""
    found = {_JSON_TYPES[type(value)] for value in values} - {"null"}
    # Labels that happen to be whole numbers do not rule out others.
    types = sorted({"number" if name == "integer" else name for name in found}) or ["string"]
    if is_field or None in values:
        types.append("null")
    schema: Json = {"type": types[0] if len(types) == 1 else types}
    if "array" in types:
        items = [item for value in values if isinstance(value, list) for item in value]
        schema["items"] = _describe(items)
    if "object" in types:
        by_key: dict[str, list[object]] = {}
        for value in values:
            if isinstance(value, dict):
                for key, item in value.items():
                    by_key.setdefault(key, []).append(item)
        schema["properties"] = {key: _describe(its, is_field=True) for key, its in by_key.items()}
        schema["required"] = list(by_key)
        schema["additionalProperties"] = False
    return schema
