"""Rewrites the pattern that pydantic 2.12 gives a `Decimal`, whose lookaheads llguidance lacks.

Each new pattern matches only strings that the old one matches, and can spell every value of them.
"""

import re
from typing import Any

_PREFIX = r"^(?!^[-+.]*$)[+-]?0*"
_COUNT = r"(\d{1,2})"


def _shape(pattern: str) -> re.Pattern[str]:
    """Matches one of pydantic's patterns, with a count in place of each N."""
    return re.compile(re.escape(_PREFIX + pattern).replace("N", _COUNT))


_UNBOUNDED = _shape(r"\d*\.?\d*$")
_PLACES = _shape(r"\d*\.?\d{0,N}0*$")
_DIGITS = _shape(r"(?:\d{0,N}|(?=[\d.]{1,N}0*$)\d*\.\d*0*$)")
_DIGITS_AND_PLACES = _shape(r"(?:\d{0,N}|(?=[\d.]{1,N}0*$)\d{0,N}\.\d{0,N}0*$)")


def without_lookaheads(schema: dict[str, Any]) -> dict[str, Any]:
    """An `object_hook` for `json.loads`."""
    pattern = schema.get("pattern")
    if schema.get("type") == "string" and isinstance(pattern, str):
        numbers = _unsigned_numbers(pattern)
        if numbers is not None:
            schema["pattern"] = f"^[+-]?(?:{numbers})$"
    return schema


def _unsigned_numbers(pattern: str) -> str | None:
    if _UNBOUNDED.fullmatch(pattern):
        return r"\d+(?:\.\d+)?"
    if match := _PLACES.fullmatch(pattern):
        return r"\d+" + _fraction(int(match[1]))
    if match := _DIGITS_AND_PLACES.fullmatch(pattern):
        return _whole_part(int(match[3])) + _fraction(int(match[4]))
    if match := _DIGITS.fullmatch(pattern):
        digits = int(match[1])
        forms = [_whole_part(whole) + _fraction(digits - whole) for whole in range(digits + 1)]
        return "|".join(forms)
    return None


def _whole_part(digits: int) -> str:
    return rf"\d{{1,{digits}}}" if digits else "0"


def _fraction(places: int) -> str:
    return rf"(?:\.\d{{1,{places}}})?" if places else ""
