"""Reads a data file of JSON lines."""

import json
from collections.abc import Iterator

from lorgnette.core.errors import InputError
from lorgnette.extraction.schema import without_repeated_keys
from lorgnette.labelled.rows import Entry


def read_json_lines(text: str) -> Iterator[Entry]:
    if text.lstrip().startswith(("[", "{\n")):
        raise InputError("it is one JSON value of many lines. Write each row on a line of its own")
    # Unlike `splitlines`, this leaves alone the line separators that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield Entry(number, _parsed(line))


def _parsed(line: str) -> object:
    try:
        return json.loads(line, object_pairs_hook=without_repeated_keys)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    return InputError(f"It is not valid JSON ({cause}). Correct it.")
