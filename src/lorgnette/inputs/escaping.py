"""Keeps what a user typed from becoming control tokens.

A chat template joins its own markers and the user's words into one string, after which they look alike. So before
rendering, `protect` breaks each marker in the user's words with MARK; `encode` then removes the marks and spells
those markers in ordinary tokens.
"""

import re
from collections.abc import Collection
from functools import cached_property
from itertools import pairwise

from tokenizers import Encoding, Tokenizer

from lorgnette.core.tokens import special_tokens

MARK = "\ud800"  # a lone surrogate, which checked input never holds
_STAND_IN = "\ue000"  # for MARK, which the tokenizer would refuse
_WINDOW = 4096  # characters in one search, during which no other thread runs


class Escaper:
    def __init__(self, markers: Collection[str]) -> None:
        # The empty lookahead matches nowhere, and finding starts alone lets markers overlap.
        firsts = {
            marker[:1] for marker in markers
        }  # tried first, which spares most places the long list
        either = ("|".join(["(?!)", *map(re.escape, each)]) for each in (firsts, markers))
        self._starts = re.compile("(?={})(?={})".format(*either))
        self._beginnings = {marker[:end] for marker in markers for end in range(1, len(marker))}
        self._longest = max(map(len, markers), default=0)

    def protect(self, text: str) -> str:
        starts = {
            match.start()
            for at in range(0, len(text), _WINDOW)
            for match in self._starts.finditer(text, at, at + _WINDOW + self._longest)
        }
        # What follows this text, perhaps once a template has trimmed it, could complete a marker that it begins.
        for end in {len(text), len(text.rstrip())}:
            starts.update(
                at
                for at in range(max(0, end - self._longest), end)
                if text[at:end] in self._beginnings
            )
        cuts = [0, *(start + 1 for start in sorted(starts)), len(text)]
        return MARK.join(text[start:end] for start, end in pairwise(cuts))


class TextEncoder:
    def __init__(self, tokenizer: Tokenizer, *, eager: bool = False) -> None:
        """`eager` copies the tokenizer now, since that stops all other threads for a while."""
        self._tokenizer = tokenizer
        self._special = special_tokens(tokenizer)
        if eager:
            _ = self._ordinary

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        ids: list[int] = _encode(self._tokenizer, text.replace(MARK, ""), add_special_tokens).ids
        if MARK not in text:
            return ids
        marked = _encode(self._tokenizer, text.replace(MARK, _STAND_IN), add_special_tokens)
        tokens = list(zip(marked.ids, marked.offsets, strict=True))
        if [token for token, _ in tokens if token in self._special] == [
            each for each in ids if each in self._special
        ]:
            return ids  # the marks were a needless precaution

        # Special tokens split the text into stretches that are encoded apart, so each can be replaced alone.
        ids, stretch, start = [], list[int](), 0
        for token, (first, last) in tokens:
            if token in self._special:
                ids += [*self._respelled(text[start:first], stretch), token]
                stretch, start = [], last
            else:
                stretch.append(token)
        return ids + self._respelled(text[start:], stretch)

    def _respelled(self, text: str, ids: list[int]) -> list[int]:
        return _encode(self._ordinary, text.replace(MARK, ""), False).ids if MARK in text else ids

    @cached_property
    def _ordinary(self) -> Tokenizer:
        """A copy that sees no special tokens; the original is shared, so its switch stays as it is."""
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        return tokenizer


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> Encoding:
    """Only the batch form lets other threads run."""
    return tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]
