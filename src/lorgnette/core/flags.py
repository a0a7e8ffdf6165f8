"""An option's flag, spelled as vLLM spells it, and how the words after it are read."""

import argparse
import json
import re
from collections.abc import Callable
from typing import Any

from lorgnette.core.option import (
    Choice,
    Dict,
    Integer,
    Kind,
    ListOf,
    Number,
    Switch,
    Text,
    TextOrTrue,
)

# A parser's `add_argument`, or that of one of its groups.
AddArgument = Callable[..., argparse.Action]

_SHORT_FLAGS = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "quantization": "-q",
    "speculative_config": "-sc",
    "compilation_config": "-cc",
    "optimization_level": "-O",
    "output": "-o",
}
_COUNT_WITH_UNIT = re.compile(r"(\d+(?:\.\d+)?)([kmgtKMGT])")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flag(
    add: AddArgument, name: str, kind: Kind, help_text: str = argparse.SUPPRESS
) -> argparse.Action:
    spellings = [flag_of(name)]
    if name in _SHORT_FLAGS:
        spellings.append(_SHORT_FLAGS[name])
    return add(*spellings, help=help_text, **_argparse_settings(kind))


def _argparse_settings(kind: Kind) -> dict[str, Any]:
    match kind:
        case Switch():
            return {"action": argparse.BooleanOptionalAction}
        case Integer():
            return {"type": count, "metavar": "N"}
        case Number():
            return {"type": float, "metavar": "X"}
        case Text():
            return {"metavar": kind.placeholder}
        case TextOrTrue():
            return {"nargs": "?", "const": True, "metavar": kind.placeholder}
        case Choice():
            return {"metavar": "{" + ",".join(kind.values) + "}"}
        case ListOf():
            return {"nargs": "+"} | _argparse_settings(kind.item)
        case Dict():
            return {"action": _MergeJson, "metavar": "JSON"}
    return {"type": guess_value}


def parse_word(kind: Kind, word: str) -> Any:
    """Reads one word as the flag of this kind would. Raises ValueError if it cannot."""
    parse = _argparse_settings(kind).get("type", str)
    return parse(word)


def count(word: str) -> int:
    """Reads an integer, where 8k is 8,000 and 8K is 8,192. "auto" is -1."""
    if word == "auto":
        return -1
    match = _COUNT_WITH_UNIT.fullmatch(word)
    if match is None:
        return int(word)
    number, unit = match.groups()
    base = 1000 if unit.islower() else 1024
    multiplier: int = base ** ("kmgt".index(unit.lower()) + 1)
    return round(float(number) * multiplier)


def guess_value(word: str) -> Any:
    """Reads a word whose type is not declared: as JSON, as a count like 8k, or else as text."""
    if word == "None":  # This is how vLLM's launch lines leave a flag at its default.
        return None
    if _COUNT_WITH_UNIT.fullmatch(word):
        return count(word)
    try:
        return json.loads(word)
    except ValueError:
        return word


def merged(old: Any, new: Any) -> Any:
    """Lays `new` over `old`. Where both are dicts, at any depth, the keys of both are kept."""
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    return old | {key: merged(old.get(key), value) for key, value in new.items()}


class _MergeJson(argparse.Action):
    """Takes a JSON object, and lays it over those given before with the same flag."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        given = guess_value(values)
        if not isinstance(given, dict):
            message = f"""must be a JSON object, like '{{"key": 1}}', got {values!r}"""
            raise argparse.ArgumentError(self, message)
        setattr(namespace, self.dest, merged(getattr(namespace, self.dest, None), given))
