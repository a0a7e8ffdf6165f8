"""One row of a data file, whichever format it came in."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.extraction.schema import Json, without_repeated_keys

ROW_KEYS = ("file", "page", "prompt", "answer")
_LONGEST_TEXT = 1 << 20  # characters of a prompt or an answer
_LONGEST_PATH = 4096
_DEEPEST_ANSWER = 16
# A brace and a quote of any kind. Other text, such as LaTeX, may also start with a brace.
_STARTS_AN_OBJECT = re.compile(r"\s*\{\s*(?:[\"'\u2018-\u201e]|\}\s*$)")


class Entry(NamedTuple):
    """What a format's reader found at one place: a row's values, or why there are none."""

    number: int  # of the line or the row, as an editor or a spreadsheet shows it
    values: object | InputError


@dataclass(frozen=True, eq=False)
class Row:
    number: int
    path: Path
    page: int | None  # None stands for the whole file.
    prompt: str | None
    answer: str | Json

    def prompt_or(self, default: str) -> str:
        return default if self.prompt is None else self.prompt


def checked_row(entry: Entry, folder: Path) -> Row:
    """`folder` is the data file's. Raises InputError for a bad row."""
    if isinstance(entry.values, InputError):
        raise entry.values
    if not isinstance(entry.values, dict):
        raise InputError('A row must be an object, such as {"file": "a.png", "answer": "text"}.')
    values = checks.mapping("A row", entry.values, ROW_KEYS)
    for key in ("file", "answer"):
        if values.get(key) is None:
            raise InputError(f"It has no {key}. Add one, or remove the row.")
    page = values.get("page")
    prompt = values.get("prompt")
    return Row(
        number=entry.number,
        path=_located(checks.text("file", values["file"], _LONGEST_PATH), folder),
        page=None if page is None else checks.integer("page", page, 1, 10**9),
        prompt=None if prompt is None else checks.text("prompt", prompt, _LONGEST_TEXT),
        answer=_checked_answer(values["answer"]),
    )


def _located(name: str, folder: Path) -> Path:
    if not name.strip() or "\0" in name:
        raise InputError(f"file is {checks.show(name)}. Name an image or a PDF.")
    if "\\" in name and not os.path.lexists(folder / name):
        name = name.replace("\\", "/")  # It was written on Windows.
    return folder / name


def _checked_answer(answer: object) -> str | Json:
    if isinstance(answer, str) and _STARTS_AN_OBJECT.match(answer):
        # A cell of a CSV can hold an object only as text, and other trainers want it so too.
        try:
            answer = json.loads(answer, object_pairs_hook=without_repeated_keys)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"answer looks like an object, but is not valid JSON ({error}). "
                'Write it with straight double quotes, as in {"total": "9.00"}.'
            ) from None
    if isinstance(answer, str):
        return checks.text("answer", answer, _LONGEST_TEXT).strip()
    if not isinstance(answer, dict):
        raise InputError(
            f"answer must be text or an object, got {checks.show(answer)}. "
            'Put it in one, as in {"value": ...}.'
        )
    _check_depth(answer, _DEEPEST_ANSWER)
    try:
        text = json.dumps(answer, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise InputError("answer holds NaN or infinity. Write null for a missing value.") from None
    checks.text("answer", text, _LONGEST_TEXT)
    return cast(Json, _blanks_as_null(answer))


def _blanks_as_null(value: object) -> object:
    """A blank field is null, as an empty cell of a CSV is."""
    if isinstance(value, list):
        return [_blanks_as_null(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: None if isinstance(item, str) and not item.strip() else _blanks_as_null(item)
        for key, item in value.items()
    }


def _check_depth(value: object, levels: int) -> None:
    if not isinstance(value, dict | list):
        return
    if levels == 0:
        raise InputError(f"answer is nested over {_DEEPEST_ANSWER} levels deep. Flatten it.")
    for item in value.values() if isinstance(value, dict) else value:
        _check_depth(item, levels - 1)
