"""Chooses the parsers for a request, and runs one answer through them."""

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
        self, use: ToolUse, reasoning: Reasoning | None, *, include_reasoning: bool
    ) -> None:
        self.call_count = 0  # the calls that have started so far
        self.has_reasoned = False
        self._include_reasoning = include_reasoning
        self._parser = _call_parser(use)
        if reasoning is not None:
            self._parser = ReasoningParser(reasoning, self._parser)

    def read(self, answer: CompletionOutput) -> list[Piece]:
        """Takes a whole answer, or its next delta."""
        pieces = self._parser.push(answer.text)
        if answer.finished():
            pieces += self._parser.close()
        self.call_count += sum(isinstance(piece, CallStart) for piece in pieces)
        self.has_reasoned |= any(isinstance(piece, ReasoningText) for piece in pieces)
        if self._include_reasoning:
            return pieces
        return [piece for piece in pieces if not isinstance(piece, ReasoningText)]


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
