"""Chooses the parsers for a request, and runs one answer through them."""

from bisect import bisect_left
from collections.abc import Callable

from lorgnette.core.answer_markers import Reasoning
from lorgnette.core.outputs import CompletionOutput
from lorgnette.server.parsing.forced_calls import NamedCallParser, RequiredCallsParser
from lorgnette.server.parsing.free_calls import BareCallParser, MarkedCallParser
from lorgnette.server.parsing.pieces import CallStart, Parser, Piece, PlainParser, ReasoningText
from lorgnette.server.parsing.reasoning import ReasoningParser
from lorgnette.server.tools.use import ToolUse


class AnswerParser:
    """One for each of a request's `n` answers."""

    def __init__(
        self,
        use: ToolUse,
        reasoning: Reasoning | None,
        decode: Callable[[list[int]], str],
        *,
        include_reasoning: bool,
    ) -> None:
        self.call_count = 0  # the calls that have started so far
        self._decode = decode
        self._include_reasoning = include_reasoning
        self._token_ids: list[int] = []
        self._parser = _call_parser(use)
        self._reasoning_parser = None
        self._reasoning_tokens: int | None = None  # It is known once the reasoning has ended.
        if reasoning is not None:
            self._reasoning_parser = ReasoningParser(reasoning, self._parser)
            self._parser = self._reasoning_parser

    def read(self, answer: CompletionOutput) -> list[Piece]:
        """Takes a whole answer, or its next delta."""
        self._token_ids += answer.token_ids
        pieces = self._parser.push(answer.text)
        if answer.finished():
            pieces += self._parser.close()
        self.call_count += sum(isinstance(piece, CallStart) for piece in pieces)
        if self._include_reasoning:
            return pieces
        return [piece for piece in pieces if not isinstance(piece, ReasoningText)]

    def reasoning_tokens(self) -> int:
        """Counts the tokens of the reasoning so far, with its markers."""
        parser = self._reasoning_parser
        if parser is None or not parser.has_started:
            return 0
        if not parser.has_ended:
            return len(self._token_ids)

        def holds_end(length: int) -> bool:
            return parser.markers.end in self._decode(self._token_ids[:length])

        if self._reasoning_tokens is None:
            self._reasoning_tokens = bisect_left(range(len(self._token_ids)), True, key=holds_end)
        return self._reasoning_tokens


def _call_parser(use: ToolUse) -> Parser:
    match use.mode:
        case "none":
            return PlainParser()
        case "named":
            return NamedCallParser(use.callable[0].name)
        case "required":
            return RequiredCallsParser(in_list=use.format.in_list)
        case "auto":
            return MarkedCallParser(use) if use.format.starts else BareCallParser(use)
