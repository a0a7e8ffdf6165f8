"""The flags of `lorgnette serve` as a YAML mapping: a --config file, or a Ray Serve config's args.

YAML guesses each value's type, so that 0123 becomes 83, 1.10 becomes 1.1 and `no` becomes false.
Here it is the flag's kind that decides, and text stays as it was typed.
"""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lorgnette.cli.flags import nest
from lorgnette.core import checks
from lorgnette.core.errors import InputError
from lorgnette.core.flags import guess_value, opposite_of, parse_dict, parse_word
from lorgnette.core.merging import merged
from lorgnette.core.option import Choice, Dict, Kind, ListOf, Switch, Text, TextOrTrue

log = logging.getLogger(__name__)

# YAML reads 010 as octal and 1:30 in base 60. Nobody who types those means that.
_SURPRISING_NUMBER = re.compile(r"[-+]?0\d+|.*:.*")


@dataclass(frozen=True)
class _Scalar:
    """A value that YAML does not take for a string."""

    text: str  # as it was typed
    value: object  # as YAML reads it


class _Loader(yaml.SafeLoader):
    """Gives a `_Scalar` for each value that is not a string, and notices repeated keys."""

    def construct_typed_scalar(self, node: yaml.ScalarNode) -> object:
        if node.tag.endswith(":timestamp") or _SURPRISING_NUMBER.fullmatch(node.value):
            return node.value
        return _Scalar(node.value, yaml.SafeLoader.yaml_constructors[node.tag](self, node))

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        for name in sorted({name for name in names if names.count(name) > 1}):
            log.warning("%s has %s more than once, and only the last counts.", self.name, name)
        return super().construct_mapping(node, deep)


for _type in ("null", "bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_type}", _Loader.construct_typed_scalar)


@dataclass(frozen=True)
class ConfigReader:
    kinds: Mapping[str, Kind]  # of every flag, by the option's name
    protecting: frozenset[str]  # the options that may not be left blank

    def read_file(self, path: Path) -> dict[str, Any]:
        """Returns the values by the options' names, as the same flags would give them."""
        try:
            # Given a file rather than its bytes, YAML's errors quote no line, which may hold a key.
            with path.open("rb") as file:
                config = yaml.load(file, _Loader)
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise InputError(f"Cannot read --config {path}: {error}") from None
        if config is None or _is_null(config):
            return {}
        if not isinstance(config, dict) or "config" in config:
            raise InputError(
                f"{path} must map flags to their values, like `port: 8000`, "
                "and name no other config."
            )
        return self.read_mapping(config, str(path))

    def read_mapping(self, config: Mapping[Any, Any], where: str) -> dict[str, Any]:
        """Also takes a mapping that another program has read from YAML."""
        values: dict[str, Any] = {}
        for key, given in config.items():
            flag, _, dotted_keys = _key_text(key).partition(".")
            name = flag.replace("-", "_")
            if self._is_left_out(name, given, where):
                continue
            try:
                name, value = self._read_entry(name, dotted_keys, given)
            except ValueError as error:
                raise InputError(f"In {where}, {flag} {error}") from None
            if name in values and not isinstance(value, dict):
                log.warning("%s has %s more than once, and only the last counts.", where, flag)
            values[name] = merged(values.get(name), value)
        return values

    def _is_left_out(self, name: str, given: object, where: str) -> bool:
        """Whether the value asks for the default. Refuses one that may have lost its content."""
        if not _is_null(given) and given != []:
            return False
        is_blank = given == _Scalar("", None)
        remedy = "Give it a value, in quotes if it starts with #, or remove the line."
        # The API key is stricter than the other options that protect. Even `null` and `[]` are
        # refused, since a template writes those for a variable that is not set.
        if name == "api_key" or (is_blank and name in self.protecting):
            raise InputError(f"In {where}, {name} is empty, which would protect nothing. {remedy}")
        if is_blank:
            log.warning("In %s, %s is empty, so its default applies. %s", where, name, remedy)
        return True

    def _read_entry(self, name: str, dotted_keys: str, given: object) -> tuple[str, Any]:
        """Raises ValueError with the rest of a sentence that starts with the flag."""
        negated = opposite_of(name) or name.removeprefix("no_")
        if name not in self.kinds and isinstance(self.kinds.get(negated), Switch):
            return negated, not _read_value(Switch(), given)
        if name not in self.kinds:
            hint = checks.nearest(name, self.kinds) or " Remove it."
            raise ValueError(f"is not a flag of `lorgnette serve`.{hint}")
        if dotted_keys:
            value = guess_value(given) if isinstance(given, str) else _as_data(given)
            given = nest(dotted_keys, value)
        return name, _read_value(self.kinds[name], given)


def _read_value(kind: Kind, given: object) -> Any:
    if isinstance(kind, ListOf):
        items = given if isinstance(given, list) else [given]
        return [_read_value(kind.item, item) for item in items]
    if isinstance(given, list) and len(given) == 1:
        given = given[0]
    data = _as_data(given)
    if isinstance(kind, Switch):
        if not isinstance(data, bool):
            raise ValueError(f"must be true or false, got {checks.show(data)}.")
        return data
    if isinstance(kind, TextOrTrue) and isinstance(data, bool):
        return data
    if isinstance(kind, Text | TextOrTrue | Choice):
        return _as_text(given)
    if isinstance(kind, Dict):
        data = parse_dict(data) if isinstance(data, str) else data
        if not isinstance(data, dict):
            raise ValueError(f"must be a mapping, like {{key: 1}}, got {checks.show(data)}.")
        return data
    if not isinstance(data, str):
        return data  # The option's own check judges it.
    try:
        return parse_word(kind, data)
    except ValueError:
        raise ValueError(f"must be a number, got {checks.show(data)}.") from None


def _is_null(given: object) -> bool:
    return given is None or (isinstance(given, _Scalar) and given.value is None)


def _as_text(given: object) -> str:
    """Returns a value as it was typed. A mapping, such as an adapter's, is written as JSON."""
    if isinstance(given, str):
        return given
    if isinstance(given, dict):
        filled = {key: value for key, value in given.items() if not _is_null(value)}
        return json.dumps({_key_text(key): _as_text(value) for key, value in filled.items()})
    if isinstance(given, list):
        raise ValueError("takes one value, got a list.")
    if _is_null(given):
        raise ValueError("has an empty item. Give it a value, in quotes if it starts with #.")
    if isinstance(given, _Scalar):
        return given.text
    # Another program has read the YAML, so the spelling is lost.
    log.warning("A value that should be text is a number or a switch. Put it in quotes.")
    return str(given)


def _as_data(given: object) -> Any:
    """Returns a value as YAML reads it, with every key as text."""
    if isinstance(given, _Scalar):
        return given.value
    if isinstance(given, list):
        return [_as_data(item) for item in given]
    if isinstance(given, dict):
        return {_key_text(key): _as_data(value) for key, value in given.items()}
    return given


def _key_text(key: object) -> str:
    return key.text if isinstance(key, _Scalar) else str(key)
