"""How an option is declared. Its check, its flag and its part in a job's fingerprint follow.

An option is a field of a dataclass, with `option(...)` as its value:

    max_num_seqs: int = option(64, Integer(1), "The most sequences in one step.")
"""

import copy
import dataclasses
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lorgnette.core import checks
from lorgnette.core.errors import InputError

# Takes an option's name and a caller's value. Returns the value in its plain form, or raises.
Check = Callable[[str, Any], Any]


class Kind:
    """The type and range of an option. This base class takes any value."""

    def check(self, name: str, value: Any) -> Any:
        return value


class Switch(Kind):
    def check(self, name: str, value: Any) -> bool:
        return checks.flag(name, value)


@dataclass(frozen=True)
class Integer(Kind):
    low: float = -math.inf
    high: float = math.inf

    def check(self, name: str, value: Any) -> int:
        return checks.integer(name, value, self.low, self.high)


@dataclass(frozen=True)
class Number(Kind):
    low: float = -math.inf
    high: float = math.inf

    def check(self, name: str, value: Any) -> float:
        return checks.number(name, value, self.low, self.high)


@dataclass(frozen=True)
class Text(Kind):
    """A string. A path object counts as one."""

    placeholder: str = "TEXT"  # stands for the value in --help

    def check(self, name: str, value: Any) -> str:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        return checks.text(name, value)


@dataclass(frozen=True)
class TextOrTrue(Kind):
    """A string, or a switch. Its flag may stand alone, which means True."""

    placeholder: str = "TEXT"

    def check(self, name: str, value: Any) -> str | bool:
        if not isinstance(value, str | bool):
            raise InputError(f"{name} must be a string or True.")  # The value may be a secret.
        return value


class Choice(Kind):
    def __init__(self, *values: str) -> None:
        self.values = values

    def check(self, name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in self.values:
            choices = ", ".join(self.values)
            raise InputError(f"{name}={checks.show(value)} is not supported. Use one of {choices}.")
        return value


@dataclass(frozen=True)
class ListOf(Kind):
    item: Kind

    def check(self, name: str, value: Any) -> list[Any]:
        return [self.item.check(f"each of {name}", item) for item in checks.items(name, value)]


class Dict(Kind):
    """On the command line, this is JSON."""

    def check(self, name: str, value: Any) -> dict[Any, Any]:
        return checks.mapping(name, value)


@dataclass(frozen=True)
class Option:
    default: Any
    kind: Kind
    help: str
    check: Check
    changes_answers: bool
    protects: bool


def option(
    default: Any,
    kind: Kind,
    help: str,
    *,
    check: Check | None = None,
    changes_answers: bool = False,
    protects: bool = False,
    secret: bool = False,
) -> Any:
    """Declares a dataclass's field as an option.

    `check` replaces the kind's own, for a value that needs more than a type and a range.
    `changes_answers` says that a converted page must be read again when the option changes.
    `protects` says that the default is the less safe choice. A config file may then not leave the
    value blank, as a comment or an unfilled template does. It may still ask for the default.
    `secret` keeps the value out of the dataclass's repr.
    """
    declared = Option(default, kind, help, check or kind.check, changes_answers, protects)
    settings: dict[str, Any] = {"repr": not secret, "metadata": {"option": declared}}
    if isinstance(default, dict | list):
        return dataclasses.field(default_factory=lambda: copy.copy(default), **settings)
    return dataclasses.field(default=default, **settings)


def declared_options(cls: type) -> dict[str, Option]:
    """The options of a dataclass, by name."""
    fields = dataclasses.fields(cls)
    return {field.name: field.metadata["option"] for field in fields if "option" in field.metadata}


def check_options(instance: object, prefix: str = "") -> None:
    """Checks each option of a dataclass, and replaces its value with the plain form.

    None passes where it is the default. `prefix` goes before the names in errors.
    """
    for name, declared in declared_options(instance.__class__).items():
        value = getattr(instance, name)
        if value is not None or declared.default is not None:
            # The dataclass may be frozen.
            object.__setattr__(instance, name, declared.check(prefix + name, value))


@dataclass(frozen=True)
class Unsupported:
    """An option of vLLM's or OpenAI's that we know but cannot honour."""

    remedy: str
    inert_values: tuple[Any, ...] = ()  # These ask for nothing, and so does None.
    kind: Kind = dataclasses.field(default_factory=Kind)  # how many words its flag takes

    def check(self, name: str, value: Any) -> None:
        if value is not None and value not in self.inert_values:
            raise InputError(f"{name} is not supported. {self.remedy}", param=name)
