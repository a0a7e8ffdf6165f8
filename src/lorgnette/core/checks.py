"""Checks of a caller's values. Each error names the field, the value and the limit."""

import difflib
import math
import numbers
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from lorgnette.core.errors import InputError

_LONGEST_SHOWN_STRING = 120
_LARGEST_FLOAT32 = 1e38  # rounded down
_LARGEST_SHOWN_INTEGER = 10**100  # Python refuses to print one of several thousand digits.


def show(value: object) -> str:
    """Writes a value for a message: short, and never with an object's address."""
    if isinstance(value, int) and abs(value) > _LARGEST_SHOWN_INTEGER:
        return "a number of over 100 digits"
    if value is None or isinstance(value, str | numbers.Real):
        shortener = reprlib.Repr()
        shortener.maxstring = _LONGEST_SHOWN_STRING
        return shortener.repr(value)
    return f"a value of type {type(value).__name__}"


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (is_integer and low <= int(value) <= high):
        raise InputError(f"{name} must be an integer{_range(low, high)}, got {show(value)}.")
    return int(value)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """The value must also be finite as a float32, which is the type of the logits."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high and abs(value) < _LARGEST_FLOAT32):
        raise InputError(f"{name} must be a finite number{_range(low, high)}, got {show(value)}.")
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
    """Returns any iterable as a new list. A string or a dict is taken for a mistake."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise InputError(f"{name} must be a list, got {show(value)}.")
    values = list(value)
    if len(values) > most:
        raise InputError(f"{name} has {len(values)} items; the limit is {most}.")
    return values


def mapping(name: str, value: Any, keys: Collection[str] | None = None) -> dict[Any, Any]:
    """Returns a copy of a dict, or an empty one for None. With `keys`, it may have no others."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a dict, got {show(value)}.")
    for key in value:
        if keys is not None and key not in keys:
            raise InputError(
                f"{name} does not support {show(key)}.{nearest(key, keys)} "
                f"It takes: {', '.join(keys)}."
            )
    return dict(value)


def nearest(name: object, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest known name, or "" if none is close."""
    # The comparison takes quadratic time, and no name that we know is this long.
    typed = str(name)[:_LONGEST_SHOWN_STRING]
    matches = difflib.get_close_matches(typed, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def _range(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low} to {high}"
    if low > -math.inf:
        return f" of at least {low}"
    return ""
