"""What a chat template's operations cost, and how much one rendering may spend.

Work is counted in steps rather than seconds, so that a busy machine refuses nothing that an idle
one accepts. Each operation pays before it runs, since Python cannot interrupt one.
"""

import re
from collections.abc import MappingView, Sequence, Sized
from typing import Any

from jinja2.utils import Namespace

from lorgnette.core.errors import InputError

# Copying or comparing text is much faster than a filter, which may visit each character in Python.
COPIED_PER_STEP = 128
FILTERED_PER_STEP = 8
STEPS_PER_CALL = 4  # A call takes several times as long as a turn of a loop.

# Both are multiples of the number of characters that a prompt may have.
_STEPS_PER_CHARACTER = 4
_LARGEST_VALUE_FACTOR = 16
_MOST_BITS = 1 << 14  # This is more than the 4,300 digits that Python will print.

_CONTAINERS = (list, tuple, set, range, MappingView)
# The filters and methods whose result is as long as an argument says.
_SIZED_BY_ARGUMENT = frozenset({"batch", "center", "ljust", "rjust", "slice", "to_bytes", "zfill"})
# Those that may write an argument once for each character or item of their subject.
_REPEATING_ARGUMENT = frozenset({"expandtabs", "tojson", "translate", "urlize", "wordwrap"})
# Those that search their argument once for each character of their subject.
_STRIPPING = frozenset({"lstrip", "rstrip", "strip", "trim"})
_FORMAT_WIDTH = re.compile(r"%(?:\([^()]*\))?[-+ #.\d]+|:[^{}:]*\}")
_WIDTH_FROM_ARGUMENT = re.compile(r"%(?:\([^()]*\))?[-+ #.\d]*\*|:[^{}:]*\{")


class WorkBudget:
    """The steps that are left to one rendering."""

    def __init__(self, max_characters: int) -> None:
        self._limit = _STEPS_PER_CHARACTER * max_characters
        self._left = self._limit
        self._largest_value = _LARGEST_VALUE_FACTOR * max_characters

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise InputError(
                f"The chat template takes over {self._limit:,} steps. "
                "Simplify the template, or shorten the conversation."
            )

    def spend_on_size(self, size: int, per_step: int) -> None:
        if size > self._largest_value:
            raise InputError(
                f"The chat template builds a value of over {self._largest_value:,} characters. "
                "Simplify the template, or shorten the conversation."
            )
        self.spend(1 + size // per_step)

    def read(self, value: object, per_step: int) -> int:
        """Pays for going through a value. Returns about the number of characters it prints as."""
        size = len(value) if isinstance(value, str) else self._nested_size(value)
        self.spend_on_size(size, per_step)
        return size

    def spend_on_operator(self, operator: str, left: Any, right: Any) -> None:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() + right.bit_length()
            if operator == "**" and abs(left) > 1:
                bits = left.bit_length() * max(right, 1)
            _check_bits(bits)
            self.spend_on_size(bits, COPIED_PER_STEP)
            return
        if operator == "%" and isinstance(left, str | bytes):
            self.spend_on_call("format", [left, right])
            return
        if operator == "-":  # The keys of a dict can be subtracted, which hashes each.
            self.read((left, right), COPIED_PER_STEP)
        size = copied_size(left) + copied_size(right)
        if operator == "*":
            size *= max(1, _number(left), _number(right))
        self.spend_on_size(size, COPIED_PER_STEP)

    def spend_on_call(self, name: str, values: Sequence[Any]) -> None:
        """Pays for a filter, a test or a method. `values` are its subject and its arguments."""
        self.spend(STEPS_PER_CALL)
        sizes = [self.read(value, FILTERED_PER_STEP) for value in values]
        if len(values) > 1:
            self.spend_on_size(_growth(name, values, sizes), FILTERED_PER_STEP)

    def _nested_size(self, value: object) -> int:
        """A list may hold one value many times over, and print far longer than it is in memory."""
        size = 0
        unread = [(value, 1)]
        while unread:
            item, depth = unread.pop()
            size += depth  # JSON may indent each item by its depth.
            if isinstance(item, str | bytes):
                size += len(item)
            elif isinstance(item, int):
                _check_bits(item.bit_length())
                size += item.bit_length() // 3
            elif isinstance(item, Namespace):
                unread.append((item._Namespace__attrs, depth))
            elif isinstance(item, dict):
                self.spend(2 * len(item))
                unread += [(child, depth + 1) for child in (*item, *item.values())]
            elif isinstance(item, _CONTAINERS):
                self.spend(len(item))
                unread += [(child, depth + 1) for child in item]  # type: ignore[union-attr]
        return size


def copied_size(value: object) -> int:
    """Returns the characters or items that a shallow copy moves."""
    return len(value) if isinstance(value, str | bytes | list | tuple | dict) else 0


def _growth(name: str, values: Sequence[Any], sizes: Sequence[int]) -> int:
    """Estimates the cost of the calls for which it can far exceed the size of their values."""
    subject, *arguments = values
    number = max(map(_number, arguments))
    widest = max(number, *sizes[1:])
    if name in _SIZED_BY_ARGUMENT:
        return number
    if name in _REPEATING_ARGUMENT:
        return sizes[0] * widest
    if name in _STRIPPING:
        return sizes[0] * sizes[1] // COPIED_PER_STEP
    if name == "round":
        _check_bits(number)
    if name == "indent":
        return (len(str(subject).splitlines()) + 1) * widest
    if name == "replace":
        text = subject if isinstance(subject, bytes) else str(subject)
        old: Any = arguments[0] if isinstance(subject, bytes) else str(arguments[0])
        return text.count(old) * sum(sizes[2:])
    if name == "join":  # The separator is the method's subject, but the filter's argument.
        if isinstance(subject, str | bytes) and not isinstance(arguments[0], str | bytes):
            return sizes[0] * _length(arguments[0])
        return _length(subject) * sum(sizes[1:])
    if name == "sum" and any(isinstance(start, list | tuple) for start in arguments):
        return _length(subject) * sum(sizes) // COPIED_PER_STEP
    if name in ("format", "format_map"):
        return _formatted_size(str(subject), arguments, sum(sizes[1:]))
    return 0


def _formatted_size(form: str, arguments: Sequence[Any], arguments_size: int) -> int:
    """Each field may print all the arguments, padded to the largest width."""
    widths = re.findall(r"\d+", " ".join(_FORMAT_WIDTH.findall(form)))
    if _WIDTH_FROM_ARGUMENT.search(form):
        widths += re.findall(r"\d+", str(arguments))
    fields = form.count("%") + form.count("{")
    return fields * (arguments_size + max(map(int, widths), default=0))


def _number(value: object) -> int:
    return abs(value) if isinstance(value, int) else 0


def _length(value: object) -> int:
    return len(value) if isinstance(value, Sized) else 0


def _check_bits(bits: int) -> None:
    if bits > _MOST_BITS:
        raise InputError(
            f"The chat template builds a number of over {_MOST_BITS:,} bits. Simplify the template."
        )
