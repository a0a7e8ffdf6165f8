"""What an answer is taken apart into. A stream sends each piece as it comes."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class ReasoningText:
    text: str


@dataclass(frozen=True)
class ContentText:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex}")


@dataclass(frozen=True)
class ArgumentsText:
    """More of the JSON of the call that started last."""

    text: str


Piece = ReasoningText | ContentText | CallStart | ArgumentsText


class Parser(Protocol):
    """The pieces add up to the same, however the answer is cut into deltas."""

    def push(self, text: str) -> list[Piece]:
        """Takes more of the answer. What may be the start of a marker is held back."""

    def close(self) -> list[Piece]:
        """Says that the answer has ended, and returns all that was held back."""


class PlainParser:
    def push(self, text: str) -> list[Piece]:
        return as_content(text)

    def close(self) -> list[Piece]:
        return []


def as_content(text: str) -> list[Piece]:
    return [ContentText(text)] if text else []


def length_before_markers(text: str, markers: Iterable[str]) -> int:
    """The length of a text without a marker's beginning at its end, or whitespace there."""
    length = len(text)
    for marker in markers:
        for size in range(1, len(marker)):
            if text.endswith(marker[:size]):
                length = min(length, len(text) - size)
    return len(text[:length].rstrip())
