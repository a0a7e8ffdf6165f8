"""Separates the reasoning at an answer's start from the rest."""

from enum import Enum, auto

from lorgnette.core.answer_markers import Reasoning
from lorgnette.server.parsing.pieces import Parser, Piece, ReasoningText, length_before_markers


class _Place(Enum):
    BEFORE = auto()  # It is not yet known whether the answer starts with reasoning.
    INSIDE = auto()
    AFTER = auto()


class ReasoningParser:
    """Hands what follows the reasoning to `rest`. Whitespace beside the markers is dropped."""

    def __init__(self, reasoning: Reasoning, rest: Parser) -> None:
        self.markers = reasoning.markers
        self._rest = rest
        self._place = _Place.INSIDE if reasoning.has_started else _Place.BEFORE
        self.has_started = reasoning.has_started
        self._follows_marker = reasoning.has_started
        self._held = ""

    @property
    def has_ended(self) -> bool:
        return self._place is _Place.AFTER

    def push(self, text: str) -> list[Piece]:
        self._held += text
        pieces: list[Piece] = []
        if self._place is _Place.BEFORE:
            self._look_for_start()
        if self._place is _Place.INSIDE:
            pieces += self._read_reasoning()
        if self._place is _Place.AFTER:
            self._drop_space_after_marker()
            pieces += self._rest.push(self._held)
            self._held = ""
        return pieces

    def close(self) -> list[Piece]:
        if self._place is _Place.INSIDE:
            # The answer was cut short, so there is no rest.
            return [ReasoningText(self._held)] if self._held else []
        return self._rest.push(self._held) + self._rest.close()

    def _look_for_start(self) -> None:
        beginning = self._held.lstrip()
        if beginning.startswith(self.markers.start):
            self.has_started = True
            self._pass_marker(beginning.removeprefix(self.markers.start), _Place.INSIDE)
        elif not self.markers.start.startswith(beginning):
            self._place = _Place.AFTER

    def _read_reasoning(self) -> list[Piece]:
        self._drop_space_after_marker()
        reasoning, marker, rest = self._held.partition(self.markers.end)
        if marker:
            reasoning = reasoning.rstrip()
            self._pass_marker(rest, _Place.AFTER)
        else:
            length = length_before_markers(self._held, [self.markers.end])
            reasoning = self._held[:length]
            self._held = self._held[length:]
        return [ReasoningText(reasoning)] if reasoning else []

    def _pass_marker(self, rest: str, place: _Place) -> None:
        self._held = rest
        self._place = place
        self._follows_marker = True

    def _drop_space_after_marker(self) -> None:
        if self._follows_marker:
            self._held = self._held.lstrip()
            self._follows_marker = not self._held
