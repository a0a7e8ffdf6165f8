"""Keeps what a user typed from becoming control tokens.

A chat template joins its own markers and the user's words into one string, in which they look
alike. So before the template runs, `Escaper.escape` puts MARK inside each marker that the user's
words hold. `TextEncoder.encode` later removes the marks, and spells those markers in ordinary
tokens.
"""

import re
from collections.abc import Collection
from itertools import pairwise

from tokenizers import Encoding, Tokenizer

from lorgnette.core.tokens import special_tokens

MARK = "\ud800"  # This is a lone surrogate, which checked input never holds.
# The tokenizer would refuse MARK, so it is shown this character of the private use area instead.
_VALID_MARK = "\ue000"
# A search holds the GIL, so a text is searched in windows of this many characters.
_WINDOW = 4096
# Many vocabularies have a token for each of these, without calling it special. A user may type them
# on purpose, but a tool's result must not be able to end itself and forge another.
TURN_TAGS = frozenset(
    ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
)


class Escaper:
    def __init__(self, markers: Collection[str]) -> None:
        first_characters = {marker[:1] for marker in markers}
        # A lookahead matches only a marker's start, so markers that overlap are all found. The
        # first characters are tried first, which spares most positions the long list of markers.
        self._marker_start = re.compile(f"(?={_any_of(first_characters)})(?={_any_of(markers)})")
        self._prefixes = {marker[:end] for marker in markers for end in range(1, len(marker))}
        self._longest_marker = max(map(len, markers), default=0)

    def escape(self, text: str) -> str:
        """Puts MARK after the first character of each marker."""
        starts = self._whole_markers(text) | self._unfinished_markers(text)
        cuts = [start + 1 for start in sorted(starts)]
        return MARK.join(text[start:end] for start, end in pairwise([0, *cuts, len(text)]))

    def _whole_markers(self, text: str) -> set[int]:
        starts = set()
        for window_start in range(0, len(text), _WINDOW):
            window_end = window_start + _WINDOW + self._longest_marker
            for match in self._marker_start.finditer(text, window_start, window_end):
                starts.add(match.start())
        return starts

    def _unfinished_markers(self, text: str) -> set[int]:
        """Finds a marker's beginning at the end of the text, which the next text could complete."""
        starts = set()
        # A template may trim the text's final whitespace.
        for end in {len(text), len(text.rstrip())}:
            for start in range(max(0, end - self._longest_marker), end):
                if text[start:end] in self._prefixes:
                    starts.add(start)
        return starts


def _any_of(strings: Collection[str]) -> str:
    if not strings:
        return "(?!)"  # This matches nowhere, whereas an empty pattern would match everywhere.
    return "|".join(map(re.escape, strings))


class TextEncoder:
    """Tokenizes a text that may hold MARK."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._tags = {
            token: each.content for token, each in added.items() if each.content in TURN_TAGS
        }
        self._special_tokens = special_tokens(tokenizer) | self._tags
        self._plain_tokenizer: Tokenizer | None = None

    def load_plain_tokenizer(self) -> Tokenizer:
        """Returns a tokenizer that sees no special tokens. Making it holds the GIL for long."""
        if self._plain_tokenizer is None:
            # This must be a copy, because other threads use the original.
            copied = Tokenizer.from_str(self._tokenizer.to_str())
            copied.add_special_tokens(list(self._tags.values()))
            copied.encode_special_tokens = True
            self._plain_tokenizer = copied
        return self._plain_tokenizer

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        unmarked = _encode(self._tokenizer, text.replace(MARK, ""), add_special_tokens)
        if MARK not in text:
            return list(unmarked.ids)
        marked = _encode(self._tokenizer, text.replace(MARK, _VALID_MARK), add_special_tokens)
        if self._special_ids(marked) == self._special_ids(unmarked):
            return list(unmarked.ids)  # No marked text would have become a special token.

        # The tokenizer encodes the spans between special tokens apart from each other, so each span
        # that holds a mark can be encoded again by itself.
        ids: list[int] = []
        span_ids: list[int] = []
        span_start = 0
        for token, (token_start, token_end) in zip(marked.ids, marked.offsets, strict=True):
            if token in self._special_tokens:
                ids += self._unmarked_span(text[span_start:token_start], span_ids)
                ids.append(token)
                span_ids = []
                span_start = token_end
            else:
                span_ids.append(token)
        return ids + self._unmarked_span(text[span_start:], span_ids)

    def _special_ids(self, encoding: Encoding) -> list[int]:
        return [token for token in encoding.ids if token in self._special_tokens]

    def _unmarked_span(self, span: str, span_ids: list[int]) -> list[int]:
        if MARK not in span:
            return span_ids
        tokenizer = self.load_plain_tokenizer()
        return list(_encode(tokenizer, span.replace(MARK, ""), add_special_tokens=False).ids)


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> Encoding:
    """Unlike `encode`, `encode_batch` releases the GIL."""
    return tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]
