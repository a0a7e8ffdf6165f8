"""Reads the calls of an answer that the grammar has held to them. Arguments stream as they come."""

import json

from lorgnette.server.parsing.pieces import ArgumentsText, CallStart, Piece


class NamedCallParser:
    """The whole answer is one function's arguments."""

    def __init__(self, name: str) -> None:
        self._start: list[Piece] = [CallStart(name)]

    def push(self, text: str) -> list[Piece]:
        if not text:
            return []
        return [*self.close(), ArgumentsText(text)]

    def close(self) -> list[Piece]:
        start = self._start
        self._start = []
        return start


class RequiredCallsParser:
    """The answer is JSON calls, in a list or between markers. A name precedes its arguments."""

    def __init__(self, *, in_list: bool) -> None:
        # A depth counts the open brackets. No marker holds a bracket or a quote.
        self._call_depth = 2 if in_list else 1
        self._arguments_depth = self._call_depth + 1
        self._depth = 0
        self._in_string = False
        self._is_escaped = False
        self._head = ""  # the present call, up to its arguments

    def push(self, text: str) -> list[Piece]:
        pieces: list[Piece] = []
        arguments = ""
        for character in text:
            depth_before = self._depth
            self._advance(character)
            if (depth_before, self._depth) == (self._call_depth, self._arguments_depth):
                if arguments:
                    pieces.append(ArgumentsText(arguments))
                arguments = ""
                pieces.append(CallStart(json.loads(self._head + "null}")["name"]))
            if max(depth_before, self._depth) >= self._arguments_depth:
                arguments += character
            elif self._depth == self._call_depth:
                self._head += character
            else:
                self._head = ""
        if arguments:
            pieces.append(ArgumentsText(arguments))
        return pieces

    def close(self) -> list[Piece]:
        return []

    def _advance(self, character: str) -> None:
        if self._is_escaped:
            self._is_escaped = False
        elif self._in_string:
            self._is_escaped = character == "\\"
            self._in_string = character != '"'
        elif character == '"':
            self._in_string = True
        elif character in "[{":
            self._depth += 1
        elif character in "]}":
            self._depth -= 1
