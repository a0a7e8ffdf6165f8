"""Puts a model's reasoning and its tool calls around the grammar of its answer, in Lark."""

import json
import re

from llguidance import LLTokenizer, regex_to_lark

from lorgnette.system.child import Json

# Some whitespace may stand beside a marker, but too little to pad for ever.
_TERMINALS = ["TEXT: /(?s:.+)/", r"SPACE: /[ \n]{1,4}/"]
_POSSIBLE_TOKEN = re.compile(r"(<[^<>]+>)")


def framed(
    tokenizer: LLTokenizer, answer: str | None, reasoning: Json | None, calls: Json | None
) -> str:
    """`answer` is a whole grammar, or None for any text.

    `reasoning` has the fields of a `Reasoning`. `calls` has those of a `ToolGrammar`, and under
    "body" the Lark for what stands between its markers, which is None for any text.
    """
    frame = _Frame(tokenizer)
    forms = []
    if answer is not None:
        forms.append(frame.add("%lark {\n" + answer + "\n}"))
    if calls is not None:
        among_text = answer is None and not calls["is_required"]
        forms.append(frame.calls(calls, among_text=among_text))
    if reasoning is not None and not forms:
        forms.append(frame.anything_but(reasoning["markers"]["start"]))
    start = f"({' | '.join(forms)})"
    if reasoning is not None:
        start = f"{frame.reasoning(reasoning)} {start}"
    return "\n".join([f"start: {start}", *frame.rules, *_TERMINALS])


class _Frame:
    """Each method returns an expression, and adds the rules which that refers to."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self.rules: list[str] = []
        self._tokenizer = tokenizer

    def add(self, definition: str, attributes: str = "") -> str:
        name = f"rule_{len(self.rules)}"
        self.rules.append(f"{name}{attributes}: {definition}")
        return name

    def reasoning(self, reasoning: Json) -> str:
        markers = reasoning["markers"]
        if reasoning["budget"] is None:
            rest = f"{self._text_through(markers['end'])} SPACE?"
        else:
            rest = f"{self._limited_text(markers['end'], reasoning['budget'])} SPACE?"
        if reasoning["has_started"]:
            return rest
        return f"({self._marker(markers['start'])} {rest})?"

    def calls(self, calls: Json, *, among_text: bool) -> str:
        """One or more calls, or with `among_text` any number of them between any text."""
        end = calls["format"]["end"]
        if calls["body"] is None:
            rest = self._text_through(end)
        else:
            rest = f"SPACE? {self.add(calls['body'])} SPACE? {self._marker(end)}"
        write_start = self._text_through if among_text else self._marker
        starts = " | ".join(map(write_start, calls["format"]["starts"]))
        call = f"({starts}) {rest}"
        if not end:  # Nothing can follow such a call.
            return f"({call} | TEXT?)" if among_text else call
        if among_text:
            return f"({call})* {self._text_without(calls['format']['starts'][0])}?"
        return f"{call} (SPACE? {call})*" if calls["parallel"] else call

    def anything_but(self, marker: str) -> str:
        """Any text and control tokens, such as a tool call's, except for the marker's own."""
        excluded = {self._control_token(marker), self._tokenizer.eos_token}
        tokens = [
            str(token)
            for token in range(self._tokenizer.vocab_size)
            if self._tokenizer.is_special_token(token) and token not in excluded
        ]
        return f"(TEXT | <[{','.join(tokens)}]>)*" if tokens else "TEXT?"

    def _marker(self, marker: str) -> str:
        """A grammar's text never matches a control token, so such a token is named by its id."""
        pieces = []
        for piece in filter(None, _POSSIBLE_TOKEN.split(marker)):
            token = self._control_token(piece)
            pieces.append(json.dumps(piece) if token is None else f"<[{token}]>")
        return " ".join(pieces)

    def _text_through(self, marker: str) -> str:
        """Any text, and then the marker."""
        first, *_ = filter(None, _POSSIBLE_TOKEN.split(marker))
        if self._control_token(first) is not None:
            return f"{self._text_without(marker)}? {self._marker(marker)}"
        # A lazy rule ends at its first match, where a greedy one would run past the marker.
        return self.add(f"/(?s:.*){regex_to_lark(re.escape(marker))}/", "[lazy]")

    def _text_without(self, marker: str) -> str:
        """The parsers read text, so they would take a token's spelled-out twin for the marker."""
        name = f"TEXT_{len(self.rules)}"
        self.rules.append(f"{name}: TEXT & ~/(?s:.*){regex_to_lark(re.escape(marker))}(?s:.*)/")
        return name

    def _limited_text(self, marker: str, max_tokens: int) -> str:
        """Text of at most so many tokens, and then the marker."""
        token = self._control_token(marker)
        if token is None:
            raise ValueError(f"this model has no single token for {marker}. Leave the budget out.")
        if max_tokens == 0:
            return f"<[{token}]>"
        text = self.add(self._text_without(marker), f"[max_tokens={max_tokens}]")
        return f"{text}? <[{token}]>"

    def _control_token(self, text: str) -> int | None:
        ids = self._tokenizer.tokenize_str(text, parse_special=True)
        if len(ids) == 1 and self._tokenizer.is_special_token(ids[0]):
            return ids[0]
        return None
