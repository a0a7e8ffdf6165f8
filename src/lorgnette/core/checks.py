"""Checks of the caller's values. Each names the field, the value and the limit."""

import difflib
import math
import numbers
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from lorgnette.core.errors import InputError


def show(value: object) -> str:
    """A value for a message: short, and never an object's address."""
    if value is None or isinstance(value, str | numbers.Real):
        brief = reprlib.Repr()
        brief.maxstring = 120
        return brief.repr(value)
    return f"a value of type {type(value).__name__}"


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not low <= int(value) <= high
    ):
        raise InputError(f"{name} must be an integer{_span(low, high)}, got {show(value)}.")
    return int(value)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and low <= value <= high and abs(value) < 1e38):  # finite as a float32 too
        raise InputError(f"{name} must be a finite number{_span(low, high)}, got {show(value)}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, got {show(value)}.")
    return value


def text(name: str, value: Any, longest: float = math.inf) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be a string, got {show(value)}.")
    if len(value) > longest:
        raise InputError(f"{name} has {len(value)} characters; the limit is {longest}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name} has a lone surrogate at character {error.start}. Send valid Unicode."
        ) from None
    return value


def items(name: str, value: Any, most: float = math.inf) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise InputError(f"{name} must be a list, got {show(value)}.")
    if len(values := list(value)) > most:
        raise InputError(f"{name} has {len(values)} items; the limit is {most}.")
    return values


def mapping(name: str, value: Any, keys: Collection[str] | None = None) -> dict[Any, Any]:
    """A copy of a dict, for which None also stands. If `keys` are given, it may have no others."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a dict, got {show(value)}.")
    for key in value:
        if keys is not None and key not in keys:
            raise InputError(
                f"{name} does not support {show(key)}.{nearest(key, keys)} It takes: {', '.join(keys)}."
            )
    return dict(value)


def nearest(name: object, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(str(name), list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def _span(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low} to {high}"
    return f" of at least {low}" if low > -math.inf else ""
