"""Finds the tool calls in an answer whose model was free to make them or not.

A call is given out once it is whole. One that is malformed or cut short stays in the content, so
nothing is lost, and a client never runs half a call.
"""

import re

from lorgnette.server.parsing.call_syntax import read_calls
from lorgnette.server.parsing.pieces import (
    ArgumentsText,
    CallStart,
    Piece,
    as_content,
    length_before_markers,
)
from lorgnette.server.tools.use import ToolUse

_LLAMA_TAG = "<|python_tag|>"
_JSON_STRING = r'"(?:\\.|[^"\\])*+"?'  # It may not have ended yet.


class _CallMaker:
    def __init__(self, use: ToolUse) -> None:
        self._use = use
        self._parameters = {each.name: each.parameters or {} for each in use.callable}
        self.has_called = False

    def pieces(self, text: str) -> list[Piece] | None:
        """Returns None if the text is not made of calls."""
        calls = read_calls(text, self._parameters, is_marked=bool(self._use.format.starts))
        if not calls:
            return None
        pieces: list[Piece] = []
        for call in calls:
            if self._use.parallel or not self.has_called:
                pieces += [CallStart(call.name), ArgumentsText(call.arguments)]
            self.has_called = True
        return pieces


class MarkedCallParser:
    """Whitespace before a call, and after the last one, is dropped."""

    def __init__(self, use: ToolUse) -> None:
        self._format = use.format
        self._calls = _CallMaker(use)
        self._start = re.compile("|".join(map(re.escape, use.format.starts)))
        self._opening = ""  # the marker of the call that is open, with the whitespace before it
        self._held = ""

    def push(self, text: str) -> list[Piece]:
        self._held += text
        pieces: list[Piece] = []
        while True:
            if not self._opening:
                pieces += self._read_content()
            end = self._find_end() if self._opening else None
            if end is None:
                return pieces
            inside = self._held[: end.start()]
            self._held = self._held[end.end() :]
            pieces += self._end_call(inside, end[0])

    def close(self) -> list[Piece]:
        if self._opening:
            return self._end_call(self._held, "")
        if self._calls.has_called and self._held.isspace():
            return []
        return as_content(self._held)

    def _read_content(self) -> list[Piece]:
        start = self._start.search(self._held)
        if start is None:
            content = self._held[: length_before_markers(self._held, self._format.starts)]
            self._held = self._held[len(content) :]
        else:
            content = self._held[: start.start()].rstrip()
            self._opening = self._held[len(content) : start.end()]
            self._held = self._held[start.end() :]
        return as_content(content)

    def _find_end(self) -> re.Match[str] | None:
        """A marker inside a JSON string is part of an argument."""
        marker = self._format.end
        if not marker or marker not in self._held:
            return None
        pattern = re.escape(marker)
        if self._held.lstrip().startswith(("{", "[")):
            pattern += f"|{_JSON_STRING}"
        matches = re.finditer(pattern, self._held, re.DOTALL)
        return next((match for match in matches if match[0] == marker), None)

    def _end_call(self, inside: str, end: str) -> list[Piece]:
        whole_text = self._opening + inside + end
        self._opening = ""
        pieces = self._calls.pieces(inside)
        return as_content(whole_text) if pieces is None else pieces


class BareCallParser:
    """Llama 3 writes a call as its whole answer, so one that starts like JSON waits for its end."""

    def __init__(self, use: ToolUse) -> None:
        self._calls = _CallMaker(use)
        self._is_content = False
        self._held = ""

    def push(self, text: str) -> list[Piece]:
        if self._is_content:
            return as_content(text)
        self._held += text
        beginning = self._held.lstrip()
        if _LLAMA_TAG.startswith(beginning) or beginning.startswith(("{", _LLAMA_TAG)):
            return []
        self._is_content = True
        return as_content(self._held)

    def close(self) -> list[Piece]:
        if self._is_content:
            return []
        pieces = self._calls.pieces(self._held.lstrip().removeprefix(_LLAMA_TAG))
        return as_content(self._held) if pieces is None else pieces
