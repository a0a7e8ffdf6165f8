"""Reads the calls of an answer that the grammar has held to them. Arguments stream as they come."""

import json

from lorgnette.server.parsing.pieces import ArgumentsText, CallStart, Piece

# How many brackets are open in [{"name": "...", "arguments": {...}}, ...].
_CALL_DEPTH = 2
_ARGUMENTS_DEPTH = 3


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


class CallListParser:
    """The answer is a JSON list of calls, in each of which the name comes before the arguments."""

    def __init__(self) -> None:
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
            if (depth_before, self._depth) == (_CALL_DEPTH, _ARGUMENTS_DEPTH):
                if arguments:
                    pieces.append(ArgumentsText(arguments))
                arguments = ""
                pieces.append(CallStart(json.loads(self._head + "null}")["name"]))
            if max(depth_before, self._depth) >= _ARGUMENTS_DEPTH:
                arguments += character
            elif self._depth == _CALL_DEPTH:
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
